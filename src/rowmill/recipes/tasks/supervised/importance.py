"""How much a model relies on each column: what its loss gains when that column is shuffled."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from torch import nn

from rowmill.recipes.data.features.rows import EncodedRows
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.tasks.base import task_of
from rowmill.recipes.tasks.supervised import scoring

_MOST_ROWS, _FEWEST_ROWS = 50_000, 200
_MOST_LOOKUPS = 200_000_000  # over all the columns' passes


class Importance:
    """Keeps an even random sample of the rows that it is shown, so that memory stays bounded."""

    def __init__(self, description: Description) -> None:
        schema, self._description = description.schema, replace(description, constant=())
        self._schema, self._rng = schema, np.random.default_rng(0)
        affordable = _MOST_LOOKUPS // len(schema.features) // len(schema.tables)
        self._size = min(max(affordable, _FEWEST_ROWS), _MOST_ROWS)
        self._sample: list[EncodedRows] = []
        self._lots = np.empty(0)

    def add(self, rows: EncodedRows) -> None:
        lots = np.append(self._lots, self._rng.random(len(rows)))
        kept = np.argsort(lots)[: self._size]
        self._sample, self._lots = [EncodedRows.join([*self._sample, rows])[kept]], lots[kept]

    def result(self, module: nn.Module) -> dict[str, float]:
        """The rise of the task's objective for each column, the largest first."""
        (rows,), task = self._sample, task_of(self._schema)
        positions = defaultdict(list)  # A column that is read both ways has two features.
        for position, feature in enumerate(self._schema.features):
            positions[feature.column.name].append(position)

        def loss(rows: EncodedRows) -> float:
            return scoring.score(module, self._description, [rows])[task.objective]

        whole, others = loss(rows), rows[self._rng.permutation(len(rows))]
        rises = {
            name: loss(self._mixed(rows, others, own)) - whole for name, own in positions.items()
        }
        return dict(sorted(rises.items(), key=lambda item: -item[1]))

    def _mixed(self, rows: EncodedRows, others: EncodedRows, positions: list[int]) -> EncodedRows:
        """`rows`, with the features at these positions taken from `others`."""
        single = len(self._schema.numbers) + len(self._schema.categories)
        numbers, ids, bags = rows.numbers.copy(), rows.ids[:, :single].copy(), list(rows.bags)
        for position in positions:
            if position < numbers.shape[1]:
                numbers[:, position] = others.numbers[:, position]
            if position < single:
                ids[:, position] = others.ids[:, position]
            else:
                bags[position - single] = others.bags[position - single]
        return self._schema.paired(replace(rows, numbers=numbers, ids=ids, bags=tuple(bags)))
