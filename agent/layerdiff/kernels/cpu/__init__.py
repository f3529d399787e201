"""The C kernel."""
