"""Removing old runs and frames, and keeping the evidence of findings."""
