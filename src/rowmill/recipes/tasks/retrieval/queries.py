"""Users to recommend for, each with a history, and the weights that its entries get."""

from typing import NamedTuple

import numpy as np

from rowmill.ops.neighbour_terms import PROFILES, WeightedHistories
from rowmill.ops.ragged import offsets_of, spans
from rowmill.recipes.data.features.rows import EncodedRows, Ragged
from rowmill.recipes.tasks.retrieval.interactions import Interactions, keys_of, strengths_of
from rowmill.recipes.tasks.retrieval.statistics import ItemStatistics

LONGEST_REACH = 200  # In an ordered history, only so many of the last events have neighbours.
# By its distance from the end, an event's weight under each profile: from the last alone to all.
_FADES = np.array([0, 0.65, 0.92, 1], np.float32)
_BY_DISTANCE = np.vstack([_FADES ** np.arange(LONGEST_REACH)[:, None], [0] * PROFILES]).astype("f4")
# Without an order, an event in the request weighs at least this share of the stored history.
_FRESH_SHARE = 0.1
_TINY = 1e-30


class Queries(NamedTuple):
    """Query `i` has the entries of `items` and `amounts` from `starts[i]` up to `ends[i]`.

    Those from `fresh_from[i]` on came with the request, and the model has not learnt from them.
    """

    users: EncodedRows  # their tower's input
    items: np.ndarray
    amounts: np.ndarray
    starts: np.ndarray
    fresh_from: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(
        cls, users: EncodedRows, log: Interactions, fresh: Interactions | None = None
    ) -> "Queries":
        """Give each user its history in the `log`, and then its list of `fresh` events."""
        ids = users.ids[:, 0]
        starts, ends = log.offsets[ids], log.offsets[ids + 1]
        if fresh is None:
            return cls(users, log.items, log.amounts, starts, ends, ends)
        both = log.of_users(ids).followed_by(fresh) if np.count_nonzero(ends - starts) else fresh
        first, last = both.offsets[:-1], both.offsets[1:]
        return cls(users, both.items, both.amounts, first, first + ends - starts, last)

    def take(self, index: np.ndarray | slice) -> "Queries":
        bounds = self.starts[index], self.fresh_from[index], self.ends[index]
        return Queries(self.users[index], self.items, self.amounts, *bounds)


class Histories:
    """The entries of some queries, packed end to end."""

    def __init__(self, queries: Queries, *, is_ordered: bool) -> None:
        entries, lengths = spans(queries.starts, queries.ends), queries.ends - queries.starts
        self.items, self.offsets = queries.items[entries], offsets_of(lengths)
        self.owners = np.arange(len(lengths)).repeat(lengths)
        self.is_fresh = entries >= queries.fresh_from[self.owners]
        self._amounts, self._is_ordered = queries.amounts[entries], is_ordered
        self.strengths = strengths_of(self._amounts)
        if not is_ordered and np.count_nonzero(self.is_fresh):
            boosts = np.maximum(_FRESH_SHARE * (queries.fresh_from - queries.starts), 1)
            self.strengths = self.strengths * np.where(self.is_fresh, boosts[self.owners], 1)
        counted = offsets_of(self.strengths > 0)
        # How many events that count came after each entry.
        self.distances = counted[self.offsets[1:]][self.owners] - counted[1:]

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Return each query's sum of the entries' values, which may have a further dimension."""
        running = np.zeros((len(values) + 1, *values.shape[1:]))
        np.add.accumulate(values, 0, np.float64, running[1:])
        bounds = running[self.offsets]
        return bounds[1:] - bounds[:-1]

    def weighted(
        self, statistics: ItemStatistics, *, repeats: bool, seen: bool, excluded: Ragged | None
    ) -> WeightedHistories:
        """Weigh the entries for `NeighbourTerms`.

        Args:
            repeats: Whether the model gives a user's own items terms of their own.
            seen: Whether those items may be recommended.
            excluded: Further items that each query must not get.
        """
        shape = len(self.items), statistics.neighbours.channels + 1, PROFILES
        weights, scales = np.zeros(shape, np.float32), statistics.scales[self.items]
        if self._is_ordered:
            faded = (
                _BY_DISTANCE[np.minimum(self.distances, LONGEST_REACH)] * self.strengths[:, None]
            )
            shares = faded / (self.sums(faded) + _TINY)[self.owners]
            weights[:, :-1] = (shares * scales[:, None])[:, None]
            lately = faded[:, ::2]
        else:
            shares = self.strengths / (self.sums(self.strengths) + _TINY)[self.owners]
            weights[:, 0, :3] = (np.array([shares, shares * scales, self.strengths]) * scales).T
            lately = self.strengths[:, None] * [1, 0]
        if repeats:
            weights[:, -1, :2] = lately
            keys = keys_of(self.owners, self.items)
            _, pairs, counts = np.unique(keys, return_inverse=True, return_counts=True)
            # The terms are roots of sums, so these give the pair's strength, and 1 for any pair.
            squares = strengths_of(np.bincount(pairs, self._amounts)) ** 2
            weights[:, -1, 2], weights[:, -1, 3] = (squares / counts)[pairs], 1 / counts[pairs]
        hidden = np.full(len(self.items), not seen)
        if excluded is None:
            return WeightedHistories(self.items, weights, hidden, self.offsets)
        places = self.offsets[1:].repeat(excluded.lengths)
        return WeightedHistories(
            np.insert(self.items, places, excluded.ids),
            np.insert(weights, places, 0, axis=0),
            np.insert(hidden, places, True),
            self.offsets + excluded.offsets,
        )
