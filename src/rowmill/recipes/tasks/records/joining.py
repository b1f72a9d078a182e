"""Completing records from a model's side tables and from a request's context."""

import math
from collections.abc import Mapping, Sequence

import polars as pl

from rowmill.recipes.data.features.columns import Column
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.features.side_tables import SideTable
from rowmill.recipes.data.names import key, shown
from rowmill.recipes.data.values.objects import unwrapped
from rowmill.recipes.tasks.records.encoder import Record
from rowmill.recipes.tasks.records.index import TokenIndex
from rowmill.recipes.tasks.records.keys import KeyMatcher


class TableIndex:
    """Finds a side table's values for one id at a time, without Polars' threads."""

    def __init__(self, table: SideTable, columns: Sequence[Column]) -> None:
        self.table, self.index = table, TokenIndex(table.lookup)
        # A column that is read both ways is here as a number, and its value is its text.
        self.columns = {c.name: c for c in reversed(columns) if c.name in table.cells}
        only_numbers = {
            c.name for c in self.columns.values() if c.kind == "numeric" and not c.is_twin
        }
        self._values = pl.DataFrame(
            pl.Series(name, table.numbers[name]) if name in only_numbers else table.cells[name]
            for name in self.columns
        )
        self._names, self._size = list(self.columns), len(table)

    def row(self, given: object) -> int:
        """Return the row of an id, which is `ABSENT` if the table lacks it."""
        column = self.table.keys.column
        try:
            return self.index.row(column.spellings_in(given)[0]) % self._size
        except ValueError as error:
            raise ValueError(f"the key column {shown(column.name)}: {error}") from None

    def values(self, row: int) -> dict[str, object]:
        return dict(zip(self._names, self._values.row(row), strict=True))


class RecordJoiner:
    """Gives records their side tables' values. Any number of threads may use one."""

    def __init__(self, schema: Schema) -> None:
        columns = [feature.column for feature in schema.features]
        self.tables = [TableIndex(table, columns) for table in schema.side_tables]
        joined = [name for table in self.tables for name in table.columns]
        self.completed = KeyMatcher(schema.inputs, schema.label.name, optional=joined).completed
        self._inputs = set(schema.inputs)

    def joined(self, record: Record) -> Record:
        """Return the record with every column. A value that it has wins over the table's."""
        has_only_inputs = type(record) is dict and record.keys() == self._inputs
        whole = dict(record if has_only_inputs else self.completed(record))
        for table in self.tables:
            found = table.values(table.row(whole[table.table.key]))
            if not has_only_inputs:
                found = {n: v for n, v in found.items() if is_gap(whole[n], table.columns[n])}
            whole.update(found)
        return whole


def is_gap(value: object, column: Column) -> bool:
    """Return whether a value is missing, so that a side table's stands in for it."""
    if value is None or type(value) is int:
        return value is None
    try:
        if column.kind == "numeric":
            return math.isnan(column.rules.number(value))
        if isinstance(value := unwrapped(value), list):
            return not value
        return not column.rules.cleaned(column.rules.text(value))
    except ValueError:
        return False  # Encoding will say what is wrong with it.


def with_context(record: Record, context: Record) -> Record:
    """Return the record with the context's values, but for those columns that it has itself."""
    if not context or not isinstance(record, Mapping):
        return record  # Scoring refuses what is no mapping.
    own = {key(str(name)) for name in record}
    return {**{n: value for n, value in context.items() if key(str(n)) not in own}, **record}
