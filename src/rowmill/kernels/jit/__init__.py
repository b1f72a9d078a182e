"""The language that kernels are written in, and how they are compiled, cached and launched."""
