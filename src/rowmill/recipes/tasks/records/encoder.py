"""Records of raw Python values, as the rows that `Schema.encode` would make of a table of them."""

import datetime
import difflib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rowmill.recipes.data.features.columns import Column
from rowmill.recipes.data.features.rows import EncodedRows, Targets
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.names import key, listed, shown
from rowmill.recipes.data.reading.chunk import cleaned_text
from rowmill.recipes.data.reading.frames import LISTS, spelled
from rowmill.recipes.data.reading.numbers import number_in
from rowmill.recipes.monitor import log
from rowmill.recipes.tasks.records.index import TokenIndex

Raw = Mapping[str, Any]  # a record

_LONGEST_NAME = 200  # that is searched for a misspelling
_MOST_FORMS = 256  # of records' keys that are remembered


class RecordEncoder:
    """Columns are numbered as the schema's features are. Any number of threads may use one.

    Args:
        strict: refuse a list where one value belongs, which a table would read as its JSON text.
    """

    def __init__(self, schema: Schema, *, strict: bool = False) -> None:
        self.schema, self._strict = schema, strict
        self.columns = [feature.column for feature in schema.features]
        self.indexes = dict(enumerate(map(TokenIndex, schema.tokens), len(schema.numbers)))
        self._names = {column.name for column in self.columns}
        self._raw_durations = not all(column.by_value for column in self.columns)
        self._renamings: dict[frozenset[Any], dict[str, Any]] = {}
        self._warned: set[str] = set()

    def encode(self, records: Sequence[Raw]) -> EncodedRows:
        """An error's message starts with the record's position if there are several."""
        cells = []
        for number, record in enumerate(records):
            try:
                whole = self.completed(record)
                cells.append([self.cell(whole, position) for position in range(len(self.columns))])
            except (ValueError, TypeError) as error:
                raise located(error, number, len(records)) from None
        by_column, count = list(zip(*cells, strict=True)), len(self.schema.numbers)
        numbers = np.array(by_column[:count], np.float64).reshape(count, len(records))
        tokens = [
            (np.array([row for rows in own for row in rows], np.int32), np.array([*map(len, own)]))
            if column.is_pooled
            else (np.array(own, np.int32), None)
            for column, own in zip(self.columns[count:], by_column[count:], strict=True)
        ]
        unlabelled = Targets(np.zeros(len(records), np.int32))
        return self.schema.paired(self.schema.assemble(unlabelled, numbers, tokens))

    def cell(self, record: Raw, position: int) -> Any:
        """A number, a table row, or a pooled column's list of rows, from a `completed` record."""
        column = self.columns[position]
        value = record.get(column.name)
        try:
            if column.kind == "numeric":
                return value if type(value) is float else number_in(self._text(value, column))
            rows = list(map(self.indexes[position].row, self._spellings(value, column)))
        except ValueError as error:
            raise ValueError(f"the {column.kind} column {shown(column.name)}: {error}") from None
        return rows if column.is_pooled else rows[0]

    def _spellings(self, value: Any, column: Column) -> list[str]:
        is_list = column.kind == "bag" and column.by_value and type(value) is list
        if is_list and all(type(item) is str for item in value):
            return list(filter(None, map(cleaned_text, value)))
        return column.spellings_in(self._text(value, column))

    def _text(self, value: Any, column: Column) -> str:
        """A value as `Chunk` gives it, from a column of that value's type."""
        if isinstance(value, str):
            return cleaned_text(value)
        if isinstance(value, Mapping):
            raise ValueError("an object with fields is not a value")
        if isinstance(value, LISTS) and self._strict:
            if column.kind != "bag":
                raise ValueError("it takes one value, not a list")
            if any(isinstance(item, (Mapping, *LISTS)) for item in value):
                raise ValueError("a list may hold only plain values; this one is nested too deeply")
        if type(value) is bytes:
            return value.hex()
        if type(value) is datetime.timedelta:
            in_seconds = column.by_value if column.kind != "numeric" else not self._raw_durations
            if in_seconds and column.kind in ("numeric", "categorical"):
                return str(value.total_seconds())
            return str(value // datetime.timedelta(microseconds=1))
        if type(value) is datetime.datetime:
            return value.isoformat(" ", "microseconds")
        if type(value) is datetime.time:
            return f"{value:%H:%M:%S}"
        return cleaned_text(spelled(value) or "")

    def completed(self, record: Raw) -> Raw:
        """The record with its keys spelled as the model's columns are. An absent one is missing."""
        if not isinstance(record, Mapping):
            raise TypeError(f"a record must map names to values, not be a {type(record).__name__}")
        if record.keys() >= self._names:
            return record
        if (renaming := self._renamings.get(keys := frozenset(record))) is None:
            renaming = self._renaming(keys)
            if len(self._renamings) >= _MOST_FORMS:
                self._renamings.clear()
            if len(keys) <= 4 * len(self._names):
                self._renamings[keys] = renaming
        return {**record, **{n: record[own] for n, own in renaming.items()}} if renaming else record

    def _renaming(self, keys: frozenset[Any]) -> dict[str, Any]:
        """The record's key for each column that it spells otherwise. A likely slip is refused."""
        others = {key(str(own)): own for own in keys - self._names if len(str(own)) < _LONGEST_NAME}
        others.pop(key(self.schema.label.name), None)
        absent = [column.name for column in self.columns if column.name not in keys]
        renaming = {name: others.pop(key(name)) for name in absent if key(name) in others}
        absent = [name for name in dict.fromkeys(absent) if name not in renaming]
        if len(absent) == len(self._names):
            raise ValueError(f"the record has none of the model's columns, {listed(absent)}")
        candidates = sorted(others)[:_MOST_FORMS]
        for name in absent:
            if close := difflib.get_close_matches(key(name), candidates, n=1, cutoff=0.8):
                raise ValueError(
                    f"the record has no column {shown(name)} (is it {shown(str(others[close[0]]))}"
                    "?); if the value is missing, pass the column as null"
                )
        if unwarned := [name for name in absent if name not in self._warned]:
            self._warned.update(unwarned)
            log.warning(f"a record lacks {listed(unwarned)}; absent values are taken as missing")
        return renaming


def located(error: ValueError | TypeError, number: int, count: int) -> Exception:
    kind = TypeError if isinstance(error, TypeError) else ValueError
    return kind(f"record {number + 1}: {error}" if count > 1 else str(error))


def typical_record(schema: Schema) -> dict[str, Any]:
    """Each column's middle number or first token, as an example and to warm a model up."""
    record: dict[str, Any] = {}
    for feature in schema.tokens:
        token = next(filter(None, feature.vocabulary.tokens.head(2).to_list()), "")
        record[feature.column.name] = [token] if feature.column.kind == "bag" else token
    for number in schema.numbers:
        middle = float(np.median(number.edges)) if len(number.edges) else math.nan
        record.setdefault(number.column.name, middle if math.isfinite(middle) else None)
    return record
