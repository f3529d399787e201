"""Stage 1: one scan of a run's frames, giving its tensor sites and where its tokens are."""
