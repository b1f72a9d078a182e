"""Applying a function for one value to a column."""

from collections.abc import Callable

import numpy as np
import polars as pl
from polars.datatypes import DataTypeClass


def map_distinct(
    function: Callable[..., object], cells: pl.Series, dtype: DataTypeClass = pl.String
) -> pl.Series:
    """Return the function's result for each cell. It is called once for each distinct one."""
    values = cells.to_list()
    results = {value: function(value) for value in set(values)}
    return pl.Series(cells.name, [results[value] for value in values], dtype)


def patched(usual: pl.Series, is_odd: pl.Series, odd: pl.Series) -> pl.Series:
    """Return `usual` with the values of `odd` in the marked rows."""
    if len(odd) in (0, len(usual)):
        return odd if len(odd) else usual
    return usual.clone().scatter(is_odd.arg_true(), odd)


def flat(lists: pl.Series) -> tuple[pl.Series, np.ndarray]:
    """Return all the lists' items, and the row that each is from."""
    rows = np.repeat(np.arange(len(lists)), lists.list.len().fill_null(0).to_numpy())
    return lists.explode(empty_as_null=False, keep_nulls=False), rows


def nested(items: pl.Series, rows: np.ndarray, count: int) -> pl.Series:
    """Undo `flat`, for a column of `count` lists. An empty one becomes null."""
    lists = pl.DataFrame({"row": rows, "items": items}).group_by("row").agg("items")
    every = pl.DataFrame({"row": np.arange(count)})
    return every.join(lists, "row", "left", maintain_order="left")["items"].alias(items.name)
