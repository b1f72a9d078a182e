"""Columns fitted to the training rows: each knows its table's rows and encodes cells as them."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from rowmill.recipes.features.columns import Column
from rowmill.recipes.features.rows import Ragged
from rowmill.recipes.features.vocabulary import RARE, Vocabulary

_MAX_RANGES = 64
_MIN_RANGE_ROWS = 100


@dataclass(frozen=True)
class NumberFeature:
    """A number as its rank among the training values, and as the range that it falls in.

    Team need no scaling and shrug off outliers. The ranges let a model learn any shape.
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
        _, ids = cls(column, values, counts).encode(sample)
        return cls(column, values, np.bincount(ids, minlength=len(values) + 1))

    def encode(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each value's rank from -1 to 1 (0 if it is missing), and its table row."""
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
        missing = self.counts[0] / self.counts.sum()
        return f"{self.edges[0]:.6g} to {self.edges[-1]:.6g}" + _share(missing, "missing")


@dataclass(frozen=True)
class TokenFeature:
    """A categorical, bag or text column, with a table row for each token that is common enough."""

    column: Column
    vocabulary: Vocabulary

    @property
    def counts(self) -> np.ndarray:
        return self.vocabulary.counts

    def encode(self, cells: pl.Series) -> Ragged:
        tokens, rows = self.column.tokens(cells)
        return Ragged.of(self.vocabulary.rows(tokens), np.bincount(rows, minlength=len(cells)))

    @property
    def rare_share(self) -> float:
        return float(self.counts[RARE] / max(self.counts.sum(), 1))

    def describe(self) -> str:
        things = {
            "bag": f"items, split at {self.column.separator!r}",
            "text": "words and pairs" if self.column.bigrams else "words",
        }.get(self.column.kind, "values")
        return f"{len(self.vocabulary) - 1:,} {things}" + _share(self.rare_share, "rare")


def _share(share: float, what: str) -> str:
    return f", {share:.1%} {what}" if share >= 0.0005 else ""
