"""Comparison as pure functions of frames: align, measure, blame, report. No database, no HTTP."""

# Raise it whenever the same frames would give another report or tile, so stored ones are redone.
ANALYSIS_VERSION = 3
