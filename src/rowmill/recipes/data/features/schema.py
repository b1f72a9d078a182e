"""Everything that turns a file's cells into a model's input."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rowmill.recipes.data.features.columns import hashed_spellings, selection_of
from rowmill.recipes.data.features.numeric import NumberEncoder, NumberFeature
from rowmill.recipes.data.features.pairs import PairFeature
from rowmill.recipes.data.features.rows import (
    EncodedRows,
    Ragged,
    Renumbered,
    Targets,
    fill_columns,
)
from rowmill.recipes.data.features.side_tables import SideTable
from rowmill.recipes.data.features.tokens import TokenFeature
from rowmill.recipes.data.reading.chunk import Chunk, Selection


@dataclass(frozen=True)
class Label:
    """What a model predicts. Each task is a subclass, whose fields are stored as JSON."""

    kind: ClassVar[str]  # as `--task` names it

    name: str  # of the column

    @property
    def outputs(self) -> int:
        """The number of values that the model gives at a time."""
        return 1


class RowWeight(NamedTuple):
    name: str  # of the column
    mean: float  # in training. Weights are divided by it, so that their unit does not matter.

    def scaled(self, weights: np.ndarray) -> np.ndarray:
        return (weights / self.mean).astype(np.float32)


@dataclass(frozen=True)
class Schema:
    label: Label
    numbers: tuple[NumberFeature, ...]
    tokens: tuple[TokenFeature, ...]  # categorical columns first, then bags and texts
    pairs: tuple[PairFeature, ...] = ()
    weight: RowWeight | None = None
    side_tables: tuple[SideTable, ...] = ()

    @property
    def features(self) -> tuple[NumberFeature | TokenFeature, ...]:
        """What is read from the columns."""
        return (*self.numbers, *self.tokens)

    @property
    def categories(self) -> tuple[TokenFeature, ...]:
        return tuple(feature for feature in self.tokens if not feature.column.is_pooled)

    @property
    def tables(self) -> list[tuple[str, NumberFeature | TokenFeature | PairFeature]]:
        """The model's tables in order, by name: numbers, categories, pairs, bags and texts."""
        named: list[tuple[str, Any]] = [(f.column.table, f) for f in self.features]
        single = len(self.numbers) + len(self.categories)
        return [*named[:single], *((pair.name, pair) for pair in self.pairs), *named[single:]]

    @property
    def inputs(self) -> list[str]:
        """The columns that a row needs: the features that no side table has, and the keys."""
        joined = {name for table in self.side_tables for name in table.cells}
        own = (f.column.name for f in self.features if f.column.name not in joined)
        return list(dict.fromkeys([*own, *(table.key for table in self.side_tables)]))

    def summary(self) -> list[tuple[str, str, str]]:
        """Each feature column's name, kind and description. One that is read twice is "both"."""
        twins = {f.column.name: f.describe() for f in self.numbers if f.column.is_twin}
        return [
            (name, "both", f"{f.describe()}; as numbers, {twins[name]}")
            if (name := f.column.name) in twins
            else (name, f.column.kind, f.describe())
            for f in self.features
            if not f.column.is_twin
        ]

    def selection(self, *, labelled: bool, also: Sequence[str] = ()) -> Selection:
        """The columns that `encode` needs."""
        columns = [feature.column for feature in self.features]
        return selection_of(columns, [self.label.name, *also] if labelled else list(also))

    def encode(self, chunk: Chunk, targets: Targets | None = None) -> EncodedRows:
        """Return the chunk's rows, with the `targets` that a task has read from it."""
        targets = targets or Targets(np.zeros(len(chunk), np.int32))
        own = iter(_lookups([f for f in self.tokens if f.column.name not in chunk.joined], chunk))
        found = [
            self.joined_lookups(name, chunk.joined[name]) if name in chunk.joined else next(own)
            for name in (feature.column.name for feature in self.tokens)
        ]
        return self.paired(self.assemble(targets, chunk.numbers, found))

    def joined_lookups(self, name: str, places: np.ndarray) -> np.ndarray | Ragged:
        """Return a side table's column at these of its rows."""
        return self.encoded_side_columns[name].take(places)

    @cached_property
    def encoded_side_columns(self) -> dict[str, np.ndarray | Ragged]:
        """The lookups of each side table's row, for the columns that are not numeric."""
        encoded: dict[str, np.ndarray | Ragged] = {}
        for table in self.side_tables:
            features = [feature for feature in self.tokens if feature.column.name in table.cells]
            names = [feature.column.name for feature in features]
            encoded.update(zip(names, _lookups(features, table.chunk(names)), strict=True))
        return encoded

    def paired(self, rows: EncodedRows) -> EncodedRows:
        """Rows from `assemble`, with the pairs' ids added."""
        if not self.pairs:
            return rows
        columns = np.ascontiguousarray(rows.ids.T)
        pairs = [pair.rows(columns[pair.first], columns[pair.second]) for pair in self.pairs]
        return replace(rows, ids=np.hstack([rows.ids, np.stack(pairs).T]))

    def assemble(
        self,
        targets: Targets,
        numbers: np.ndarray,
        tokens: Sequence[np.ndarray | Renumbered | Ragged],
    ) -> EncodedRows:
        """Make rows from raw `numbers`, and each other column's `TokenFeature.lookups`."""
        single = [own for own in tokens if not isinstance(own, Ragged)]
        ranks, ids = self.number_encoder.encode(numbers, len(self.numbers) + len(single))
        if single:
            fill_columns(ids, len(self.numbers), single)
        bags = tuple(own for own in tokens if isinstance(own, Ragged))
        return EncodedRows(targets, ranks, ids, bags)

    @cached_property
    def number_encoder(self) -> NumberEncoder:
        return NumberEncoder(self.numbers)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def _lookups(features: Sequence[TokenFeature], chunk: Chunk) -> list[np.ndarray | Ragged]:
    spelled = hashed_spellings([feature.column for feature in features], chunk)
    return [
        feature.lookups(feature.rows(own.tokens, own.hashes, chunk=chunk), own.lengths, own.values)
        for feature, own in zip(features, spelled, strict=True)
    ]
