"""A text file as blocks of whole UTF-8 lines, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from rowmill.recipes.limits import MAX_LINE_BYTES

BLOCK_BYTES = 4 << 20

_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"ARROW1": "an Arrow file",
    b"SQLite format": "an SQLite database",
    b"%PDF-": "a PDF document",
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


class TextBlock(NamedTuple):
    text: bytes  # ends with "\n", the only line end in it
    line: int  # the number of its first line
    done: float  # the share of the file that has been read


def blocks(path: Path, encoding: str | None, warn: Callable[[str], None]) -> Generator[TextBlock]:
    """Read `path`. Without `encoding` or a byte-order mark it is UTF-8, or else Windows-1252."""
    guesser = _Guesser(path, warn)
    size, line, rest = max(path.stat().st_size, 1), 1, b""
    with path.open("rb") as file:
        try:
            for piece in _transcoded(_unpacked(file, path), encoding):
                text, rest = _whole_lines(rest + piece, final=not piece)
                # Only the first line can be longer than a block.
                if (text.find(b"\n") if text else len(rest)) > MAX_LINE_BYTES:
                    raise too_long(path, line)
                if text:
                    yield TextBlock(guesser.to_utf8(text, line), line, file.tell() / size)
                    line += text.count(b"\n")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            raise ValueError(
                f"{path}, line {line}: not valid {encoding or error.encoding} ({error.reason})"
            ) from None
        except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
            raise ValueError(f"{path} is damaged or cut short: {error}") from None


def too_long(path: Path, line: int) -> ValueError:
    return ValueError(
        f"{path}, line {line}: the row is longer than the limit of {MAX_LINE_BYTES >> 20} MiB; "
        "is a quote left open, or is this not a table?"
    )


def _unpacked(file: IO[bytes], path: Path) -> IO[bytes]:
    head = file.read(16)
    file.seek(0)
    for magic, kind in _FOREIGN.items():
        if head.startswith(magic):
            raise ValueError(f"{path} is {kind}; save it as CSV, TSV or Parquet")
    return next((read(file) for magic, read in _UNPACKERS.items() if re.match(magic, head)), file)


def _transcoded(stream: IO[bytes], encoding: str | None) -> Iterator[bytes]:
    """Pieces of the stream, in UTF-8 if its encoding is known. An empty piece ends them."""
    piece = stream.read(BLOCK_BYTES)
    encoding = encoding or _evident_encoding(piece)
    decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
    while piece:
        if text := decoder.decode(piece).encode() if decoder else piece:
            yield text
        piece = stream.read(BLOCK_BYTES)
    if decoder:
        decoder.decode(b"", final=True)
    yield b""


def _evident_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # UTF-16 without a mark shows in its Latin letters and separators: every other byte is zero.
    even, odd = head[0:400:2].count(0), head[1:400:2].count(0)
    if abs(even - odd) > len(head[:400]) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _whole_lines(text: bytes, final: bool) -> tuple[bytes, bytes]:
    """Split off the unfinished last line, and end the others with a plain line feed."""
    if final:
        text, rest = text.removesuffix(b"\x1a"), b""
        text += b"\n" if text else b""
    else:
        # A final carriage return may be the first half of a Windows line end.
        end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
        text, rest = text[:end], text[end:]
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return text, rest


class _Guesser:
    """Tells UTF-8 from Windows-1252 at the first byte that differs, however late it comes."""

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self.path, self.warn = path, warn
        self.encoding: str | None = None

    def to_utf8(self, text: bytes, line: int) -> bytes:
        if text.isascii():
            return text
        try:
            decoded = text.decode(self.encoding or "utf-8")
            self.encoding = self.encoding or "utf-8"
        except UnicodeDecodeError as error:
            line += text.count(b"\n", 0, error.start)
            if self.encoding or not _looks_western(text, error.start):
                raise ValueError(
                    f"{self.path}, line {line}: the text is not UTF-8; name its encoding with "
                    "--encoding, such as cp1251 or shift_jis, or save it as UTF-8"
                ) from None
            self.warn(f"{self.path} is not UTF-8 and is read as Windows-1252; see --encoding")
            self.encoding, decoded = "cp1252", text.decode("cp1252")
        # Files that were joined have byte-order marks in the middle too.
        return decoded.replace("\ufeff", "").encode()


def _looks_western(text: bytes, first_error: int) -> bool:
    """Western accents stand among ASCII letters; other scripts come in runs of high bytes."""
    if not text[:first_error].isascii() or re.search(rb"[\x81\x8d\x8f\x90\x9d]", text):
        return False
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", text)]
    return sum(run for run in runs if run > 3) < sum(runs) / 4
