"""Gradients on the compiled path: staged by a backward pass, then grouped by row."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.kernels.jit.launch import address_of, task_count
from rowmill.kernels.jit.memory import Scratch
from rowmill.kernels.tables import backward, merge, segments, sort
from rowmill.kernels.tables.rows import MAX_UNROLLED, RowFormat
from rowmill.ops import backend
from rowmill.ops.layout import renumber_bounds, table_record

_TABLE_FIELDS = len(sort.TableRecord._fields)
_ONE = backend.float64_bits(1.0)
_DIRECT = segments.Sources(linked=False, masked=False)


class StagedGradient(NamedTuple):
    """This is the gradient of one lookup in one stack, as addresses that `owners` keep alive."""

    tables: array
    bounds: int
    entries: int
    most: int  # at least the number of entries
    gradients: int
    bound: float  # on any row's summed gradient; not finite if a value is not
    owners: object
    weights: int = 0
    winners: int = 0
    skips: bool = False  # some entries get no gradient

    @property
    def table_count(self) -> int:
        return len(self.tables) // _TABLE_FIELDS


def peak(values: Tensor) -> float:
    """Return the largest magnitude in a contiguous tensor; NaN if it holds one."""
    kernel, count = backward.peak(backend.DTYPE_NAMES[values.dtype]), values.numel()
    return backend.from_float32_bits(kernel(task_count(count // 16), values.data_ptr(), count))


def _one_table(rows: int) -> array:
    return array("q", table_record(0, 1, 0, rows))


def stage_rows(rows: Tensor, values: Tensor, table_rows: int) -> StagedGradient:
    """Stage a gradient that is given as checked row numbers and their values."""
    entries = (rows << 32) | torch.arange(len(rows))
    values = values.float().contiguous()
    bounds = array("q", (0, len(rows)))
    return StagedGradient(
        tables=_one_table(table_rows),
        bounds=address_of(bounds),
        entries=entries.data_ptr(),
        most=len(rows),
        gradients=values.data_ptr(),
        bound=peak(values) * len(rows),
        owners=(entries, values, bounds),
    )


class SortedGradient:
    """These are the entries of some staged gradients, sorted by row."""

    def __init__(
        self, parts: Sequence[tuple[StagedGradient, float]], shape: tuple[int, int]
    ) -> None:
        self.shape = shape
        self._owners: list[object] = [parts]
        (part, factor), most = parts[0], parts[0][0].most
        if len(parts) == 1 and factor == 1 and not (part.skips or part.weights or part.winners):
            self.sources, self._gradients = _DIRECT, part.gradients
            tables, bounds, entries = part.tables, part.bounds, part.entries
        else:
            most = sum(part.most for part, _ in parts)
            tables, merged_bounds, merged = self._merge(parts, most)
            bounds, entries = address_of(merged_bounds), merged.address
            self._owners.append(merged_bounds)
        self._tables, self._bounds = tables, bounds  # they say how many entries each table has
        self._entries, self.count = sort.sort(tables, bounds, entries, most)
        self.lines = self.count * (1 + shape[1] // 16)

    def _merge(
        self, parts: Sequence[tuple[StagedGradient, float]], most: int
    ) -> tuple[array, array, Scratch]:
        first = parts[0][0].tables
        if all(part.tables == first for part, _ in parts):
            tables, groups = renumber_bounds(first, step=1), parts[0][0].table_count
        else:
            tables, groups = _one_table(self.shape[0]), 1
        records = array("q")
        for part, factor in parts:
            record = merge.PartRecord(
                tables=address_of(part.tables),
                table_count=part.table_count,
                bounds=part.bounds,
                entries=part.entries,
                staged=part.gradients,
                weights=part.weights,
                winners=part.winners,
                factor=backend.float64_bits(factor),
            )
            records.extend(record)
        masked = any(part.winners for part, _ in parts)
        entries, links = Scratch(8 * most), Scratch(merge.Link.size(masked) * most)
        bounds = array("q", bytes(8 * (groups + 1)))
        merge.merge(masked)(
            1,
            parts=address_of(records),
            part_count=len(parts),
            groups=groups,
            width=self.shape[1],
            out=entries.address,
            out_bounds=address_of(bounds),
            links=links.address,
        )
        self.sources, self._gradients = segments.Sources(True, masked), links.address
        self._owners.append(links)
        return tables, bounds, entries

    def arguments(self, tasks: int, scale: float, table_count: int = 1) -> tuple[int, ...]:
        """Return the fields of `SortedEntries`, which hold for as long as this object lives."""
        width, spill = self.shape[1], 0
        if width > MAX_UNROLLED:
            self._owners.append(memory := Scratch(4 * tasks * width))
            spill = memory.address
        bits = _ONE if scale == 1 else backend.float64_bits(scale)
        tables = address_of(self._tables), table_count, self._bounds
        return self._entries.address, self.count, self._gradients, bits, width, spill, *tables

    def _write_sums(
        self, scale: float, tasks: int, values: Tensor, counts: int = 0, row_numbers: int = 0
    ) -> None:
        rows = RowFormat.of(backend.DTYPE_NAMES[values.dtype], self.shape[1])
        segments.write_sums(rows, self.sources, counts != 0)(
            tasks,
            *self.arguments(tasks, scale),
            values=values.data_ptr(),
            counts=counts,
            row_numbers=row_numbers,
        )

    def coalesce(self, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        tasks = task_count(self.lines)
        counts = array("q", bytes(8 * tasks))
        segments.count_rows()(tasks, self._entries.address, self.count, address_of(counts))
        rows = torch.empty(sum(counts), dtype=torch.int64, device="cpu")
        values = torch.empty(len(rows), self.shape[1], dtype=dtype, device="cpu")
        backend.use_huge_pages(values, populated=False)
        self._write_sums(scale, tasks, values, address_of(counts), rows.data_ptr())
        return rows, values

    def dense(self, scale: float, dtype: torch.dtype) -> Tensor:
        values = torch.empty(self.shape, dtype=dtype, device="cpu")
        backend.use_huge_pages(values, populated=False)
        self._write_sums(scale, task_count(self.lines), values.zero_())
        return values

    def norms(self, scale: float, table_count: int = 1) -> list[float]:
        """Return the 2-norm of the whole, or of each table if the parts agree on their tables."""
        # The sum's rounding follows the tasks, so their number must not follow the threads.
        tasks = min(1 + self.lines // 8000, 256)
        totals = np.zeros((tasks, table_count))
        kernel = segments.sum_squares(RowFormat.of("float32", self.shape[1]), self.sources)
        kernel(tasks, *self.arguments(tasks, scale, table_count), totals=totals.ctypes.data)
        return np.sqrt(totals.sum(0)).tolist()
