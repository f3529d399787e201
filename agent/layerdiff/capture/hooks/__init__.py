"""How control reaches the agent: module calls, compiled code and CUDA graphs."""
