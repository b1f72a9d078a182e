"""A text file as blocks of whole UTF-8 lines, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from rowmill.io.text import UNICODE, WESTERN, encoding_of
from rowmill.recipes.data import limits
from rowmill.recipes.data.limits import MAX_LINE_BYTES
from rowmill.recipes.data.names import shown
from rowmill.recipes.monitor import log

_HEAD_BYTES = 1 << 18
_CACHED_BYTES = 1 << 18  # NumPy is quicker on pieces whose results stay in the cache.

_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"ARROW1": "an Arrow file",
    b"SQLite format": "an SQLite database",
    b"%PDF-": "a PDF document",
    b"Obj\x01": "an Avro file",
    rb"ORC[\x00-\x08\x0b\x0c\x0e-\x1f]": "an ORC file",
    rb"\x80[\x02-\x05]": "a pickle",
    rb".{257}ustar(\x0000|  \x00)": "a tar archive",
    b"PAR1\x15": "Parquet inside a compressed file",
}


@dataclass(frozen=True)
class TextBlock:
    text: bytes  # ends with "\n", the only line end in it
    ends: np.ndarray  # where each line's "\n" stands
    line: int  # the number of its first line
    done: float  # the share of the file that has been read

    @classmethod
    def of(cls, text: bytes, line: int, done: float) -> "TextBlock":
        data, starts = np.frombuffer(text, np.uint8), range(0, len(text) + 1, _CACHED_BYTES)
        ends = [(data[at : at + _CACHED_BYTES] == ord("\n")).nonzero()[0] + at for at in starts]
        return cls(text, np.concatenate(ends), line, done)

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
        with self.path.open("rb") as file:
            stream = _unpacked(file)
            try:
                for piece in self._as_utf8(stream, size or limits.CHUNK_BYTES):
                    text, rest = _whole_lines(rest + piece, final=not piece)
                    block = TextBlock.of(text, line, file.tell() / max(self.size, 1))
                    lengths = np.append(np.diff(block.ends, prepend=-1), len(rest))
                    if lengths.max() > MAX_LINE_BYTES + 1:
                        raise too_long(self.path, line + int(lengths.argmax()))
                    if text:
                        yield block
                    line += len(block.ends)
            except UnicodeDecodeError as error:
                line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
                encoding = self.encoding or error.encoding.replace("charmap", "Windows-1252")
                raise ValueError(
                    f"{self.path}, line {line}: the text is not valid "
                    f"{encoding} ({error.reason}); name its encoding with "
                    "--encoding, such as cp1251 or shift_jis, or save it as UTF-8"
                ) from None
            except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
                raise ValueError(f"{self.path} is damaged or cut short: {error}") from None

    def _as_utf8(self, stream: IO[bytes], size: int) -> Iterator[bytes]:
        """Pieces of the stream in UTF-8. An empty piece ends them."""
        head = stream.read(_HEAD_BYTES)
        stream.seek(0)
        for magic, kind in _FOREIGN.items():
            if re.match(magic, head, re.DOTALL):
                raise ValueError(f"{self.path} is {kind}; save it as CSV, TSV or Parquet")
        decoder = _decoder(self.encoding) if self.encoding else None
        if decoder is None and b"\0" in head[:1024]:  # which ASCII text does not have
            decoder = self._decoder_of(head, UNICODE)
        while piece := _piece(stream, size):
            if decoder is None and not piece.isascii():
                first = int((np.frombuffer(piece, np.uint8) > 127).argmax())
                decoder = self._decoder_of(piece[max(first - 8, 0) :], WESTERN)
            # Files that were joined have byte-order marks in the middle too.
            if text := decoder.decode(piece).replace("\ufeff", "").encode() if decoder else piece:
                yield text
        if decoder:
            decoder.decode(b"", final=True)
        yield b""

    def _decoder_of(self, data: bytes, among: tuple[str, ...]) -> codecs.IncrementalDecoder:
        """Asked once in a file, where ASCII ends. Unknown text gets UTF-8's error and line."""
        encoding = encoding_of(data, among) or "utf-8"
        if encoding == "cp1252":
            example = data[:32].decode(encoding, "replace")
            self.warn(
                f"the text is not UTF-8 and is read as Windows-1252, as in {shown(example)}; "
                "if that is garbled, name its encoding with --encoding, such as cp1251"
            )
        return _decoder(encoding)


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder(encoding)()


def _piece(stream: IO[bytes], size: int) -> bytes:
    """So many bytes, and the rest of their line."""
    if not isinstance(stream, io.BufferedReader):  # an unpacker, which is slow to seek
        return stream.read(size) + stream.readline(_HEAD_BYTES)
    stream.seek((start := stream.tell()) + size)
    size += len(stream.readline(_HEAD_BYTES))
    stream.seek(start)
    return stream.read(size)


def _unpacked(file: IO[bytes]) -> IO[bytes]:
    head = file.read(16)
    file.seek(0)
    return next((read(file) for magic, read in _UNPACKERS.items() if re.match(magic, head)), file)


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
