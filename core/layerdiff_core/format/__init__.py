"""Frames, rows and the files that hold them. docs/format.md describes the bytes."""
