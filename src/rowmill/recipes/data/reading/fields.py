"""Bare delimited text, such as a log of ids and counts, read by the kernels where it lies.

Most cells of such a file are only ever hashed or taken as numbers, and never become a column.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rowmill.kernels.encoding import fields as kernels
from rowmill.kernels.jit import availability
from rowmill.kernels.jit.launch import Kernel

MOST_BYTES = (1 << 31) - 1
KERNELS_FROM_BYTES = 1 << 20  # A smaller text does not repay loading them.
_USUAL_LINE = 32  # bytes. A kernel is run again where this guess has left it too little room.
_FEW_BYTES = 1 << 14  # which Python splits sooner than Polars is called


class Fields:
    """A text's fields, `width` in a row. Field i lies between `bounds[i]` and `bounds[i + 1]`."""

    def __init__(self, text: bytes, bounds: np.ndarray, width: int) -> None:
        assert bounds.dtype == np.int32
        assert bounds[-1] <= len(text) <= MOST_BYTES
        self._bytes = np.frombuffer(text.ljust(kernels.WORD), np.uint8)
        self._bounds, self.width, self.rows = bounds, width, (len(bounds) - 1) // width
        self._location = self._bytes.ctypes.data, len(self._bytes), bounds.ctypes.data

    @classmethod
    def of_lines(cls, text: bytes, ends: np.ndarray, separator: str, width: int) -> "Fields | None":
        """Return None unless each line, which stops at one of `ends`, has `width` bare fields."""
        count = len(ends) * width
        if len(text) > MOST_BYTES or count > len(text):
            return None
        start = np.frombuffer(text, np.uint8).ctypes.data
        bounds = np.empty(count + kernels.SPARE_BOUNDS, np.int32)
        if kernels.split()(1, start, len(text), ord(separator), count, bounds.ctypes.data):
            return None
        bounds = bounds[: count + 1]
        return cls(text, bounds, width) if (bounds[width::width] == ends).all() else None

    def hashes(self, columns: Sequence[int]) -> np.ndarray:
        """Return the fields' hashes as [columns, rows]. The portable path gives the same."""
        if availability.is_portable:
            fields = np.add.outer(np.array(columns, int), np.arange(self.rows) * self.width)
            return self._portable_hashes(fields.ravel()).reshape(fields.shape)
        self._read(kernels.hashes(), columns, out := np.empty((len(columns), self.rows), np.uint64))
        return out

    def _portable_hashes(self, fields: np.ndarray) -> np.ndarray:
        padded = np.append(self._bytes, np.zeros(kernels.WORD, np.uint8))
        words = np.ndarray(len(self._bytes), "<u8", padded, strides=(1,))  # one from each byte on
        starts, ends = self._bounds[fields] + 1, self._bounds[fields + 1]
        first, second, third = np.array(kernels.MIXERS, np.uint64)
        states, left = (ends - starts + 1).astype(np.uint64) * first, np.arange(len(fields))
        while len(left := left[starts[left] < ends[left]]):
            beyond = 8 * np.maximum(starts[left] + kernels.WORD - ends[left], 0).astype(np.uint64)
            mixed = (states[left] ^ (words[starts[left]] << beyond)) * second
            mixed = (mixed ^ (mixed >> 32)) * third
            states[left] = mixed ^ (mixed >> 29)
            starts[left] += kernels.WORD
        return states

    def numbers(self, columns: Sequence[int]) -> np.ndarray | None:
        """Return [columns, rows], with NaN for empty fields, if all others are like -12.5."""
        out = np.empty((len(columns), self.rows))
        return None if self._read(kernels.numbers(), columns, out) else out

    def _read(self, kernel: Kernel, columns: Sequence[int], out: np.ndarray) -> int:
        listed = np.arange(self.width, dtype=np.int64)[list(columns)]
        shape = self.width, self.rows, listed.ctypes.data, len(listed)
        return kernel(1, *self._location, *shape, out.ctypes.data)

    def is_empty(self, column: int) -> bool:
        before, ends = (self._bounds[column + side :: self.width][: self.rows] for side in (0, 1))
        return ends[0] - before[0] == 1 and bool((ends - before == 1).all())

    def has_empty_row(self, columns: Iterable[int]) -> bool:
        """Return whether some row has nothing in any of these columns."""
        starts = np.arange(0, self.rows * self.width, self.width)
        for column in columns:
            sizes = self._bounds[starts + (column + 1)] - self._bounds[starts + column]
            if not len(starts := starts[sizes == 1]):
                return False
        return True

    def lines(self, column: int, rows: np.ndarray) -> bytes:
        """Return these fields of a column, each followed by a line end."""
        size = _USUAL_LINE * len(rows)
        while True:
            room, out = size, np.empty(size + kernels.WORD, np.uint8)
            if (size := self._read_some(kernels.lines(), column, rows, out, room)) <= room:
                return out[:size].tobytes()

    def are_codes(self, column: int, rows: np.ndarray) -> np.ndarray:
        self._read_some(kernels.are_codes(), column, rows, out := np.empty(len(rows), bool))
        return out

    def _read_some(
        self, kernel: Kernel, column: int, rows: np.ndarray, out: np.ndarray, *more: int
    ) -> int:
        rows = np.ascontiguousarray(rows, np.int64)
        assert 0 <= column < self.width
        assert not len(rows) or rows.view(np.uint64).max() < self.rows
        listed = *self._location, self.width, column, rows.ctypes.data, len(rows)
        return kernel(1, *listed, out.ctypes.data, *more)


def suits_kernels(text: bytes) -> bool:
    return len(text) >= max(KERNELS_FROM_BYTES, 1) and not availability.is_portable


def line_ends(text: bytes) -> np.ndarray:
    """Return where each line feed stands."""
    data = np.frombuffer(text, np.uint8)
    if not suits_kernels(text):
        return np.flatnonzero(data == ord("\n"))
    count = len(text) // _USUAL_LINE + 1
    while True:
        ends = np.empty(count, np.int64)
        count = kernels.line_ends()(1, data.ctypes.data, len(data), ends.ctypes.data, count)
        if count <= len(ends):
            return ends[:count]


def column_of(lines: bytes | bytearray) -> pl.Series:
    """Return what `Fields.lines` gave as a column of text."""
    if len(lines) <= _FEW_BYTES:
        return pl.Series(lines.decode().split("\n")[:-1], dtype=pl.String)
    return pl.Series([lines.decode()]).str.split("\n").explode(empty_as_null=False)[:-1]


@dataclass(frozen=True)
class FieldColumn:
    """This stands in for a column of text where only some of its cells are needed."""

    fields: Fields
    position: int

    def lines(self, rows: np.ndarray) -> bytes:
        return self.fields.lines(self.position, rows)

    def gather(self, rows: np.ndarray) -> pl.Series:
        return column_of(self.lines(rows))

    def are_codes(self, rows: np.ndarray) -> np.ndarray:
        """Return which cells are *codes*, such as `68fd1e64` or `user_17`.

        A code has at least six ASCII letters, digits and underscores, and is no number with a
        leading zero. No rule for values gives it another spelling.
        """
        return self.fields.are_codes(self.position, rows)


class FieldCells(Mapping[str, pl.Series]):
    """A chunk's cells, of which a column is made when it is first asked for.

    Args:
        positions: each name's column among the fields.
        numeric: the names that have been read as numbers.
        numbers: a row of values for each of those.
    """

    def __init__(
        self,
        fields: Fields,
        positions: Mapping[str, int],
        numeric: Sequence[str],
        numbers: np.ndarray,
    ) -> None:
        self.fields, self.positions, self.number_matrix = fields, positions, numbers
        self.numbers = dict(zip(numeric, numbers, strict=True))
        self._made: dict[str, pl.Series] = {}

    def __getitem__(self, name: str) -> pl.Series:
        if name not in self._made:
            if name in self.numbers:
                self._made[name] = pl.Series(name, self.numbers[name], nan_to_null=True)
            else:
                column = FieldColumn(self.fields, self.positions[name])
                self._made[name] = column.gather(np.arange(self.fields.rows)).alias(name)
        return self._made[name]

    def __contains__(self, name: object) -> bool:
        return name in self.positions

    def __iter__(self) -> Iterator[str]:
        return iter(self.positions)

    def __len__(self) -> int:
        return len(self.positions)
