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

    own: ModelInput  # the other fields, and all the numbers
    shared: ModelInput  # one row
    varies: tuple[bool, ...]  # for each field, whether it is among the `own`

    @classmethod
    def of(
        cls, numbers: np.ndarray, ids: np.ndarray, varies: Sequence[bool], bags: Sequence[Ragged]
    ) -> "SplitInput":
        """`varies` is for each column of `ids`. A shared bag has only one row."""
        is_own, none = np.array(varies, bool), Targets(np.empty(0))
        bag_varies = [len(bag.lengths) > 1 for bag in bags]
        long = [bag for bag, own in zip(bags, bag_varies, strict=True) if own]
        short = [bag for bag, own in zip(bags, bag_varies, strict=True) if not own]
        own = EncodedRows(none, numbers, ids.compress(is_own, axis=1), tuple(long))
        shared = EncodedRows(none, numbers[:1], ids[:1].compress(~is_own, axis=1), tuple(short))
        return cls(ModelInput.of(own), ModelInput.of(shared), (*varies, *bag_varies))
