"""Opening a user's file, for data and vectors alike: unpacking it, and naming its encoding."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import math
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_GZIP = rb"\x1f\x8b"
_ZIP = rb"PK(\x03\x04|\x05\x06)"
_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    _GZIP: gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,
}
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile)
_BEST_DEFLATE_RATIO = 1032
_PAPERWORK = ("readme", "license", "licence", "copying", "notice", "thumbs.db", ".")

# What a file is, if it starts so. No reader of rowmill's takes these.
_FOREIGN = {
    b"|".join([*_UNPACKERS, _ZIP]): "an archive inside an archive",
    rb".{257}ustar(\x0000|  \x00)": "a tar archive",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook",
    rb"ARROW1": "an Arrow file",
    rb"SQLite format": "an SQLite database",
    rb"%PDF-": "a PDF document",
    rb"Obj\x01": "an Avro file",
    rb"ORC[\x00-\x08\x0b\x0c\x0e-\x1f]": "an ORC file",
    rb"PAR1\x15": "Parquet inside a compressed file",
    rb"\x80[\x02-\x05]": "a Python pickle, which is not safe to read",
    rb"version https://git-lfs": "a Git LFS pointer, not the file that it stands for",
    rb"\s*<(!DOCTYPE html|!doctype html|html>\s*<)": "a web page",
}

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


@dataclass(frozen=True)
class OpenFile:
    name: str  # the path, and the member of an archive
    content: io.BufferedReader  # the unpacked bytes
    stored: io.BufferedReader  # the file itself, which is the content unless it is packed
    most_bytes: float  # the content cannot be longer


@contextlib.contextmanager
def open_unpacked(path: Path) -> Iterator[OpenFile]:
    """Open a plain file; one packed with gzip, bzip2, xz or zstd; or the one file in a zip archive.

    Damage that reading meets inside the `with` block becomes a `ValueError`.
    """
    with contextlib.ExitStack() as stack:
        stored = stack.enter_context(path.open("rb"))
        try:
            yield _unpacked(path, stored, stack)
        except _DAMAGE as error:
            if isinstance(error, OSError) and type(error) not in (OSError, gzip.BadGzipFile):
                raise  # It is about another file, such as one that is missing.
            raise ValueError(f"{path} is cut short or damaged: {error}") from None


def _unpacked(path: Path, stored: io.BufferedReader, stack: contextlib.ExitStack) -> OpenFile:
    start, size = stored.peek(), path.stat().st_size if path.is_file() else math.inf
    if re.match(_ZIP, start):
        archive = stack.enter_context(zipfile.ZipFile(stored))
        member = _only_member(path, archive)
        try:
            content: Any = stack.enter_context(archive.open(member))
        except RuntimeError as error:  # A password, or a compression method that Python lacks.
            raise ValueError(f"{path}: cannot unpack {member.filename} ({error})") from None
        name = f"{path} ({member.filename})"
        return OpenFile(name, io.BufferedReader(content), stored, member.file_size)
    for magic, unpack in _UNPACKERS.items():
        if re.match(magic, start):
            content = io.BufferedReader(stack.enter_context(unpack(stored)))
            most_bytes = size * _BEST_DEFLATE_RATIO if magic == _GZIP else math.inf
            return OpenFile(str(path), content, stored, most_bytes)
    return OpenFile(str(path), stored, stored, size)


def _only_member(path: Path, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    """Return the archive's one file, apart from such as a README or a licence."""
    if "[Content_Types].xml" in archive.namelist() or "mimetype" in archive.namelist():
        raise ValueError(f"{path} is an Excel workbook or another document; save it as CSV")
    members = [member for member in archive.infolist() if not member.is_dir()]
    if len(members) > 1:
        members = [m for m in members if not _base_name(m).startswith(_PAPERWORK)]
    if len(members) > 1:
        notes = (".json", ".md", ".pdf", ".html")
        members = [m for m in members if not _base_name(m).endswith(notes)] or members
    if len(members) != 1:
        names = ", ".join(member.filename for member in members[:8]) or "none"
        raise ValueError(
            f"{path}: expected one file in the archive, found {names}; unpack the one that you want"
        )
    return members[0]


def _base_name(member: zipfile.ZipInfo) -> str:
    return PurePosixPath(member.filename.lower()).name


def foreign_format(start: bytes) -> str | None:
    """Name the format that starts so, if it is a known one that rowmill does not read."""
    return next((kind for sign, kind in _FOREIGN.items() if re.match(sign, start, re.DOTALL)), None)


def encoding_of(start: bytes, given: str | None = None) -> str:
    """Return what the text's byte-order mark says, or else the `given` encoding, or else UTF-8."""
    marked = (encoding for mark, encoding in _MARKS.items() if start.startswith(mark))
    return next(marked, given or "utf-8")
