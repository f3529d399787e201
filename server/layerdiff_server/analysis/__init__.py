"""Comparison as pure functions of frames: align, measure, blame, report. No database, no HTTP."""
