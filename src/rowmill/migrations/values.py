"""How the models of earlier releases read values. They go on doing so, as their tokens need."""

import datetime
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import polars as pl

from rowmill.recipes.data.features.columns import Column
from rowmill.recipes.data.features.vocabulary import Vocabulary
from rowmill.recipes.data.values.objects import unwrapped
from rowmill.recipes.data.values.rules import ValueRules
from rowmill.recipes.data.values.series import flat
from rowmill.recipes.data.values.text import checked


@dataclass(frozen=True)
class Version2Rules(ValueRules):
    """In release 0.2 bytes were hexadecimal, times had no fraction, and few spaces were spaces."""

    version: int = 2

    blanks: ClassVar = " \t\n\r\x00\x0b\x0c\xa0\u2007\u200b\u202f\u3000\ufeff"
    odd_space: ClassVar = None
    refuses_lists: ClassVar = False

    def text(self, value: object) -> str:
        if type(value) is bytes:
            return checked(value.hex())
        if type(value) is str:  # Half of a surrogate pair was a question mark.
            value = value.encode(errors="replace").decode()
        return f"{value:%H:%M:%S}" if type(value) is datetime.time else super().text(value)

    def is_packed(self, value: object) -> bool:
        return False

    def texts(self, cells: pl.Series) -> pl.Series:
        if cells.dtype == pl.Binary:
            cells = cells.bin.encode("hex")
        elif cells.dtype == pl.Time:
            cells = cells.cast(pl.String)
        return super().texts(cells.to_physical() if cells.dtype == pl.Duration else cells)

    def item_texts(self, values: list[object]) -> list[str]:
        printed = [str(v) if isinstance(v, bytes | datetime.time) else v for v in values]
        return super().item_texts(printed)


@dataclass(frozen=True)
class Version1Rules(Version2Rules):
    """In release 0.1, besides, a token was its spelling, and a duration counted its own unit."""

    version: int = 1

    has_identities: ClassVar = False
    _AROUND_ITEMS: ClassVar = " \t\n'\""
    _POINT_ZERO: ClassVar = r"^(-?[0-9]+)\.0$"
    _ANY_MARK: ClassVar = "\x1f"  # joins a Python list until the column's own mark is known

    def text(self, value: object) -> str:
        if type(value) is datetime.timedelta:
            return str(value // datetime.timedelta(microseconds=1))
        return super().text(value)

    def durations_as_numbers(self, cells: pl.Series) -> pl.Series:
        return cells.to_physical() if cells.dtype == pl.Duration else cells

    def category(self, text: str, caseless: bool) -> str:
        text = super().category(text, caseless)
        return text if caseless else re.sub(self._POINT_ZERO, r"\1", text)

    def categories(self, cells: pl.Series, caseless: bool) -> pl.Series:
        cells = super().categories(cells, caseless)
        return cells if caseless else cells.str.replace(self._POINT_ZERO, "${1}")

    def printed(self, values: list[object]) -> str:
        return self._ANY_MARK.join(self.item_texts(values))

    def items(self, value: object, marks: str) -> list[str]:
        value = unwrapped(value)
        text = self.cleaned(self.printed(value) if isinstance(value, list) else self.text(value))
        items = text.replace(self._ANY_MARK, marks).strip("[]").split(marks)
        return list(filter(None, (item.strip(self._AROUND_ITEMS) for item in items)))

    def items_of(
        self, cells: pl.Series, marks: str, where: Callable[[int], str]
    ) -> tuple[pl.Series, np.ndarray]:
        if cells.dtype == pl.List:
            cells = self.cleaned_column(self.text_lists(cells).list.join(marks))
        texts = self.texts(cells).str.replace_all(self._ANY_MARK, marks, literal=True)
        items, rows = flat(texts.str.strip_chars("[]").str.split(marks))
        items = items.str.strip_chars(self._AROUND_ITEMS)
        present = (items != "").to_numpy()
        return items.filter(present), rows[present]


_RULES = {rules.version: rules for rules in (Version1Rules, Version2Rules, ValueRules)}


def column_of(stored: Mapping[str, Any]) -> Column:
    """Return the column that a `model.json` or a pickle of any release describes."""
    fields = {name: value for name, value in stored.items() if not name.startswith("_")}
    by_value = fields.pop("by_value", False)
    rules = fields.get("rules", {"version": 2 if by_value else 1})
    fields["rules"] = _RULES[rules["version"]](**rules)
    fields["compounds"] = tuple(fields.get("compounds", ()))
    return Column(**fields)


class PickledColumn:
    """Unpickling turns this into a `Column`."""

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(vars(column_of(state)))
        self.__class__ = Column  # type: ignore[assignment]


class PickledVocabulary:
    """Unpickling turns this into a `Vocabulary`. Release 0.1 pickled an index with it."""

    def __setstate__(self, state: Mapping[str, pl.DataFrame]) -> None:
        vars(self).update(vars(Vocabulary(state["entries"])))
        self.__class__ = Vocabulary  # type: ignore[assignment]
