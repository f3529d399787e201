"""Stage 6: the report around the verdict, with its explanations, metrics and tiles."""
