"""Kernels that take tiles of samples through a model's dense layers."""
