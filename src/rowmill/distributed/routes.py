"""Which tables of a lookup are pooled by their owners. The others have their rows fetched.

The rank that asks decides, from its batch alone, and its request tells the owners.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.distributed.placement import Placement
from rowmill.kernels.jit.memory import Scratch
from rowmill.kernels.tables import bags as kernels
from rowmill.kernels.tables.lookup import MAX_ENTRIES
from rowmill.ops import backend
from rowmill.ops.layout import Layout
from rowmill.ops.lookup import inputs
from rowmill.ops.lookup.flat import FlatIds, tables_of
from rowmill.ops.state.table import stored_rows

MARGIN = 1.5  # fetching must move this many times the bytes of pooling
# Sums up to this size are sent in less time than finding and laying out the distinct rows takes.
FEW_BYTES = 1 << 19


class CheckedBatch(NamedTuple):
    """This is the input of one lookup on this rank, whose ids and offsets are known to be valid."""

    layout: Layout  # of the whole tables
    flat: FlatIds
    size: int  # the number of samples
    offsets: Tensor | None
    sample_weights: Tensor | None

    @classmethod
    def of(
        cls, layout: Layout, ids: Tensor, offsets: Tensor | None, sample_weights: Tensor | None
    ) -> "CheckedBatch":
        size = inputs.batch_size(layout, ids, offsets, sample_weights)
        flat = FlatIds(layout, ids, offsets, size)
        flat.check()
        return cls(layout, flat, size, offsets, sample_weights)


@functools.lru_cache(maxsize=256)
def _poolable(placement: Placement, layout: Layout) -> np.ndarray:
    """Mark the tables whose bags are sums over the ranks, and whose rows an int32 can number."""
    options = layout.options
    sums = np.array([table.pooling != "max" for table in tables_of(layout).features])
    fits = np.array(placement.most_rows)[placement.stacks] <= MAX_ENTRIES
    plain = not (options.reads_padding or options.by_frequency)
    return sums & fits & plain & ~placement.keyed


def _is_usual(weight: Tensor, shape: tuple[int, int]) -> bool:
    stored = stored_rows(weight)
    return stored.dtype is torch.float32 and stored.shape == shape and backend.is_table(stored)


def pooled_tables(
    placement: Placement, batch: CheckedBatch, weights: Sequence[Tensor]
) -> tuple[int, ...]:
    """Return the numbers of the tables to pool.

    In 16 bits there are none: sums would lose digits.
    """
    layout, sample_weights = batch.layout, batch.sample_weights
    count, bags = len(batch.flat.values), batch.size * len(layout.features)
    if not count or max(count, bags) * placement.size > MAX_ENTRIES:
        return ()
    if backend.forced_portable or not all(map(_is_usual, weights, placement.shapes)):
        return ()
    if sample_weights is not None and sample_weights.requires_grad and torch.is_grad_enabled():
        return ()  # their gradient needs the rows
    poolable = _poolable(placement, layout)
    few = 8 * (count + (placement.size - 1) * batch.size * layout.width) <= FEW_BYTES
    if few and poolable.all():
        return tuple(range(len(poolable)))
    pooled, sharded = poolable & (placement.whole_on >= 0), poolable & placement.row_sharded
    if count != bags and sharded.any():
        pooled |= _long_bags(placement, batch, sharded)
    # Replicated tables send the same either way, and go with the others.
    if (pooled | (poolable & placement.replicated)).all():
        return tuple(range(len(poolable)))
    return tuple(np.flatnonzero(pooled).tolist())


def _long_bags(placement: Placement, batch: CheckedBatch, poolable: np.ndarray) -> np.ndarray:
    """Mark tables for which pooling moves fewer bytes, counting what a rank sends to itself."""
    flat, sample_weights = batch.flat, batch.sample_weights
    count = len(flat.values)
    row = 8 * np.array(placement.widths)[placement.stacks]
    pooling = placement.size * batch.size * np.diff(flat.tables.bounds) * (row + 8)
    pooling += np.diff(flat.bounds) * (8 if sample_weights is None else 16)
    rows = (MARGIN * pooling / (row + 16)).astype(np.int64) + 1
    wanted = np.where(poolable, rows, count + 1)
    marks, reached = Scratch(kernels.marks_size(count)), np.empty(len(wanted), np.int64)
    kernels.reach_distinct()(
        1,
        ids=flat.values.ctypes.data,
        bounds=flat.bounds.ctypes.data,
        tables=len(wanted),
        wanted=wanted.ctypes.data,
        marks=marks.address,
        out=reached.ctypes.data,
    )
    return reached != 0
