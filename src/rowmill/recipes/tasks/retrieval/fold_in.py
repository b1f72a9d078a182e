"""Giving a user a vector from a history alone, for a model without an order.

The mean of a long history's vectors points at what everyone has. So the mean of all events is taken
off, and the directions in which all items vary count for less. That is a damped Newton step on the
softmax loss of training, and it ranks about as well as a vector that was trained.
"""

from collections.abc import Callable

import numpy as np

_SAMPLE = 8192  # events, from which the mean and the covariance are taken
# The damping, in units of the mean variance, is the first plus the second over a history's length.
_LEAST_DAMPING, _SHORT_HISTORY = 0.5, 10


class FoldIn:
    """Whitens sums of items' vectors.

    Args:
        vectors_of: Returns the unit vectors of some items.
        popularity: Of each item.
    """

    def __init__(
        self, vectors_of: Callable[[np.ndarray], np.ndarray], popularity: np.ndarray
    ) -> None:
        reach = popularity.cumsum(dtype=np.float64)
        drawn = reach.searchsorted((np.arange(_SAMPLE) + 0.5) * (reach[-1] / _SAMPLE))
        vectors = vectors_of(drawn).astype(np.float64)
        mean = vectors.mean(0)
        covariance = vectors.T @ vectors / _SAMPLE - np.outer(mean, mean)
        variances, axes = np.linalg.eigh(covariance)
        variances = variances.clip(0) / max(variances.mean(), 1e-9)
        self._mean, self._axes = mean.astype(np.float32), axes.astype(np.float32)
        self._damped = (variances + _LEAST_DAMPING).astype(np.float32)

    def directions(self, sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return each history's direction, from the sum of its vectors and their number."""
        counts = counts.astype(np.float32)[:, None]
        # Unlike a matrix product, einsum gives a row the same bits in any batch.
        along = np.einsum("qd,de->qe", sums - counts * self._mean, self._axes)
        return np.einsum("qe,de->qd", along / (counts * self._damped + _SHORT_HISTORY), self._axes)
