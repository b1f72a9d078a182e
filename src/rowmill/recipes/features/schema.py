"""Everything that turns a file's cells into a model's input."""

from dataclasses import dataclass

import numpy as np

from rowmill.recipes.features.fitted import NumberFeature, TokenFeature
from rowmill.recipes.features.rows import EncodedRows
from rowmill.recipes.reading.source import Chunk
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

    def names(self, *, labelled: bool) -> list[str]:
        """The columns that `encode` needs."""
        return [self.label.name] * labelled + [feature.column.name for feature in self.features]

    def values(self, chunk: Chunk) -> np.ndarray:
        """The chunk's numeric columns."""
        return chunk.numbers([feature.column.name for feature in self.numbers])

    def encode(self, chunk: Chunk, *, labelled: bool) -> EncodedRows:
        """The chunk's rows. Without labels, they are all given class 0."""
        labels = self.label.encode(chunk) if labelled else np.zeros(len(chunk), np.int32)
        numbers = np.empty((len(chunk), len(self.numbers)), np.float32)
        ids, bags = [], []
        for position, values in enumerate(self.values(chunk).T):
            numbers[:, position], rows = self.numbers[position].encode(values)
            ids.append(rows)
        for feature in self.tokens:
            encoded = feature.encode(chunk.cells[feature.column.name])
            if feature.column.is_pooled:
                bags.append(encoded)
            else:
                ids.append(encoded.ids)
        matrix = np.array(ids, np.int32).reshape(len(ids), len(chunk)).T.copy()
        return EncodedRows(labels, numbers, matrix, tuple(bags))
