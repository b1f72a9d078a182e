"""Reads any range of rows from a checkpoint, with its patches applied."""

import bisect
import hashlib
import io
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import numpy as np
import torch
import xxhash

from rowmill.io.checkpoint import manifest, memory
from rowmill.io.checkpoint.manifest import Part
from rowmill.io.tensorfile import Header, Spec, read_header


def row_numbers_key(name: str) -> str:
    return f"rows/{name}"


class Reader:
    """This is one checkpoint.

    Its files stay open, so a save that replaces it does not disturb reading.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, io.FileIO] = {}
        self._headers: dict[str, Header] = {}
        data = _manifest_bytes(folder)
        while True:
            self.index, self.content = manifest.decode(data, folder / manifest.NAME)
            try:
                self._open_files()
                return
            except FileNotFoundError as error:
                before, data = data, _manifest_bytes(folder)
                if data == before:  # Otherwise a save has just replaced the checkpoint.
                    raise FileNotFoundError(f"{error.filename} is missing") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def verify(self, files: Iterable[str] | None = None, checksums: bool = True) -> None:
        """Check these files, by default all. Only verified files can be read.

        `checksums` may be left out for files whose checksums another rank has compared.
        """
        names = set(self.index.files if files is None else files) - self._headers.keys()
        headers = {name: self._verified_header(name, checksums) for name in sorted(names)}
        self._headers |= headers
        for name, stored in self.index.tensors.items():
            for part in stored.parts:
                if part.file in names:
                    self.offset(part.file, name, stored.spec.with_rows(part.stop - part.start))
                for patch in names.intersection(part.patches):
                    self._verify_patch(patch, name, part)

    def spec(self, name: str) -> Spec:
        return self.index.tensors[name].spec

    def parts(self, name: str, start: int, stop: int) -> list[Part]:
        return [p for p in self.index.tensors[name].parts if p.start < stop and start < p.stop]

    def descriptor(self, file: str) -> int:
        return self._files[file].fileno()

    def offset(self, file: str, key: str, expected: Spec | None = None) -> int:
        """Return where the tensor `key` begins in a file."""
        spec, offset = self._headers[file].tensors.get(key, (None, 0))
        if spec is None or expected not in (None, spec):
            raise ValueError(f"{self.folder / file} does not hold {key} as the manifest describes")
        return offset

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        """Return the bits of rows `start` to `stop`."""
        out = memory.empty_bits(self.spec(name), stop - start)
        self._fill(name, out, start)
        return out

    def read_into(self, name: str, tensor: torch.Tensor, start: int = 0) -> None:
        """Fill `tensor`, which may be strided, with the rows from `start` on."""
        spec, rows = self.spec(name), memory.rows_of(tensor)
        if Spec.of(tensor) != spec.with_rows(len(rows)) or not 0 <= start <= spec.rows - len(rows):
            raise ValueError(f"{name} is {spec}: it has no {Spec.of(tensor)} at row {start}")
        for first, last in memory.chunks(spec, 0, len(rows) if rows.numel() else 0):
            chunk = rows[first:last]
            if chunk.is_cpu and chunk.is_contiguous():
                self._fill(name, memory.bits(chunk), start + first)
            elif chunk.is_cpu:
                memory.bits(chunk)[:] = self.read(name, start + first, start + last)
            else:
                data = memory.as_bytes(self.read(name, start + first, start + last))
                chunk.copy_(torch.from_numpy(data).view(spec.dtype).view(chunk.shape))
        torch.autograd.graph.increment_version(tensor)

    def tensor(self, name: str) -> torch.Tensor:
        spec = self.spec(name)
        out = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
        self.read_into(name, out)
        return out

    def read_bytes(self, file: str, offset: int, out: np.ndarray) -> None:
        rest = out.data
        self._files[file].seek(offset)
        while rest:
            if not (count := self._files[file].readinto(rest)):
                raise ValueError(f"{self.folder / file} was cut short while it was being read")
            rest = rest[count:]

    def patched_rows(
        self, name: str, part: Part, start: int, stop: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the numbers and bits of patched rows from `start` to `stop`, oldest first."""
        spec = self.spec(name)
        for patch in part.patches:
            for first, last in memory.chunks(spec, *self._span(patch, name, start, stop)):
                values = memory.empty_bits(spec, last - first)
                offset = self.offset(patch, name) + first * spec.row_bytes
                self.read_bytes(patch, offset, memory.as_bytes(values))
                yield self._row_numbers(patch, name, first, last), values

    def _fill(self, name: str, out: np.ndarray, start: int) -> None:
        row_bytes = self.spec(name).row_bytes
        for part in self.parts(name, start, start + len(out)):
            first, last = max(start, part.start), min(start + len(out), part.stop)
            offset = self.offset(part.file, name) + (first - part.start) * row_bytes
            self.read_bytes(part.file, offset, memory.as_bytes(out[first - start : last - start]))
            for rows, values in self.patched_rows(name, part, first, last):
                out[rows - start] = values

    def _patch_length(self, patch: str, name: str) -> int:
        self.offset(patch, name)
        return self._headers[patch].tensors[name][0].rows

    def _row_numbers(self, patch: str, name: str, first: int, last: int) -> np.ndarray:
        numbers = np.empty(last - first, "<i8")
        offset = self.offset(patch, row_numbers_key(name)) + 8 * first
        self.read_bytes(patch, offset, memory.as_bytes(numbers))
        return numbers

    def _span(self, patch: str, name: str, start: int, stop: int) -> tuple[int, int]:
        """Return which of a patch's rows lie within `start` to `stop`. It is searched on disk."""
        file, offset = self._files[patch], self.offset(patch, row_numbers_key(name))

        def row(position: int) -> int:
            file.seek(offset + 8 * position)
            return int.from_bytes(file.read(8), "little")

        positions = range(self._patch_length(patch, name))
        first = bisect.bisect_left(positions, start, key=row)
        return first, bisect.bisect_left(positions, stop, first, key=row)

    def _open_files(self) -> None:
        try:
            for name in self.index.files:
                self._files[name] = _open_regular(self.folder / name)
        except BaseException:
            self.close()
            raise

    def _verified_header(self, name: str, checksum: bool) -> Header:
        file, listed, path = self._files[name], self.index.files[name], self.folder / name
        size = os.fstat(file.fileno()).st_size
        if size != listed.bytes:
            raise ValueError(f"{path} is damaged: it has {size} bytes, not {listed.bytes}")
        file.seek(0)
        if checksum and hashlib.file_digest(file, xxhash.xxh3_128).hexdigest() != listed.checksum:
            raise ValueError(f"{path} is damaged: its checksum does not match")
        file.seek(0)
        return read_header(file.read, str(path), size)

    def _verify_patch(self, patch: str, name: str, part: Part) -> None:
        count = self._patch_length(patch, name)
        numbers = Spec(torch.int64, (count,))
        self.offset(patch, name, self.spec(name).with_rows(count))
        self.offset(patch, row_numbers_key(name), numbers)
        before = part.start - 1
        for first, last in memory.chunks(numbers, 0, count):
            rows = self._row_numbers(patch, name, first, last)
            if rows[0] <= before or rows[-1] >= part.stop or (rows[1:] <= rows[:-1]).any():
                raise ValueError(f"{self.folder / patch} has invalid row numbers for {name}")
            before = int(rows[-1])


def _manifest_bytes(folder: Path) -> bytes:
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file; a checkpoint is a folder")
    try:
        with _open_regular(folder / manifest.NAME) as file:
            return file.readall()
    except FileNotFoundError:
        reason = f"it has no {manifest.NAME}" if folder.exists() else "there is no such folder"
        raise FileNotFoundError(f"{folder} is not a checkpoint: {reason}") from None


def _open_regular(path: Path) -> io.FileIO:
    if not stat.S_ISREG(path.lstat().st_mode):
        raise ValueError(f"{path} is a link or a special file; a checkpoint must hold its own data")
    return io.FileIO(path)
