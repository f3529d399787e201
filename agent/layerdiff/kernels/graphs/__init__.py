"""Probes that copy rows out of a CUDA graph."""
