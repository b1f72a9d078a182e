"""Records of raw Python values, as the rows that `Schema.encode` would make of a table of them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from rowmill.recipes.data.features.rows import EncodedRows, Targets
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.names import shown
from rowmill.recipes.data.values import weighted
from rowmill.recipes.tasks.records.index import TokenIndex
from rowmill.recipes.tasks.records.keys import KeyMatcher

Record = Mapping[str, object]


class RecordEncoder:
    """Columns are numbered as the schema's features are. Any number of threads may use one."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.columns = [feature.column for feature in schema.features]
        self.indexes = dict(enumerate(map(TokenIndex, schema.tokens), len(schema.numbers)))
        self.completed = KeyMatcher((c.name for c in self.columns), schema.label.name).completed

    def encode(self, records: Sequence[Record]) -> EncodedRows:
        """An error's message starts with the record's position if there are several."""
        numbers: list[float] = []
        found: dict[int, list[list[int]]] = {position: [] for position in self.indexes}
        values: dict[int, list[float]] = {p: [] for p in found if self.columns[p].is_weighted}
        count = len(self.schema.numbers)
        for number, record in enumerate(records):
            try:
                whole = self.completed(record)
                numbers += [self.number(whole, position) for position in range(count)]
                for position, own in found.items():
                    if position in values:
                        own.append(self._weighted_rows(whole, position, values[position]))
                    else:
                        own.append(self.rows(whole, position))
            except (ValueError, TypeError) as error:
                raise located(error, number, len(records)) from None
        tokens = []
        for feature, (position, own) in zip(self.schema.tokens, found.items(), strict=True):
            ids = np.array([row for rows in own for row in rows], np.int32)
            lengths = np.array([*map(len, own)]) if feature.column.is_pooled else None
            own_values = np.array(values[position]) if position in values else None
            tokens.append(feature.lookups(ids, lengths, own_values))
        unlabelled = Targets(np.zeros(len(records), np.int32))
        by_column = np.array(numbers, np.float64).reshape(len(records), count).T
        return self.schema.paired(self.schema.assemble(unlabelled, by_column, tokens))

    def number(self, record: Record, position: int) -> float:
        """Return the value of a numeric column in a `completed` record."""
        column = self.columns[position]
        try:
            return column.rules.number(record[column.name])
        except ValueError as error:
            raise self._in_column(error, position) from None

    def rows(self, record: Record, position: int) -> list[int]:
        """Return the table rows of any other column. A categorical one has exactly one."""
        column = self.columns[position]
        try:
            return list(map(self.indexes[position].row, column.spellings_in(record[column.name])))
        except ValueError as error:
            raise self._in_column(error, position) from None

    def _weighted_rows(self, record: Record, position: int, values: list[float]) -> list[int]:
        """Return the table rows of a weighted bag, and add its items' values to `values`."""
        column = self.columns[position]
        try:
            pairs = weighted.items_in(record[column.name], column.rules)
        except ValueError as error:
            raise self._in_column(error, position) from None
        values += (value for _, value in pairs)
        return [self.indexes[position].row(item) for item, _ in pairs]

    def _in_column(self, error: ValueError, position: int) -> ValueError:
        column = self.columns[position]
        return ValueError(f"the {column.kind} column {shown(column.name)}: {error}")


def located(error: ValueError | TypeError, number: int, count: int) -> Exception:
    kind = TypeError if isinstance(error, TypeError) else ValueError
    return kind(f"record {number + 1}: {error}" if count > 1 else str(error))


def typical_record(schema: Schema) -> dict[str, object]:
    """Return each column's middle number or first token, to warm a model up."""
    record: dict[str, object] = {}
    for feature in schema.tokens:
        token = next(filter(None, feature.vocabulary.tokens.head(2).to_list()), "")
        if feature.column.is_weighted:
            record[feature.column.name] = {token: 1.0}
        else:
            record[feature.column.name] = [token] if feature.column.kind == "bag" else token
    for number in schema.numbers:
        middle = float(np.median(number.edges)) if len(number.edges) else math.nan
        record.setdefault(number.column.name, middle if math.isfinite(middle) else None)
    return record
