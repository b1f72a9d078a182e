"""Finding a spreadsheet's totals row by its arithmetic, so that its language does not matter.

A totals row stands first, or among the last three rows. In some column it holds the sum of all the
other rows, or their number if they hold text. A sample from that end of the table rules out nearly
every ordinary row, mostly after a few values. Only a row that passes costs a further reading, which
stops as soon as it can.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import polars as pl
import regex

from rowmill.recipes.data.names import shown
from rowmill.recipes.data.values.numbers import number_with, numbers_with
from rowmill.recipes.data.values.rules import BLANKS

SAMPLE_ROWS = 200
_LAST_ROWS = 3  # Rows of averages or counts may follow the totals.
_CONCLUSIVE_TERMS = 10  # A sum of so many numbers is no coincidence.
_SUGGESTIVE_TERMS = 4
_MOST_ROUNDING = 0.005  # A spreadsheet adds its own numbers, and exports rounded ones.
_CURRENCY = regex.compile(r"\s?\p{Sc}\s?")
# A hexadecimal id may look like this, as 7161e106 does. A spreadsheet gives an exponent a sign.
_BARE_EXPONENT = re.compile(r"[0-9]+[eE][0-9]+")
_TWO_POINTS = re.compile(r"\.[0-9]+\.")

# Reads the whole table again, as text, in the columns at these positions.
Scan = Callable[[Sequence[int]], Iterator[pl.DataFrame]]


class TableEnd(NamedTuple):
    """The rows at one end of a table, as text, with the outermost first. None of them is blank."""

    cells: pl.DataFrame
    lines: np.ndarray
    is_top: bool


@dataclass
class _Terms:
    """What is known of a column's numbers."""

    total: float = 0.0
    magnitude: float = 0.0  # the sum without signs
    largest: float = 0.0  # likewise
    nonzero: int = 0
    count: int = 0

    def add(self, numbers: np.ndarray) -> "_Terms":
        numbers = numbers[np.isfinite(numbers)]
        self.total += numbers.sum()
        self.magnitude += np.abs(numbers).sum()
        self.largest = max(self.largest, np.abs(numbers).max(initial=0))
        self.nonzero += int(np.count_nonzero(numbers))
        self.count += len(numbers)
        return self

    def rule_out(self, value: float, times: float) -> bool:
        """Whether these terms and any further ones cannot add up to `times` the value."""
        is_one_signed = abs(self.total) > 0.9 * self.magnitude
        is_past = abs(self.total) > 1.1 * times * abs(value)
        return self.largest >= abs(value) or (is_one_signed and is_past)


class _Cell(NamedTuple):
    """A cell that may be its column's sum."""

    row: int
    column: int
    value: float
    mark: str | None  # the column's decimal mark; None if its cells are text, and are counted


def may_have_totals(rows: Sequence[Sequence[object]], *, is_top: bool) -> bool:
    """Return False if these rows at one end of a table surely do not start with a totals row.

    This spares nearly every file the fixed costs of `summary_lines`, which many small parts would
    pay many times.

    Args:
        rows: The rows, with the outermost first and none blank. A column holds texts or
            numbers, and perhaps None.
        is_top: Whether they are the table's first rows.
    """
    outer = range(min(1 if is_top else _LAST_ROWS, len(rows) - 2))
    return any(
        _may_be_sum(column[row], column[row + 1 :], mark)
        for column in zip(*rows, strict=True)
        for mark in _possible_marks(column)
        for row in outer
    )


def _possible_marks(cells: Sequence[object]) -> str:
    if not isinstance(next(filter(None, cells), None), str):
        return "."
    text = "\n".join(filter(None, cast(Sequence[str], cells)))
    return ".," if "," in text or _TWO_POINTS.search(text) else "."


def _may_be_sum(cell: object, others: Sequence[object], mark: str) -> bool:
    if not 0 < abs(value := _as_number(cell, mark)) < math.inf:
        return False
    if isinstance(cell, str) and _BARE_EXPONENT.fullmatch(cell):
        return False
    terms = []
    for other in others:
        terms.append(term := _as_number(other, mark))
        if abs(term) >= abs(value):
            return False
    return not _Terms().add(np.array(terms)).rule_out(value, times=2)


def _as_number(cell: object, mark: str) -> float:
    """Return a cell as a number, or NaN."""
    if not isinstance(cell, str):
        return math.nan if cell is None else float(cell)  # type: ignore[arg-type]
    if (text := cell.strip(BLANKS)).isascii():
        if (text.replace(".", "", 1) if mark == "." else text).isdecimal():
            return float(text)
        if not text or (text.isalnum() and not _BARE_EXPONENT.fullmatch(text)):
            return math.nan
    number = number_with(_CURRENCY.sub("", text, 1), mark)
    return math.nan if number is None else number


def summary_lines(end: TableEnd, scan: Scan, origin: str) -> list[int]:
    """The lines of a totals row at this end of a table, and of the averages or counts below it.

    Args:
        origin: What a message puts before a line's number.
    """
    if len(end.lines) < 3:
        return []
    numbers, marks = _sample_numbers(end.cells)
    sums = _column_sums(end, list(_possible_sums(end, numbers, marks)), scan)
    for cell, terms in sums.items():
        text = end.cells[cell.row, cell.column]
        if terms.nonzero >= _CONCLUSIVE_TERMS and _is_close(cell, text, terms.total / 2, terms):
            raise ValueError(
                f"{origin} {end.lines[cell.row]}: {shown(text)} is a grand total, and there are "
                "subtotals among the rows; remove them all"
            )
    matches = {
        cell: terms
        for cell, terms in sums.items()
        if _is_close(cell, end.cells[cell.row, cell.column], terms.total, terms)
    }
    for cell, terms in matches.items():
        summed = {other.column for other in matches if other.row == cell.row}
        if terms.nonzero >= _CONCLUSIVE_TERMS or _is_unlike_data(end, numbers, cell, terms, summed):
            below = numbers[cell.column, : cell.row]
            rows = [row for row, value in enumerate(below) if _is_statistic(value, terms)]
            return sorted(int(end.lines[row]) for row in (*rows, cell.row))
    return []


def _as_numbers(cells: pl.Series, mark: str) -> np.ndarray:
    return numbers_with(cells.str.replace(_CURRENCY.pattern, ""), mark).to_numpy()


def _sample_numbers(cells: pl.DataFrame) -> tuple[np.ndarray, list[str]]:
    """The cells as [columns, rows] of numbers or NaN, and the decimal mark of each column."""
    flat, shape = pl.concat(cells.get_columns()), (cells.width, cells.height)
    points = commas = _as_numbers(flat, ".").reshape(shape)
    if flat.str.contains(r",|\..*\.").any():
        commas = _as_numbers(flat, ",").reshape(shape)
    takes_commas = np.isnan(commas).sum(1) < np.isnan(points).sum(1)
    marks = ["," if comma else "." for comma in takes_commas]
    return np.where(takes_commas[:, None], commas, points), marks


def _terms_of(cells: pl.Series, mark: str | None) -> np.ndarray:
    return _as_numbers(cells, mark) if mark else np.where(cells != "", 1.0, np.nan)


def _possible_sums(end: TableEnd, numbers: np.ndarray, marks: Sequence[str]) -> Iterator[_Cell]:
    for row in range(1 if end.is_top else min(_LAST_ROWS, len(end.lines) - 2)):
        inner = numbers[:, row + 1 :]
        largest = np.fmax.reduce(np.abs(inner), axis=1, initial=0)
        for column in np.flatnonzero(np.abs(numbers[:, row]) > largest).tolist():
            value, mark = float(numbers[column, row]), marks[column]
            cell = _Cell(row, column, value, None if np.isnan(inner[column]).all() else mark)
            terms = inner[column] if cell.mark else _terms_of(end.cells[row + 1 :, column], None)
            if math.isfinite(value) and not _Terms().add(terms).rule_out(value, times=2):
                yield cell


def _column_sums(end: TableEnd, cells: Sequence[_Cell], scan: Scan) -> dict[_Cell, _Terms]:
    """The terms of each cell that is not ruled out: its column, without it and the rows beyond."""
    columns = sorted({cell.column for cell in cells})
    sums = {cell: _Terms() for cell in cells}
    held = dict.fromkeys(cells, np.empty(0))  # the latest terms, which may yet be the last ones
    for number, frame in enumerate(scan(columns) if cells else ()):
        for cell in list(sums):
            terms = _terms_of(frame[:, columns.index(cell.column)], cell.mark)
            if end.is_top:
                terms = terms[1:] if number == 0 else terms
            else:
                terms, held[cell] = np.split(np.append(held[cell], terms), [-cell.row - 1])
            if sums[cell].add(terms).rule_out(cell.value, times=2):
                del sums[cell]
        if not sums:
            break
    return sums


def _is_close(cell: _Cell, text: str, total: float, terms: _Terms) -> bool:
    if cell.mark is None:
        return cell.value == total
    decimals = re.search(rf"[{cell.mark}](\d*)", text)
    unit = 10.0 ** -len(decimals[1]) if decimals else 1.0
    rounding = min(unit * (0.5 + math.sqrt(terms.count)), _MOST_ROUNDING * abs(cell.value))
    return abs(cell.value - total) <= rounding + 1e-7 * terms.magnitude


def _is_unlike_data(
    end: TableEnd, numbers: np.ndarray, cell: _Cell, terms: _Terms, summed: set[int]
) -> bool:
    """For a sum of few terms: whether the row's other cells are blanks and one caption."""
    captions, has_gap = 0, False
    for column in set(range(end.cells.width)) - summed:
        text, inner = end.cells[cell.row, column], end.cells[cell.row + 1 :, column]
        if text and (text in inner or not np.isnan(numbers[column, cell.row])):
            return False
        if text:
            captions += 1
            has_gap |= not np.isnan(numbers[column, cell.row + 1 :]).any()
        else:
            has_gap |= "" not in inner
    if captions > 1 or terms.nonzero < 2:
        return False
    return has_gap or (captions == 1 and terms.nonzero >= _SUGGESTIVE_TERMS)


def _is_statistic(value: float, terms: _Terms) -> bool:
    """Whether a cell below a column's total is blank, or the mean or number of its terms."""
    mean = terms.total / terms.count
    return math.isnan(value) or value == terms.count or math.isclose(value, mean, rel_tol=0.01)


def warning(lines: Sequence[int]) -> str:
    below = ", and the summary below it" if len(lines) > 1 else ""
    return f"left out this row, which holds the totals of the others{below}"
