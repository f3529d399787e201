"""Stage 5: the verdict, its explanation, each module's metrics and the tiles."""
