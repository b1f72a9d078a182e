"""Builds a tensor out of the pages of a checkpoint's files.

A stack's tables may lie in several files, and the kernels need one block of memory. So a block of
addresses is reserved, and each stretch of a file is mapped at its place in it. The mappings are
private: processes share every page that they only read, and no write reaches a file.
"""

import ctypes
import mmap
import os
import sys
import warnings
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from rowmill.io.checkpoint import memory
from rowmill.io.checkpoint.reader import Reader
from rowmill.io.tensorfile import Spec

# A part below this size is not worth padding to a page boundary, nor a warning if it is copied.
SMALL_BYTES = 1 << 16
_MAP_FIXED = 0x10
# Without MAP_NORESERVE, Linux refuses a writable private mapping that is larger than memory.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


class StoredRows(NamedTuple):
    """These are rows `start` to `stop` of the stored tensor `name`."""

    name: str
    start: int
    stop: int


class _FileSpan(NamedTuple):
    """These are `size` bytes from `offset` in `file`, which belong at `place` in the tensor."""

    place: int
    size: int
    file: str
    offset: int


def mapped(reader: Reader, spec: Spec, sources: list[StoredRows]) -> torch.Tensor:
    """Return a tensor of the sources' rows, one after another.

    It outlives the reader and the files.
    """
    if sys.platform == "win32":
        raise ValueError("mmap=True is not supported on Windows")
    spans = _spans(reader, sources, spec.row_bytes)
    longest = max(spans, key=lambda span: span.size)
    shift = (longest.offset - longest.place) % mmap.PAGESIZE
    region = mmap.mmap(-1, shift + spec.nbytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    data = np.frombuffer(region, np.uint8, offset=shift)
    fitting = [span for span in spans if (span.offset - span.place - shift) % mmap.PAGESIZE == 0]
    for span in fitting:
        _overlay(data.ctypes.data + span.place, span, reader.descriptor(span.file))
    for span in spans:
        if span in fitting:
            _fix_shared_pages(reader, data, span)
        else:
            reader.read_bytes(span.file, span.offset, data[span.place : span.place + span.size])
    if any(span.size >= SMALL_BYTES and span not in fitting for span in spans):
        warnings.warn(
            f"{reader.folder}: {sources[0].name} was saved in another arrangement of tables, or "
            "for smaller pages, so some rows were copied, not mapped; save the model again to map "
            "them all",
            stacklevel=2,
        )
    tensor = torch.frombuffer(region, dtype=spec.dtype, offset=shift).view(spec.shape)
    _patch(reader, memory.bits(tensor), sources)
    return tensor.detach()


def _spans(reader: Reader, sources: Iterable[StoredRows], row_bytes: int) -> list[_FileSpan]:
    spans: list[_FileSpan] = []
    place = 0
    for name, start, stop in sources:
        for part in reader.parts(name, start, stop):
            first, last = max(start, part.start), min(stop, part.stop)
            offset = reader.offset(part.file, name) + (first - part.start) * row_bytes
            size = (last - first) * row_bytes
            if spans and (spans[-1].file, spans[-1].offset + spans[-1].size) == (part.file, offset):
                spans[-1] = spans[-1]._replace(size=spans[-1].size + size)
            else:
                spans.append(_FileSpan(place, size, part.file, offset))
            place += size
    return spans


def _overlay(address: int, span: _FileSpan, descriptor: int) -> None:
    """Map the pages that hold a span. Python's mmap cannot be told an address."""
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    lead = span.offset % mmap.PAGESIZE
    access = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
    start = address - lead
    if call(start, lead + span.size, access, flags, descriptor, span.offset - lead) != start:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), span.file)


def _fix_shared_pages(reader: Reader, data: np.ndarray, span: _FileSpan) -> None:
    """Neighbours may share a page, which only one of them can map."""
    size = min(span.size, mmap.PAGESIZE)
    right = np.empty(size, np.uint8)
    for skip in (0, span.size - size):
        reader.read_bytes(span.file, span.offset + skip, right)
        found = data[span.place + skip :][:size]
        wrong = np.flatnonzero(found != right)
        found[wrong] = right[wrong]


def _patch(reader: Reader, out: np.ndarray, sources: Iterable[StoredRows]) -> None:
    first_row = 0
    for name, start, stop in sources:
        for part in reader.parts(name, start, stop):
            for rows, values in reader.patched_rows(name, part, start, stop):
                out[rows + (first_row - start)] = values
        first_row += stop - start
