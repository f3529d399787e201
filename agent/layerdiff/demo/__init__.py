"""`layerdiff demo`: a real model, a planted fault, the dashboard."""
