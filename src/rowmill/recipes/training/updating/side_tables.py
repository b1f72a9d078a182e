"""The part of an update that brings new and changed rows into the model's side tables."""

from typing import NamedTuple

import numpy as np
import polars as pl

from rowmill.recipes.data.features.numeric import NumberFeature
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.features.side_tables import SideTable
from rowmill.recipes.data.features.table_files import JoinRequest, Joins, join_requests, merged
from rowmill.recipes.data.features.tokens import TokenFeature
from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.data.names import find, key, listed, shown
from rowmill.recipes.data.reading.dataset import Dataset
from rowmill.recipes.models.folder.record import Json
from rowmill.recipes.settings import ReadOptions

_ENOUGH_VALUES = 20  # that a column had, for their loss to be no chance
_LEAST_KEPT = 0.1  # of a column's values that the model knows
_UNIT_FACTOR = 5.0  # between a number and what it was, in the median


class TableChanges(NamedTuple):
    tables: tuple[SideTable, ...]  # all the model's, with the changes
    reports: list[Json]  # for each file, its `table` and the `new_rows` and `changed_rows`
    objection: str | None  # the evidence that a file is broken

    @property
    def is_empty(self) -> bool:
        return not any(own["new_rows"] or own["changed_rows"] for own in self.reports)


def changes_from(schema: Schema, join: Joins, reading: ReadOptions) -> TableChanges:
    """Read what `--join` names. A row replaces that of its id, and the other ids keep theirs."""
    tables, reports, objection = list(schema.side_tables), [], None
    for request in join_requests(join):
        if not tables:
            raise ValueError(
                "this model has no side tables, and an update cannot add one; "
                "train anew with --join"
            )
        source = request.open(reading, [n for t in tables for n in (t.own_key, t.key, *t.cells)])
        position, own_key = _target(tables, request, source)
        before = tables[position]
        features = [feature for feature in schema.features if feature.column.name in before.cells]
        after, rows = merged(before, source, own_key, [feature.column for feature in features])
        known = rows[rows < len(before)]
        counts = {
            "new_rows": len(rows) - len(known),
            "changed_rows": len(after.changed_rows(before)),
        }
        reports.append({"table": before.name, **counts})
        if any(counts.values()):
            tables[position] = after
        for feature in features:
            if not objection and (problem := _damage(feature, before, after, known)):
                objection = f"in {source}, the column {shown(feature.column.name)} {problem}"
    return TableChanges(tuple(tables), reports, objection)


def _target(tables: list[SideTable], request: JoinRequest, source: Dataset) -> tuple[int, str]:
    """Return the position of the table that a file is for, and the file's name for its key."""
    present, fitting = set(map(key, source.names)), []
    for position, table in enumerate(tables):
        names = [table.own_key, table.key]
        if request.keys:
            names = request.keys[-1:] if key(request.keys[0]) in map(key, names) else []
        if own_key := next((name for name in names if key(name) in present), None):
            absent = [name for name in table.cells if key(name) not in present]
            fitting.append((len(absent) / max(len(table.cells), 1), position, own_key, absent))
    if not fitting:
        keys = listed(table.key for table in tables)
        raise ValueError(f"{source} is none of the model's side tables, whose keys are {keys}")
    _, position, own_key, absent = min(fitting)
    if absent:
        raise ValueError(
            f"{source} lacks {listed(absent)}; a row replaces that of its id in "
            f"{tables[position].name}, so it needs every column that the model has from there"
        )
    if sum(not absent for *_, absent in fitting) > 1:
        raise ValueError(f"{source} has the columns of several side tables; give each its own file")
    return position, find(own_key, source.names, source.origin)


def _damage(
    feature: NumberFeature | TokenFeature, before: SideTable, after: SideTable, rows: np.ndarray
) -> str | None:
    """Compare one column in these rows, and say what a broken export has done to it."""
    if isinstance(feature, TokenFeature):
        had, has = (_known_tokens(feature, table, rows) for table in (before, after))
    else:
        old, new = (table.numbers[feature.column.name][rows] for table in (before, after))
        had, has = (int(np.isfinite(own).sum()) for own in (old, new))
        both = np.isfinite(old) & np.isfinite(new) & (old != 0) & (new != 0)
        if both.sum() >= _ENOUGH_VALUES:
            factor = float(np.median(np.abs(new[both] / old[both])))
            if not 1 / _UNIT_FACTOR < factor < _UNIT_FACTOR:
                return f"has {factor:.3g} times the values that it had; is it in another unit?"
    if had < _ENOUGH_VALUES or has >= _LEAST_KEPT * had:
        return None
    return (
        f"has {has:,} values that the model knows, for ids that had {had:,}; is it empty, or "
        "written otherwise?"
    )


def _known_tokens(feature: TokenFeature, table: SideTable, rows: np.ndarray) -> int:
    tokens, _ = feature.column.spellings(table.chunk([feature.column.name], rows))
    found = feature.rows(tokens, warn=False)
    return int(((found != RARE) & (found != feature.rows(pl.Series([""]))[0])).sum())
