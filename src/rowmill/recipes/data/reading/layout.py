"""Finding a text file's separator and header from its first lines.

The header is the row that holds the names which the caller is looking for. That tells it from a
title or export notes above it, and tells the true separator from commas in the values.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rowmill.recipes.data.limits import MAX_COLUMNS
from rowmill.recipes.data.names import key, listed, shown
from rowmill.recipes.data.reading.blocks import TextFile
from rowmill.recipes.data.reading.quotes import SPACES, RawRecord, Splitter, profiles_of

_SEPARATORS = (",", "\t", ";", "|")
HEADER_WITHIN = 50  # rows
_SAMPLE_ROWS = 200


class NoHeaderError(ValueError):
    """No row of a text file has the names that its header is known by."""


@dataclass(frozen=True)
class Expected:
    """What the caller knows of the columns before a file is opened."""

    names: Sequence[str]  # that a header is known by
    # The lists of names that a file without a header may have; the first that fits is taken.
    positional: Sequence[Sequence[str]] = ()
    plain_lines: bool = False  # whether a file without a header has one text on each line
    # Whether a frame's every row needs an answer, so that none may be left out as a totals row.
    every_row: bool = False
    separator: str | None = None  # training's, if that was unusual
    no_other_names: bool = False  # whether columns besides `names` need not be found
    weighted: Sequence[str] = ()  # the model's weighted bags
    # If a sparse matrix is a log, the names for its entries' rows, columns and values. Values
    # with an empty name are not read.
    log_columns: Sequence[str] = ()


@dataclass(frozen=True)
class FileLayout:
    """How one file is written."""

    splitter: Splitter
    names: tuple[str, ...]  # one for each field; "" where a field has none
    first_line: int  # of the data
    has_header: bool

    @property
    def unusual_separator(self) -> str | None:
        """The separator as `--separator` names it, unless it is one that is always looked for."""
        written = " " if self.splitter.written == SPACES else self.splitter.written
        return None if written in _SEPARATORS else written


@dataclass(frozen=True)
class _Split:
    """The first rows, as one separator splits them."""

    splitter: Splitter
    lines: list[int]
    rows: list[list[str]]

    def usual_width(self, start: int = 0) -> tuple[int, float]:
        """The commonest number of fields from row `start` on, and the share of rows with it."""
        widths = Counter(map(len, self.rows[start:] or self.rows[-1:]))
        width, count = widths.most_common(1)[0]
        return width, count / widths.total()

    def may_be_table(self) -> bool:
        """Return whether most rows have the same number of fields, which is more than one."""
        if not self.rows:
            return False
        width, share = self.usual_width()
        # Below a header of one word, spaces part the words of a value.
        is_words = self.splitter.written in (" ", SPACES) and len(self.rows[0]) == 1
        return width > 1 and share > 0.5 and not is_words

    def is_table(self) -> bool:
        """Whether the rows have several fields, and all as many, but for a header."""
        widths = set(map(len, self.rows[1:] or self.rows))
        return len(widths) == 1 and min(widths) > 1 and len(self.rows[0]) > 1


def detect(
    file: TextFile, head: str, whole: bool, expected: Expected, separator: str | None
) -> FileLayout:
    """The layout of a file that starts with `head`, which may be the `whole` of it.

    Args:
        separator: The one that the user named, if any.
    """
    if separator is not None:
        return _layout(file, head, _read_as_named(head, whole, separator), expected)
    usual = []
    if expected.separator is not None and expected.separator in head:
        # These come first, and so win a tie. A lone column's values may have it in them.
        remembered = _read_as_named(head, whole, expected.separator)
        usual = [reading for reading in remembered if reading.may_be_table()]
    usual += [_read(head, whole, own) for own in _SEPARATORS]
    try:
        return _layout(file, head, usual + _tables(head, whole, "::"), expected)
    except ValueError:
        # A text of several words is no table, unless it cannot be read otherwise.
        if not expected.plain_lines and (spaced := _tables(head, whole, " ")):
            with contextlib.suppress(ValueError):
                return _layout(file, head, spaced, expected)
        raise


def _tables(head: str, whole: bool, separator: str) -> list[_Split]:
    """Split at a separator that also occurs within values, if it splits every row alike."""
    readings = _read_as_named(head, whole, separator) if separator in head else []
    return [reading for reading in readings if reading.is_table()]


def _layout(file: TextFile, head: str, readings: list[_Split], expected: Expected) -> FileLayout:
    path, wanted = file.path, expected.names
    readings = [reading for reading in readings if reading.rows]
    if not readings:
        raise ValueError(f"{path} is empty")
    plainest = max(readings, key=lambda r: (r.usual_width()[0] > 1, r.usual_width()[::-1]))
    if (width := plainest.usual_width()[0]) > MAX_COLUMNS:
        raise ValueError(f"{path} has {width:,} columns, past the limit of {MAX_COLUMNS:,}")

    keys = set(map(key, wanted))
    hits, reading, row = max((_best_header(reading, keys) for reading in readings), key=_merit)
    # Where there may be no header, one value that happens to be a name does not make one.
    if hits >= (len(wanted) // 2 + 1 if expected.positional else min(len(wanted), 1)):
        layout = _with_header(reading, row)
        # R quotes its header, unless it is told not to.
        if layout.names[0] == "" != reading.rows[row][0].strip() and not head.startswith('"'):
            file.warn(
                "the rows have one field more than the header; the first is taken for a row name, "
                "as R writes it, and left out"
            )
    elif expected.positional:
        reading, row, layout = _without_header(readings, expected.positional, path, plainest)
    else:
        raise _no_header(plainest, wanted, path)
    if row:
        file.warn(f"skipped what stands above line {reading.lines[row]}, where the table starts")
    rows = [r for r in reading.rows[row + layout.has_header :] if len(r) == len(layout.names)]
    profiles = profiles_of([fields for fields in rows if "\n" not in "".join(fields)])
    return replace(layout, splitter=replace(layout.splitter, profiles=profiles))


def _read_as_named(head: str, whole: bool, separator: str) -> list[_Split]:
    """Split the head at a separator that is known. A space may also stand for any run of them."""
    named = (" ", SPACES) if separator == " " else (separator,)
    return [_read(head, whole, own) for own in named]


def _read(text: str, whole: bool, separator: str) -> _Split:
    splitter = Splitter(separator, quoting=separator != SPACES)
    text = splitter.shortened(text.encode()).decode()
    if '"' in text and splitter.separator in text and splitter.quoting:
        faults = _faults(splitter, text, whole)
        if faults and '\\"' in text:
            escaped = replace(splitter, backslash=True)
            if (fewer := _faults(escaped, text, whole)) < faults:
                splitter, faults = escaped, fewer
        # Tab-separated files often have no quoting, and then a quote is part of the value.
        if faults and separator in ("\t", "::"):
            splitter = Splitter(separator, quoting=False)
    records = (
        (line, fields) for line, fields, _ in _records(splitter, text) if "".join(fields).strip()
    )
    sample = list(itertools.islice(records, _SAMPLE_ROWS))
    return _Split(splitter, [line for line, _ in sample], [row for _, row in sample])


def _records(splitter: Splitter, text: str) -> Iterator[tuple[int, list[str], RawRecord]]:
    """Each record's line and fields, and its strict reading, which has no fields if it failed."""
    start, line = 0, 1
    while start < len(text):
        record = next(splitter.readings(text, start))
        end = record.end if record.fields else text.index("\n", start) + 1
        yield line, record.fields or splitter.alone(text[start : end - 1]), record
        start, line = end, line + text.count("\n", start, end)


def _faults(splitter: Splitter, text: str, whole: bool) -> int:
    """How many records have quotes that make no sense. The sample's end may cut a value short."""
    records = (record for _, _, record in _records(splitter, text))
    certain = itertools.takewhile(lambda record: whole or not record.is_open, records)
    return sum(record.fields is None for record in certain)


def _best_header(reading: _Split, keys: set[str]) -> tuple[int, _Split, int]:
    """The first row with the most names; of several, one that is as wide as the table."""
    width, _ = reading.usual_width()
    rows = reading.rows[:HEADER_WITHIN]
    scores = [(len(keys & set(map(key, row[:MAX_COLUMNS]))), len(row) >= width) for row in rows]
    row = scores.index(max(scores))
    return scores[row][0], reading, row


def _merit(header: tuple[int, _Split, int]) -> tuple[float, ...]:
    """The most names win; then several fields, steady rows, the higher row and the wider table."""
    hits, reading, row = header
    width, steadiness = reading.usual_width(row)
    return hits, len(reading.rows[row]) > 1, steadiness, -reading.lines[row], width


def _with_header(reading: _Split, row: int) -> FileLayout:
    fields = reading.rows[row]
    names = [" ".join(field.split()) for field in fields]
    width, _ = reading.usual_width(row + 1)
    # A separator may end every row but not the header, or the header alone.
    if len(names) > width and not any(names[width:]):
        names = names[:width]
    elif _only_padded(reading.rows[row + 1 :], len(names), width):
        names += [""] * (width - len(names))
    elif width == len(names) + 1 and _has_row_names(reading.rows[row + 1 :], width):
        names = ["", *names]
    first_line = reading.lines[row] + 1 + sum(field.count("\n") for field in fields)
    return FileLayout(reading.splitter, tuple(names), first_line, has_header=True)


def _has_row_names(rows: list[list[str]], width: int) -> bool:
    """R's write.table starts each row with a name of its own, for which the header has no field."""
    names = {row[0] for row in rows if len(row) == width}
    return len(names) == len(rows) and (len(rows) > 2 or all(map(str.isdecimal, names)))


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
            layout = FileLayout(reading.splitter, padded, reading.lines[row], has_header=False)
            return reading, row, layout
    raise ValueError(
        f"{path}, line {plainest.lines[0]}: the rows have {plainest.usual_width()[0]} fields, but "
        f"there is no header and {len(positional[0])} columns are named: {listed(positional[0])}"
        "; if the fields have an unusual separator, name it with --separator"
    )


def _no_header(reading: _Split, wanted: Sequence[str], path: Path) -> ValueError:
    width, _ = reading.usual_width()
    row = next(i for i, fields in enumerate(reading.rows) if len(fields) == width)
    if reading.rows[0][0].lstrip().startswith(("{", "[")):
        return ValueError(f"{path} is JSON, but not JSON Lines; write one object on each line")
    return NoHeaderError(
        f"{path}, line {reading.lines[row]}: no column {shown(wanted[0])} among "
        f"{listed(reading.rows[row])}; if the file has no header, name its columns with --columns"
    )
