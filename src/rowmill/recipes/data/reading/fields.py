"""Bare delimited text, such as a log of ids and counts, read by the kernels where it lies.

Most cells of such a file are only ever hashed or taken as numbers, and never become a column.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rowmill.kernels.encoding import fields as kernels
from rowmill.kernels.jit import availability
from rowmill.kernels.jit.launch import Kernel

MOST_BYTES = (1 << 31) - 1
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

    def lines(self, column: int, rows: np.ndarray) -> bytes:
        """Return these fields of a column, each followed by a line end."""
        fields = self._listed(column, rows)
        size = int((self._bounds[fields + 1] - self._bounds[fields]).sum())
        out = np.empty(size + kernels.WORD, np.uint8)
        kernels.lines()(1, *self._location, fields.ctypes.data, len(fields), out.ctypes.data)
        return out[:size].tobytes()

    def are_codes(self, column: int, rows: np.ndarray) -> np.ndarray:
        fields, out = self._listed(column, rows), np.empty(len(rows), bool)
        kernels.are_codes()(1, *self._location, fields.ctypes.data, len(fields), out.ctypes.data)
        return out

    def _listed(self, column: int, rows: np.ndarray) -> np.ndarray:
        assert 0 <= column < self.width
        assert not len(rows) or 0 <= rows.min() <= rows.max() < self.rows
        return rows.astype(np.int64) * self.width + column


def column_of(lines: bytes) -> pl.Series:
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
        numbers: the columns that have been read as numbers.
    """

    def __init__(
        self, fields: Fields, positions: Mapping[str, int], numbers: Mapping[str, np.ndarray]
    ) -> None:
        self.fields, self.positions, self.numbers = fields, positions, numbers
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
