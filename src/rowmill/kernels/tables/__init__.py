"""The kernels that look rows up, group their gradients and update them."""
