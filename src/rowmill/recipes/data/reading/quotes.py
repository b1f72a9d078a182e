"""Splitting one record into fields, however its writer treated quotes.

A quote that opens a value may be closed many lines later. That is a value with line breaks in it,
or else a stray quote which would swallow the rows in between. `Splitter.swallows_rows` tells which.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

_NUMBER = re.compile(r"[-+]?[0-9.,]*+([eE][-+]?[0-9]+)?|NA")
_FEW_VALUES = 10
_MANY_LINES = 5
MOST_LINES = 0.8  # the share of a quoted value's lines that shows them to be rows

SPACES = "  "
# Parsers take a separator of one byte. ASCII's own stands in for a longer one.
STAND_IN = "\x1f"

# What a column's cells are like in ordinary rows: these few values, or with None numbers.
ColumnProfiles = Mapping[int, frozenset[str] | None]


class RawRecord(NamedTuple):
    """What starts at some position of a text. Without fields, its quotes make no sense."""

    fields: list[str] | None
    end: int  # where the next record starts
    is_open: bool = False  # whether the text ends inside a quoted value


@dataclass(frozen=True)
class Splitter:
    written: str  # the separator as the file has it; `SPACES` for any run of spaces
    quoting: bool = True  # without it, quotes are ordinary characters
    backslash: bool = False  # whether the file writes \" for a quote, as Spark and R do
    profiles: ColumnProfiles = field(default_factory=dict)

    @cached_property
    def separator(self) -> str:
        """The separator in a text that has been `shortened`."""
        return self.written if len(self.written.encode()) == 1 else STAND_IN

    def shortened(self, text: bytes) -> bytes:
        if self.written == SPACES:
            return re.sub(rb" +", STAND_IN.encode(), re.sub(rb"(?m)^ +|(?<! ) ++$", b"", text))
        return text.replace(self.written.encode(), self.separator.encode())

    @cached_property
    def _patterns(self) -> dict[str, re.Pattern[str]]:
        separator, pad = re.escape(self.separator), "" if self.separator == " " else " *"
        patterns = {"opening": f'{pad}"', "plain": rf"[^{separator}\n]*"}
        for name, inside in (("doubled", '[^"]++|""'), ("backslash", r'[^"\\]++|\\.|""')):
            patterns[name] = rf'{pad}"((?:{inside})*+)"{pad}(?=[{separator}\n])'
            patterns[f"open {name}"] = rf'{pad}"(?:{inside})*+\Z'
        return {name: re.compile(pattern, re.DOTALL) for name, pattern in patterns.items()}

    def readings(self, text: str, start: int) -> Iterator[RawRecord]:
        """The record at `start` under the file's way to escape a quote, then under the other."""
        end = text.index("\n", start) + 1
        if not self.quoting or text.find('"', start, end) < 0:
            yield RawRecord(text[start : end - 1].split(self.separator), end)
            return
        yield self._split(text, start, self.backslash)
        yield self._split(text, start, not self.backslash)

    def alone(self, line: str) -> list[str]:
        """The fields of one line, in which a quote that is not properly closed is text."""
        if not self.quoting or '"' not in line:
            return line.split(self.separator)
        return self._split(line + "\n", 0, self.backslash, forgiving=True).fields or []

    def _split(self, text: str, start: int, backslash: bool, forgiving: bool = False) -> RawRecord:
        patterns, name = self._patterns, "backslash" if backslash else "doubled"
        fields = []
        while True:
            if match := patterns[name].match(text, start):
                fields.append(_unescaped(match[1]) if backslash else match[1].replace('""', '"'))
            elif patterns["opening"].match(text, start) and not forgiving:
                return RawRecord(None, start, bool(patterns[f"open {name}"].match(text, start)))
            else:
                match = patterns["plain"].match(text, start)
                assert match is not None
                fields.append(match[0])
            start = match.end() + 1
            if text[start - 1] == "\n":
                return RawRecord(fields, start)

    def swallows_rows(self, record: str, width: int, in_doubt: Callable[[], None]) -> bool:
        """Whether the lines of a record are rows of the table, and not one row together.

        A faulty row among them must not hide the others, so most is enough.
        """
        lines = [self.alone(line) for line in record.split("\n") if line.strip()]
        rows = [row for row in lines if len(row) == width]
        if width == 1 and len(lines) >= _MANY_LINES:
            in_doubt()
        if width == 1 or len(rows) < max(2, MOST_LINES * len(lines)):
            return False
        if self.profiles:
            usual = sum(map(self._is_usual, rows))
            if usual >= MOST_LINES * len(lines):
                return True
            if usual >= 2 or len(rows) >= _MANY_LINES:
                in_doubt()
            return False
        if len(rows) == len(lines) and (self.separator == "\t" or len(rows) >= _MANY_LINES):
            return True
        in_doubt()
        return False

    def _is_usual(self, row: Sequence[str]) -> bool:
        cells = (
            (row[position].strip(' "'), profile) for position, profile in self.profiles.items()
        )
        return all(
            cell in profile if profile else _NUMBER.fullmatch(cell) for cell, profile in cells
        )


def _unescaped(value: str) -> str:
    return re.sub(r'\\(["\\])|"(")', r"\1\2", value)


def profiles_of(rows: Sequence[Sequence[str]]) -> ColumnProfiles:
    """What the columns of these rows, all equally wide, have in common."""
    profiles: dict[int, frozenset[str] | None] = {}
    for position, cells in enumerate(zip(*rows, strict=True)):
        values = frozenset(cell.strip(' "') for cell in cells)
        if any(values) and all(map(_NUMBER.fullmatch, values)):
            profiles[position] = None
        elif 1 < len(values) <= min(_FEW_VALUES, len(cells) / 4):
            profiles[position] = values
    # Further down a sorted file, a column's few values are others. Numbers stay numbers.
    return {position: None for position, profile in profiles.items() if profile is None} or profiles
