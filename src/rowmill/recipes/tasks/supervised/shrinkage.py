"""Keeping only a part of what an update's steps changed.

The optimizers move an id about as far on one new row whether the model has seen it five times or a
million. So each table row keeps a share of its change that grows with the new rows' share of its
evidence, and so do the dense layers. Held-out rows then choose a factor on those shares.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.recipes.data.features.numeric import NumberFeature
from rowmill.recipes.data.features.rows import EncodedRows
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.models.base import TableModel

_PRIOR_COUNT = 3  # is added to the new rows' count of each id


class Strength(NamedTuple):
    known: float  # the factor on the shares of all that the model had before
    new: float  # the share that new ids keep


class RowCounts:
    """How often the new rows use each row of each table."""

    def __init__(self, schema: Schema) -> None:
        self.tables = [np.zeros(len(feature.counts), np.int64) for _, feature in schema.tables]

    def add(self, rows: EncodedRows) -> None:
        columns = [*rows.ids.T, *(bag.ids for bag in rows.bags)]
        for counts, ids in zip(self.tables, columns, strict=True):
            np.add.at(counts, ids, 1)


class _TableRows(NamedTuple):
    """The rows of a table that the update can change."""

    rows: Tensor
    shares: Tensor  # of its change that each keeps at a strength of 1
    is_known: Tensor


class Shrinkage:
    """Remembers the weights that the new rows touch, as they are before any step.

    Args:
        before: The schema without the new ids.
        old_rows: How many rows the model had learnt from.
        new_rows: How many it learns from now, without copies.
        times_written: How often `counts` has each of those. A pass moves an id so much further.
    """

    def __init__(
        self,
        model: TableModel,
        before: Schema,
        counts: RowCounts,
        old_rows: int,
        new_rows: int,
        times_written: float,
    ) -> None:
        self._model, self._tables = model, {}
        self._dense_share = new_rows / (new_rows + old_rows) / times_written
        self._dense = model.dense_parameters()
        for (name, feature), new in zip(before.tables, counts.tables, strict=True):
            rows = np.union1d(np.flatnonzero(new), [RARE])  # Id dropout uses that row too.
            is_known = rows < len(feature.counts)
            old = np.zeros(len(rows))
            old[is_known] = feature.counts[rows[is_known]]
            if isinstance(feature, NumberFeature):  # Its counts are those of a sample.
                old *= old_rows / max(feature.counts.sum(), 1)
            evidence = new[rows] / times_written + _PRIOR_COUNT
            shares = (np.sqrt(evidence / (evidence + old)) / times_written).astype(np.float32)
            self._tables[name] = _TableRows(*map(torch.from_numpy, (rows, shares, is_known)))
        self._start = self.weights()

    def weights(self) -> list[Tensor]:
        """Copy the model's weights that the update can change."""
        tables = self._model.tables
        rows = [tables.weight(name).detach()[own.rows] for name, own in self._tables.items()]
        return rows + [parameter.detach().clone() for parameter in self._dense]

    def blend(self, trained: list[Tensor], strength: Strength) -> None:
        """Set the model's weights a part of the way from their start to the `trained` ones."""
        shares: list[Tensor] = [
            torch.where(own.is_known, (own.shares * strength.known).clamp(max=1), strength.new)
            for own in self._tables.values()
        ]
        shares = [share[:, None] for share in shares]
        shares += [torch.tensor(min(self._dense_share * strength.known, 1.0))] * len(self._dense)
        ends = zip(self._start, trained, shares, strict=True)
        self.restore([start + share * (end - start) for start, end, share in ends])

    @torch.no_grad()
    def restore(self, weights: list[Tensor]) -> None:
        """Give the model what `weights` returned."""
        count = len(self._tables)
        for (name, own), values in zip(self._tables.items(), weights[:count], strict=True):
            self._model.tables.weight(name)[own.rows] = values
        for parameter, values in zip(self._dense, weights[count:], strict=True):
            parameter.copy_(values)
