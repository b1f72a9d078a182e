"""Text to numbers, with decimal points or commas, and without guessing between the two."""

import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable

import polars as pl

from rowmill.recipes.data.names import shown

MISSING = (
    *("", "?", "-", "--", ".", "na", "n/a", "n.a.", "nan", "-nan", "null", "none", "nil"),
    *("<na>", "\\n", "missing", "unknown", "\u2013", "\u2014"),
    *("#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"),
)

# A whole number as each decimal mark's users write it, then the mark and the decimals.
_FORMS = {
    mark: rf"^[+-]?(?:[0-9]*|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{2,3}})*{group}[0-9]{{3}})"
    rf"(?:[{mark}][0-9]*)?(?:[eE][+-]?[0-9]+)?$"
    for mark, group in ((".", "[, '\u2019]"), (",", "[. '\u2019]"))
}
_INFINITE = r"(?i)^[+-]?inf(inity)?$"


def is_missing(cells: pl.Series) -> pl.Series:
    return cells.str.to_lowercase().is_in(MISSING)


def is_number(cells: pl.Series) -> pl.Series:
    """Which cells are a number under either decimal mark."""
    return with_mark(cells, ".").is_not_null() | with_mark(cells, ",").is_not_null()


def with_mark(cells: pl.Series, mark: str) -> pl.Series:
    """The cells as numbers with this decimal mark; null where they are not."""
    text = cells.str.normalize("NFKC").str.replace("\u2212", "-", literal=True)
    digits = text.str.replace_all(rf"[^0-9eE+\-{mark}]", "").str.replace(",", ".", literal=True)
    fits = text.str.contains(_FORMS[mark])
    infinite = text.str.contains(_INFINITE)
    number = pl.when(fits).then(digits).when(infinite).then(text).cast(pl.Float64, strict=False)
    return pl.select(number).to_series()


def number_in(text: str) -> float:
    """What a `NumberReader` makes of a file with just this cell, without Polars. NaN is missing."""
    if text.lower() in MISSING:
        return math.nan
    marks = ".," if "," in text or text.count(".") > 1 else "."
    readings = [number for mark in marks if (number := _read_one(text, mark)) is not None]
    if not readings:
        raise ValueError(f"{shown(text)} is not a number")
    if readings[1:]:
        raise ValueError(f"the comma in {shown(text)} may mark decimals or thousands")
    return readings[0]


def _read_one(text: str, mark: str) -> float | None:
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    if re.fullmatch(_FORMS[mark], text):
        text = re.sub(rf"[^0-9eE+\-{mark}]", "", text).replace(",", ".")
    elif not re.fullmatch(_INFINITE, text):
        return None
    try:
        return float(text)
    except ValueError:  # a sign or a mark without digits
        return None


def _evident_mark(cells: pl.Series) -> str | None:
    """The decimal mark that most values demand: 12,5 does, whereas 1,250 can be read with both."""
    cells = cells.filter(cells.str.contains("[.,]"))
    point, comma = with_mark(cells, ".").null_count(), with_mark(cells, ",").null_count()
    return None if point == comma else "." if point < comma else ","


class NumberReader:
    """Reads the numeric columns of one file, and remembers each column's decimal mark.

    Spreadsheets with a decimal comma put semicolons or tabs between fields. So unless commas stand
    there, even `1.250` is in doubt.
    """

    def __init__(self, decimal: str | None, *, doubt_points: bool = False) -> None:
        self.decimal, self.doubt_points = decimal, doubt_points
        self.marks: dict[str, str] = {}

    def takes_points(self, names: Iterable[str], text: bytes) -> bool:
        """Whether a parser of decimal points alone reads these columns of `text` right."""
        marks = {self._mark(name) for name in names}
        return "," not in marks and (marks == {"."} or not self.doubt_points or b"." not in text)

    def read(self, cells: pl.DataFrame, where: Callable[[int], str]) -> pl.DataFrame:
        """Columns of text as float64, with nulls for what is missing."""
        plain = cells.select(pl.all().cast(pl.Float64, strict=False))
        unread = plain.select(pl.all().is_null()).to_numpy() & (cells != "").to_numpy()
        odd = set(itertools.compress(cells.columns, unread.any(0)))
        in_doubt = any(cells[name].str.contains(r",|\..*\.").any() for name in odd) or (
            self.doubt_points and any(c.str.contains(".", literal=True).any() for c in cells)
        )
        if in_doubt and not self.decimal:
            for column in cells:
                if column.name not in self.marks and (mark := _evident_mark(column)):
                    self.marks[column.name] = mark
            for column in cells:
                if not self._mark(column.name):
                    self._refuse_ambiguous(column, where)
        careful = [c for c in cells if c.name in odd or self._mark(c.name) == ","]
        return plain.with_columns(self._read_column(c, where) for c in careful)

    def _mark(self, name: str) -> str | None:
        """The column's own mark, or else the one on which the other columns agree."""
        others = set(self.marks.values())
        return self.decimal or self.marks.get(name) or (others.pop() if len(others) == 1 else None)

    def _refuse_ambiguous(self, cells: pl.Series, where: Callable[[int], str]) -> None:
        # Who writes three decimals writes 7.000, so a bare 7 beside 1.250 hints at thousands.
        points = self.doubt_points and cells.str.contains(r"^-?[1-9][0-9]{0,2}$").any()
        unsure = cells.str.contains("[.,]" if points else ",")
        if unsure.any() and (unsure := unsure & is_number(cells)).any():
            row = unsure.arg_true()[0]
            raise ValueError(
                f"{where(row)}: the {'comma' if ',' in cells[row] else 'point'} in "
                f"{shown(cells[row])}, column {shown(cells.name)}, may mark decimals or thousands; "
                "name the file's decimal mark with --decimal , or --decimal ."
            )

    def _read_column(self, cells: pl.Series, where: Callable[[int], str]) -> pl.Series:
        mark = self._mark(cells.name) or "."
        numbers = with_mark(cells, mark)
        if (bad := numbers.is_null() & ~is_missing(cells)).any():
            row = bad.arg_true()[0]
            cause = (
                f"does not fit the decimal mark {mark!r} of the other values; correct it"
                if is_number(cells[row : row + 1]).item()
                else "is not a number; correct it or leave it empty"
            )
            raise ValueError(
                f"{where(row)}: {shown(cells[row])} in the numeric column {shown(cells.name)} "
                f"{cause}, or train with --categorical or --ignore for that column"
            )
        return numbers.alias(cells.name)
