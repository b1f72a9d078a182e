"""A text file as blocks of whole UTF-8 lines, whatever its compression, encoding and line ends."""

import codecs
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rowmill.io.opening import OpenFile, encoding_of, foreign_format, open_unpacked
from rowmill.recipes.data import limits
from rowmill.recipes.data.limits import MAX_LINE_BYTES
from rowmill.recipes.data.reading.fields import line_ends
from rowmill.recipes.monitor import log

_HEAD_BYTES = 1 << 18
# Latin letters in UTF-16 or UTF-32 are valid UTF-8 too, with a NUL beside each.
_WIDE_LETTERS = re.compile(rb"([^\0]\0{1,3}){3}|(\0{1,3}[^\0]){3}")


@dataclass(frozen=True)
class TextBlock:
    text: bytes  # ends with "\n", the only line end in it
    ends: np.ndarray  # where each line's "\n" stands
    line: int  # the number of its first line
    done: float  # the share of the file that has been read

    @classmethod
    def of(cls, text: bytes, line: int, done: float) -> "TextBlock":
        return cls(text, line_ends(text), line, done)

    def from_line(self, line: int) -> "TextBlock":
        """The block without its lines before that one."""
        if (skipped := min(line - self.line, len(self.ends))) <= 0:
            return self
        start = self.ends[skipped - 1] + 1
        return TextBlock(self.text[start:], self.ends[skipped:] - start, line, self.done)


def too_long(path: Path, line: int) -> ValueError:
    return ValueError(
        f"{path}, line {line}: the row is longer than the limit of {MAX_LINE_BYTES >> 20} MiB; "
        "is a quote left open, or is this not a table?"
    )


class TextFile:
    """A file that can be read any number of times, and gives each warning once."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.encoding, self.size = path, encoding, path.stat().st_size
        self._warned: set[str] = set()

    def warn(self, problem: str, line: int | None = None) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            log.warning(f"{self.path}{f', line {line}' if line else ''}: {problem}")

    def head(self) -> tuple[str, bool]:
        """The first lines, and whether they are the whole file."""
        head = b""
        for block in self.blocks(_HEAD_BYTES):
            head += block.text
            if len(head) >= _HEAD_BYTES and head.strip():
                return head.decode(), False
        return head.decode(), True

    def blocks(self, size: int | None = None) -> Generator[TextBlock, None, None]:
        line, rest = 1, b""
        with open_unpacked(self.path) as file:
            encoding = self._encoding_of(file.content.peek())
            try:
                for piece in _as_utf8(file, encoding, size or limits.CHUNK_BYTES):
                    text, rest = _whole_lines(rest + piece, final=not piece)
                    block = TextBlock.of(text, line, file.stored.tell() / max(self.size, 1))
                    lengths = np.append(np.diff(block.ends, prepend=-1), len(rest))
                    if lengths.max() > MAX_LINE_BYTES + 1:
                        raise too_long(self.path, line + int(lengths.argmax()))
                    if text:
                        yield block
                    line += len(block.ends)
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):
                    valid = error.object[: error.start].decode(encoding, "replace")
                    line += len(re.findall(rb"\r\n?|\n", rest + valid.encode()))
                raise self._not_in(encoding, line) from None

    def _encoding_of(self, start: bytes) -> str:
        if kind := foreign_format(start):
            raise ValueError(f"{self.path} is {kind}; give the table as CSV, TSV or Parquet")
        encoding = encoding_of(start, self.encoding)
        if encoding == "utf-8" and _WIDE_LETTERS.match(start):
            raise self._not_in(encoding, 1)
        return encoding

    def _not_in(self, encoding: str, line: int) -> ValueError:
        return ValueError(
            f"{self.path}, line {line}: the text is not valid {encoding}. Save it as UTF-8, or "
            "name its encoding: --encoding cp1252 for Excel in Western Europe and the Americas, or "
            "another such as cp1251, gbk, shift_jis or utf-16-le"
        )


def _as_utf8(file: OpenFile, encoding: str, size: int) -> Iterator[bytes]:
    """Pieces of the content in UTF-8. An empty piece ends them."""
    decoder = codecs.getincrementaldecoder(encoding)()
    while piece := _piece(file, size):
        if encoding == "utf-8" and piece.isascii() and not decoder.getstate()[0]:
            yield piece  # Decoding and encoding would only copy it twice.
        # Files that were joined have byte-order marks in the middle too.
        elif text := decoder.decode(piece).replace("\ufeff", "").encode():
            yield text
    decoder.decode(b"", final=True)
    yield b""


def _piece(file: OpenFile, size: int) -> bytes:
    """So many bytes, and the rest of their line."""
    stream = file.content
    if stream is not file.stored:  # An unpacker cannot seek.
        return stream.read(size) + stream.readline(_HEAD_BYTES)
    stream.seek((start := stream.tell()) + size)
    size += len(stream.readline(_HEAD_BYTES))
    stream.seek(start)
    return stream.read(size)


def _whole_lines(text: bytes, final: bool) -> tuple[bytes, bytes]:
    """Split off the unfinished last line, and end the others with a plain line feed."""
    if final:
        text, rest = text.removesuffix(b"\x1a"), b""
        text += b"\n" if text else b""
    else:
        end = text.rfind(b"\n") + 1
        # A final carriage return may be the first half of a Windows line end.
        end = text.rfind(b"\r", end, -1) + 1 or end
        text, rest = text[:end], text[end:]
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return text, rest
