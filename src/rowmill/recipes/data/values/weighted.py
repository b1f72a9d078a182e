"""The items of a weighted bag. Each has a value, which text writes as libsvm does: `7:0.5`."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from rowmill.recipes.data.names import shown
from rowmill.recipes.data.values.objects import unwrapped
from rowmill.recipes.data.values.rules import ValueRules
from rowmill.recipes.data.values.series import flat, nested

# A column of this type is a weighted bag.
WEIGHTED = pl.List(pl.Struct({"item": pl.String, "value": pl.Float64}))
MARKS = "|, \t"  # that may join the items in a text
LARGEST = float(np.finfo(np.float32).max)


class WeightedItems(NamedTuple):
    """All the items of a column, in the order of their rows. None has the value 0."""

    items: pl.Series
    values: np.ndarray
    rows: np.ndarray

    @classmethod
    def of_column(cls, cells: pl.Series) -> "WeightedItems":
        """Take a column of the type `WEIGHTED` apart."""
        pairs, rows = flat(cells)
        return cls(pairs.struct.field("item"), pairs.struct.field("value").to_numpy(), rows)

    def column(self, count: int) -> pl.Series:
        """Return the items as a column of `count` rows, of the type `WEIGHTED`."""
        pairs = pl.DataFrame({"item": self.items, "value": self.values}).to_struct()
        return nested(pairs, self.rows, count)

    def take(self, places: np.ndarray) -> "WeightedItems":
        return WeightedItems(self.items.gather(places), self.values[places], self.rows[places])

    def nonzero(self) -> "WeightedItems":
        """Return them without those of the value 0, which means the same as being absent."""
        return self if self.values.all() else self.take(np.flatnonzero(self.values))


def items_in(value: object, rules: ValueRules) -> list[tuple[str, float]]:
    """Return the items of a mapping, or of a bag of texts such as `7:0.5`, with their values."""
    if isinstance(value, Mapping):
        pairs = [(rules.cleaned(rules.text(k)), _number(k, v)) for k, v in value.items()]
    else:
        pairs = list(map(_pair, rules.items(value, MARKS)))
    return [(item, number) for item, number in pairs if item and number]


def _pair(text: str) -> tuple[str, float]:
    parts = text.split(":")
    if len(parts) != 2 or not parts[0]:
        raise ValueError(f"{shown(text)} is not an item with its value, as in 7:0.5")
    return parts[0].strip(), _number(parts[0], parts[1].strip())


def _number(item: object, value: object) -> float:
    try:
        number = float(unwrapped(value))  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) <= LARGEST:
        raise ValueError(
            f"the value of {shown(str(item))} is {shown(str(value))}, and must be a finite number "
            "within the range of float32"
        )
    return number


def items_of(texts: pl.Series, rows: np.ndarray, where: Callable[[int], str]) -> WeightedItems:
    """Return `items_in` for a column, given as its `texts` such as `7:0.5` and the row of each."""
    items, written = texts.str.splitn(":", 2).struct.unnest()
    values = written.cast(pl.Float64, strict=False).to_numpy(writable=True)
    for place in np.flatnonzero(~(abs(values) <= LARGEST) | (items == "").to_numpy()).tolist():
        try:
            _, values[place] = _pair(texts[place])
        except ValueError as error:
            raise ValueError(f"{where(rows[place])}: {error}") from None
    return WeightedItems(items.str.strip_chars(), values, rows).nonzero()
