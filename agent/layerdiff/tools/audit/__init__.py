"""`layerdiff audit`: checks live traffic against itself, and against a reference model."""
