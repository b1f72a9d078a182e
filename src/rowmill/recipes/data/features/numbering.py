"""Dense numbers for values, through a hash table that is probed for a whole column at once.

A value stands in the table as its 64-bit hash. Stored fingerprints are made from the same hashes,
so their function must stay as it is.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from rowmill.kernels.encoding import numbering as kernels
from rowmill.kernels.jit import availability, memory
from rowmill.kernels.jit.code import LINE
from rowmill.kernels.keys.index import MAX_ROWS, bucket_count
from rowmill.recipes.data.reading.fields import Fields

_PIECE_BYTES = 64 << 20
_FEW = 200  # tokens, which Python joins sooner than Polars is called


def hashes_of(tokens: pl.Series) -> np.ndarray:
    """Return what `Fields.hashes` gives for these texts."""
    if not len(tokens):
        return np.empty(0, np.uint64)
    tokens = tokens.fill_null("") if tokens.has_nulls() else tokens
    if len(tokens) <= _FEW:
        texts = [token.encode() for token in tokens.to_list()]
        bounds = np.cumsum([-1, *(len(text) + 1 for text in texts)])
        if bounds[-1] <= _PIECE_BYTES:
            return Fields(b"\n".join(texts), bounds.astype(np.int32), 1).hashes([0])[0]
    bounds = np.append(0, tokens.str.len_bytes().to_numpy() + 1).cumsum(dtype=np.int64) - 1
    if bounds[-1] > _PIECE_BYTES and (half := len(tokens) // 2):
        return np.concatenate([hashes_of(tokens[:half]), hashes_of(tokens[half:])])
    text = tokens.str.join("\n").cast(pl.Binary).item()
    return Fields(text, bounds.astype(np.int32), 1).hashes([0])[0]


def hashes_of_each(columns: Sequence[pl.Series]) -> list[np.ndarray]:
    """Hash several columns in one call, which is much quicker than a call for each."""
    if not columns:
        return []
    return np.split(
        hashes_of(pl.concat(columns)), np.cumsum([len(c) for c in columns[:-1]], dtype=int)
    )


def counted(numbers: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Add a `Numbering`'s numbers to the int64 `counts`, and return them in the narrowest type."""
    assert (counts.dtype, numbers.dtype) == (np.int64, np.int32)
    narrow = np.min_scalar_type(len(counts))
    if availability.is_portable:
        np.add.at(counts, numbers, 1)
        return numbers.astype(narrow)
    result = np.empty(len(numbers) + 3, narrow)
    given, totals, out = map(memory.array_address, (numbers, counts, result))
    if kernels.count_numbers()(1, given, len(numbers), totals, len(counts), out, narrow.itemsize):
        raise IndexError("a number has no count")
    return result[: len(numbers)]


class Numbering:
    """Gives each distinct hash the next number, from 0. Any number of threads may `find`."""

    def __init__(self) -> None:
        self._portable: dict[int, int] | None = {} if availability.is_portable else None
        self._count = self._room = 0
        self._keys = [np.empty(0, np.uint64)]
        self._buckets = memory.zeros(bucket_count(0) * LINE)

    def __len__(self) -> int:
        return self._count

    @property
    def location(self) -> tuple[int, int]:
        """The `buckets` and `room` by which kernels know the table, until it is added to."""
        return self._buckets.ctypes.data, self._room

    def hashes(self) -> np.ndarray:
        """Return the hash that has each number."""
        return np.concatenate(self._keys)

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """Return each hash's number as int32, or -1."""
        hashes = np.ascontiguousarray(hashes, np.uint64)
        if self._portable is not None:
            return np.array([self._portable.get(key, -1) for key in hashes.tolist()], np.int32)
        out = np.empty(len(hashes), np.int32)
        kernels.find()(1, *self._arguments(hashes, out))
        return out

    def enter(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each hash's number, and where each of the new ones first stands."""
        hashes, known = np.ascontiguousarray(hashes, np.uint64), self._count
        if known + len(hashes) > MAX_ROWS // 2:
            raise ValueError(f"a column has more than {MAX_ROWS // 2:,} different values")
        if self._portable is None and known + len(hashes) > self._room:
            self._room = 2 * known + len(hashes)
            self._buckets = memory.zeros(bucket_count(self._room) * LINE)
            self._keys = [self.hashes()]
            self._enter(self._keys[0], 0)
        out, firsts = self._enter(hashes, known)
        self._keys.append(hashes[firsts])
        self._count += len(firsts)
        return out, firsts

    def _enter(self, hashes: np.ndarray, known: int) -> tuple[np.ndarray, np.ndarray]:
        if (table := self._portable) is not None:
            out = np.array([table.setdefault(key, len(table)) for key in hashes.tolist()], np.int32)
            numbers, firsts = np.unique(out, return_index=True)
            return out, firsts[numbers >= known]
        out, firsts = np.empty(len(hashes), np.int32), np.empty(len(hashes), np.int64)
        new = kernels.enter()(1, *self._arguments(hashes, out), known, firsts.ctypes.data)
        return out, firsts[:new]

    def _arguments(self, hashes: np.ndarray, out: np.ndarray) -> tuple[int, ...]:
        return *self.location, hashes.ctypes.data, len(hashes), out.ctypes.data
