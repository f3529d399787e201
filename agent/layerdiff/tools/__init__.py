"""Tools that are built on recording, or that run beside it."""
