"""Starting text tables from pretrained word vectors."""

import numpy as np
import torch

import rowmill as rm
from rowmill.recipes.features.schema import Schema
from rowmill.recipes.models.base import TableModel
from rowmill.recipes.monitor import log
from rowmill.recipes.training.team import Team


class Pretrained:
    """The vectors that a file has for the training data's words."""

    def __init__(self, path: str, words: list[str]) -> None:
        vectors = rm.read_vectors(path, vocab=words)
        missing = set(vectors.missing)
        self.rows = {word: row for row, word in enumerate(words) if word not in missing}
        self.weights = vectors.weights
        if not self.rows:
            raise ValueError(
                f"{path} has a vector for none of the {len(words):,} words in the text"
            )
        if len(self.rows) < len(words) / 5:
            log.warning(f"{path} has vectors for only {len(self.rows):,} of {len(words):,} words")

    def copy_into(self, model: TableModel, schema: Schema, team: Team) -> None:
        """Words without a vector, and pairs of words, keep their small random start."""
        for feature in schema.tokens:
            if feature.column.kind == "text":
                held = model.tables.weight(feature.column.name)
                source = np.array([-1, *(self.rows.get(t, -1) for t in feature.vocabulary.tokens)])
                source = source[team.first_row(held, len(source)) :][: len(held)]
                found = np.flatnonzero(source >= 0)
                with torch.no_grad():
                    held[found] = self.weights[source[found]]
