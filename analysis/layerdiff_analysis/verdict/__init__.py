"""Stage 5: the reasons for a verdict, which `layerdiff_core.models.verdict` decides from."""
