"""How a model reads a value of any type: as text, as a category, as a list or as a number."""

import datetime
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import polars as pl

from rowmill.recipes.data.values import lists
from rowmill.recipes.data.values.numbers import SPACES, number_in
from rowmill.recipes.data.values.objects import unwrapped
from rowmill.recipes.data.values.series import flat, map_distinct, nested
from rowmill.recipes.data.values.text import checked, decoded, normalized

BLANKS = f" \t\n\r\x00\x0b\x0c\x85\u200b\u200e\u200f\u2028\u2029\u2060\ufeff{SPACES}"
NOT_A_NUMBER = "bytes that are not text are not a number"
_TICKS = {"ms": 10**3, "us": 10**6, "ns": 10**9}


@dataclass(frozen=True)
class ValueRules:
    """The rules that a model was trained with. It keeps them, as its tokens were made by them.

    Attributes:
        version: Tells stored rules apart. Changing a token's spelling needs a new one.
        decimal: Training's `--decimal`, which decides where new data does not show its mark.
        doubts_points: Training's numbers had decimal commas, so `1.250` alone is ambiguous.
    """

    version: int = 3
    decimal: str | None = None
    doubts_points: bool = False

    blanks: ClassVar[str] = BLANKS  # what is trimmed from a text
    odd_space: ClassVar[re.Pattern[str] | None] = re.compile(f"[{SPACES}]")
    has_identities: ClassVar[bool] = True  # whether spellings of one value share a token
    refuses_lists: ClassVar[bool] = True  # in a table's column that takes one value

    @property
    def may_group_with_points(self) -> bool:
        return self.decimal == "," or self.doubts_points

    def text(self, value: object) -> str:
        """Return one value as a text file would have it, not yet cleaned. A null is empty."""
        value = unwrapped(value)
        if isinstance(value, str):
            return checked(value)
        if value is None:
            return ""
        if isinstance(value, list):
            raise ValueError("it takes one value, not a list")
        if isinstance(value, Mapping):
            raise ValueError("an object with fields is not a value")
        if isinstance(value, bytes):
            return decoded(value)
        if isinstance(value, bool | np.bool_):
            return str(value).lower()
        if isinstance(value, datetime.timedelta):
            return str(value.total_seconds())
        if isinstance(value, datetime.time):
            return f"{value:%H:%M:%S.%f}".rstrip("0").removesuffix(".")
        if type(value) is datetime.datetime:
            return value.isoformat(" ", "microseconds")
        if type(value).__str__ is object.__str__ and type(value).__repr__ is object.__repr__:
            # Its text would be its address in memory.
            raise ValueError(f"an object of the type {type(value).__name__} is not a value")
        if isinstance(value, Iterator):
            raise ValueError("an iterator is not a value; make it a list")
        return checked(str(value))

    def is_packed(self, value: object) -> bool:
        """Return whether this is bytes that hold no text, and so no number that can be read."""
        return isinstance(value, bytes) and value != b"" and decoded(value) == value.hex()

    def texts(self, cells: pl.Series) -> pl.Series:
        """Return `text` for a column of one type. A list's items are cleaned and joined by bars."""
        if cells.dtype == pl.List:
            return self.cleaned_column(self.text_lists(cells).list.join("|").fill_null(""))
        if cells.dtype == pl.Struct:  # These are the items of a weighted bag.
            cells = cells.struct.field("item") + ":" + cells.struct.field("value").cast(pl.String)
        elif cells.dtype == pl.Binary:
            cells = self._decoded(cells)
        elif cells.dtype == pl.Time:
            cells = cells.dt.to_string("%T%.9f").str.strip_chars_end("0").str.strip_suffix(".")
        elif (cells := self.durations_as_numbers(cells)).dtype.is_float():
            cells = cells.fill_nan(None)
        cells = cells if cells.dtype == pl.String else cells.cast(pl.String)
        return cells.fill_null("") if cells.has_nulls() else cells

    def _decoded(self, cells: pl.Series) -> pl.Series:
        if not cells.bin.contains(b"\0").any():
            try:
                return cells.cast(pl.String)
            except pl.exceptions.ComputeError:
                pass
        return map_distinct(self.text, cells)

    def text_lists(self, cells: pl.Series) -> pl.Series:
        """Return a column of lists with each item as `texts` has it."""
        if cells.dtype == pl.List(pl.String):
            return cells
        items, rows = flat(cells)
        present = items.is_not_null().to_numpy()
        return nested(self.texts(items.filter(present)), rows[present], len(cells))

    def durations_as_numbers(self, cells: pl.Series) -> pl.Series:
        """Return durations in seconds, whatever their unit. Any other column stays as it is."""
        if not isinstance(cells.dtype, pl.Duration):
            return cells
        seconds = cells.to_physical().to_numpy() / _TICKS[cells.dtype.time_unit]
        return pl.Series(cells.name, seconds, nan_to_null=True)

    def cleaned(self, text: str) -> str:
        """Return the text trimmed, in Unicode's composed form, and with plain spaces."""
        text = text.strip(self.blanks)
        if text.isascii():
            return text
        return normalized("NFC", self.odd_space.sub(" ", text) if self.odd_space else text)

    def cleaned_columns(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `cleaned` for columns of text. They go together, as a query has a fixed cost."""
        text = pl.all()
        frame = frame.select(text.fill_null("").str.strip_chars(self.blanks))
        is_ascii = frame.select(text.str.len_bytes().sum() == text.str.len_chars().sum())
        if not (places := [n for n, column in enumerate(is_ascii) if not column.item()]):
            return frame
        text = pl.nth(places)
        if self.odd_space:
            text = text.str.replace_all(self.odd_space.pattern, " ")
        return frame.with_columns(text.str.normalize("NFC"))

    def cleaned_column(self, cells: pl.Series) -> pl.Series:
        return self.cleaned_columns(cells.to_frame()).to_series()

    def category(self, text: str, caseless: bool) -> str:
        """Return the spelling by which a category's text is looked up."""
        text = self.cleaned(text)
        return text.lower() if caseless else text

    def categories(self, cells: pl.Series, caseless: bool) -> pl.Series:
        cells = self.cleaned_column(cells)
        return cells.str.to_lowercase() if caseless else cells

    def number(self, value: object) -> float:
        """Return one value as a number, or NaN if it is missing. Only text has a decimal mark."""
        if type(value) is float:
            return value
        text = self.cleaned(self.text(value))
        if self.is_packed(value := unwrapped(value)):
            raise ValueError(NOT_A_NUMBER)
        if isinstance(value, str | bytes):
            return number_in(text, self.decimal, doubts_points=self.doubts_points)
        return number_in(text)

    def item_texts(self, values: list[object]) -> list[str]:
        """Return `text` for each item of a Python list."""
        try:
            return list(map(self.text, values))
        except ValueError:
            if any(isinstance(unwrapped(item), list | Mapping) for item in values):
                raise ValueError(
                    "a list may hold only plain values; this one is nested too deeply"
                ) from None
            raise

    def printed(self, values: list[object]) -> str:
        """Return a Python list as the text of a list."""
        return json.dumps(self.item_texts(values), ensure_ascii=False)

    def items(self, value: object, marks: str) -> list[str]:
        """Return the items of a bag: a list, or a text that is printed or joined by `marks`."""
        if isinstance(value := unwrapped(value), list):
            items = self.item_texts(value)
        else:
            items = lists.items_in(self.cleaned(self.text(value)), marks)
        return list(filter(None, map(self.cleaned, items)))

    def items_of(
        self, cells: pl.Series, marks: str, where: Callable[[int], str]
    ) -> tuple[pl.Series, np.ndarray]:
        """Return `items` for a column whose text is cleaned: all of them, and the row of each."""
        if cells.dtype == pl.List:
            items, rows = flat(cells)
            items = self.texts(self.durations_as_numbers(items))
        else:
            items, rows = lists.items_of(self.texts(cells), marks, where)
        items = self.cleaned_column(items)
        present = (items != "").to_numpy()
        return (items, rows) if present.all() else (items.filter(present), rows[present])
