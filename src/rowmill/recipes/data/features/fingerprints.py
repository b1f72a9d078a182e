"""A 64-bit hash of each row, by which an update recognises the rows that a model has learnt.

A fingerprint depends on the values that the model reads, and not on the file's name, its format,
its compression or the order of its columns. Model folders store fingerprints, so the function must
stay as it is.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
import xxhash

from rowmill.kernels.encoding import fingerprints as kernels
from rowmill.kernels.jit import availability, launch
from rowmill.recipes.data import limits
from rowmill.recipes.data.features.columns import (
    Column,
    DistinctCells,
    HashedSpellings,
    hashed_spellings,
    selection_of,
)
from rowmill.recipes.data.features.numbering import hashes_of
from rowmill.recipes.data.names import key
from rowmill.recipes.data.reading.chunk import Chunk
from rowmill.recipes.data.reading.dataset import Dataset


class Source(NamedTuple):
    """One file or frame of the input."""

    name: str
    rows: int
    checksum: int  # the sum of its rows' fingerprints, which their order does not change
    fingerprints: np.ndarray  # of its last rows, in order; a large input does not keep them all


class _LoggedChunk(NamedTuple):
    batch: int
    part: int
    source: Source


class SourceLog:
    """Collects the fingerprints of one pass over a `Dataset`, in bounded memory."""

    def __init__(self) -> None:
        self._pieces: list[_LoggedChunk] = []
        self._oldest_kept = self._kept_rows = 0

    def add(self, chunk: Chunk, fingerprints: np.ndarray) -> None:
        source = Source("", len(chunk), int(fingerprints.sum()), fingerprints)
        self._pieces.append(_LoggedChunk(chunk.batch, chunk.part, source))
        self._kept_rows += len(chunk)
        while True:
            oldest = self._pieces[self._oldest_kept]
            if self._kept_rows - oldest.source.rows < limits.MAX_FINGERPRINTS:
                return
            emptied = oldest.source._replace(fingerprints=np.empty(0, np.uint64))
            self._pieces[self._oldest_kept] = oldest._replace(source=emptied)
            self._oldest_kept += 1
            self._kept_rows -= oldest.source.rows

    @staticmethod
    def sources(logs: Iterable["SourceLog"], dataset: Dataset) -> list[Source]:
        """Join the logs of all the ranks that shared the reading of `dataset`."""
        pieces = sorted((p for log in logs for p in log._pieces), key=lambda piece: piece.batch)
        parts = itertools.groupby(pieces, lambda piece: piece.part)
        return [joined(dataset.titles[part], [p.source for p in own]) for part, own in parts]


def source_of(name: str, fingerprints: np.ndarray) -> Source:
    return Source(name, len(fingerprints), int(fingerprints.sum()), fingerprints)


def joined(name: str, sources: Sequence[Source]) -> Source:
    return Source(
        name,
        sum(source.rows for source in sources),
        sum(source.checksum for source in sources) % (1 << 64),
        np.concatenate([source.fingerprints for source in sources]),
    )


def read_sources(
    dataset: Dataset, columns: Sequence[Column], roles: Sequence[str | None]
) -> list[Source]:
    """Make a pass for the fingerprints alone, and keep them all.

    Args:
        columns: The model's features. Those that the data lacks are passed over.
        roles: The columns of the label, the weight and the time, likewise.
    """
    present = set(map(key, dataset.names))
    columns = [column for column in columns if key(column.name) in present]
    names = [name for name in roles if name and key(name) in present]
    chunks, sources = dataset.chunks(selection_of(columns, names)), []
    for part, own in itertools.groupby(chunks, lambda chunk: chunk.part):
        hashes = [
            fingerprints_of(c, columns, names, hashed_spellings(own_tokens(columns, c), c))
            for c in own
        ]
        sources.append(source_of(dataset.titles[part], np.concatenate(hashes)))
    return sources


def own_tokens(columns: Sequence[Column], chunk: Chunk) -> list[Column]:
    """Return the columns that are not numeric, and that no side table gave the chunk."""
    return [c for c in columns if c.kind != "numeric" and c.name not in chunk.joined]


def fingerprints_of(
    chunk: Chunk,
    columns: Sequence[Column],
    roles: Sequence[str],
    spelled: Sequence[HashedSpellings],
) -> np.ndarray:
    """Hash each row, whatever its side tables say. `spelled` has the `own_tokens`."""
    terms: list[tuple[np.ndarray, np.uint64]] = []
    numeric = dict.fromkeys(column.name for column in columns if column.kind == "numeric")
    for name, numbers in zip(numeric, chunk.numbers, strict=True):
        if name not in chunk.joined:
            terms.append((numbers, _multiplier("number", name)))
    for column, own in zip(own_tokens(columns, chunk), spelled, strict=True):
        hashes = own.hashes
        if column.caseless:
            hashes = hashes_of(column.cleaned(chunk.as_written(column.name)))
        if own.values is not None:
            hashes = hashes * (2 * _number_hashes(own.values) + 1)
        if own.lengths is not None:
            running = np.append(np.uint64(0), hashes.cumsum())
            hashes = np.diff(running[np.append(0, own.lengths.cumsum())])
        terms.append((hashes, _multiplier("token", column.name)))
    for name in dict.fromkeys(roles):
        texts, _, places = DistinctCells.of(chunk, name)
        terms.append((_cell_hashes(texts).take(places), _multiplier("role", name)))
    total = _sum_of(terms, len(chunk))
    # Without this mixing, rows that swapped a column's values would keep their checksum.
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        total ^= total >> np.uint64(32)
        total *= np.uint64(multiplier)
    return total ^ (total >> np.uint64(32))


def _sum_of(terms: Sequence[tuple[np.ndarray, np.uint64]], rows: int) -> np.ndarray:
    """Add up columns of hashes or of float64 numbers, each times its multiplier."""
    total, launches = np.zeros(rows, np.uint64), []
    terms = [(np.ascontiguousarray(values), multiplier) for values, multiplier in terms]
    for values, multiplier in terms:
        assert (values.shape, values.itemsize) == ((rows,), 8)
        are_numbers = values.dtype == np.float64
        if availability.is_portable:
            total += (_number_hashes(values) if are_numbers else values) * multiplier
        else:
            arguments = values.ctypes.data, rows, int(multiplier.view(np.int64)), total.ctypes.data
            launches.append(kernels.add_hashes(are_numbers).prepare(1, *arguments))
    if launches:
        launch.run(b"".join(launches))
    return total


@functools.lru_cache(limits.MAX_COLUMNS)
def _multiplier(kind: str, name: str) -> np.uint64:
    return np.uint64(xxhash.xxh3_64_intdigest(f"{kind} {key(name)}".encode()) | 1)


def _number_hashes(numbers: np.ndarray) -> np.ndarray:
    """Every kind of NaN gets one hash, and so do both zeros."""
    bits = (np.fmax(numbers, -np.finfo(np.float64).max) + 0.0).view(np.uint64)
    return bits ^ (bits >> np.uint64(32))


def _cell_hashes(text: pl.Series) -> np.ndarray:
    """`3` and `3.0` get one hash, and so do `True` and `true`."""
    numbers = text.cast(pl.Float64, strict=False).to_numpy()
    hashes, is_word = _number_hashes(numbers), np.isnan(numbers)
    if is_word.any():
        hashes[is_word] = hashes_of(text.filter(is_word).str.to_lowercase())
    return hashes
