"""Side tables in retrieval: they describe users and items, and bring in ids that have no event."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from rowmill.recipes.data.features.columns import Column, selection_of
from rowmill.recipes.data.features.joining import report_absent
from rowmill.recipes.data.features.side_tables import ABSENT, SideTable
from rowmill.recipes.data.features.table_files import TableFile
from rowmill.recipes.data.names import find, listed, shown
from rowmill.recipes.data.reading.chunk import Selection
from rowmill.recipes.tasks.retrieval.attributes import Attributes
from rowmill.recipes.tasks.retrieval.id_map import IdMap
from rowmill.recipes.tasks.retrieval.log import Entities, InteractionLog
from rowmill.recipes.tasks.retrieval.sides import kept


def with_table_columns(
    sides: Sequence[tuple[str, ...]], files: Sequence[TableFile], ignored: Collection[str]
) -> list[tuple[str, ...]]:
    """Return the users' and the items' columns, each with those of its tables added."""
    ids = [side[0] for side in sides]
    for file in files:
        if file.key not in ids:
            raise ValueError(
                f"{file.name} is joined by {shown(file.key)}; in retrieval a side table describes "
                f"users or items, so its key is one of {listed(ids)}"
            )
    added = [
        [name for file in files if file.key == own for name in file.names if name not in ignored]
        for own in ids
    ]
    return [tuple(dict.fromkeys([*side, *own])) for side, own in zip(sides, added, strict=True)]


def read_tables(
    files: Sequence[TableFile], columns: Sequence[Sequence[Column]]
) -> tuple[SideTable, ...]:
    """Read the describing columns. The items' ignored ones are kept too, to be shown in lists."""
    (_, *of_users), (item, *of_items) = columns
    tables = []
    for file in files:
        others = [n for n in file.names if _is_readable(file, n)] if file.key == item.name else []
        tables.append(file.holding(selection_of([item, *of_users, *of_items], others)))
    return tuple(tables)


def _is_readable(file: TableFile, name: str) -> bool:
    """A column may have been ignored because it holds nested objects."""
    with contextlib.suppress(ValueError):
        return next(file.dataset.chunks(Selection([name])), None) is not None
    return False


def count_absent(table: SideTable, ids: IdMap, origin: str, *, needs_a_match: bool) -> None:
    """Warn of the log's rows whose id the table lacks."""
    tokens, counts = ids.spellings()["token"], np.bincount(ids.numbers())
    if len(absent := np.flatnonzero(table.rows_of(tokens[: len(counts)]) == ABSENT)):
        first = origin, tokens[int(absent[0])]
        report_absent(table, first, counts[absent].sum(), counts.sum(), needs_a_match=needs_a_match)


def describe(
    ids: IdMap,
    columns: Sequence[Column],
    table: SideTable,
    rows: np.ndarray,
    known: Entities | None = None,
) -> None:
    """Add these rows of a table to what a log says of its ids. The log's own values win.

    Args:
        ids: What was read of the log.
        columns: The side's, with the id's first.
        table: One of that side's tables.
        rows: Those that are new to the model, or have changed.
        known: The model's ids of that side, if it has any yet.
    """
    spellings = ids.spellings()["token"]
    if known:
        spellings = pl.concat([spellings, known.side.id.vocabulary.tokens]).unique(
            maintain_order=True
        )
    # An id keeps the spelling that the log gave it. Only the others take the table's.
    is_wanted = np.isin(matches := table.rows_of(spellings), rows)
    others = np.setdiff1d(rows, matches)
    names = table.keys.vocabulary.entries["token"].gather(others)
    describing = [column for column in columns[1:] if column.name in table.cells]
    numeric = list(dict.fromkeys(c.name for c in describing if c.kind == "numeric"))
    places = np.append(matches[is_wanted], others)
    chunk = table.chunk([column.name for column in describing], places)
    numbers = np.reshape([table.numbers[name][places] for name in numeric], (-1, len(places)))
    spellings = pl.concat([spellings.filter(is_wanted), names])
    ids.add_descriptions(replace(chunk, numbers=numbers), spellings, describing, numeric)


def without_descriptions(log: InteractionLog, table: SideTable, rows: np.ndarray) -> InteractionLog:
    """Forget what these rows of a table said, so that an emptied cell does not keep its value."""
    is_users = table.key == log.users.side.name
    entities = log.users if is_users else log.items
    is_changed = np.append(False, np.isin(table.rows_of(entities.side.id.vocabulary.tokens), rows))
    places = [n for n, own in enumerate(entities.side.columns[1:]) if own.name in table.cells]
    bags = list(entities.rows.bags)
    for place in places:
        bags[place] = kept(bags[place], ~is_changed.repeat(bags[place].lengths))
    entities = replace(entities, rows=replace(entities.rows, bags=tuple(bags)))
    if is_users:
        return replace(log, users=entities)
    if (attributes := log.attributes) is not None:
        is_stale = np.isin(attributes.columns, places) & is_changed[attributes.items]
        attributes = Attributes(*(own[~is_stale] for own in attributes))
    return replace(log, items=entities, attributes=attributes)


class KeptColumns:
    """Adds columns of the side tables to a model's lists.

    Args:
        tables: The model's.
        names: The columns that `--keep` asks for.
        ids: For each key, the lists' column that has its ids.
        taken: The lists' own columns.
    """

    def __init__(
        self,
        tables: Sequence[SideTable],
        names: str | Sequence[str],
        ids: Mapping[str, str],
        taken: Collection[str],
    ) -> None:
        owners = {name: table for table in tables if table.key in ids for name in table.cells}
        names = [names] if isinstance(names, str) else names
        if names and not owners:
            raise ValueError("--keep copies columns of side tables; train with --join to have one")
        found = [find(name, list(owners), "the model's side tables") for name in names]
        if clashes := [name for name in found if name in taken]:
            raise ValueError(f"cannot keep {shown(clashes[0])}: the results have that column")
        self._owners, self._ids = {name: owners[name] for name in found}, ids

    def added_to(self, lists: pl.DataFrame) -> pl.DataFrame:
        rows = {own: own.rows_of(lists[self._ids[own.key]]) for own in set(self._owners.values())}
        return lists.with_columns(
            table.chunk([name], rows[table]).text(name).alias(name)
            for name, table in self._owners.items()
        )
