"""From spooled rows to what a model is trained and validated on."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from rowmill.recipes.data import parallel
from rowmill.recipes.data.features.rows import EncodedRows, regroup
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.data.spool import Spool
from rowmill.recipes.models.base import FieldModel
from rowmill.recipes.models.inputs import ModelInput
from rowmill.recipes.ranks import RankGroup
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.tasks.base import Feed
from rowmill.recipes.tasks.supervised.label import row_label

_DROPOUT_PER_RARE = 2.0
_MOST_DROPOUT = 0.25
_FEW_AT_THE_TOP, _MOST_LENT = 10, 1000  # rows of a numeric column's highest range
# Looking a row up, and later updating it, costs as much as this many of a dense layer's weights.
_WORK_PER_LOOKUP, _WORK_PER_NUMBER = 200, 20
_PARTS_AHEAD = 4  # so that the steps go on while the spool reads its next window

Derive = Callable[[EncodedRows], EncodedRows]


def id_dropout(schema: Schema) -> dict[int, float]:
    """For each categorical column of the ids, how often training puts the shared row in its place.

    Unseen ids get the row that rare ones share. Rare ids are a peculiar kind, such as those who
    rate a single film, so that row is made to learn mostly from ordinary ones.
    """
    shares = {}
    for column, feature in enumerate(schema.categories, len(schema.numbers)):
        least = min(0.01, 500 / max(feature.counts.sum(), 1))
        shares[column] = min(max(_DROPOUT_PER_RARE * feature.rare_share, least), _MOST_DROPOUT)
    return shares


def lending_to_the_top(schema: Schema, rows: int) -> dict[int, float]:
    """For numeric columns, how often training puts the highest range in place of the next.

    The highest range starts at training's largest value, so it may hold a single row. Later values
    beyond that fall into it too, and would get a table row that has learnt next to nothing.
    """
    shares = {}
    for column, feature in enumerate(schema.numbers):
        if len(feature.edges) > 3:  # Fewer values, such as a flag's, must stay apart.
            below, top = feature.counts[-2:]
            if top < min(_FEW_AT_THE_TOP, below / 2):
                shares[column] = min(0.5, _MOST_LENT * feature.counts.sum() / (below * rows))
    return shares


class RowFeed(Feed[EncodedRows]):
    """Shuffles spooled rows.

    Args:
        derive: Adds the ids that follow from the others: by default, the pairs of columns.
        lent: What `lending_to_the_top` gives.
    """

    def __init__(
        self,
        spool: Spool,
        schema: Schema,
        settings: TrainOptions,
        derive: Derive | None = None,
        lent: Mapping[int, float] | None = None,
    ) -> None:
        assert settings.batch_size is not None
        self.derive, self._lent = derive or schema.paired, lent or {}
        self._spool, self._schema, self._label = spool, schema, row_label(schema)
        self.settings, self._size = settings, settings.batch_size
        self.rows, self.steps = len(spool), math.ceil(len(spool) / self._size)

    def batches(self, epoch: int) -> Iterator[EncodedRows]:
        return regroup(parallel.ahead(self._shuffled(epoch), _PARTS_AHEAD), self._size)

    def _shuffled(self, epoch: int) -> Iterator[EncodedRows]:
        seed, shares = self.settings.seed, id_dropout(self._schema)
        rng, lender = (np.random.default_rng([seed, epoch, stream]) for stream in (1, 2))
        for part in self._spool.shuffled(np.random.default_rng([seed, epoch])):
            # Later rows bring newcomers, for whose pairs the dropout must prepare too. In rows
            # like training's, unseen ids are merely rare, and the pairs gain from every row.
            rows = part if self.settings.time else self.derive(part)
            for column, share in shares.items():
                dropped = rng.integers(len(rows), size=rng.binomial(len(rows), share))
                rows.ids[:, column][dropped] = RARE
            for column, share in self._lent.items():
                top = len(self._schema.numbers[column].edges)
                drawn = lender.integers(len(rows), size=lender.binomial(len(rows), share))
                rows.ids[drawn[rows.ids[drawn, column] == top - 1], column] = top
            yield self.derive(rows) if self.settings.time else rows

    def loss(self, model: FieldModel, batch: EncodedRows) -> Tensor:
        outputs = model(*ModelInput.of(batch)).float()
        # A rank that has no rows of a short batch must still take part in the backward pass.
        return self._label.loss(outputs, batch.targets) if len(batch) else outputs.sum()

    def step_work(self, model: FieldModel) -> float:
        dims = {field.name: field.dim for field in model.fields}
        each_row = sum(parameter.numel() for parameter in model.dense_parameters())
        for name, feature in self._schema.tables:
            lookups = max(feature.counts.sum() / self.rows, 1)
            each_row += lookups * (_WORK_PER_LOOKUP + _WORK_PER_NUMBER * dims[name])
        return each_row * min(self._size, self.rows)

    def part(self, batch: EncodedRows, rows: slice) -> EncodedRows:
        return batch[rows]


class ValidationRows:
    """The held-out rows as new ones would come.

    Where the saved model is to learn from them too, their values are in the vocabulary. Those that
    no training row has are then given the shared row, as unseen values are.
    """

    def __init__(self, rows: Spool, schema: Schema, training: Spool | None) -> None:
        self.rows, self._first = rows, len(schema.numbers)
        self._tables = [feature.column.table for feature in schema.tokens]
        self._seen = [np.zeros(len(f.counts), bool) for f in schema.tokens if training]
        for part in training.in_order() if training else ():
            for seen, ids in zip(self._seen, self._token_ids(part), strict=True):
                seen[ids] = True

    def _token_ids(self, part: EncodedRows) -> list[np.ndarray]:
        return [*part.ids[:, self._first :].T, *(bag.ids for bag in part.bags)]

    def as_new(self) -> Iterator[EncodedRows]:
        for part in self.rows.in_order():
            for seen, ids in zip(self._seen, self._token_ids(part), strict=False):
                ids[~seen[ids]] = RARE
            yield part

    @torch.no_grad()
    def share_unseen_rows(self, model: FieldModel, ranks: RankGroup) -> None:
        """Copy the shared row to the values that training has not seen, as `as_new` reads them."""
        for name, seen in zip(self._tables, self._seen, strict=False):
            held = model.tables.weight(name)
            count = len(held) if ranks.size > 1 else len(seen)  # Pairs of words may follow.
            first = ranks.first_row(held, len(seen)) if ranks.size > 1 else 0
            own = held[RARE].detach().numpy().copy() if first == 0 and count else None
            shared = next(row for row in ranks.gather(own) if row is not None)
            held[np.flatnonzero(~seen[first : first + count])] = torch.from_numpy(shared)
