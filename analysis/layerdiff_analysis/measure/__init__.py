"""Stage 3: the distance between matched rows, logits and weights."""
