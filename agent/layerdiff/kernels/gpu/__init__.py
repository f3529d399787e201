"""The Triton kernel, and the trial that it must pass on each device."""
