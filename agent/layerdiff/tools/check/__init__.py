"""`layerdiff check`: drives a serving engine, and judges it against its checkpoint."""
