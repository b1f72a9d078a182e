"""The tensors that a stock model takes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.recipes.data.features.rows import EncodedRows, Ragged, Targets


class ModelInput(NamedTuple):
    """The arguments of every stock model, in order: `model(*inputs)`."""

    numbers: Tensor  # [B, numeric columns]
    ids: Tensor  # [B, F]; or, with offsets, flat and feature by feature
    offsets: Tensor | None = None  # F * B + 1
    weights: Tensor | None = None  # one for each id

    @classmethod
    def of(cls, rows: EncodedRows) -> "ModelInput":
        numbers = torch.from_numpy(rows.numbers)
        if not rows.bags:
            return cls(numbers, torch.from_numpy(rows.ids))
        ids = np.concatenate([rows.ids.T.ravel(), *(bag.ids for bag in rows.bags)])
        lengths = np.concatenate([np.ones(rows.ids.size, int), *(b.lengths for b in rows.bags)])
        # A sum over the root of its length has the same scale for short and long bags.
        weights = np.repeat(np.maximum(lengths, 1).astype(np.float32) ** -0.5, lengths)
        start = rows.ids.size
        for bag in rows.bags:
            if bag.weights is not None:
                weights[start : start + len(bag.ids)] = bag.weights
            start += len(bag.ids)
        offsets = Ragged.of(ids, lengths).offsets
        return cls(numbers, *map(torch.from_numpy, (ids, offsets, weights)))


class SplitInput(NamedTuple):
    """A batch's input, in which the fields that all its rows share are given only once."""

    own: ModelInput  # the other fields, and all the numbers unless every one is shared
    shared: ModelInput  # one row, with the numbers that `own` lacks
    varies: tuple[bool, ...]  # for each field, whether it is among the `own`

    @classmethod
    def of(
        cls, numbers: np.ndarray, ids: Sequence[np.ndarray], bags: Sequence[Ragged], count: int
    ) -> "SplitInput":
        """The numbers, each column of ids and each bag have `count` rows, or one for them all."""

        def part(rows: int) -> ModelInput:
            columns = [column for column in ids if len(column) == rows]
            matrix = np.array(columns, np.int32).reshape(len(columns), rows).T
            ranks = numbers if len(numbers) == rows else np.empty((rows, 0), np.float32)
            own = tuple(bag for bag in bags if len(bag.lengths) == rows)
            unlabelled = Targets(np.empty(0))
            return ModelInput.of(EncodedRows(unlabelled, ranks, np.ascontiguousarray(matrix), own))

        sizes = (*map(len, ids), *(len(bag.lengths) for bag in bags))
        return cls(part(count), part(1), tuple(size > 1 for size in sizes))
