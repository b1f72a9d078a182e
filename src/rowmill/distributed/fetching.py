"""A lookup by rows: a rank asks the owners for the distinct rows of its batch.

It lays them out as small tables of its own, and runs the ordinary lookup on those. So every pooling
and form of input works unchanged.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.distributed.buffers import empty_rows
from rowmill.distributed.communicator import Message, Received, as_array
from rowmill.distributed.gradients import FetchedRows, GradientCollector, attach
from rowmill.distributed.placement import Placement, stable_order
from rowmill.kernels.keys.index import PADDING
from rowmill.ops import backend
from rowmill.ops.keys import index as key_index
from rowmill.ops.layout import Feature, Layout, Options
from rowmill.ops.lookup.flat import FlatIds


class FetchedTables(NamedTuple):
    """These are small tables that hold the rows of one batch, and the batch's ids in them."""

    layout: Layout
    weights: list[Tensor]
    ids: Tensor


class RowRequest:
    """This lists a batch's distinct ids, its *entries*, and which rank to ask for each."""

    def __init__(self, placement: Placement, flat: FlatIds, learns: bool) -> None:
        self.placement, self.learns, self._flat = placement, learns, flat
        self.distinct = key_index.distinct(flat.values, flat.bounds, flat.tables.largest)
        self.tables = np.arange(len(placement.tables)).repeat(self.distinct.sizes)
        self.owners = placement.owners(self.distinct.keys, self.distinct.sizes)
        # A row of the owner's stack; for a raw key, the key until the owner has answered.
        slots = self.owners * len(placement.tables) + self.tables
        self.rows = self.distinct.keys + placement.shifts.reshape(-1)[slots]

    def messages(self) -> list[Message]:
        """Each rank gets the number of ids by table, the ids, and how often learned keys occur."""
        size, tables = self.placement.size, len(self.placement.tables)
        entries, targets = np.arange(len(self.rows)), self.owners
        if self.learns:  # every copy of a replicated table must see the same keys
            replicated = np.flatnonzero(
                (self.placement.replicated & self.placement.keyed)[self.tables]
            )
            others = np.delete(np.arange(size), self.placement.rank)
            entries = np.concatenate([entries, np.tile(replicated, len(others))])
            targets = np.concatenate([targets, others.repeat(len(replicated))])
        slots = targets * tables + self.tables[entries]
        counts = np.bincount(slots, minlength=size * tables).reshape(size, tables)
        entries = entries[stable_order(slots, size * tables)]
        ends = itertools.accumulate(counts.sum(1).tolist(), initial=0)
        parts = [entries[first:end] for first, end in itertools.pairwise(ends)]
        self.asked = [p[self.owners[p] == r] if self.learns else p for r, p in enumerate(parts)]
        return [
            [own, self.rows[part], *([self.distinct.counts[part]] if self.learns else [])]
            for own, part in zip(counts, parts, strict=True)
        ]

    def receive(
        self,
        layout: Layout,
        weights: Sequence[Tensor],
        replies: Sequence[Received],
        room: np.ndarray,
        collector: GradientCollector,
    ) -> FetchedTables:
        """Lay out the owners' replies. `room`, each small table's number of rows, may grow."""
        np.maximum(room, 1 << np.frexp(self.distinct.sizes)[1], out=room)
        small = _small_layout(layout.features, layout.options, tuple(room.tolist()))
        places = self._places(small)
        buffers = self._lay_out(small, weights[0].dtype, places, replies)
        numbers = self._numbers(skips_padding=not layout.options.reads_padding)
        origin = FetchedRows(
            sizes=self.distinct.sizes, owners=self.owners, rows=self.rows, places=places
        )
        fetched = [
            attach(weight, buffer, functools.partial(collector.collect_rows, stack, origin))
            for stack, (weight, buffer) in enumerate(zip(weights, buffers, strict=True))
        ]
        return FetchedTables(small, fetched, self._flat.shaped(numbers))

    def _places(self, small: Layout) -> np.ndarray:
        """Return each entry's row in its stack's buffer."""
        sizes = self.distinct.sizes
        bases = np.array(list({f.table: f.base for f in small.features}.values()))
        return np.arange(len(self.rows)) + (bases - (sizes.cumsum() - sizes)).repeat(sizes)

    def _lay_out(
        self, small: Layout, dtype: torch.dtype, places: np.ndarray, replies: Sequence[Received]
    ) -> list[Tensor]:
        buffers = [empty_rows(*stack.shape, backend.compute_dtype(dtype)) for stack in small.stacks]
        for asked, reply in zip(self.asked, replies, strict=True):
            if self.placement.keyed.any():
                self.rows[asked] = reply.integers(len(asked))
            by_stack = self.placement.by_stack(asked, self.tables[asked])
            for own, buffer in zip(by_stack, buffers, strict=True):
                values = reply.rows(len(own), buffer.shape[1], dtype)
                _whole_rows(buffer).put(places[own], _whole_rows(values.to(buffer.dtype)))
        return buffers

    def _numbers(self, skips_padding: bool) -> np.ndarray:
        """Return the ids for the small tables. An entry without a gradient gets a row below 0."""
        numbers, ends = self.distinct.inverse, self.distinct.sizes.cumsum()
        for number, table in enumerate(self._flat.tables.features):
            if table.padding is None and not table.allows_absent:
                continue
            own = slice(ends[number] - self.distinct.sizes[number], ends[number])
            rows, span = self.rows[own], slice(*self._flat.spans[number])
            if not table.allows_absent:
                rows[self.distinct.keys[own] == table.padding] = PADDING
            if skips_padding and rows.min(initial=0) < 0:
                numbers[span] = np.where(rows < 0, rows, np.arange(len(rows)))[numbers[span]]
        return numbers


def _whole_rows(matrix: Tensor) -> np.ndarray:
    """Return a view in which each row is one item. NumPy scatters those faster than torch does."""
    return as_array(matrix).view(f"V{matrix.shape[1] * matrix.element_size()}")


@functools.lru_cache(maxsize=256)
def _small_layout(features: tuple[Feature, ...], options: Options, room: tuple[int, ...]) -> Layout:
    """Return the same features on tables with room for one batch's rows.

    Room only grows, in doublings.
    """
    places: dict[str, tuple[int, int]] = {}
    ends = dict.fromkeys((feature.stack for feature in features), 0)
    for (name, feature), rows in zip({f.table: f for f in features}.items(), room, strict=True):
        places[name] = ends[feature.stack], rows
        ends[feature.stack] += rows
    small = tuple(
        feature._replace(
            base=places[feature.table][0],
            rows=places[feature.table][1],
            padding=None if feature.padding is None or options.reads_padding else PADDING,
        )
        for feature in features
    )
    return Layout(small, options._replace(sparse=True, reads_padding=False))
