"""Columns fitted to the training rows: each knows its table's rows and encodes cells as them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from rowmill.kernels.encoding import ranks as kernels
from rowmill.ops import backend
from rowmill.recipes.data.features import dates
from rowmill.recipes.data.features.columns import Column
from rowmill.recipes.data.features.numbering import hashes_of
from rowmill.recipes.data.features.values import (
    LONG_NUMBER,
    has_lost_digits,
    identities,
    likenesses,
    may_change,
)
from rowmill.recipes.data.features.vocabulary import RARE, Vocabulary
from rowmill.recipes.data.names import shown
from rowmill.recipes.data.reading.fields import FieldColumn
from rowmill.recipes.monitor import log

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


def _with_slack(edges: np.ndarray) -> np.ndarray:
    """Edges that a value still reaches after it has been rounded to float32.

    A float32 0.7 comes to Python or to ONNX as 0.699999988, and must not fall into the range
    below. Edges that lie too close for float32 stay as they are.
    """
    with np.errstate(over="ignore"):
        lowered, gaps = np.minimum(edges, edges.astype(np.float32)), np.diff(edges)
        room = np.minimum(np.append(0, gaps), np.append(gaps, np.inf))
    return np.where(edges - lowered < 1e-3 * room, lowered, edges)


class Ranker:
    """`NumberFeature.encode` for several columns in one pass."""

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
        """From [columns, rows] to the ranks [rows, columns], and ids that start with the ranges."""
        values = np.ascontiguousarray(values, np.float64)
        columns, rows = values.shape
        assert columns == len(self._features) <= id_columns
        ranks, ids = np.empty((rows, columns), np.float32), np.empty((rows, id_columns), np.int32)
        if columns and self.fits and backend.kernels_allowed():
            addresses = (array.ctypes.data for array in (self.scales, ranks, ids))
            kernels.rank()(1, values.ctypes.data, columns, rows, *addresses, id_columns)
            ids[:, self._empty] = 0
        else:
            for position, feature in enumerate(self._features):
                ranks[:, position], ids[:, position] = feature.encode(values[position])
        return ranks, ids


@dataclass(frozen=True)
class TokenFeature:
    """A categorical, bag or text column, with a table row for each token that is common enough."""

    column: Column
    vocabulary: Vocabulary

    @property
    def counts(self) -> np.ndarray:
        return self.vocabulary.counts

    def rows(
        self, spellings: pl.Series | FieldColumn, hashes: np.ndarray | None = None
    ) -> np.ndarray:
        """The row of each spelling: that of its own token, its identity's, or its likeness's."""
        if hashes is None:
            assert isinstance(spellings, pl.Series)
            hashes = hashes_of(spellings)
        rows = (vocabulary := self.vocabulary).rows_of_hashes(hashes)
        if not self.column.has_identities or not len(missed := np.flatnonzero(rows == RARE)):
            return rows
        spellings = spellings.gather(missed)
        if len(vocabulary.respelled):
            rows[missed] = vocabulary.rows_of_alike(hashes[missed])
        if (odd := may_change(spellings)).any():
            spellings, missed = spellings.filter(odd), missed[odd.to_numpy()]
            self.warn_if_rounded(spellings.filter(spellings.str.contains(LONG_NUMBER)).head(100))
            order = dates.day_order(spellings)
            tokens = identities(spellings, self.column.day_first if order is None else order)
            found, alike = vocabulary.rows(tokens), likenesses(tokens)
            hashes = hashes_of(alike)
            for others in (vocabulary.rows_of_hashes(hashes), vocabulary.rows_of_alike(hashes)):
                found = np.where(found == RARE, others, found)
            rows[missed] = found
        return rows

    def warn_if_rounded(self, spellings: Iterable[str]) -> None:
        """Once for the column."""
        if not self._rounded and (example := next(filter(has_lost_digits, spellings), None)):
            self._rounded.append(example)
            log.warning(
                f"the column {shown(self.column.name)} has ids such as {shown(example)}, whose "
                "last digits a spreadsheet or a float has lost, so different ids look alike; "
                "export the column again, as text"
            )

    @cached_property
    def _rounded(self) -> list[str]:
        return []

    @property
    def rare_share(self) -> float:
        return float(self.counts[RARE] / max(self.counts.sum(), 1))

    def describe(self) -> str:
        things = {
            "bag": "items",
            "text": "words and pairs" if self.column.bigrams else "words",
        }.get(self.column.kind, "values")
        return f"{len(self.vocabulary) - 1:,} {things}" + _share(self.rare_share, "rare")


def _share(share: float, what: str) -> str:
    return f", {share:.1%} {what}" if share >= 0.0005 else ""
