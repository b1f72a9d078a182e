"""Kernels for recommending: the search for the best items, and the sampled softmax."""
