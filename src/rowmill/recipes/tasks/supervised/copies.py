"""Noticing that an update's rows repeat each other, as a join or a retried export makes them do.

A held-out row whose copy is trained on rewards learning by heart, and each copy passes for further
evidence. Honest rows may have the same ids too, but then their labels differ now and then.
"""

import math

import numpy as np

from rowmill.recipes.data.features.rows import EncodedRows, Ragged
from rowmill.recipes.tasks.gate import SURE
from rowmill.recipes.tasks.supervised import holdout

_MOST_SAMPLED = 100_000
_LARGE_GROUP = 0.05  # of the rows; holding out such a group whole would unbalance the split


class CopyCount:
    """Compares the labels of rows that have the same ids.

    Args:
        losses: The saved model's loss on each of the new rows.
        numeric_columns: How many of the rows' ids are a number's bin. A copy's numbers may differ.
    """

    def __init__(self, losses: np.ndarray, numeric_columns: int) -> None:
        self._losses, self._numeric_columns = losses, numeric_columns
        self._sample: list[np.ndarray] = []

    def _keys(self, rows: EncodedRows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Hash each row's ids into [0, 1): without its numbers' bins, with them, and for its group.

        A group is told by the bins too where the other ids alone are common.
        """
        bins, ids = np.split(rows.ids.T, [self._numeric_columns])
        coarse = _hashed(np.zeros(len(rows)), [*ids, *map(_summed, rows.bags)])
        fine = _hashed(coarse, list(bins))
        return coarse, fine, np.where(_is_common(coarse), fine, coarse)

    def add(self, rows: EncodedRows, places: np.ndarray) -> None:
        """Sample whole groups of these rows, whose `places` among all the new ones are given."""
        coarse, fine, keys = self._keys(rows)
        lists = rows.targets.lists
        labels = rows.targets.labels if lists is None else _summed(lists)
        chosen = np.flatnonzero(keys < _MOST_SAMPLED / len(self._losses))
        columns = coarse, fine, labels, self._losses[places]
        self._sample.append(np.stack([column[chosen] for column in columns]))

    def factor(self) -> float:
        """Estimate how often each row was written, which is 1 unless copies are evident."""
        sample = np.hstack(self._sample)
        coarse, _, labels, losses = sample[:, np.lexsort(sample[1::-1])]
        followers = np.flatnonzero(coarse[1:] == coarse[:-1]) + 1
        if not len(followers):
            return 1.0
        differing = int((labels[followers] != labels[followers - 1]).sum())
        # The model expects so many to differ, but no more can than among any two of these rows.
        shares = np.unique(labels, return_counts=True)[1] / len(labels)
        expected = -np.expm1(-losses[followers]).sum()
        expected = float(min(expected, len(followers) * (1 - np.square(shares).sum())))
        if differing >= expected / 2 or expected - differing <= SURE * math.sqrt(2 * expected):
            return 1.0
        return len(labels) / (len(labels) - len(followers) * (1 - differing / expected))

    def held_out(
        self, rows: EncodedRows, places: np.ndarray, share: float, seed: int
    ) -> np.ndarray:
        """Choose as `holdout.at_random` does, but keep each row's copies on its side."""
        *_, keys = self._keys(rows)
        is_held = holdout.uniform(keys * 2.0**52, seed) < share
        return np.where(_is_common(keys), holdout.at_random(places, share, seed), is_held)


def _hashed(keys: np.ndarray, columns: list[np.ndarray]) -> np.ndarray:
    for column in columns:
        keys = holdout.uniform(keys * 2.0**52 + column, 0)
    return keys


def _summed(bags: Ragged) -> np.ndarray:
    """Hash each row's list of ids, in any order."""
    hashes = (holdout.uniform(bags.ids, 0) * 2**32).astype(np.int64)
    return np.diff(np.append(0, hashes.cumsum())[bags.offsets])


def _is_common(keys: np.ndarray) -> np.ndarray:
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return sizes[groups] > _LARGE_GROUP * len(keys)
