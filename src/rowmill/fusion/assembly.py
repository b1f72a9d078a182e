"""Collecting instructions, and giving their values places in a tile."""

import bisect
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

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


class Stretches(NamedTuple):
    """As a field: for each line of a table, how many from there on name adjacent floats.

    In a tile of one sample, such lines can share a vector.
    """

    table: TermTable
    lines: int


class Assembler:
    """Rows are first only numbered. `finish` places them, and reuses those that are done with."""

    def __init__(self, geometry: Geometry) -> None:
        self._row_bytes = geometry.row_bytes
        self._starts = [ZERO_ROW, 1]  # of the runs of rows
        self._instructions: list[tuple[int, Sequence[Any]]] = []
        self._places = np.zeros(0, np.int64)
        self.held: list[Any] = []  # the memory that the finished instructions point to

    def new_rows(self, count: int, padding: int = 0) -> np.ndarray:
        """Numbers for adjacent rows, followed by `padding` that may be overwritten."""
        self._starts.append(self._starts[-1] + max(count + padding, 1))
        return np.arange(count) + self._starts[-2]

    def add(self, routine: int, fields: Sequence[Any]) -> None:
        self._instructions.append((routine, fields))

    def _runs_of(self, field: Any) -> set[int]:
        if isinstance(field, TermTable):
            return set().union(*map(self._runs_of, field.columns))
        if not isinstance(field, RowList | FirstRow):
            return set()
        runs = np.searchsorted(self._starts, field.numbers, side="right") - 1
        return set(np.flatnonzero(np.bincount(runs)).tolist())

    def _place_rows(self) -> int:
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

    def _stretches(self, field: Stretches) -> np.ndarray:
        is_last = np.arange(field.lines) == field.lines - 1
        for column in field.table.columns:
            is_last[:-1] |= np.diff(self._integers(column)) != 4
        lines, lasts = np.arange(field.lines), np.flatnonzero(is_last)
        return lasts[np.searchsorted(lasts, lines)] + 1 - lines

    def _word(self, field: Any) -> int:
        if isinstance(field, FirstRow):
            return int(self._places[field.numbers[0]])
        if isinstance(field, array):
            self.held.append(field)
            return address_of(field)
        if isinstance(field, Stretches):
            field = self._stretches(field)
        if isinstance(field, RowList | np.ndarray):
            field = TermTable([field])
        if isinstance(field, TermTable):
            table = np.array([self._integers(column) for column in field.columns], np.int64)
            self.held.append(np.ascontiguousarray(table.T, np.int32))
            return self.held[-1].ctypes.data
        return int(field)

    def finish(self) -> tuple[list[int], int]:
        """The addresses of the instructions, and the size of a tile in bytes."""
        height = self._place_rows() | 1  # so that the tiles' rows fall in different cache sets
        records = [
            array("q", [routine, *map(self._word, fields)])
            for routine, fields in self._instructions
        ]
        self.held += records
        return list(map(address_of, records)), height * self._row_bytes
