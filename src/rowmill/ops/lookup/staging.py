"""Keeping a private copy of a lookup's gradient, in the form that the update kernels take."""

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rowmill.kernels.jit.launch import Kernel, address_of, task_count
from rowmill.kernels.jit.memory import Scratch
from rowmill.kernels.tables import backward as kernels
from rowmill.kernels.tables.rows import RowFormat
from rowmill.ops import backend
from rowmill.ops.gradient.grouping import Staged
from rowmill.ops.gradient.rows import magnitude
from rowmill.ops.layout import StackLayout

if TYPE_CHECKING:
    from rowmill.ops.lookup.forward import Record

# A copy of the gradient that is smaller than this stays in the cache, and is the quicker way.
_CONDENSE_FROM_BYTES = 1 << 20
_CONDENSE_FROM_TABLES = 4


class Stager:
    """Stages one stack's gradients for batches of one size. `factors` weigh the ids."""

    def __init__(self, stack: StackLayout, batch: int, dtype: torch.dtype) -> None:
        self._stack, self._batch, self._item_size = stack, batch, dtype.itemsize
        self._rows = RowFormat.of(backend.DTYPE_NAMES[dtype], stack.width)
        own = len(stack.positions)
        self._size, self._lines = 4 * own * batch * stack.width, own * batch * stack.lines // 2
        self._fixed = address_of(stack.feature_records), own, stack.width, batch
        # The choice affects rounding under accumulation, so it must not depend on the threads.
        self.may_condense = (
            self._size >= _CONDENSE_FROM_BYTES
            and stack.table_count >= _CONDENSE_FROM_TABLES
            and not stack.maximum
        )

    @functools.cached_property
    def _copy(self) -> Kernel:
        return kernels.stage(self._rows)

    def copy(self, record: "Record", gradient: Tensor, factors: Tensor | None) -> Staged:
        """Keep each bag's gradient."""
        stack, copy = self._stack, Scratch(self._size)
        peak = self._copy(
            task_count(self._lines),
            *self._fixed,
            gradient.data_ptr(),
            gradient.stride(0) * self._item_size,
            record.factors,
            copy.address,
        )
        bound = backend.from_float32_bits(peak) * record.count
        return Staged(
            stack.table_records,
            record.bounds,
            record.entries,
            record.count,
            copy.address,
            bound if factors is None else bound * magnitude(factors),
            (record, copy, factors),
            0 if factors is None else factors.data_ptr(),
            record.winners[stack].address if stack.maximum else 0,
            stack.skips,
        )

    def condense(self, record: "Record", gradient: Tensor, factors: Tensor | None) -> Staged:
        """Keep partial sums by row, of which there are far fewer than bags when ids repeat."""
        stack, count, tables = self._stack, record.count, self._stack.table_count
        sums, notes = Scratch(4 * count * stack.width), Scratch(8 * count + 16 * tables)
        bounds = notes.address + 8 * count
        peak = kernels.condense(self._rows, factors is not None, stack.skips)(
            min(task_count(count * stack.lines), tables),
            *(self._fixed[0], address_of(stack.table_records), tables, stack.width, self._batch),
            *(gradient.data_ptr(), gradient.stride(0) * self._item_size),
            *(record.entries, record.bounds, record.factors),
            0 if factors is None else factors.data_ptr(),
            *(sums.address, notes.address, bounds),
        )
        bound = backend.from_float32_bits(peak) * count
        return Staged(
            stack.paired_records, bounds, notes.address, count, sums.address, bound, (sums, notes)
        )
