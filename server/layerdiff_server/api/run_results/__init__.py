"""What one run reports beside its summaries: checks, metrics, gradients and whole tensors."""
