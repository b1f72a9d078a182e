"""A vector file as a stream of bytes, whatever it is packed in, and what readers make of it."""

import codecs
import contextlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from rowmill.io.opening import encoding_of, open_unpacked

BLOCK_BYTES = 4 << 20
MAX_LINE_BYTES = 16 << 20
_NOTES_SHOWN = 5


class VectorBlock(NamedTuple):
    """These are consecutive vectors of a file, with the line or record number of each."""

    tokens: list[str]
    values: np.ndarray
    places: Sequence[int]


def decode(token: bytes) -> str:
    """Invalid bytes become lone surrogates, which keeps tokens distinct and writable."""
    return token.decode("utf-8", "surrogateescape")


class _Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class VectorStream:
    """This stream can be peeked into, and it words errors and warnings about its places."""

    def __init__(self, name: str, stream: _Readable, capacity: float) -> None:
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
        if (encoding := encoding_of(self.peek(4))) != "utf-8":
            self._stream, self._ahead = _Recoded(self._ahead, self._stream, encoding), b""
        if self.peek(3) == codecs.BOM_UTF8:
            self.read(3)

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
    def __init__(self, start: bytes, stream: _Readable, encoding: str) -> None:
        self._start, self._stream = start, stream
        self._decoder = codecs.getincrementaldecoder(encoding)()

    def read(self, size: int) -> bytes:
        data, self._start = self._start + self._stream.read(max(size, 8)), b""
        return self._decoder.decode(data, final=not data).encode()


@contextlib.contextmanager
def open_stream(path: Path) -> Iterator[VectorStream]:
    with open_unpacked(path) as file:
        try:
            yield VectorStream(file.name, file.content, file.most_bytes)
        except UnicodeDecodeError as error:
            raise ValueError(f"{file.name} is cut short or damaged: {error}") from None
