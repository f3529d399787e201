"""Comparisons and audits: their queue, and what they found."""
