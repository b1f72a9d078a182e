"""Blocks of delimited text to cells.

Polars parses a block once its shape is proven regular. Its parser pads short rows and names no
lines, so any other block goes through the standard library's, which is slower and forgiving.
"""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from rowmill.recipes.limits import MAX_LINE_BYTES
from rowmill.recipes.reading.decoding import TextBlock, too_long

_QUOTE, _NEWLINE = b'"\n'


@dataclass(frozen=True)
class FileLayout:
    """How one file is written."""

    separator: str
    quoting: bool
    names: tuple[str, ...]  # one for each field; "" where a field has none
    first_line: int  # of the data
    has_header: bool


class Cells(NamedTuple):
    frame: pl.DataFrame  # a text column for each field
    lines: np.ndarray  # the line on which each row starts
    text: bytes  # what they were parsed from


def split_lines(
    text: str, separator: str, quoting: bool, *, strict: bool, first: int = 1
) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Each record's first line and its fields. An error takes the fields' place, and ends them."""
    reader = csv.reader(
        io.StringIO(text, newline="\n"),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )
    line = first
    try:
        for fields in reader:
            yield line, fields
            line = first + reader.line_num
    except csv.Error as error:
        yield line, error


@contextmanager
def long_fields() -> Iterator[None]:
    """Lift the csv module's limit on a field, which is process-wide, for a moment."""
    before = csv.field_size_limit(8 * MAX_LINE_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def is_unfinished(error: csv.Error) -> bool:
    return "unexpected end of data" in str(error)


def parse(
    blocks: Iterator[TextBlock], layout: FileLayout, path: Path
) -> Iterator[tuple[Cells, float]]:
    """The cells of each block, and the share of the file that has been read."""
    rest, line = b"", layout.first_line
    for block in blocks:
        text = rest + block.text if rest else _from_line(block, line)
        if not text:
            continue
        cells = _parse_regular(text, line, layout) or _parse_any(text, line, layout, path)
        rest = text[len(cells.text) :]
        line += cells.text.count(b"\n")
        if len(rest) > MAX_LINE_BYTES:
            raise too_long(path, line)
        yield cells, block.done
    if rest:
        raise ValueError(f"{path}, line {line}: a quote opens in this row and never closes")


def _from_line(block: TextBlock, line: int) -> bytes:
    return block.text.split(b"\n", line - block.line)[-1] if line > block.line else block.text


def _schema(layout: FileLayout) -> dict[str, type[pl.String]]:
    return {str(position): pl.String for position in range(len(layout.names))}


def _parse_regular(text: bytes, line: int, layout: FileLayout) -> Cells | None:
    """Parse text whose rows all have the right length and standard quotes, else return None."""
    separator, width = ord(layout.separator), len(layout.names)
    quoted = layout.quoting and b'"' in text
    kept = {separator, _NEWLINE, _QUOTE} if quoted else {separator, _NEWLINE}
    marks = np.frombuffer(text.translate(None, bytes(set(range(256)) - kept)), np.uint8)
    if quoted:
        quotes = marks == _QUOTE
        outside = ~np.logical_xor.accumulate(quotes) & ~quotes
        ends = np.flatnonzero(outside[marks == _NEWLINE]) + 1  # the lines that end a record
        if not len(ends):
            return None
        unfinished = np.count_nonzero(marks == _NEWLINE) - ends[-1]
        text = text.rsplit(b"\n", unfinished + 1)[0] + b"\n" if unfinished else text
        shape = marks[outside].tobytes().rstrip(bytes([separator]))
        if not _quotes_are_standard(text, separator):
            return None
    else:
        ends, shape = np.arange(1, len(marks) // width + 1), marks.tobytes()
    if width == 1 or shape != bytes([separator] * (width - 1) + [_NEWLINE]) * len(ends):
        return None
    frame = pl.read_csv(
        # Polars would take a first cell that starts like a compressed file for one.
        b"\n" + text,
        skip_lines=1,
        has_header=False,
        schema=_schema(layout),
        separator=layout.separator,
        quote_char='"' if quoted else None,
        empty_string_is_null=False,
    )
    return Cells(frame, line + np.concatenate([[0], ends[:-1]]), text)


def _quotes_are_standard(text: bytes, separator: int) -> bool:
    ends = rf"\x{separator:02x}\n"
    pattern = rf'\A(?:(?:"(?:[^"]|"")*"|[^"{ends}]*)[{ends}])*\z'
    return bool(pl.Series([text.decode()]).str.contains(pattern).item())


def _parse_any(text: bytes, first: int, layout: FileLayout, path: Path) -> Cells:
    width, rows, lines = len(layout.names), [], []
    records = split_lines(text.decode(), layout.separator, layout.quoting, strict=True, first=first)
    with long_fields():
        for line, fields in records:
            if isinstance(fields, csv.Error):
                if not is_unfinished(fields):
                    raise ValueError(
                        f"{path}, line {line}: text follows a closing quote; "
                        'inside a quoted value a quote is written twice ("")'
                    )
                text = text[: len(text) - len(text.split(b"\n", line - first)[-1])]
            elif len(fields) == width:
                rows.append(fields)
                lines.append(line)
            elif any(field.strip() for field in fields):
                raise ValueError(f"{path}, line {line}: {_ragged(len(fields), layout)}")
    frame = pl.DataFrame(rows, schema=_schema(layout), orient="row")
    return Cells(frame, np.array(lines, dtype=np.int64), text)


def _ragged(count: int, layout: FileLayout) -> str:
    width = len(layout.names)
    found = f"{count} field{'s' * (count != 1)} where the table has {width}"
    return (
        f"{found}; a value with {layout.separator!r} in it needs quotes" if count > width else found
    )
