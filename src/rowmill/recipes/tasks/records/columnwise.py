"""Encoding many records a column at a time, and what they all share only once."""

import itertools
import operator
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import overload

import numpy as np
import polars as pl

from rowmill.kernels.jit.launch import address_of
from rowmill.kernels.records import lists as kernels
from rowmill.kernels.records.encode import ColumnPlan, Handling
from rowmill.ops import backend
from rowmill.recipes.data.features.columns import Column
from rowmill.recipes.data.features.rows import Ragged
from rowmill.recipes.data.features.tokens import TokenFeature
from rowmill.recipes.data.limits import MAX_VALUE_BYTES
from rowmill.recipes.data.values import weighted
from rowmill.recipes.models.inputs import SplitInput
from rowmill.recipes.tasks.records.encoder import Record, RecordEncoder
from rowmill.recipes.tasks.records.index import TokenIndex
from rowmill.recipes.tasks.records.joining import RecordJoiner, TableIndex, is_gap, with_context


class ValueList(list[object]):
    """A column's value in each record. A plain list would be one value, that of a bag."""


class FrameRecords(Sequence[Record]):
    """A frame's rows as records. They are made only if the frame is not read by column."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame = frame

    def __len__(self) -> int:
        return len(self.frame)

    @overload
    def __getitem__(self, index: int) -> Record: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Record]: ...

    def __getitem__(self, index: int | slice) -> Record | Sequence[Record]:
        return self._records[index]

    @cached_property
    def _records(self) -> Sequence[Record]:
        return self.frame.rows(named=True)


def by_column(records: Sequence[Record]) -> dict[str, ValueList] | None:
    """Return each key's values, or None unless these dicts all have the same keys."""
    if isinstance(records, FrameRecords):
        return {column.name: ValueList(column.to_list()) for column in records.frame}
    if len(set(map(len, records))) > 1:
        return None
    try:
        return {name: ValueList(map(operator.itemgetter(name), records)) for name in records[0]}
    except KeyError:
        return None


class ColumnEncoder:
    """Does what `RecordJoiner` and `RecordEncoder` do. Its errors do not name their record.

    An array here has an item for each record, or only one if the records share it.
    """

    def __init__(self, encoder: RecordEncoder, joiner: RecordJoiner) -> None:
        self._encoder, self._joiner, self._schema = encoder, joiner, encoder.schema
        self._tables = {name: table for table in joiner.tables for name in table.columns}
        self._has_kernels = backend.kernels_allowed()
        self._schema.encoded_side_columns  # noqa: B018  (This needs Polars, which a fork loses.)

    def encode(self, columns: dict[str, ValueList], context: Record, count: int) -> SplitInput:
        """Encode `count` records, at least two, that have these `columns` and the `context`."""
        given, tables = self._joiner.completed(with_context(columns, context)), self._joiner.tables
        places = {table: self._places(table, given[table.table.key]) for table in tables}
        numbers, tokens = list[np.ndarray](), list[np.ndarray | Ragged]()
        for position, feature in enumerate(self._schema.features):
            name = feature.column.name
            values, table = given[name], self._tables.get(name)
            if table and isinstance(values, ValueList):
                values = _filled(values, table, name, places[table])
            elif table and is_gap(values, table.columns[name]):
                if isinstance(feature, TokenFeature):
                    tokens.append(self._schema.joined_lookups(name, places[table]))
                else:
                    numbers.append(table.table.numbers[name].take(places[table]))
                continue
            if isinstance(feature, TokenFeature):
                tokens.append(self._lookups(feature, self._encoder.indexes[position], values))
            else:
                numbers.append(self._numbers(feature.column, values))
        return self._assembled(numbers, tokens, count)

    def _places(self, table: TableIndex, ids: object) -> np.ndarray:
        return self._categories(table.table.keys.column, table.index, ids) % len(table.table)

    def _numbers(self, column: Column, values: object) -> np.ndarray:
        rules = column.rules
        if not isinstance(values, ValueList):
            return np.array([rules.number(values)])
        numbers, left = np.empty(len(values)), array("i", range(len(values)))
        if self._has_kernels:
            handling = Handling.TYPED_NUMBER if rules.may_group_with_points else Handling.NUMBER
            count = kernels.encode_numbers()(
                handling, numbers.ctypes.data, address_of(left), values
            )
            left = left[:count]
        for place in left:
            numbers[place] = rules.number(values[place])
        return numbers

    def _lookups(
        self, feature: TokenFeature, index: TokenIndex, values: object
    ) -> np.ndarray | Ragged:
        if not (column := feature.column).is_pooled:
            return self._categories(column, index, values)
        cells, amounts = values if isinstance(values, ValueList) else [values], None
        if column.is_weighted:
            bags = [weighted.items_in(cell, column.rules) for cell in cells]
            spellings = [[item for item, _ in bag] for bag in bags]
            amounts = np.array([amount for bag in bags for _, amount in bag])
        else:
            spellings = list(map(column.spellings_in, cells))
        rows = self._rows(column, index, ValueList(itertools.chain.from_iterable(spellings)))
        return feature.lookups(rows, np.array(list(map(len, spellings))), amounts)

    def _categories(self, column: Column, index: TokenIndex, values: object) -> np.ndarray:
        if isinstance(values, ValueList):
            return self._rows(column, index, values)
        return np.array([index.row(column.spellings_in(values)[0])], np.int32)

    def _rows(self, column: Column, index: TokenIndex, values: ValueList) -> np.ndarray:
        """Return the row of each category, or of each token that a bag or a text was split into."""
        rows, left = np.empty(len(values), np.int32), np.arange(len(values), dtype=np.int32)
        if self._has_kernels:
            handling = Handling.KNOWN_TOKEN if column.caseless else Handling.ANY_TOKEN
            plan = array("q", ColumnPlan(0, handling, index.slots, index.room))
            work = np.empty(len(values), np.int64)
            addresses = work.ctypes.data, rows.ctypes.data, left.ctypes.data
            left = left[
                : kernels.encode_tokens()(address_of(plan), MAX_VALUE_BYTES, *addresses, values)
            ]
        for place in left.tolist():
            value = values[place]
            rows[place] = index.row(
                str(value) if column.is_pooled else column.spellings_in(value)[0]
            )
        return rows

    def _assembled(
        self, numbers: list[np.ndarray], tokens: list[np.ndarray | Ragged], count: int
    ) -> SplitInput:
        raw = np.empty((len(numbers), max(map(len, numbers), default=1)))
        for position, own in enumerate(numbers):
            raw[position] = own
        ranks, ranges = self._schema.number_encoder.encode(raw, len(numbers))
        ids = [ranges[: len(own), position] for position, own in enumerate(numbers)]
        ids += [own for own in tokens if not isinstance(own, Ragged)]
        for pair in self._schema.pairs:
            ids.append(pair.rows(ids[pair.first], ids[pair.second]))
        return SplitInput.of(ranks, ids, [own for own in tokens if isinstance(own, Ragged)], count)


def _filled(values: ValueList, table: TableIndex, name: str, places: np.ndarray) -> ValueList:
    """Return the values with the table's in their gaps."""
    column, filled = table.columns[name], ValueList(values)
    takes_text = column.kind != "numeric"
    for position, value in enumerate(values):
        is_plain_text = takes_text and type(value) is str and value[:1].isalnum()
        if not is_plain_text and is_gap(value, column):
            filled[position] = table.values(int(places[position % len(places)]))[name]
    return filled
