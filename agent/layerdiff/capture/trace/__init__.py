"""On the model's thread: what was called, and how its tensors are cut into rows."""
