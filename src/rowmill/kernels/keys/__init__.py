"""The kernels that map raw keys to rows."""
