"""Everything that turns a file's cells into a model's input."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from rowmill.recipes.features.columns import Column
from rowmill.recipes.features.fitted import NumberFeature, Ranker, TokenFeature
from rowmill.recipes.features.numbering import hashes_of_each
from rowmill.recipes.features.rows import EncodedRows, Ragged
from rowmill.recipes.reading.chunk import Chunk, Selection
from rowmill.recipes.tasks.classification import Classification


@dataclass(frozen=True)
class Schema:
    label: Classification
    numbers: tuple[NumberFeature, ...]
    tokens: tuple[TokenFeature, ...]  # categorical columns first, then bags and texts

    @property
    def features(self) -> tuple[NumberFeature | TokenFeature, ...]:
        """One for each of the model's tables, in their order."""
        return (*self.numbers, *self.tokens)

    def selection(self, *, labelled: bool, also: Sequence[str] = ()) -> Selection:
        """The columns that `encode` needs."""
        columns = [feature.column for feature in self.features]
        return selection_of(columns, [self.label.name] * labelled + list(also))

    def encode(self, chunk: Chunk, *, labelled: bool) -> EncodedRows:
        """The chunk's rows. Without labels, they are all given class 0."""
        labels = self.label.encode(chunk) if labelled else np.zeros(len(chunk), np.int32)
        spelled = [feature.column.spellings(chunk) for feature in self.tokens]
        columns = zip(
            self.tokens, spelled, hashes_of_each([s.tokens for s in spelled]), strict=True
        )
        found = [(feature.rows(s.tokens, hashes), s.lengths) for feature, s, hashes in columns]
        return self.assemble(labels, chunk.numbers, found)

    def assemble(
        self,
        labels: np.ndarray,
        numbers: np.ndarray,
        tokens: Sequence[tuple[np.ndarray, np.ndarray | None]],
    ) -> EncodedRows:
        """From raw `numbers`, and each other column's table rows with a pooled one's lengths."""
        single = [rows for rows, lengths in tokens if lengths is None]
        ranks, ids = self._ranker.encode(numbers, len(self.numbers) + len(single))
        if single:
            ids[:, len(self.numbers) :] = np.stack(single).T
        bags = tuple(Ragged.of(rows, lengths) for rows, lengths in tokens if lengths is not None)
        return EncodedRows(labels, ranks, ids, bags)

    @cached_property
    def _ranker(self) -> Ranker:
        return Ranker(self.numbers)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def selection_of(columns: Sequence[Column], others: Sequence[str]) -> Selection:
    """What to read for these columns, and for `others` such as the label."""
    return Selection(
        cells=[*others, *(column.name for column in columns if column.kind != "numeric")],
        numbers=[column.name for column in columns if column.kind == "numeric"],
        raw_durations=not all(column.by_value for column in columns),
    )
