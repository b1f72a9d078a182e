"""Which user had which item: the distinct pairs of a log."""

from typing import NamedTuple

import numpy as np

from rowmill.recipes.data.features.rows import Ragged


class Interactions(NamedTuple):
    """User `u` had `items[offsets[u] : offsets[u + 1]]`, which ascend. Both count as table rows."""

    offsets: np.ndarray
    items: np.ndarray
    amounts: np.ndarray  # each pair's number of rows, or their summed weights

    @classmethod
    def of(
        cls, users: np.ndarray, items: np.ndarray, amounts: np.ndarray, count: int
    ) -> "Interactions":
        """From rows in any order, for `count` users."""
        keys, pairs = np.unique(keys_of(users, items), return_inverse=True)
        offsets = keys.searchsorted(np.arange(count + 1, dtype=np.int64) << 32)
        summed = np.bincount(pairs, amounts, len(keys)).astype(np.float32)
        return cls(offsets, keys.astype(np.int32), summed)

    @property
    def lists(self) -> Ragged:
        return Ragged(self.items, self.offsets)

    def users(self) -> np.ndarray:
        """Each pair's."""
        return np.arange(len(self.offsets) - 1, dtype=np.int32).repeat(np.diff(self.offsets))

    def strengths(self) -> np.ndarray:
        """What each pair counts for: 1 for one row, and 2 for three, so that no habit dominates."""
        return np.log1p(self.amounts) / np.log1p(np.float32(1))

    def popularity(self, items: int) -> np.ndarray:
        return np.bincount(self.items, self.strengths(), items)

    def where(self, chosen: np.ndarray) -> "Interactions":
        before = np.append(0, chosen.cumsum())
        return Interactions(before[self.offsets], self.items[chosen], self.amounts[chosen])

    def places(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Where each of these pairs stands, or -1."""
        own, keys = np.append(keys_of(self.users(), self.items), -1), keys_of(users, items)
        found = own[:-1].searchsorted(keys)
        return np.where((own[found] == keys) & (items >= 0), found, -1)

    def held_out(self, share: float, times: np.ndarray | None, seed: int) -> np.ndarray:
        """Whether each pair is among the `share` of its user's that is latest, or drawn at random.

        Shares are rounded up or down by chance. Each user keeps a pair, and all of amount 0.
        """
        rng, users, counted = np.random.default_rng([seed, 0]), self.users(), self.amounts > 0
        counts = np.bincount(users[counted], minlength=len(self.offsets) - 1)
        spare = np.maximum(counts - 1, 0)
        # A running sum keeps the total exact, which in a small log decides whether there is any.
        running = np.floor(np.cumsum(np.minimum(counts * share, spare)) + rng.random())
        taken = np.minimum(np.diff(running, prepend=0), spare)
        late = () if times is None else (times,)
        order = np.lexsort((rng.random(len(users)), *late, counted, users))
        held = np.zeros(len(users), bool)
        held[order] = np.arange(len(users)) >= (self.offsets[1:] - taken)[users]
        return held


def keys_of(users: np.ndarray, items: np.ndarray) -> np.ndarray:
    return (users.astype(np.int64) << 32) + items
