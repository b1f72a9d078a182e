"""Each item's most frequent neighbours in users' histories, as a sparse matrix of counts."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rowmill.kernels.jit.launch import task_count, threads
from rowmill.kernels.retrieval import counting
from rowmill.ops import backend
from rowmill.ops.ragged import as_indices, as_offsets, batches, offsets_of, spans

# Counts without an order have the channel "together". Those with one also "after" and "before".
UNORDERED, ORDERED = 1, 3
_PAIRS_AT_ONCE = 1 << 22


class Sequences(NamedTuple):
    """Users' events, each user's in order. Only pairs that include a new event are counted."""

    items: np.ndarray
    weights: np.ndarray  # A pair counts as "together" for the product of its events' weights.
    offsets: np.ndarray
    first_new: np.ndarray  # for each user, the place in `items` from which its events are new


@dataclass(frozen=True)
class Neighbours:
    """Item `i` has the neighbours `items[offsets[i] : offsets[i + 1]]`, in no order.

    A neighbour that came `d` events after the item counts 1/d in the channel "after", and likewise
    for "before". No item is its own neighbour.
    """

    items: np.ndarray
    counts: np.ndarray  # [neighbours, channels]
    offsets: np.ndarray

    @classmethod
    def checked(cls, items: np.ndarray, counts: np.ndarray, offsets: np.ndarray) -> "Neighbours":
        """From arrays that may come from a file."""
        offsets, counts = as_offsets(offsets, len(items)), np.ascontiguousarray(counts, np.float32)
        if counts.shape not in ((len(items), UNORDERED), (len(items), ORDERED)):
            raise ValueError(f"{len(items)} neighbours cannot have counts of shape {counts.shape}")
        if not ((counts[:, 0] > 0).all() and np.isfinite(counts).all() and (counts >= 0).all()):
            raise ValueError("the neighbours' counts must be finite and positive")
        return cls(as_indices(items, len(offsets) - 1, "neighbours"), counts, offsets)

    @classmethod
    def none(cls, catalogue: int, channels: int) -> "Neighbours":
        counts = np.empty((0, channels), np.float32)
        return cls(np.empty(0, np.int32), counts, np.zeros(catalogue + 1, np.int64))

    @property
    def catalogue(self) -> int:
        return len(self.offsets) - 1

    @property
    def channels(self) -> int:
        return self.counts.shape[1]

    @cached_property
    def addresses(self) -> tuple[int, ...]:
        return tuple(own.ctypes.data for own in (self.items, self.counts, self.offsets))

    def grown(self, catalogue: int) -> "Neighbours":
        """With empty lists for the items that a larger catalogue adds."""
        offsets = np.pad(self.offsets, (0, catalogue - self.catalogue), "edge")
        return Neighbours(self.items, self.counts, offsets)

    def counted(
        self, sequences: Sequences, window: int, keep: np.ndarray, rank_scales: np.ndarray
    ) -> "Neighbours":
        """These counts plus those of the pairs that lie at most `window` events apart.

        Args:
            keep: For each item, the most neighbours that it keeps.
            rank_scales: For each item, a factor on its counts where the best are chosen.
        """
        counter = _Counter(self, sequences, window, keep, rank_scales)
        count = counter.by_kernel if backend.kernels_allowed() else counter.portably
        parts = [count(items) for items in batches(counter.work, _PAIRS_AT_ONCE)]
        items, counts, lengths = map(np.concatenate, zip(*parts, strict=True))
        return Neighbours(items, counts, offsets_of(lengths))


class _Lists(NamedTuple):
    items: np.ndarray
    counts: np.ndarray
    lengths: np.ndarray


class _Counter:
    def __init__(
        self,
        old: Neighbours,
        sequences: Sequences,
        window: int,
        keep: np.ndarray,
        rank_scales: np.ndarray,
    ) -> None:
        self.old, self.window = old, window
        self.events = as_indices(sequences.items, old.catalogue, "items")
        self.weights = np.ascontiguousarray(sequences.weights, np.float32)
        self.rank_scales = np.ascontiguousarray(rank_scales, np.float32)
        offsets = as_offsets(sequences.offsets, len(self.events), len(sequences.first_new))
        if self.weights.shape != self.events.shape or not np.isfinite(self.weights).all():
            raise ValueError("each event needs a finite weight")
        if not keep.shape == rank_scales.shape == (old.catalogue,) or not 0 < window < 1 << 31:
            raise ValueError("each item needs a limit and a scale, and the window a size")
        first_new = np.clip(sequences.first_new, offsets[:-1], offsets[1:]).astype(np.int64)
        self.histories = np.column_stack([offsets[:-1], first_new, offsets[1:]])
        self.owners = np.arange(len(first_new), dtype=np.int32).repeat(np.diff(offsets))
        self.places = np.argsort(self.events, kind="stable").astype(np.int64, copy=False)
        occurrences = np.bincount(self.events, minlength=old.catalogue)
        self.place_offsets = offsets_of(occurrences)
        self.work = np.diff(old.offsets) + 2 * window * occurrences
        self.keep = np.minimum(self.work, np.clip(keep, 0, counting.MOST_NEIGHBOURS))
        self._scratch = np.zeros((threads(), old.catalogue * (counting.SUMS + 1)), np.float32)

    def by_kernel(self, items: slice) -> _Lists:
        old, room = self.old, offsets_of(self.keep[items])
        found = np.full(room[-1], -1, np.int32)
        counts = np.empty((room[-1], old.channels), np.float32)
        arrays = {
            "events": self.events,
            "weights": self.weights,
            "owners": self.owners,
            "histories": self.histories,
            "places": self.places,
            "place_offsets": self.place_offsets,
            "old_items": old.items,
            "old_counts": old.counts,
            "old_offsets": old.offsets,
            "rank_scales": self.rank_scales,
            "scratch": self._scratch,
            "room": room,
            "new_items": found,
            "new_counts": counts,
        }
        counting.count(old.channels)(
            min(task_count(int(self.work[items].sum())), len(self._scratch)),
            first_item=items.start,
            item_count=items.stop - items.start,
            catalogue=old.catalogue,
            window=self.window,
            **{name: array.ctypes.data for name, array in arrays.items()},
        )
        is_used = found >= 0
        return _Lists(found[is_used], counts[is_used], np.diff(offsets_of(is_used)[room]))

    def portably(self, items: slice) -> _Lists:
        old, edges = self.old, slice(*self.old.offsets[[items.start, items.stop]])
        places = self.places[slice(*self.place_offsets[[items.start, items.stop]])]
        start, first_new, end = self.histories[self.owners[places]].T
        low = np.maximum(places - self.window, np.where(places < first_new, first_new, start))
        high = np.maximum(np.minimum(places + self.window + 1, end), low)
        near, places = spans(low, high), places.repeat(high - low)
        together = self.weights[places] * self.weights[near]
        is_pair = (self.events[near] != self.events[places]) & (together > 0)
        near, places, together = near[is_pair], places[is_pair], together[is_pair]
        closeness = 1 / (near - places)
        amounts = np.column_stack([together, closeness.clip(0), (-closeness).clip(0)])
        amounts = np.concatenate([old.counts[edges], amounts[:, : old.channels]])

        owners = np.arange(items.start, items.stop).repeat(np.diff(old.offsets)[items])
        keys = np.append(owners, self.events[places]) * old.catalogue
        keys, pairs = np.unique(
            keys + np.append(old.items[edges], self.events[near]), return_inverse=True
        )
        np.add.at(counts := np.zeros((len(keys), old.channels), np.float32), pairs, amounts)
        owners, others = np.divmod(keys, old.catalogue)
        merits = counts @ counting.RANK_WEIGHTS[: old.channels] * self.rank_scales[others]
        order = np.lexsort((-merits, owners))
        kept = order[np.arange(len(order)) - owners.searchsorted(owners) < self.keep[owners]]
        lengths = np.bincount(owners[kept] - items.start, minlength=items.stop - items.start)
        return _Lists(others[kept].astype(np.int32), counts[kept], lengths)
