"""Which tables of a lookup are pooled by their owners. The others have their rows fetched.

The rank that asks decides, from its batch alone, and its request tells the owners.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from rowmill.distributed.placement import Placement
from rowmill.kernels.jit.memory import Scratch
from rowmill.kernels.tables import bags as kernels
from rowmill.kernels.tables.lookup import MAX_ENTRIES
from rowmill.ops import backend
from rowmill.ops.layout import Layout
from rowmill.ops.lookup.flat import FlatIds, tables_of

MARGIN = 1.5  # fetching must move this many times the bytes of pooling
FEW_BYTES = 1 << 19  # sums that are sent sooner than the distinct rows are found and laid out


@functools.lru_cache(maxsize=256)
def _poolable(placement: Placement, layout: Layout) -> np.ndarray:
    """Tables whose bags are sums over the ranks, and whose owners' rows fit an int32."""
    options = layout.options
    sums = np.array([table.pooling != "max" for table in tables_of(layout).features])
    fits = np.array(placement.most_rows)[placement.stacks] <= MAX_ENTRIES
    plain = not (options.reads_padding or options.by_frequency)
    return sums & fits & plain & ~placement.small & ~placement.keyed


def pooled_tables(
    placement: Placement,
    layout: Layout,
    flat: FlatIds,
    batch: int,
    dtype: torch.dtype,
    sample_weights: Tensor | None,
) -> tuple[int, ...]:
    """Their numbers. Partial sums in 16 bits would lose digits, so those tables are fetched."""
    count, bags = len(flat.values), batch * len(layout.features)
    if not count or max(count, bags) * placement.size > MAX_ENTRIES:
        return ()
    if dtype != torch.float32 or backend.forced_portable:
        return ()
    if sample_weights is not None and sample_weights.requires_grad and torch.is_grad_enabled():
        return ()  # their gradient needs the rows
    poolable = _poolable(placement, layout)
    if 8 * (count + (placement.size - 1) * batch * layout.width) <= FEW_BYTES and poolable.all():
        return tuple(range(len(poolable)))
    return () if count == bags else _long_bags(placement, flat, batch, poolable, sample_weights)


def _long_bags(
    placement: Placement,
    flat: FlatIds,
    batch: int,
    poolable: np.ndarray,
    sample_weights: Tensor | None,
) -> tuple[int, ...]:
    """Compares the bytes there and back, as if a rank sent to itself too."""
    count = len(flat.values)
    row = 8 * np.array(placement.widths)[placement.stacks]
    pooling = placement.size * batch * np.diff(flat.tables.bounds) * (row + 8)
    pooling += np.diff(flat.bounds) * (8 if sample_weights is None else 16)
    rows = (MARGIN * pooling / (row + 16)).astype(np.int64) + 1
    wanted = np.where(poolable, rows, count + 1)
    marks, reached = Scratch(kernels.marks_size(count)), np.empty(len(wanted), np.int64)
    kernels.reach_distinct()(
        *(1, flat.values.ctypes.data, flat.bounds.ctypes.data, len(wanted), wanted.ctypes.data),
        *(marks.address, reached.ctypes.data),
    )
    return tuple(np.flatnonzero(reached).tolist())
