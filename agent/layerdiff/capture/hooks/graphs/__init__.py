"""CUDA graphs: probes are left while one is captured, and each replay becomes a pass."""
