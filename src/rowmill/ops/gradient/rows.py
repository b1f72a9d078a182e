"""A table's gradient, as the lookups that make it up. Nothing is summed until it is needed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.kernels.jit.launch import address_of, task_count
from rowmill.kernels.keys.rows import find_admitted_since
from rowmill.kernels.tables.lookup import MAX_ENTRIES, MAX_ROWS
from rowmill.ops import backend
from rowmill.ops.gradient.grouping import SortedGradient, StagedGradient, peak, stage_rows
from rowmill.ops.state.admissions import Admissions

_SURELY_FINITE = 1e37


class RowValues(NamedTuple):
    """These are row numbers, which may repeat, and a float32 or float64 gradient for each."""

    numbers: Tensor
    values: Tensor


class TableSpec(NamedTuple):
    shape: tuple[int, int]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, weight: Tensor) -> "TableSpec":
        return cls((weight.shape[0], weight.shape[1]), weight.dtype, weight.device)


class KeyVersion(NamedTuple):
    """This dates the gradient of a table with raw keys, which is for the keys of that time."""

    admissions: Admissions
    clock: int

    @classmethod
    def now(cls, admissions: Admissions | None) -> "KeyVersion | None":
        return None if admissions is None else cls(admissions, admissions.clock)


class RowGradient:
    """`scale * sum(factor * part)`. It never changes; operations give new ones that share parts."""

    __slots__ = ("_grouped", "key_version", "parts", "scale", "table")

    def __init__(
        self,
        table: TableSpec,
        parts: tuple[tuple[StagedGradient | RowValues, float], ...] = (),
        scale: float = 1.0,
        key_version: KeyVersion | None = None,
    ) -> None:
        self.table, self.parts, self.scale, self.key_version = table, parts, scale, key_version
        self._grouped: SortedGradient | None = None

    @classmethod
    def of_rows(
        cls,
        table: TableSpec,
        numbers: Tensor,
        values: Tensor,
        key_version: KeyVersion | None = None,
    ) -> "RowGradient":
        """Take over `numbers` and `values`, which nobody may change afterwards."""
        if len(numbers) == 0:
            return cls(table)
        part = RowValues(numbers, values.to(backend.compute_dtype(table.dtype)))
        return cls(table, ((part, 1.0),), 1.0, key_version)

    @classmethod
    def of_sparse(cls, table: TableSpec, sparse: Tensor) -> "RowGradient":
        """Return the gradient in a COO tensor, whose memory it shares."""
        if sparse.layout is not torch.sparse_coo or sparse.sparse_dim() != 1:
            sparse = sparse.to_dense().to_sparse(1)
        numbers, values = sparse._indices()[0], sparse._values().detach()
        if len(numbers) and (bad := (numbers < 0) | (numbers >= table.shape[0])).any():
            raise IndexError(
                f"a sparse gradient names row {int(numbers[bad][0])} of a table "
                f"that has {table.shape[0]} rows"
            )
        return cls.of_rows(table, numbers, values.reshape(len(numbers), table.shape[1]))

    def times(self, factor: float) -> "RowGradient":
        result = RowGradient(self.table, self.parts, self.scale * factor, self.key_version)
        result._grouped = self._grouped
        return result

    def plus(self, other: "RowGradient") -> "RowGradient":
        parts = [(part, f * term.scale) for term in (self, other) for part, f in term.parts]
        return RowGradient(self.table, tuple(parts), 1.0, self.key_version or other.key_version)

    def for_current_keys(self) -> "RowGradient":
        """Return a gradient without the rows that have gone to other keys since this gradient was
        made.
        """
        if (
            key_version := self.key_version
        ) is None or key_version.clock == key_version.admissions.clock:
            return self
        admitted, now = key_version.admissions.admitted, KeyVersion.now(key_version.admissions)
        if not any(_names_later_rows(part, admitted, key_version.clock) for part, _ in self.parts):
            result = RowGradient(self.table, self.parts, self.scale, now)
            result._grouped = self._grouped
            return result
        numbers, values = self.coalesce()
        kept = torch.from_numpy(admitted[numbers.numpy(force=True)] <= key_version.clock)
        return RowGradient.of_rows(self.table, numbers[kept], values[kept], now)

    def grouped(self) -> SortedGradient | None:
        """Return the entries sorted by row, or None if the kernels cannot take this gradient."""
        parts, shape = self.parts, self.table.shape
        if self._grouped is not None or not parts:
            return self._grouped
        if len(parts) == 1 and type(parts[0][0]) is StagedGradient:
            self._grouped = SortedGradient(parts, shape)  # type: ignore[arg-type]
        elif self._suits_kernels():
            staged = [
                (part if isinstance(part, StagedGradient) else stage_rows(*part, shape[0]), factor)
                for part, factor in parts
            ]
            self._grouped = SortedGradient(staged, shape)
        return self._grouped

    def _suits_kernels(self) -> bool:
        count = 0
        for part, _ in self.parts:
            if isinstance(part, RowValues) and not (
                backend.kernels_allowed() and backend.in_memory(part.values)
            ):
                return False
            count += len(part.numbers) if isinstance(part, RowValues) else part.most
        small = count <= MAX_ENTRIES and self.table.shape[0] <= MAX_ROWS
        return small and self.table.dtype in backend.DTYPE_NAMES

    def coalesce(self, dtype: torch.dtype | None = None) -> RowValues:
        """Return the touched rows in order, and their summed gradients in new memory."""
        shape, own_dtype, device = self.table
        dtype = dtype or backend.compute_dtype(own_dtype)
        if (grouped := self.grouped()) is not None:
            return RowValues(*grouped.coalesce(self.scale, dtype))
        numbers = [torch.empty(0, dtype=torch.int64, device=device)]
        values = [torch.empty(0, shape[1], dtype=backend.compute_dtype(own_dtype), device=device)]
        for part, factor in self.parts:
            if isinstance(part, StagedGradient):
                part = RowGradient(self.table, ((part, 1.0),)).coalesce()
            numbers.append(part.numbers)
            values.append(part.values * factor)
        distinct, inverse = torch.cat(numbers).unique(return_inverse=True)
        sums = values[0].new_zeros(len(distinct), shape[1])
        return RowValues(
            distinct, sums.index_add_(0, inverse, torch.cat(values)).mul_(self.scale).to(dtype)
        )

    def to_sparse(self) -> Tensor:
        numbers, values = self.coalesce(self.table.dtype)
        return torch.sparse_coo_tensor(
            numbers[None], values, self.table.shape, is_coalesced=True, check_invariants=False
        )

    def to_dense(self) -> Tensor:
        if (grouped := self.grouped()) is not None:
            return grouped.dense(self.scale, self.table.dtype)
        numbers, values = self.coalesce(self.table.dtype)
        return values.new_zeros(self.table.shape).index_copy_(0, numbers, values)

    def norm(self, order: float) -> Tensor:
        """Return a norm of positive order, which the untouched rows do not enter."""
        if order == 2 and (grouped := self.grouped()) is not None:
            (norm,) = grouped.norms(self.scale)
            return torch.scalar_tensor(norm, dtype=torch.float32, device="cpu")
        values = self.coalesce().values
        return torch.linalg.vector_norm(values, order) if len(values) else values.new_zeros(())

    def is_surely_finite(self) -> bool:
        """Return whether the parts' magnitudes alone show that every sum is finite."""
        bound = 0.0
        for part, factor in self.parts:
            size = (
                part.bound
                if isinstance(part, StagedGradient)
                else magnitude(part.values) * len(part[0])
            )
            bound += size * abs(factor)
        return bound * (1 + abs(self.scale)) < _SURELY_FINITE

    def first_nonfinite(self) -> tuple[int, int, float] | None:
        """Return the row, column and value of the first sum that is not finite."""
        if self.is_surely_finite():
            return None
        numbers, values = self.coalesce()
        found = first_nonfinite(values, values.shape)
        return None if found is None else (int(numbers[found[0]]), *found[1:])


def _names_later_rows(part: StagedGradient | RowValues, admitted: np.ndarray, clock: int) -> bool:
    if isinstance(part, RowValues):
        return bool((admitted[part.numbers.numpy(force=True)] > clock).any())
    found = find_admitted_since()(
        min(task_count(part.most), part.table_count),
        tables=address_of(part.tables),
        table_count=part.table_count,
        bounds=part.bounds,
        entries=part.entries,
        admitted=admitted.ctypes.data,
        clock=clock,
    )
    return found != 0


def magnitude(values: Tensor) -> float:
    """Return the largest magnitude in a tensor; NaN if it holds one."""
    if backend.suits_kernels(values) and values.is_contiguous():
        return peak(values)
    return float(values.abs().max()) if values.numel() else 0.0


def first_nonfinite(values: Tensor, shape: Sequence[int]) -> tuple[int, int, float] | None:
    """Return the row, column and value of the first NaN or infinity, in rows of this shape."""
    if magnitude(values) < float("inf"):
        return None
    rows = values.reshape(shape)
    row, column = (~rows.isfinite()).nonzero()[0].tolist()
    return row, column, float(rows[row, column])
