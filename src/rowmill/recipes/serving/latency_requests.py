"""Requests like a model's training rows, made from the counts that its folder keeps."""

import numpy as np

from rowmill.recipes.data.features.rows import EncodedRows, Ragged, Targets
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.models.inputs import ModelInput

# For a model of bags alone whose training is unfinished, and has recorded no count of rows yet.
_USUAL_BAG = 10.0
_UNSEEN = "987654321987"  # a value for any column, also one that is read as a number too


class Requests:
    """Each id comes as often as it did in training, and bags have their mean length from there.

    Uniform ids would miss the cache more than real traffic does, and repeated ones less.
    """

    def __init__(self, description: Description, seed: int = 0) -> None:
        schema = self._schema = description.schema
        self._rng = np.random.default_rng(seed)
        self._numbers = len(schema.numbers)
        self._single = [f.counts.cumsum() for f in schema.features if not f.column.is_pooled]
        self._single += [pair.counts.cumsum() for pair in schema.pairs]
        self._pooled = [f.counts.cumsum() for f in schema.features if f.column.is_pooled]
        # Every row has one value of a categorical column. Numeric ones are only sampled.
        totals = (f.counts.sum() for f in schema.tokens if not f.column.is_pooled)
        record = description.training
        rows = record.summary.learnt_rows if record.summary else next(totals, None)
        if rows:
            rows += record.updates.rows
        self._lengths = [counts[-1] / rows if rows else _USUAL_BAG for counts in self._pooled]

    def __call__(self, size: int) -> ModelInput:
        ids = np.empty((size, len(self._single)), np.int32)
        for column, counts in enumerate(self._single):
            ids[:, column] = self._ids(counts, size)
        bags = []
        for counts, mean in zip(self._pooled, self._lengths, strict=True):
            lengths = self._rng.poisson(mean, size)
            bags.append(Ragged.of(self._ids(counts, lengths.sum()), lengths))
        ranks = self._rng.uniform(-1, 1, (size, self._numbers)).astype(np.float32)
        return ModelInput.of(
            EncodedRows(Targets(np.zeros(size, np.int32)), ranks, ids, tuple(bags))
        )

    def records(self, count: int) -> list[dict[str, object]]:
        """Make records for `score`, with numbers as text. Rare values become unseen ones."""
        columns, lengths = dict[str, list[object]](), iter(self._lengths)
        for number in self._schema.numbers:
            cells = ["", *(f"{edge:.6g}" for edge in number.edges)]
            rows = self._ids(number.counts.cumsum(), count)
            columns[number.column.name] = [cells[row] for row in rows]
        for feature in self._schema.tokens:
            column = feature.column
            if column.is_pooled:
                tokens_for_a_word = 2 if column.bigrams else 1
                sizes = self._rng.poisson(next(lengths) / tokens_for_a_word, count)
            else:
                sizes = np.ones(count, int)
            rows = self._ids(feature.counts.cumsum(), sizes.sum())
            tokens = feature.vocabulary.entries["token"].gather(rows).fill_null(_UNSEEN).to_numpy()
            parts = (part.tolist() for part in np.split(tokens, sizes.cumsum()[:-1]))
            if column.is_weighted:
                columns[column.name] = [dict.fromkeys(part, 1.0) for part in parts]
            else:
                columns[column.name] = list(parts if column.kind == "bag" else map(" ".join, parts))
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _ids(self, cumulative: np.ndarray, count: int) -> np.ndarray:
        if not cumulative[-1]:  # a column that was always empty
            return np.zeros(count, np.int32)
        draws = self._rng.integers(cumulative[-1], size=count)
        return cumulative.searchsorted(draws, side="right").astype(np.int32)
