"""Kernels that turn hashed values into ids, and numbers into ranks."""
