"""From the tensors with too much error to the modules at fault."""
