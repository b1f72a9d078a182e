"""Collecting instructions, and giving their values places in a tile."""

import bisect
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rowmill.kernels.dense.formulas import ADJACENT, REPEATED, SCATTERED
from rowmill.kernels.dense.tiles import ZERO_ROW, Geometry
from rowmill.kernels.jit.launch import address_of


class RowList(NamedTuple):
    """As a field of an instruction: a table of rows, by the numbers that `new_rows` gave."""

    numbers: np.ndarray


class FirstRow(NamedTuple):
    """As a field: the place of the first of some rows."""

    numbers: np.ndarray


class TermTable(NamedTuple):
    """As a field: a table with these columns, each a `RowList` or plain integers."""

    columns: Sequence[RowList | np.ndarray]


class VectorTable(NamedTuple):
    """As a field: a table for a tile of one sample, whose lines are taken a vector at a time."""

    columns: Sequence[RowList | np.ndarray]


Field = int | array | np.ndarray | RowList | FirstRow | TermTable | VectorTable


class Assembler:
    """Rows are first only numbered. `finish` places them, and reuses those that are done with."""

    def __init__(self, geometry: Geometry) -> None:
        self._row_bytes, self._lanes = geometry.row_bytes, geometry.lanes
        self._starts = [ZERO_ROW, 1]  # of the runs of rows
        self._instructions: list[tuple[int, Sequence[Field]]] = []
        self._runs = self._places = np.zeros(0, np.int64)  # of each row
        self._held: list[array | np.ndarray] = []  # the memory that the instructions point to

    def new_rows(self, count: int, padding: int = 0) -> np.ndarray:
        """Numbers for a run of adjacent rows, followed by `padding` that may be overwritten."""
        self._starts.append(self._starts[-1] + max(count + padding, 1))
        return np.arange(count) + self._starts[-2]

    def stride_of(self, lines: np.ndarray) -> int | None:
        """The distance in rows between neighbours in each of these lines, if it is always one."""
        steps = np.diff(lines, axis=1)
        ends = np.searchsorted(self._starts, lines[:, [0, -1]], side="right")
        stride = int(steps[0, 0]) if steps.size else 1
        return stride if (steps == stride).all() and (ends[:, 0] == ends[:, 1]).all() else None

    def add(self, routine: int, fields: Sequence[Field]) -> None:
        self._instructions.append((routine, fields))

    def _runs_of(self, field: Field) -> set[int]:
        if isinstance(field, TermTable | VectorTable):
            return set().union(*map(self._runs_of, field.columns))
        if not isinstance(field, RowList | FirstRow) or not len(field.numbers):
            return set()
        runs = self._runs[field.numbers]
        if runs.min() == runs.max():
            return {int(runs[0])}
        return set(np.flatnonzero(np.bincount(runs)).tolist())

    def _place_rows(self) -> int:
        self._runs = np.arange(len(self._starts) - 1).repeat(np.diff(self._starts))
        used = [set().union(*map(self._runs_of, fields)) - {0} for _, fields in self._instructions]
        last_use = {run: step for step, runs in enumerate(used) for run in runs}
        self._places = np.zeros(self._starts[-1], np.int64)
        taken: dict[int, tuple[int, int]] = {}
        spans, height = [(ZERO_ROW, 1)], 1
        for step, runs in enumerate(used):
            for run in sorted(runs - taken.keys()):
                first, end = self._starts[run : run + 2]
                gaps = zip(spans, [*spans[1:], (1 << 62, 0)], strict=True)
                begin = next(low[1] for low, high in gaps if high[0] - low[1] >= end - first)
                taken[run] = (begin, begin + end - first)
                bisect.insort(spans, taken[run])
                self._places[first:end] = np.arange(*taken[run]) * self._row_bytes
                height = max(height, taken[run][1])
            for run in runs:
                if last_use[run] == step:
                    spans.remove(taken[run])
        return height

    def _integers(self, column: RowList | np.ndarray) -> np.ndarray:
        return self._places[column.numbers] if isinstance(column, RowList) else column

    def _vector_table(self, table: np.ndarray) -> np.ndarray:
        """One entry for each vector of lines, followed by the lists of the scattered ones."""
        vectors = table.reshape(-1, self._lanes, table.shape[1]).swapaxes(1, 2)
        steps = np.diff(vectors)
        is_adjacent, is_repeated = (steps == 4).all(2), (steps == 0).all(2)
        entries = vectors[:, :, 0] + np.where(is_adjacent, ADJACENT, REPEATED)
        is_scattered = ~(is_adjacent | is_repeated)
        lists = entries.size + np.arange(is_scattered.sum()) * self._lanes
        entries[is_scattered] = 4 * lists + SCATTERED
        return np.concatenate([entries.reshape(-1), vectors[is_scattered].reshape(-1)])

    def _word(self, field: Field) -> int:
        if isinstance(field, FirstRow):
            return int(self._places[field.numbers[0]])
        if isinstance(field, array):
            self._held.append(field)
            return address_of(field)
        if isinstance(field, RowList | np.ndarray):
            field = TermTable([field])
        if not isinstance(field, TermTable | VectorTable):
            return int(field)
        if not field.columns:
            return 0
        table = np.stack([self._integers(column) for column in field.columns], 1)
        if isinstance(field, VectorTable):
            table = self._vector_table(table)
        self._held.append(table := np.ascontiguousarray(table, np.int32))
        return table.ctypes.data

    def finish(self) -> tuple[list[int], int]:
        """The addresses of the instructions, and the size of a tile in bytes."""
        height = self._place_rows() | 1  # so that the tiles' rows fall in different cache sets
        if height * self._row_bytes >= 1 << 31:
            raise MemoryError("a fused model needs over 2 GiB for a few samples; leave it unfused")
        records = [
            array("q", [routine, *map(self._word, fields)])
            for routine, fields in self._instructions
        ]
        self._held += records
        return list(map(address_of, records)), height * self._row_bytes
