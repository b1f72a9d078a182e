"""Telling an update's rows about new things from those about what the model knows."""

import numpy as np

from rowmill.recipes.data.features.rows import EncodedRows
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.features.vocabulary import RARE


class Novelty:
    """Finds the rows that bring something new, of which the model cannot be expected to know.

    Those have an unknown id in a column in which such ids were much rarer in training. If hardly
    any row is without one, only the ids count that are common among the new rows: many different
    newcomers should on average be as the model expects them.
    """

    def __init__(self, before: Schema, sample: EncodedRows) -> None:
        self._novel_ids: dict[int, np.ndarray] = {}
        self._known_rows: dict[int, int] = {}
        for column, feature in enumerate(before.categories, len(before.numbers)):
            ids, known = sample.ids[:, column], len(feature.counts)
            if ((ids == RARE) | (ids >= known)).mean() > 2 * feature.rare_share + 0.02:
                self._known_rows[column] = known
        if self.is_familiar(sample).mean() < 0.1:
            for column, known in self._known_rows.items():
                ids, counts = np.unique(sample.ids[:, column], return_counts=True)
                self._novel_ids[column] = ids[(ids >= known) & (counts > len(sample) / 20)]
            self._known_rows = {}

    def is_familiar(self, rows: EncodedRows) -> np.ndarray:
        is_familiar = np.ones(len(rows), bool)
        for column, known in self._known_rows.items():
            is_familiar &= (rows.ids[:, column] != RARE) & (rows.ids[:, column] < known)
        for column, ids in self._novel_ids.items():
            is_familiar &= ~np.isin(rows.ids[:, column], ids)
        return is_familiar
