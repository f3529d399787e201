"""Feeds a recorded run's tokens through a Hugging Face model, to make its baseline."""
