"""The users' or the items' part of a schema, and the input of their tower.

That input is `EncodedRows` with the id as its one column of ids, and a bag for each describing
column. A bag holds only values that the model knows, so an empty one says nothing.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rowmill.recipes.data.features.rows import EncodedRows, Ragged, Targets
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.models.base import FieldModel
from rowmill.recipes.models.inputs import ModelInput
from rowmill.recipes.tasks.retrieval.label import retrieval_label

_BLOCK_ROWS = 1 << 14


class Side:
    """`names` are the id's column, and then those that describe it."""

    def __init__(self, schema: Schema, names: Sequence[str]) -> None:
        self.name = names[0]
        self.schema = Schema(
            schema.label,
            tuple(feature for feature in schema.numbers if feature.column.name in names),
            tuple(feature for feature in schema.tokens if feature.column.name in names),
        )
        (self.id,) = (f for f in self.schema.tokens if f.column.name == self.name)
        self.describing = [f for f in self.schema.features if f is not self.id]
        self.columns = [feature.column for feature in (self.id, *self.describing)]
        self.tables = [column.table for column in self.columns]

    def __len__(self) -> int:
        """The rows of the id's table. The first, `RARE`, is for any unknown id."""
        return len(self.id.counts)

    def input_of(self, rows: EncodedRows) -> EncodedRows:
        """From rows as this side's schema encodes them."""
        lists = [*(Ragged(ids, np.arange(len(ids) + 1)) for ids in rows.ids.T), *rows.bags]
        ids = lists.pop([f is self.id for f in self.schema.features].index(True)).ids
        return tower_input(ids, [kept(bag, bag.ids != RARE) for bag in lists])

    def forward(self, model: FieldModel, rows: EncodedRows) -> Tensor:
        return model(self.tables, *ModelInput.of(rows)[1:])

    def forward_without_ids(self, model: FieldModel, rows: EncodedRows) -> Tensor:
        return self.forward(model, replace(rows, ids=np.zeros_like(rows.ids)))

    @torch.no_grad()
    def vectors(self, model: FieldModel, rows: EncodedRows) -> Tensor:
        """Of length 1, or 0 for those of which nothing is known."""
        vectors = torch.empty(len(rows), model.fields[0].dim, dtype=torch.float32)
        for start in range(0, len(rows), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            functional.normalize(self.forward(model, rows[block]), out=vectors[block])
        vectors.numpy()[(rows.ids[:, 0] == RARE) & ~is_described(rows)] = 0
        return vectors


def sides_of(schema: Schema) -> tuple[Side, Side]:
    """The users' and the items'."""
    return Side(schema, retrieval_label(schema).user), Side(schema, retrieval_label(schema).item)


def tower_input(ids: np.ndarray, bags: Sequence[Ragged]) -> EncodedRows:
    count, column = len(ids), np.array(ids, np.int32)[:, None]
    unlabelled = Targets(np.zeros(count, np.int32))
    return EncodedRows(unlabelled, np.empty((count, 0), np.float32), column, tuple(bags))


def is_described(rows: EncodedRows) -> np.ndarray:
    return sum((bag.lengths for bag in rows.bags), np.zeros(len(rows), int)) > 0


def kept(lists: Ragged, chosen: np.ndarray) -> Ragged:
    """The lists with only their `chosen` ids."""
    return Ragged(lists.ids[chosen], np.append(0, chosen.cumsum())[lists.offsets])


def completed(rows: EncodedRows, known: EncodedRows) -> EncodedRows:
    """`rows`, with each empty bag filled from what is `known` of its id."""
    bags, places = [], np.arange(len(rows))
    for given, stored in zip(rows.bags, known[rows.ids[:, 0]].bags, strict=True):
        both = Ragged.of(np.append(given.ids, stored.ids), np.append(given.lengths, stored.lengths))
        bags.append(both.take(np.where(given.lengths > 0, places, places + len(rows))))
    return replace(rows, bags=tuple(bags))
