"""Blocks of delimited text to regular ones, in which every row is whole and has standard quotes.

Polars' parser pads short rows, names no lines and is misled by a stray quote, so it gets regular
text only. Most blocks are proven regular by a kernel or a few passes of NumPy. Any other is taken
apart record by record, and that code alone decides what is allowed and words the errors.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rowmill.recipes.data.limits import MAX_LINE_BYTES
from rowmill.recipes.data.reading.blocks import TextBlock, TextFile, too_long
from rowmill.recipes.data.reading.fields import Fields, suits_kernels
from rowmill.recipes.data.reading.layout import FileLayout
from rowmill.recipes.data.reading.quotes import MOST_LINES, STAND_IN, RawRecord

_QUOTE, _NEWLINE = b'"\n'


@dataclass(frozen=True)
class RegularText:
    text: bytes
    lines: np.ndarray  # the line of the file on which each row starts
    quoted: bool  # whether quotes in it enclose values
    done: float  # the share of the file that has been read
    fields: Fields | None = None  # if all of them are bare

    def edge(self, rows: int, *, top: bool) -> "RegularText":
        """About so many of its first or last rows."""
        size = len(self.text) * rows // len(self.lines)
        cut = self.text.find(b"\n", size if top else max(len(self.text) - size, 0)) + 1
        while cut and self.quoted and self.text.count(b'"', 0, cut) % 2:
            cut = self.text.find(b"\n", cut) + 1
        if rows >= len(self.lines) or not 0 < cut < len(self.text):
            return self
        text = self.text[:cut] if top else self.text[cut:]
        count = b"".join(text.split(b'"')[::2]).count(b"\n") if self.quoted else text.count(b"\n")
        lines = self.lines[:count] if top else self.lines[-count:]
        return RegularText(text, lines, self.quoted, self.done)


class RecordScanner:
    def __init__(self, file: TextFile, layout: FileLayout) -> None:
        self.file, self.layout, self.splitter = file, layout, layout.splitter
        self.width = len(layout.names)

    def __iter__(self) -> Iterator[RegularText]:
        rest = TextBlock.of(b"", self.layout.first_line, 0.0)  # a record that is not yet whole
        for block in self.file.blocks():
            if self.splitter.separator == STAND_IN:
                block = TextBlock.of(self.splitter.shortened(block.text), block.line, block.done)
            if rest.text:
                block = TextBlock.of(rest.text + block.text, rest.line, block.done)
            if (block := block.from_line(rest.line)).text:
                regular, line = self._proven(block) or self._repaired(block, final=False)
                rest = block.from_line(line)
                yield regular
        if rest.text:
            yield self._repaired(rest, final=True)[0]

    def _proven(self, block: TextBlock) -> tuple[RegularText, int] | None:
        """The block's whole records and the line after them, if they are regular as they are."""
        if self.width == 1:  # a blank line has the right number of separators here
            return None
        if suits_kernels(block.text):
            fields = Fields.of_lines(block.text, block.ends, self.splitter.separator, self.width)
            if fields is not None:
                return _line_by_line(block, fields)
        data = np.frombuffer(block.text, np.uint8)
        separators = data == ord(self.splitter.separator)
        counts = np.diff(_count_before(separators, block.ends), prepend=0)
        if self.splitter.quoting and b'"' in block.text:
            return self._proven_with_quotes(block, separators, counts)
        return None if (counts != self.width - 1).any() else _line_by_line(block)

    def _proven_with_quotes(
        self, block: TextBlock, separators: np.ndarray, counts: np.ndarray
    ) -> tuple[RegularText, int] | None:
        if self.splitter.backslash and b"\\" in block.text:
            return None
        data = np.frombuffer(block.text, np.uint8)
        quotes = np.flatnonzero(data == _QUOTE)
        borders = [ord(self.splitter.separator), _NEWLINE, _QUOTE]
        # A quote that starts the text looks back at the text's last byte, which is a line feed.
        if not np.isin(data[np.append(quotes[::2] - 1, quotes[1::2] + 1)], borders).all():
            return None
        last = np.flatnonzero(quotes.searchsorted(block.ends) % 2 == 0)  # lines that end a record
        if not len(last):
            return None
        first, ends = np.append(0, last[:-1] + 1), block.ends[last]
        before = _count_before(separators, quotes[: quotes.searchsorted(ends[-1])])
        enclosed = np.append(0, np.cumsum(before[1::2] - before[::2]))
        outside = counts.cumsum()[last] - enclosed[quotes.searchsorted(ends) // 2]
        if (np.diff(outside, prepend=0) != self.width - 1).any():
            return None
        starts = np.append(0, ends[:-1] + 1)
        if (ends - starts).max() > MAX_LINE_BYTES:
            return None
        like_rows = (counts >= self.width - 1) | (np.diff(block.ends, prepend=-1) <= 2)
        shares = np.add.reduceat(like_rows[: last[-1] + 1], first, dtype=int) / (last - first + 1)
        for row in np.flatnonzero((shares >= MOST_LINES) & (last > first)):
            record = block.text[starts[row] : ends[row]].decode()
            if self._swallows_rows(record, block.line + first[row]):
                return None
        regular = RegularText(block.text[: ends[-1] + 1], block.line + first, True, block.done)
        return regular, block.line + int(last[-1]) + 1

    def _swallows_rows(self, record: str, line: int) -> bool:
        def warn() -> None:
            self.file.warn(
                "a quoted value runs over lines that could each be a row, and is read as one value",
                line,
            )

        return self.splitter.swallows_rows(record, self.width, warn)

    def _repaired(self, block: TextBlock, *, final: bool) -> tuple[RegularText, int]:
        text, separator = block.text.decode(), self.splitter.separator
        rows: list[str] = []
        lines: list[int] = []
        start, line, blank = 0, block.line, 0
        while start < len(text):
            end = text.index("\n", start) + 1
            row = text[start : end - 1]
            if '"' in row:
                if (record := self._record(text, start, line, final)) is None:
                    break
                fields, end = record.fields or [], record.end
                row = separator.join('"' + field.replace('"', '""') + '"' for field in fields)
                count = len(fields)
            else:
                count = row.count(separator) + 1
            if count == self.width and (count > 1 or row.strip()):
                if blank and self.width == 1:
                    self.file.warn('skipped blank lines; write an empty value as ""', blank)
                rows.append(row + "\n")
                lines.append(line)
            elif row.replace(separator, "").replace('"', "").strip():
                raise ValueError(f"{self.file.path}, line {line}: {self._ragged(count)}")
            else:
                blank = blank or line
            line, start = line + text.count("\n", start, end), end
        return RegularText("".join(rows).encode(), np.array(lines, int), True, block.done), line

    def _record(self, text: str, start: int, line: int, final: bool) -> RawRecord | None:
        """The record at `start`, whose first line has a quote; None if more text must come."""
        end, readings = text.index("\n", start) + 1, []
        for reading in self.splitter.readings(text, start):
            if reading.is_open and not final and len(text) - start <= MAX_LINE_BYTES:
                return None
            readings.append(reading)
            if len(reading.fields or ()) != self.width or reading.end - start > MAX_LINE_BYTES:
                continue
            if reading.end == end or not self._swallows_rows(text[start : reading.end], line):
                return reading
            break
        usual, fields = readings[0], self.splitter.alone(text[start : end - 1])
        if usual.end == end and usual.fields is not None:
            return usual  # too wide or too narrow, which the caller reports
        following = self.splitter.alone(text[end : text.find("\n", end)])
        may_be_cut = usual.is_open and self.splitter.separator != "\t"
        if len(fields) == self.width and not (may_be_cut and len(following) != self.width):
            self.file.warn("a quote that does not enclose a value is read as text", line)
            return RawRecord(fields, end)
        if usual.end - start > MAX_LINE_BYTES or (usual.is_open and not final):
            raise too_long(self.file.path, line)
        if usual.fields is not None:
            return usual
        problem = (
            "a quote opens in this row and never closes"
            if usual.is_open
            else 'text follows a closing quote; inside a quoted value a quote is written twice ("")'
        )
        raise ValueError(f"{self.file.path}, line {line}: {problem}")

    def _ragged(self, count: int) -> str:
        found = f"{count} {'field' if count == 1 else 'fields'} where the table has {self.width}"
        if count < self.width:
            return found
        return f"{found}; a value with {self.splitter.written!r} in it needs quotes"


def _line_by_line(block: TextBlock, fields: Fields | None = None) -> tuple[RegularText, int]:
    """For a block in which each line is a row."""
    lines = block.line + np.arange(len(block.ends))
    return RegularText(block.text, lines, False, block.done, fields), block.line + len(lines)


def _count_before(marked: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """`marked.cumsum()` just before each position, counted 64 bytes at a time."""
    bits = np.packbits(marked, bitorder="little")
    words = np.append(bits, np.zeros(-len(bits) % 8, np.uint8)).view("<u8")
    totals = np.bitwise_count(words).cumsum(dtype=np.int64)
    later = words[positions >> 6] >> (positions & 63).astype(np.uint64)
    return totals[positions >> 6] - np.bitwise_count(later)
