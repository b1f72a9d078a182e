"""A lookup's forward and backward pass, on the kernels and in plain torch operations."""
