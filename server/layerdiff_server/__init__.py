"""The API, storage, comparison and dashboard."""
