"""Finding a text file's separator and header from its first lines.

The header is the row that holds the names which the caller is looking for. That tells it from a
title or export notes above it, and tells the true separator from commas in the values.
"""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rowmill.recipes.limits import MAX_COLUMNS
from rowmill.recipes.names import key, listed, shown
from rowmill.recipes.reading.decoding import TextBlock
from rowmill.recipes.reading.records import FileLayout, is_unfinished, long_fields, split_lines

SEPARATORS = ",\t;|"
_HEADER_WITHIN = 50  # rows
_SAMPLE_ROWS = 200
_SAMPLE_BYTES = 1 << 18


@dataclass(frozen=True)
class _Split:
    """The first rows, as one separator splits them."""

    separator: str
    quoting: bool
    lines: list[int]
    rows: list[list[str]]

    def usual_width(self, start: int = 0) -> tuple[int, float]:
        """The commonest number of fields from row `start` on, and the share of rows with it."""
        widths = Counter(map(len, self.rows[start:] or self.rows[-1:]))
        width, count = widths.most_common(1)[0]
        return width, count / widths.total()


def detect(
    blocks: Iterator[TextBlock],
    path: Path,
    wanted: Sequence[str],
    positional: Sequence[Sequence[str]],
    warn: Callable[[str], None],
) -> FileLayout:
    """Find the header that has the `wanted` names, or else name the fields by `positional`."""
    text = _head(blocks)
    with long_fields():
        readings = [_read(text, separator) for separator in SEPARATORS]
    readings = [reading for reading in readings if reading.rows]
    if not readings:
        raise ValueError(f"{path} is empty")
    plainest = max(readings, key=lambda r: (r.usual_width()[0] > 1, r.usual_width()[::-1]))
    if (width := plainest.usual_width()[0]) > MAX_COLUMNS:
        raise ValueError(f"{path} has {width:,} columns, past the limit of {MAX_COLUMNS:,}")

    keys = set(map(key, wanted))
    hits, reading, row = max(
        (_best_header(reading, keys) for reading in readings),
        key=lambda c: (c[0], len(c[1].rows[c[2]]) > 1, c[1].usual_width(c[2])[::-1]),
    )
    # Where there may be no header, one value that happens to be a name does not make one.
    if hits >= (len(wanted) // 2 + 1 if positional else 1):
        layout = _with_header(reading, row)
    elif positional:
        reading, row, layout = _without_header(readings, positional, path, plainest)
    else:
        raise _no_header(plainest, wanted, path)
    if row:
        warn(f"{path}: skipped what stands above line {reading.lines[row]}, where the table starts")
    return layout


def _head(blocks: Iterator[TextBlock]) -> str:
    head = b""
    for block in blocks:
        head += block.text
        if len(head) > _SAMPLE_BYTES:
            break
    return head[: head.find(b"\n", _SAMPLE_BYTES) + 1 or None].decode()


def _read(text: str, separator: str) -> _Split:
    # Tab-separated files often have no quoting, and then a quote is part of the value.
    quoting = separator != "\t" or not any(
        isinstance(fields, csv.Error)
        and (len(text.encode()) < _SAMPLE_BYTES or not is_unfinished(fields))
        for _, fields in split_lines(text, separator, True, strict=True)
    )
    records = (
        (line, fields)
        for line, fields in split_lines(text, separator, quoting, strict=False)
        if isinstance(fields, list) and any(field.strip() for field in fields)
    )
    sample = list(itertools.islice(records, _SAMPLE_ROWS))
    return _Split(separator, quoting, [line for line, _ in sample], [row for _, row in sample])


def _best_header(reading: _Split, keys: set[str]) -> tuple[int, _Split, int]:
    """The first row with the most names; of several, one that is as wide as the table."""
    width, _ = reading.usual_width()
    rows = reading.rows[:_HEADER_WITHIN]
    scores = [(len(keys & set(map(key, row[:MAX_COLUMNS]))), len(row) >= width) for row in rows]
    row = scores.index(max(scores))
    return scores[row][0], reading, row


def _with_header(reading: _Split, row: int) -> FileLayout:
    fields = reading.rows[row]
    names = [" ".join(field.split()) for field in fields]
    width, _ = reading.usual_width(row + 1)
    # A separator may end every row but not the header, or the header alone.
    if len(names) > width and not any(names[width:]):
        names = names[:width]
    elif _only_padded(reading.rows[row + 1 :], len(names), width):
        names += [""] * (width - len(names))
    first_line = reading.lines[row] + 1 + sum(field.count("\n") for field in fields)
    return FileLayout(reading.separator, reading.quoting, tuple(names), first_line, has_header=True)


def _only_padded(rows: list[list[str]], named: int, width: int) -> bool:
    return width > named and not any("".join(row[named:]).strip() for row in rows)


def _without_header(
    readings: list[_Split], positional: Sequence[Sequence[str]], path: Path, plainest: _Split
) -> tuple[_Split, int, FileLayout]:
    steadiest_first = sorted(readings, key=lambda reading: -reading.usual_width()[1])
    for names, reading in itertools.product(positional, steadiest_first):
        width, _ = reading.usual_width()
        if width == 1 < plainest.usual_width()[0] and plainest.usual_width()[1] == 1:
            continue  # every row has several fields under another separator
        if width == len(names) or _only_padded(reading.rows, len(names), width):
            # A title has no separator in it. Any other short row is an error.
            row = next(i for i, fields in enumerate(reading.rows) if len(fields) > 1 or width < 3)
            padded = (*names, *[""] * (width - len(names)))
            layout = FileLayout(
                reading.separator, reading.quoting, padded, reading.lines[row], False
            )
            return reading, row, layout
    raise ValueError(
        f"{path}, line {plainest.lines[0]}: the rows have {plainest.usual_width()[0]} fields, but "
        f"there is no header and {len(positional[0])} columns are named: {listed(positional[0])}"
    )


def _no_header(reading: _Split, wanted: Sequence[str], path: Path) -> ValueError:
    width, _ = reading.usual_width()
    row = next(i for i, fields in enumerate(reading.rows) if len(fields) == width)
    if reading.rows[0][0].lstrip().startswith(("{", "[")):
        return ValueError(f"{path} looks like JSON; save it as CSV, TSV or Parquet")
    return ValueError(
        f"{path}, line {reading.lines[row]}: no column {shown(wanted[0])} among "
        f"{listed(reading.rows[row])}; if the file has no header, name its columns with --columns"
    )
