"""The error that healthy code would give each row."""
