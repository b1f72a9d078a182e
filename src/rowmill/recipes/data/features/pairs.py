"""Pairs of categorical columns as features, with which a linear model learns interactions."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from rowmill.recipes.data.features.numbering import Numbering

# Up to the first number of columns all pairs are tried. More make hundreds of pairs, most of them
# noise, so up to the second the pairs are screened.
_FEW_COLUMNS, _MOST_COLUMNS = 12, 48
_MOST_SCREENED, _SCREENED_ROWS = 40, 50_000
_SURE = 3.0  # standard errors, by which a pair must explain more than noise would
_PRIOR_ROWS = 10  # are added to each value's count when its effect is estimated
_CELL_BITS = 17  # Screening hashes a pair's values into this many bits.
_MIN_NOVELTY = 1.05  # pairs for each value of the larger column; else one column implies the other
_MIN_COVERAGE = 0.1  # the share of rows whose pair recurs


def keys_of(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A pair is known by its two table rows, so it needs no reading of its own."""
    return first.astype(np.int64) << 32 | second


@dataclass(frozen=True)
class PairFeature:
    """Row `i + 1` is for `keys[i]`, in any order. Rare and unseen pairs share row 0."""

    name: str  # of its table
    first: int  # a column of `EncodedRows.ids`
    second: int
    keys: np.ndarray
    counts: np.ndarray  # of each row in training

    def rows(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return self._index.find(_scattered(keys_of(first, second))) + 1

    @cached_property
    def _index(self) -> Numbering:
        index = Numbering()
        index.enter(_scattered(self.keys))
        if len(index) < len(self.keys):
            raise ValueError("the vocabulary is damaged: it lists a pair twice")
        return index

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def _scattered(keys: np.ndarray) -> np.ndarray:
    """Hash without collisions, because each step can be undone."""
    mixed = keys.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return mixed ^ (mixed >> np.uint64(32))


def worth_trying(
    ids: np.ndarray, columns: Sequence[int], labels: np.ndarray
) -> list[tuple[int, int]]:
    """Return the pairs of these columns of `ids` that recur and say more than either does.

    Args:
        labels: A number for each row that goes with its label, such as its class's.
    """
    values = {column: np.count_nonzero(np.bincount(ids[:, column])) for column in columns}
    varied = [column for column in columns if values[column] > 1]
    if len(varied) > _MOST_COLUMNS:
        return []
    candidates = list(itertools.combinations(varied, 2))
    if len(varied) > _FEW_COLUMNS:
        sample = slice(None, None, math.ceil(len(ids) / _SCREENED_ROWS))
        candidates = _screened(ids[sample], labels[sample], candidates)
    chosen = []
    for first, second in candidates:
        known = (ids[:, first] > 0) & (ids[:, second] > 0)
        _, counts = np.unique(keys_of(ids[known, first], ids[known, second]), return_counts=True)
        is_novel = len(counts) >= _MIN_NOVELTY * max(values[first], values[second])
        if is_novel and counts[counts > 1].sum() >= _MIN_COVERAGE * len(ids):
            chosen.append((first, second))
    return chosen


def _screened(
    ids: np.ndarray, labels: np.ndarray, candidates: Sequence[tuple[int, int]]
) -> list[tuple[int, int]]:
    """Return the pairs that explain the most of what the columns' own effects leave over."""
    columns = np.ascontiguousarray(ids.T)
    residuals = _residuals(columns, labels)
    squares, evidence = residuals**2, {}
    for first, second in candidates:
        cells = _scattered(keys_of(columns[first], columns[second])) >> np.uint64(64 - _CELL_BITS)
        cells = cells.astype(np.int64)
        sums, noise = np.bincount(cells, residuals), np.bincount(cells, squares)
        used = np.flatnonzero(noise)
        # Without an interaction, the square of a cell's sum is about its sum of squares.
        scale = noise[used] + _PRIOR_ROWS * squares.mean()
        excess = ((sums[used] ** 2 - noise[used]) / scale).sum()
        if excess > _SURE * math.sqrt(2 * ((noise[used] / scale) ** 2).sum()):
            evidence[first, second] = excess
    return sorted(sorted(evidence, key=evidence.__getitem__)[-_MOST_SCREENED:])


def _residuals(columns: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return what remains of the labels after an additive model, fitted a column at a time."""
    residuals = labels - labels.mean()
    effects = np.zeros(columns.shape)
    for _ in range(3):
        for column, effect in zip(columns, effects, strict=True):
            residuals += effect
            means = np.bincount(column, residuals) / (np.bincount(column) + _PRIOR_ROWS)
            effect[:] = means[column]
            residuals -= effect
    return residuals


def fit(
    ids: np.ndarray, chosen: Iterable[tuple[int, int]], names: Sequence[str], min_count: int
) -> tuple[PairFeature, ...]:
    """Fit a feature to each `chosen` pair of columns of `ids`, whose tables have these `names`."""
    features = []
    for first, second in chosen:
        keys, counts = np.unique(keys_of(ids[:, first], ids[:, second]), return_counts=True)
        kept = counts >= min_count
        counts = np.append(counts[~kept].sum(), counts[kept])
        name = f"({names[first]}, {names[second]})"
        features.append(PairFeature(name, first, second, keys[kept], counts))
    return tuple(features)
