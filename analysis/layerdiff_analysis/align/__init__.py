"""Stage 2: which rows of the baseline stand for which rows of the candidate."""
