"""Keeping a private copy of a lookup's gradient, in the form that the update kernels take."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from rowmill.kernels.jit.launch import Launch, address_of, run, task_count
from rowmill.kernels.jit.memory import Scratch
from rowmill.kernels.tables import backward as kernels
from rowmill.kernels.tables.rows import RowFormat
from rowmill.ops import backend
from rowmill.ops.gradient.grouping import StagedGradient
from rowmill.ops.gradient.rows import magnitude
from rowmill.ops.layout import StackLayout
from rowmill.ops.lookup.saved import SavedLookup

# A copy of the gradient that is smaller than this stays in the cache, and is the quicker way.
_CONDENSE_FROM_BYTES = 1 << 20
_CONDENSE_FROM_TABLES = 4


class Stager:
    """This stages one stack's gradients for batches of one size. `factors` weigh the ids."""

    def __init__(self, stack: StackLayout, batch: int, dtype: torch.dtype) -> None:
        self._stack, self._batch, self._item_size = stack, batch, dtype.itemsize
        self._rows = RowFormat.of(backend.DTYPE_NAMES[dtype], stack.width)
        own = len(stack.positions)
        self._size, self._lines = 4 * own * batch * stack.width, own * batch * stack.lines // 2
        self._fixed = {
            "features": address_of(stack.feature_records),
            "width": stack.width,
            "batch": batch,
        }
        # The choice affects rounding under accumulation, so it must not depend on the threads.
        self.may_condense = (
            self._size >= _CONDENSE_FROM_BYTES
            and stack.table_count >= _CONDENSE_FROM_TABLES
            and not stack.maximum
        )

    @functools.cached_property
    def _copy(self) -> Callable[..., Launch]:
        feature_count = len(self._stack.positions)
        return kernels.stage(self._rows).bind(feature_count=feature_count, **self._fixed)

    def copy(self, saved: SavedLookup, gradient: Tensor, factors: Tensor | None) -> StagedGradient:
        """Keep each bag's gradient."""
        stack, copy = self._stack, Scratch(self._size)
        launch = self._copy(
            task_count(self._lines),
            gradient=gradient.data_ptr(),
            gradient_stride=gradient.stride(0) * self._item_size,
            factors=saved.factors,
            staged=copy.address,
        )
        bound = backend.from_float32_bits(run(launch)) * saved.count
        return StagedGradient(
            tables=stack.table_records,
            bounds=saved.bounds,
            entries=saved.entries,
            most=saved.count,
            gradients=copy.address,
            bound=bound if factors is None else bound * magnitude(factors),
            owners=(saved, copy, factors),
            weights=0 if factors is None else factors.data_ptr(),
            winners=saved.winners[stack].address if stack.maximum else 0,
            skips=stack.skips,
        )

    def condense(
        self, saved: SavedLookup, gradient: Tensor, factors: Tensor | None
    ) -> StagedGradient:
        """Keep partial sums by row, of which there are far fewer than bags when ids repeat."""
        stack, count, tables = self._stack, saved.count, self._stack.table_count
        sums, notes = Scratch(4 * count * stack.width), Scratch(8 * count + 16 * tables)
        bounds = notes.address + 8 * count
        peak = kernels.condense(self._rows, factors is not None, stack.skips)(
            min(task_count(count * stack.lines), tables),
            tables=address_of(stack.table_records),
            table_count=tables,
            gradient=gradient.data_ptr(),
            gradient_stride=gradient.stride(0) * self._item_size,
            entries=saved.entries,
            bounds=saved.bounds,
            factors=saved.factors,
            sample_weights=0 if factors is None else factors.data_ptr(),
            sums=sums.address,
            new_entries=notes.address,
            new_bounds=bounds,
            **self._fixed,
        )
        return StagedGradient(
            tables=stack.paired_records,
            bounds=bounds,
            entries=notes.address,
            most=count,
            gradients=sums.address,
            bound=backend.from_float32_bits(peak) * count,
            owners=(sums, notes),
        )
