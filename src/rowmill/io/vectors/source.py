"""A vector file as a stream of bytes, whatever it is packed in, and what readers make of it."""

import codecs
import contextlib
import gzip
import io
import math
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from rowmill.io.text import MARKED, encoding_of

BLOCK_BYTES = 4 << 20
MAX_LINE_BYTES = 16 << 20
_BEST_DEFLATE_RATIO = 1032
_NOTES_SHOWN = 5
_PAPERWORK = ("readme", "license", "licence", "copying", "notice", "thumbs.db", ".")


class VectorBlock(NamedTuple):
    """Consecutive vectors of a file, with the line or record number of each."""

    tokens: list[str]
    values: np.ndarray
    places: Sequence[int]


def decode(token: bytes) -> str:
    """Invalid bytes become lone surrogates, which keeps tokens distinct and writable."""
    return token.decode("utf-8", "surrogateescape")


class VectorStream:
    """A stream that can be looked into, and that words errors and warnings about its places."""

    def __init__(self, name: str, stream: Any, capacity: float) -> None:
        self.name = name
        self.capacity = capacity  # No more bytes than this can come.
        self.unit = "line"
        self._stream = stream
        self._ahead = b""
        self._notes: dict[str, tuple[int, list[str]]] = {}

    def peek(self, size: int) -> bytes:
        while len(self._ahead) < size and (more := self._stream.read(size - len(self._ahead))):
            self._ahead += more
        return self._ahead[:size]

    def read(self, size: int = BLOCK_BYTES, /) -> bytes:
        data = self.peek(size)
        self._ahead = self._ahead[size:]
        return data

    def as_utf8(self) -> None:
        """Recode UTF-16 and UTF-32. Other bytes stay: they may be floats, or tokens to be kept."""
        if encoding := encoding_of(self.peek(1 << 16), MARKED):
            self._stream, self._ahead = _Recoded(self._ahead, self._stream, encoding), b""
        else:
            self._ahead = self._ahead.removeprefix(codecs.BOM_UTF8)

    def error(self, place: int, problem: str) -> ValueError:
        return ValueError(f"{self.name}, {self.unit} {place}: {problem}")

    def too_long(self, place: int) -> ValueError:
        return self.error(place, f"it is longer than the limit of {MAX_LINE_BYTES >> 20} MiB")

    def note(self, problem: str, place: int, token: str) -> None:
        """Keep a doubt for `warn`, so that a thousand of a kind make one warning."""
        count, shown = self._notes.get(problem, (0, []))
        if count < _NOTES_SHOWN:
            shown.append(f"{token[:60]!r} ({self.unit} {place})")
        self._notes[problem] = count + 1, shown

    def warn(self, stacklevel: int) -> None:
        for problem, (count, shown) in self._notes.items():
            rest = f" and {count - len(shown)} more" if count > len(shown) else ""
            message = f"{self.name}: {problem}: {', '.join(shown)}{rest}"
            warnings.warn(message, stacklevel=stacklevel + 1)


class _Recoded:
    def __init__(self, start: bytes, stream: Any, encoding: str) -> None:
        self._start, self._stream = start, stream
        self._decoder = codecs.getincrementaldecoder(encoding)()

    def read(self, size: int) -> bytes:
        data, self._start = self._start + self._stream.read(max(size, 8)), b""
        return self._decoder.decode(data, final=not data).encode()


@contextlib.contextmanager
def open_source(path: Path) -> Iterator[VectorStream]:
    """Open a plain or gzipped file, or the one vector file in a zip archive."""
    try:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(io.BufferedReader(io.FileIO(path)))
            size = path.stat().st_size if path.is_file() else math.inf
            magic = file.peek(4)
            if magic.startswith(b"\x1f\x8b"):
                stream = stack.enter_context(gzip.GzipFile(fileobj=file))
                yield VectorStream(str(path), stream, size * _BEST_DEFLATE_RATIO)
            elif magic.startswith((b"PK\x03\x04", b"PK\x05\x06")):
                archive = stack.enter_context(zipfile.ZipFile(file))
                member = _vector_member(path, archive)
                unpacked = stack.enter_context(_open_member(path, archive, member))
                yield VectorStream(f"{path} ({member.filename})", unpacked, member.file_size)
            else:
                yield VectorStream(str(path), file, size)
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, UnicodeError) as error:
        raise ValueError(f"{path}: the file is cut short or damaged ({error})") from None


def _open_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    try:
        return archive.open(member)
    except RuntimeError as error:  # A password, or a compression method that Python lacks.
        raise ValueError(f"{path}: cannot unpack {member.filename} ({error})") from None


def _vector_member(path: Path, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    def is_paperwork(member: zipfile.ZipInfo) -> bool:
        name = PurePosixPath(member.filename.lower()).name
        return name.startswith(_PAPERWORK) or name.endswith((".json", ".md", ".pdf", ".html"))

    members = [member for member in archive.infolist() if not member.is_dir()]
    if len(members) > 1:
        members = [member for member in members if not is_paperwork(member)]
    if len(members) != 1:
        names = ", ".join(member.filename for member in members[:8]) or "none"
        raise ValueError(
            f"{path}: expected one vector file in the archive, found {names}; "
            "unpack the one that you want"
        )
    return members[0]
