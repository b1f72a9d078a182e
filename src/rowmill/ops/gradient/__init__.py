"""A table's gradient, from the backward pass to the optimizer."""
