"""What a history says of other items, through its items' neighbours, and of its own items.

A history's entries have a group of four weights for each channel of the counts, and a last group
for the item itself. A candidate `c` has a *term* for each weight `w`. For a channel and for the
last group, those are

    sqrt(scale[c] * sum of w[entry] * count[item of entry, c])
    sqrt(sum of w[entry] over the entries whose item is c)
"""

from array import array
from typing import NamedTuple

import numpy as np

from rowmill.kernels.jit.launch import address_of, task_count, threads
from rowmill.kernels.retrieval import pooling
from rowmill.kernels.retrieval.pooling import PROFILES
from rowmill.ops import backend
from rowmill.ops.neighbours import Neighbours
from rowmill.ops.ragged import as_indices, as_offsets, offsets_of, spans
from rowmill.ops.search import Adjustments

_ONES = np.ones(PROFILES, np.float32)


class WeightedHistories(NamedTuple):
    """Query `i` has the entries from `offsets[i]` up to `offsets[i + 1]`."""

    items: np.ndarray
    # [entries, channels + 1, 4], none negative. An entry whose first group is 0 has no neighbours.
    weights: np.ndarray
    hidden: np.ndarray  # whether the entry's item must not be found
    offsets: np.ndarray


class NeighbourTerms:
    def __init__(
        self, neighbours: Neighbours, scales: np.ndarray, histories: WeightedHistories
    ) -> None:
        self._neighbours, self._groups = neighbours, neighbours.channels + 1
        self._scales = np.ascontiguousarray(scales, np.float32)
        self._items = as_indices(histories.items, neighbours.catalogue, "a history's items")
        self._weights = np.ascontiguousarray(histories.weights, np.float32)
        self._hidden = np.ascontiguousarray(histories.hidden, bool)
        self._offsets = as_offsets(histories.offsets, len(self._items))
        shapes = self._scales.shape, self._weights.shape, self._hidden.shape
        entries = len(self._items)
        if shapes != ((neighbours.catalogue,), (entries, self._groups, PROFILES), (entries,)):
            raise ValueError(f"scales, weights and flags of shapes {shapes} do not fit the items")
        self._queries = len(self._offsets) - 1
        lengths = neighbours.offsets[self._items + 1] - neighbours.offsets[self._items]
        self._edges = lengths * (self._weights[:, 0] @ _ONES > 0)
        work = offsets_of(self._edges + 1)[self._offsets]
        self._room, self._work = np.minimum(work[1:] - work[:-1], neighbours.catalogue), work[-1]

    def weighted(self, weights: np.ndarray) -> Adjustments:
        """The terms' sums under `weights` [queries, terms]. A hidden item gets minus infinity."""
        weights = np.ascontiguousarray(weights, np.float32)
        if weights.shape != (self._queries, self._groups * PROFILES):
            raise ValueError(f"weights of shape {weights.shape} do not fit the queries and terms")
        if not backend.kernels_allowed():
            keys, terms, hidden = self._portable()
            queries, items = np.divmod(keys, self._neighbours.catalogue)
            values = np.where(hidden, -np.inf, (terms * weights[queries]).sum(1))
            offsets = queries.searchsorted(np.arange(self._queries + 1))
            return Adjustments(items, values, offsets[:-1], offsets[1:])
        room, ends = offsets_of(self._room), np.empty(self._queries, np.int64)
        items, values = np.empty(room[-1], np.int32), np.empty(room[-1], np.float32)
        arrays = weights, room, items, values, ends
        self._run(pooling.weighted, *(own.ctypes.data for own in arrays))
        return Adjustments(items, values, room[:-1], ends)

    def of(self, candidates: np.ndarray) -> np.ndarray:
        """The terms of `candidates` [queries, count], as [queries, count, terms]."""
        if candidates.ndim != 2 or len(candidates) != self._queries:
            raise ValueError(f"candidates of shape {candidates.shape} do not fit the queries")
        flat = as_indices(candidates.ravel(), self._neighbours.catalogue, "candidates")
        out = np.zeros((*candidates.shape, self._groups * PROFILES), np.float32)
        if backend.kernels_allowed():
            self._run(pooling.terms, flat.ctypes.data, candidates.shape[1], out.ctypes.data)
        else:
            keys, terms, _ = self._portable()
            wanted = np.arange(self._queries)[:, None] * self._neighbours.catalogue + candidates
            is_met = np.isin(wanted, keys)
            out[is_met] = terms[keys.searchsorted(wanted[is_met])]
        return out

    def _run(self, kernel: pooling.Variants, *arguments: int) -> None:
        lists, tasks = self._neighbours, task_count(int(self._work))
        size = pooling.scratch_bytes(
            lists.catalogue, lists.channels, max(self._room.tolist(), default=0)
        )
        scratch = np.empty((min(tasks, threads()), size), np.uint8)
        arrays = self._scales, self._items, self._weights, self._hidden, self._offsets, scratch
        addresses = *lists.addresses, *(own.ctypes.data for own in arrays)
        words = array("q", pooling.PoolInput._make([lists.catalogue, *addresses, size]))
        kernel(lists.channels)(len(scratch), address_of(words), self._queries, *arguments)

    def _portable(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each pair of a query and an item: its key, its terms, and whether it is hidden."""
        lists, starts = self._neighbours, self._neighbours.offsets[self._items]
        queries = np.arange(self._queries).repeat(np.diff(self._offsets)) * lists.catalogue
        edges, entries = (
            spans(starts, starts + self._edges),
            np.arange(len(starts)).repeat(self._edges),
        )
        keys = np.append(queries + self._items, queries[entries] + lists.items[edges])
        keys, pairs = np.unique(keys, return_inverse=True)
        own, reached = np.split(pairs, [len(queries)])
        sums = np.zeros((len(keys), self._groups, PROFILES), np.float32)
        np.add.at(sums[:, -1], own, self._weights[:, -1])
        np.add.at(sums[:, :-1], reached, self._weights[entries, :-1] * lists.counts[edges, :, None])
        sums[:, :-1] *= self._scales[keys % lists.catalogue, None, None]
        hidden = np.bincount(own, self._hidden, len(keys)) > 0
        return keys, np.sqrt(sums).reshape(len(keys), self._groups * PROFILES), hidden
