"""The exact values that describe each item, for the filter `where`.

The towers know a number only by its range, and a rare value not at all, so they cannot serve.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
import xxhash

from rowmill.recipes.data.features.columns import Column
from rowmill.recipes.data.names import key, listed, shown
from rowmill.recipes.data.values.identity import identity

_BOUNDS = {"min": np.greater_equal, "max": np.less_equal}


class Attributes(NamedTuple):
    """Each entry says that an item has a value in a column. Columns count as `Side.describing`."""

    columns: np.ndarray
    items: np.ndarray
    values: np.ndarray  # int64: a token's hash, or a number's bits

    @classmethod
    def none(cls) -> "Attributes":
        return cls(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.int64))

    def updated(
        self, columns: Sequence[Column], values: Mapping[str, pl.DataFrame]
    ) -> "Attributes":
        """Take each column's frame of `owner` and `value` in place of earlier entries."""
        parts, is_kept = [], np.ones(len(self.items), bool)
        for place, column in enumerate(columns):
            owners, own = values[column.table]["owner"].to_numpy(), values[column.table]["value"]
            if column.kind == "numeric":
                codes = own.to_numpy().astype(np.float64).view(np.int64)
            else:
                hashes = {token: _hash(column, token) for token in own.unique().to_list()}
                codes = own.replace_strict(hashes, return_dtype=pl.Int64).to_numpy()
            is_kept &= (self.columns != place) | ~np.isin(self.items, owners)
            parts.append((np.full(len(owners), place), owners, codes))
        joined = zip((values[is_kept] for values in self), *parts, strict=True)
        return Attributes(*(np.concatenate(own).astype(own[0].dtype) for own in joined))

    def having(self, place: int, column: Column, wanted: object) -> np.ndarray:
        """Return the items that have one value, or for numbers also `{"min": .., "max": ..}`."""
        own = self.columns == place
        items, values = self.items[own], self.values[own]
        if column.kind == "numeric":
            return items[_is_within(values.view(np.float64), column, wanted)]
        found = [items[values == _hash(column, token)] for token in tokens_in(column, wanted)]
        return common(found)


def _hash(column: Column, token: str) -> int:
    token = identity(token, column.day_first) if column.has_identities else token
    return xxhash.xxh3_64_intdigest(token.encode(errors="surrogatepass")) >> 1


def _is_within(numbers: np.ndarray, column: Column, wanted: object) -> np.ndarray:
    bounds = wanted if isinstance(wanted, Mapping) else dict.fromkeys(_BOUNDS, wanted)
    is_within = np.ones(len(numbers), bool)
    for name, bound in bounds.items():
        if name not in _BOUNDS:
            raise ValueError(f"a range has 'min' and 'max', and no {shown(str(name))}")
        if math.isnan(number := column.rules.number(bound)):
            raise ValueError("a number is missing")
        is_within &= _BOUNDS[name](numbers, number)
    return is_within


def tokens_in(column: Column, wanted: object) -> list[str]:
    if isinstance(wanted, Mapping):
        raise ValueError(f"it is a {column.kind} column, so it has no ranges")
    return column.spellings_in(wanted)


def common(found: Sequence[np.ndarray]) -> np.ndarray:
    """Return the items that are in all of these arrays, and none if there is no array."""
    items = found[0] if found else np.empty(0, np.int32)
    for other in found[1:]:
        items = np.intersect1d(items, other)
    return items


def place_of(name: str, columns: Sequence[Column]) -> int:
    """Return which of the describing columns `where` means. One read both ways is a number."""
    places = [place for place, column in enumerate(columns) if key(column.name) == key(name)]
    if not places:
        known = listed(dict.fromkeys(column.name for column in columns))
        advice = f"those are {known}" if columns else "train with --item ID,COLUMN,... to have some"
        raise ValueError(f"where: {shown(name)} is not a column that describes the items; {advice}")
    return places[0]
