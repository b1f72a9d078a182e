"""Writes one process's rows to a data file: all of them, or those that have changed.

A file holds one stretch of each tensor, so the rows that tensors have gained go to a second one.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
import xxhash

from rowmill.io import disk
from rowmill.io.checkpoint import memory
from rowmill.io.checkpoint.folder import new_data_file
from rowmill.io.checkpoint.manifest import File, FileIndex, Part, Stored
from rowmill.io.checkpoint.mapping import SMALL_BYTES
from rowmill.io.checkpoint.reader import Reader, row_numbers_key
from rowmill.io.tensorfile import Spec, encode_header

_LARGEST_PAGE = 1 << 16  # Pages have 4, 16 or 64 KiB, and a file may be mapped on any machine.
_CACHE_LINE = 64
# Each file of a chain costs a reader a descriptor, and a search for every chunk of rows.
MOST_FILES = 32
MOST_FILES_OF_ALL_RANKS = 512


@dataclass(frozen=True)
class TensorPiece:
    """These are the rows from `start` on of the stored tensor `name`, as this process holds them.

    If it may be mapped beside other pieces, as a table of a stack or one rank's rows are, `origin`
    is where it begins in their common memory, in bytes. It gets the same place within a page of
    the file. A piece that is mapped alone can begin anywhere.
    """

    name: str
    spec: Spec
    tensor: torch.Tensor
    start: int = 0
    origin: int | None = None
    sharded: bool = False  # no other rank has these rows

    @property
    def rows(self) -> int:
        return Spec.of(self.tensor).rows

    def cut(self, row: int) -> tuple["TensorPiece", "TensorPiece"]:
        head, tail = self.tensor[:row], self.tensor[row:]
        return replace(self, tensor=head), replace(self, tensor=tail, start=self.start + row)

    def read(self, first: int, last: int) -> np.ndarray:
        return memory.bits(memory.rows_of(self.tensor)[first:last].cpu())


@dataclass(frozen=True)
class _PieceWrite:
    """This says what to write of a piece: every row, or `count` rows as a patch to `base`."""

    piece: TensorPiece
    base: Part | None = None
    count: int = 0
    changed: list[np.ndarray] = field(default_factory=list)  # For each chunk, one bit a row.

    @property
    def nbytes(self) -> int:
        row_bytes = self.piece.spec.row_bytes
        return self.count * (row_bytes + 8) if self.base else self.piece.rows * row_bytes


def write(
    folder: Path, pieces: Iterable[TensorPiece], previous: Reader | None = None, ranks: int = 1
) -> FileIndex:
    """Write and sync data files, and return the index of these pieces.

    With `previous`, which must have been verified, rows that it holds already are left out.
    """
    pieces = list(pieces)
    jobs = [_PieceWrite(piece) for piece in pieces if piece.tensor.numel()]
    files: dict[str, File] = {}
    groups = [jobs]
    if previous is not None:
        changes = [_changes(job.piece, previous) for job in jobs]
        patches = [job for own in changes for job in own]
        kept = {n: previous.index.files[n] for job in patches if job.base for n in job.base.files}
        total = sum(file.bytes for file in kept.values()) + sum(job.nbytes for job in patches)
        heads, tails = [own[0] for own in changes], [own[1] for own in changes if own[1:]]
        most = min(MOST_FILES, MOST_FILES_OF_ALL_RANKS // ranks)
        if tails:  # They take a file of their own.
            most -= 1
        if len(kept) < most and total <= 2 * sum(job.nbytes for job in jobs):
            groups, files = [heads, tails], kept
    parts: dict[str, list[Part]] = {piece.name: [] for piece in pieces}
    for group in groups:
        name = new_data_file()
        if any(job.nbytes for job in group):
            files[name] = _write_file(folder / name, [job for job in group if job.nbytes])
        for job in group:
            parts[job.piece.name].append(_part(job, name))
    return FileIndex(files, {p.name: Stored(p.spec, tuple(parts[p.name])) for p in pieces})


def _part(job: _PieceWrite, file: str) -> Part:
    if job.base is None:
        return Part(job.piece.start, job.piece.start + job.piece.rows, file)
    return replace(job.base, patches=(*job.base.patches, file)) if job.count else job.base


def _changes(piece: TensorPiece, previous: Reader) -> list[_PieceWrite]:
    """Plan one write, or for a tensor that has grown, one for its first part and one more."""
    stored = previous.index.tensors.get(piece.name)
    first = stored.parts[0] if stored and stored.parts else None
    if first is None or not first.stop < piece.rows == piece.spec.rows:
        return [_difference(piece, previous)]
    head, tail = piece.cut(first.stop)
    if (kept := _difference(head, previous)).base is None:
        return [_PieceWrite(piece)]
    # In a page the new rows must lie where the old ones end, if both are to be mapped.
    end = previous.offset(first.file, piece.name) + first.stop * piece.spec.row_bytes
    return [kept, _difference(replace(tail, origin=end), previous)]


def _difference(piece: TensorPiece, previous: Reader) -> _PieceWrite:
    """Compare with what the folder holds. Unlike tracking writes, that cannot miss one."""
    stored = previous.index.tensors.get(piece.name)
    parts = stored.parts if stored and _differ_only_in_rows(stored.spec, piece.spec) else ()
    bounds = piece.start, piece.start + piece.rows
    base = next((part for part in parts if (part.start, part.stop) == bounds), None)
    if base is None:
        return _PieceWrite(piece)
    count, changed = 0, []
    for first, last in memory.chunks(piece.spec, 0, piece.rows):
        old = previous.read(piece.name, piece.start + first, piece.start + last)
        differs = np.zeros(last - first, bool)
        differs[np.flatnonzero(old != piece.read(first, last)) // old[0].size] = True
        changed.append(np.packbits(differs))
        count += int(np.count_nonzero(differs))
        if count * (piece.spec.row_bytes + 8) >= piece.rows * piece.spec.row_bytes:
            return _PieceWrite(piece)
    return _PieceWrite(piece, base, count, changed)


def _differ_only_in_rows(old: Spec, new: Spec) -> bool:
    return len(old.shape) == len(new.shape) and old.with_rows(1) == new.with_rows(1)


def _write_file(path: Path, jobs: list[_PieceWrite]) -> File:
    specs: dict[str, Spec] = {}
    sources: list[Iterable[np.ndarray]] = []
    offset, alignment = 0, _CACHE_LINE
    for job in jobs:
        for key, spec, source in _tensors(job):
            origin = None if job.base else job.piece.origin
            paged = origin is not None and spec.nbytes >= SMALL_BYTES
            unit = _LARGEST_PAGE if paged else _CACHE_LINE
            if gap := ((origin or 0) - offset) % unit:
                specs[f"padding/{len(specs)}"] = Spec(torch.uint8, (gap,))
                sources.append([np.zeros(gap, np.uint8)])
            specs[key] = spec
            sources.append(source)
            offset, alignment = offset + gap + spec.nbytes, max(alignment, unit)
    digest = xxhash.xxh3_128()

    def hashed() -> Iterator[memoryview]:
        for source in ([np.frombuffer(encode_header(specs, alignment), np.uint8)], *sources):
            for data in map(memory.as_bytes, source):
                digest.update(data.data)
                yield data.data

    return File(disk.write_new(path, hashed()), digest.hexdigest())


def _tensors(job: _PieceWrite) -> Iterator[tuple[str, Spec, Iterator[np.ndarray]]]:
    """Yield each tensor that the job puts in the file, with its data in chunks.

    The chunks are copies, so the checksum fits the file even if another thread goes on training.
    """
    piece = job.piece
    ranges = list(memory.chunks(piece.spec, 0, piece.rows))
    if job.base is None:
        yield piece.name, Spec.of(piece.tensor), (piece.read(*rows).copy() for rows in ranges)
        return

    def changed() -> Iterator[tuple[int, int, np.ndarray]]:
        for (first, last), packed in zip(ranges, job.changed, strict=True):
            yield first, last, np.flatnonzero(np.unpackbits(packed)).astype(np.int64)

    numbers = (piece.start + first + rows for first, _, rows in changed())
    values = (
        np.ascontiguousarray(piece.read(first, last)[rows]) for first, last, rows in changed()
    )
    yield row_numbers_key(piece.name), Spec(torch.int64, (job.count,)), numbers
    yield piece.name, piece.spec.with_rows(job.count), values
