"""A file's numeric columns, whose decimal mark is never guessed."""

import itertools
from collections.abc import Callable, Iterable

import polars as pl

from rowmill.recipes.data.names import shown
from rowmill.recipes.data.values.numbers import evident_mark, is_missing, is_number, numbers_with
from rowmill.recipes.data.values.rules import ValueRules


class NumberReader:
    """Reads the numeric columns of one file, and remembers each column's decimal mark.

    The mark is the one that `--decimal` names, or else the one that the column's values show, or
    the file's other columns, or training's `--decimal`. Failing all, `1,250` is refused.

    Args:
        decimal: The mark that the user has named for this file.
        doubt_points: Even `1.250` is in doubt. Spreadsheets with a decimal comma put semicolons or
            tabs between fields, so this holds for those.
    """

    def __init__(self, decimal: str | None, *, doubt_points: bool = False) -> None:
        self.decimal, self._doubt_points = decimal, doubt_points
        self._marks: dict[str, str] = {}

    def takes_points(self, names: Iterable[str], text: bytes) -> bool:
        """Return whether a parser of decimal points alone reads these columns of `text` right."""
        marks = {self._mark(name) for name in names}
        return "," not in marks and (marks == {"."} or not self._doubt_points or b"." not in text)

    def read(
        self, cells: pl.DataFrame, rules: ValueRules, where: Callable[[int], str]
    ) -> pl.DataFrame:
        """Return columns of cleaned text as float64, with nulls for what is missing."""
        plain = cells.select(pl.all().cast(pl.Float64, strict=False))
        unread = plain.select(pl.all().is_null()).to_numpy() & (cells != "").to_numpy()
        odd = set(itertools.compress(cells.columns, unread.any(0)))
        in_doubt = any(cells[name].str.contains(r",|\..*\.").any() for name in odd)
        if self._doubt_points or rules.may_group_with_points:
            in_doubt = in_doubt or any(c.str.contains(".", literal=True).any() for c in cells)
        if in_doubt and not self.decimal:
            for column in cells:
                if column.name not in self._marks and (mark := evident_mark(column)):
                    self._marks[column.name] = mark
        careful = []
        for column in cells:
            mark = self._mark(column.name) or rules.decimal
            if in_doubt and not mark:
                self._refuse_ambiguous(column, rules, where)
            if column.name in odd or mark == ",":
                careful.append(_read_column(column, mark or ".", where))
        return plain.with_columns(careful)

    def _mark(self, name: str) -> str | None:
        """Return the column's own mark, or else the one on which the other columns agree."""
        others = set(self._marks.values())
        return self.decimal or self._marks.get(name) or (others.pop() if len(others) == 1 else None)

    def _refuse_ambiguous(
        self, cells: pl.Series, rules: ValueRules, where: Callable[[int], str]
    ) -> None:
        # Whoever writes three decimals writes 7.000, so a bare 7 beside 1.250 hints at thousands.
        has_hint = self._doubt_points and cells.str.contains(r"^-?[1-9][0-9]{0,2}$").any()
        unsure = cells.str.contains("[.,]" if has_hint or rules.doubts_points else ",")
        if unsure.any() and (unsure := unsure & is_number(cells)).any():
            row = unsure.arg_true()[0]
            raise ValueError(
                f"{where(row)}: the {'comma' if ',' in cells[row] else 'point'} in "
                f"{shown(cells[row])}, column {shown(cells.name)}, may mark decimals or thousands; "
                "name the file's decimal mark with --decimal , or --decimal ."
            )


def _read_column(cells: pl.Series, mark: str, where: Callable[[int], str]) -> pl.Series:
    numbers = numbers_with(cells, mark)
    if (bad := numbers.is_null() & ~is_missing(cells)).any():
        row = bad.arg_true()[0]
        if is_number(cells[row : row + 1]).item():
            cause = f"does not fit the decimal mark {mark!r} of the other values; correct it"
        else:
            cause = "is not a number; correct it or leave it empty"
        raise ValueError(
            f"{where(row)}: {shown(cells[row])} in the numeric column {shown(cells.name)} "
            f"{cause}, or train with --categorical or --ignore for that column"
        )
    return numbers.alias(cells.name)
