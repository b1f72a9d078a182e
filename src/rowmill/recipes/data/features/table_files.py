"""Reading what `--join` names: to make a side table, or to bring one up to date."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from rowmill.recipes.data.features.columns import Column
from rowmill.recipes.data.features.side_tables import SideTable, in_one_form, kept_cells
from rowmill.recipes.data.features.tokens import TokenFeature
from rowmill.recipes.data.names import find, key, listed, shown
from rowmill.recipes.data.reading.chunk import Chunk, Selection
from rowmill.recipes.data.reading.dataset import Data, Dataset
from rowmill.recipes.data.reading.layout import Expected
from rowmill.recipes.monitor import log
from rowmill.recipes.settings import ReadOptions

# A table in any form of `Data`, `"FILE:KEY"`, a pair of a table and its key, or a list of these.
Joins = Data


class JoinRequest(NamedTuple):
    """One `--join`. A key is written as `KEY`, or as `LOG_KEY=TABLE_KEY` if the names differ."""

    data: Data
    key: str | None = None

    @property
    def keys(self) -> list[str]:
        return self.key.split("=", 1) if self.key else []

    def open(self, reading: ReadOptions, names: Sequence[str]) -> Dataset:
        """Open the table, whose header has one of these `names`. `--columns` is the log's alone."""
        own, expected = replace(reading, format=None, columns=()), Expected(self.keys[-1:] or names)
        try:
            return Dataset(self.data, own, expected)
        except ValueError as error:
            if own.separator is not None:  # That may be the log's alone, too.
                return self.open(replace(reading, separator=None), names)
            advice = "a side table needs a header, with a column of ids that the log has too"
            problem, found, _ = str(error).partition("if the file has no header")
            raise ValueError(problem + advice if found else problem) from None


def join_requests(given: Joins) -> list[JoinRequest]:
    if given is None:
        return []
    if isinstance(given, str | os.PathLike):
        return [_path_and_key(os.fspath(given))]
    if not isinstance(given, list | tuple) or _are_records(given):
        return [JoinRequest(given)]
    if isinstance(given, tuple) and len(given) == 2 and _is_key(given[1]):
        return [JoinRequest(*given)]
    return [request for item in given for request in join_requests(item)]


def _path_and_key(text: str) -> JoinRequest:
    """A path may have colons of its own, and so may a column's name."""
    if not Path(text).exists():
        for place in reversed([place for place, mark in enumerate(text) if mark == ":"]):
            if place and Path(text[:place]).exists():
                return JoinRequest(text[:place], text[place + 1 :] or None)
    return JoinRequest(text)


def _is_key(item: object) -> bool:
    return isinstance(item, str) and not Path(_path_and_key(item).data).is_file()


def _are_records(items: Sequence[object]) -> bool:
    """Tell a list of dicts that are rows from one of dicts that are tables."""
    if not items or not isinstance(first := items[0], Mapping):
        return False
    return any(isinstance(value, str) or not hasattr(value, "__len__") for value in first.values())


class TableFile:
    """A table that is to be joined to a training log. Only the columns that are asked for are read.

    Args:
        request: The table, and perhaps its key.
        source: The log.
        reading: The options for text files.
        roles: The log's label, weight and time, which never come from a table.
    """

    def __init__(
        self, request: JoinRequest, source: Dataset, reading: ReadOptions, roles: Sequence[str]
    ) -> None:
        self.dataset = table = request.open(reading, source.names)
        self.name, self._was_read = str(table), False
        in_log, of_roles = {key(name): name for name in source.names}, set(map(key, roles))
        shared = [name for name in table.names if key(name) in in_log.keys() - of_roles]
        if not request.keys and len(shared) != 1:
            raise _no_evident_key(table, source, shared)
        keys = request.keys or shared
        self.key = find(keys[0], source.names, source.origin)
        self._own_key = find(keys[-1], table.names, table.origin)
        if key(self.key) in of_roles:
            raise ValueError(f"{shown(self.key)} is the label, weight or time, and cannot be a key")
        others = [name for name in table.names if key(name) not in map(key, keys)]
        if left_out := [name for name in others if key(name) in of_roles]:
            log.warning(f"{table} has {listed(left_out)} too; only the log's own is read")
        self.names = [in_log.get(key(name), name) for name in others if name not in left_out]

    def holding(self, selection: Selection) -> SideTable:
        """Read those columns of the selection that the table has."""
        wanted = set(map(key, [*selection.cells, *selection.numbers]))
        names = [name for name in self.names if key(name) in wanted]
        keys = TokenFeature.empty(Column(self.key, "categorical", rules=selection.rules))
        empty = SideTable(
            Path(self.name).name,
            keys,
            self._own_key,
            cells={name: pl.Series(name, [""]) for name in names},
            numbers={name: np.full(1, np.nan) for name in names if name in selection.numbers},
        )
        columns = [Column(n, "categorical" if n in selection.single else "bag") for n in names]
        table, _ = merged(empty, self.dataset, self._own_key, columns, warns=not self._was_read)
        self._was_read = True
        return table


def _no_evident_key(table: Dataset, source: Dataset, shared: Sequence[str]) -> ValueError:
    if shared:
        return ValueError(
            f"{table} and {source} share the columns {listed(shared)}; name the key, as in "
            f"--join FILE:{shared[0]}"
        )
    return ValueError(
        f"{table} has {listed(table.names)}, and no column of ids that {source} has too; if the "
        "key has two names, give both, as in --join FILE:product_id=id"
    )


def merged(
    table: SideTable,
    source: Dataset,
    own_key: str,
    columns: Sequence[Column],
    *,
    warns: bool = True,
) -> tuple[SideTable, np.ndarray]:
    """Return the table with the source's rows added or in place of its own, and where those are.

    Args:
        table: It is left as it is.
        source: It has all the table's columns.
        own_key: The source's column of ids.
        columns: How the model reads the table's columns. One that is not listed may hold anything.
        warns: Say so if rows have no id.
    """
    by_name, rules = {column.name: column for column in columns}, table.keys.column.rules
    single = {own_key, *(column.name for column in columns if column.kind != "bag")}
    selection = Selection([own_key, *table.cells], list(table.numbers), single, rules)
    chunks = _with_ids(list(source.chunks(selection)), own_key, source, warns)
    ids = pl.concat([chunk.cells[own_key] for chunk in chunks])
    counts = pl.DataFrame({"token": ids}).with_columns(count=pl.lit(1, pl.Int64))
    keys, rows = table.keys.grown(counts, lambda new: np.ones(len(new), bool))
    _refuse_repeats(rows, chunks, own_key)
    places = np.arange(len(keys.vocabulary))
    places[rows] = len(table) + np.arange(len(rows))
    cells, numbers = {}, {}
    for name, old in table.cells.items():
        parts = [old, *(kept_cells(chunk, name) for chunk in chunks)]
        column = by_name.get(name) or Column(name, "bag", rules=rules)
        cells[name] = pl.concat(in_one_form(parts, column), rechunk=True).gather(places).alias(name)
    for position, (name, known) in enumerate(table.numbers.items()):
        numbers[name] = np.concatenate([known, *(c.numbers[position] for c in chunks)])[places]
    return replace(table, keys=keys, cells=cells, numbers=numbers), rows


def _with_ids(chunks: list[Chunk], own_key: str, source: Dataset, warns: bool) -> list[Chunk]:
    """Return the chunks with their ids as text, and without the rows that have none."""
    found, without = [], list[str]()
    for chunk in chunks:
        ids = kept_cells(chunk, own_key)
        chunk, has_id = replace(chunk, cells={**chunk.cells, own_key: ids}), (ids != "").to_numpy()
        without += map(chunk.where, np.flatnonzero(~has_id).tolist())
        found.append(chunk if has_id.all() else chunk.take(np.flatnonzero(has_id)))
    if not sum(map(len, found)):
        raise ValueError(f"{source} has no rows with a {shown(own_key)}")
    if without and warns:
        log.warning(
            f"{without[0]}: no {shown(own_key)}; such rows are left out, {len(without):,} in all"
        )
    return found


def _refuse_repeats(rows: np.ndarray, chunks: Sequence[Chunk], own_key: str) -> None:
    if not (is_repeated := np.bincount(rows) > 1).any():
        return
    starts, mentions = np.cumsum([0, *map(len, chunks)]), []
    for place in np.flatnonzero(rows == rows[is_repeated[rows].argmax()])[:2]:
        number = int(starts.searchsorted(place, "right")) - 1
        chunk, row = chunks[number], int(place - starts[number])
        mentions.append((chunk.where(row), shown(chunk.cells[own_key][row])))
    (first, earlier), (second, later) = mentions
    raise ValueError(
        f"{second}: the key {later} in {shown(own_key)} is repeated, after {earlier} in {first}; "
        f"a side table has one row for each id, and this has several for {is_repeated.sum():,}"
    )
