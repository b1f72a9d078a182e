"""The filter `where`: which items have certain values in their describing columns."""

import contextlib
import functools
import json
from collections.abc import Iterable, Mapping
from typing import TypeGuard

import numpy as np

from rowmill.recipes.data.features.columns import Column
from rowmill.recipes.data.features.tokens import TokenFeature
from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.data.names import shown
from rowmill.recipes.tasks.records.index import TokenIndex
from rowmill.recipes.tasks.retrieval.attributes import Attributes, common, place_of, tokens_in
from rowmill.recipes.tasks.retrieval.log import Entities


def conditions(where: object) -> dict[object, list[object]]:
    """Return each column's values, of which any one will do. The `repr` then shows them all."""
    if isinstance(where, str):  # A tensor in a request can hold an object only as JSON.
        with contextlib.suppress(ValueError, RecursionError):
            where = json.loads(where)
    if not isinstance(where, Mapping):
        raise ValueError("where must map columns to values, as in {'genre': 'Drama'}")
    return {name: list(own) if is_list(own) else [own] for name, own in where.items()}


def matching(
    where: object, items: Entities, attributes: Attributes | None, count: int
) -> np.ndarray:
    """Return whether each item's number, up to `count`, meets the condition on every column."""
    columns, is_match = items.side.columns[1:], np.ones(count, bool)
    having = functools.partial(_by_tables, items) if attributes is None else attributes.having
    for name, wanted in conditions(where).items():
        place, has_any = place_of(str(name), columns), np.zeros(count, bool)
        for value in wanted:
            try:
                if value is None:
                    raise ValueError("a value is missing; leave the column out to allow any")
                has_any[having(place, columns[place], value)] = True
            except ValueError as error:
                raise ValueError(f"where, column {shown(str(name))}: {error}") from None
        is_match &= has_any
    return is_match


def is_list(value: object) -> TypeGuard[Iterable[object]]:
    is_scalar = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not is_scalar


def _by_tables(items: Entities, place: int, column: Column, wanted: object) -> np.ndarray:
    """Stand in for `Attributes.having`, for the values that have a table row."""
    feature, bag = items.side.describing[place], items.rows.bags[place]
    rows = [RARE]
    if isinstance(feature, TokenFeature):
        rows = list(map(TokenIndex(feature).row, tokens_in(column, wanted)))
    if RARE in rows:
        raise ValueError("this model keeps no numbers or rare values to filter by; train it anew")
    owners = np.arange(len(bag.lengths)).repeat(bag.lengths)
    return common([owners[bag.ids == row] for row in rows])
