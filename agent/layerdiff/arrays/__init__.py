"""Recording with no torch: numpy, JAX and DLPack arrays, and ONNX Runtime."""
