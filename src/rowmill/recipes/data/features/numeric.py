"""Numeric columns, fitted to the training rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rowmill.kernels.encoding import ranks as kernels
from rowmill.kernels.jit import availability
from rowmill.recipes.data.features.columns import Column

_MAX_RANGES = kernels.MAX_EDGES
_MIN_RANGE_ROWS = 100


@dataclass(frozen=True)
class NumberFeature:
    """A number as its rank among the training values, and as the range that it falls in.

    Ranks need no scaling and shrug off outliers. The ranges let a model learn any shape.
    """

    column: Column
    edges: np.ndarray  # row i + 1 is for the values from edges[i] up to edges[i + 1]
    counts: np.ndarray  # sampled training values in each row; row 0 is for missing ones

    @classmethod
    def fit(cls, column: Column, sample: np.ndarray) -> "NumberFeature":
        values, counts = np.unique(sample[np.isfinite(sample)], return_counts=True)
        ranges = int(np.clip(counts.sum() // _MIN_RANGE_ROWS, 4, _MAX_RANGES))
        if len(values) > ranges:
            # Where most values are zero, plain quantiles would leave few ranges for the others.
            weights = np.minimum(counts, counts.sum() / ranges).cumsum()
            values = values[np.unique(weights.searchsorted(np.linspace(0, weights[-1], ranges)))]
        values = _with_slack(values)
        _, ids = cls(column, values, counts).encode(sample)
        return cls(column, values, np.bincount(ids, minlength=len(values) + 1))

    def encode(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each value's rank from -1 to 1 (0 if it is missing), and its table row."""
        if not len(self.edges):
            return np.zeros(len(values)), np.zeros(len(values), np.int32)
        last, missing = len(self.edges) - 1, np.isnan(values)
        position = np.interp(values, self.edges, np.arange(last + 1))
        position[missing] = last / 2
        ids = np.where(missing, 0, position.astype(np.int32) + 1)
        return (2 * position - last) / max(last, 1), ids

    def describe(self) -> str:
        if not len(self.edges):
            return "no values"
        share = self.counts[0] / self.counts.sum()
        missing = f", {share:.1%} missing" if share >= 0.0005 else ""
        return f"{self.edges[0]:.6g} to {self.edges[-1]:.6g}{missing}"


def _with_slack(edges: np.ndarray) -> np.ndarray:
    """Return edges that a value still reaches after it has been rounded to float32.

    A float32 0.7 comes to Python or to ONNX as 0.699999988, and must not fall into the range
    below. Edges that lie too close for float32 stay as they are.
    """
    with np.errstate(over="ignore"):
        lowered, gaps = np.minimum(edges, edges.astype(np.float32)), np.diff(edges)
        room = np.minimum(np.append(0, gaps), np.append(gaps, np.inf))
    return np.where(edges - lowered < 1e-3 * room, lowered, edges)


class NumberEncoder:
    """Does `NumberFeature.encode` for several columns in one pass."""

    def __init__(self, features: Sequence[NumberFeature]) -> None:
        self._features = features
        self.fits = all(len(feature.edges) <= kernels.MAX_EDGES for feature in features)
        self.scales = np.zeros((len(features), kernels.SCALE_SIZE))
        for scale, feature in zip(self.scales, features if self.fits else (), strict=False):
            edges, slopes = scale[:-1].reshape(2, -1)
            count = len(feature.edges)
            edges[:count], edges[max(count, 1) :], scale[-1] = feature.edges, np.inf, count - 1
            with np.errstate(all="ignore"):
                slopes[: max(count - 1, 0)] = 1 / np.diff(feature.edges)
        self._empty = np.flatnonzero(self.scales[:, -1] < 0)
        self.scales[self._empty, -1] = 0

    def encode(self, values: np.ndarray, id_columns: int) -> tuple[np.ndarray, np.ndarray]:
        """Turn [columns, rows] into ranks [rows, columns], and ids that start with the ranges."""
        values = np.ascontiguousarray(values, np.float64)
        columns, rows = values.shape
        assert columns == len(self._features) <= id_columns
        ranks, ids = np.empty((rows, columns), np.float32), np.empty((rows, id_columns), np.int32)
        if columns and self.fits and not availability.is_portable:
            addresses = (array.ctypes.data for array in (self.scales, ranks, ids))
            kernels.rank()(1, values.ctypes.data, columns, rows, *addresses, id_columns)
            ids[:, self._empty] = 0
        else:
            for position, feature in enumerate(self._features):
                ranks[:, position], ids[:, position] = feature.encode(values[position])
        return ranks, ids
