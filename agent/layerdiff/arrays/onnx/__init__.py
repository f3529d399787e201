"""Records ONNX Runtime sessions under the names of the torch modules that they came from."""
