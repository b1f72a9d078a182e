"""Pairs of categorical columns as features, with which a linear model learns interactions."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from rowmill.recipes.data.features.numbering import Numbering

MAX_COLUMNS = 12  # More would make hundreds of pairs, most of them noise.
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


def worth_trying(ids: np.ndarray, columns: Sequence[int]) -> list[tuple[int, int]]:
    """Return the pairs of these columns of `ids` that recur and say more than either does."""
    values = {column: np.count_nonzero(np.bincount(ids[:, column])) for column in columns}
    varied = [column for column in columns if values[column] > 1]
    chosen = []
    for first, second in itertools.combinations(varied if len(varied) <= MAX_COLUMNS else (), 2):
        known = (ids[:, first] > 0) & (ids[:, second] > 0)
        _, counts = np.unique(keys_of(ids[known, first], ids[known, second]), return_counts=True)
        is_novel = len(counts) >= _MIN_NOVELTY * max(values[first], values[second])
        if is_novel and counts[counts > 1].sum() >= _MIN_COVERAGE * len(ids):
            chosen.append((first, second))
    return chosen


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
