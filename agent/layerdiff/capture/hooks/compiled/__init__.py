"""Recording inside the graphs that torch.compile builds."""
