"""A stock model's layers for a batch in which some fields are the same in every row."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


class FieldSplit(NamedTuple):
    """Where some fields' vectors lie in a model's dense input, which ends with the numbers."""

    shared: Tensor  # the places of the fields that every row has alike
    own: Tensor  # those of the other fields, and then of the numbers

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(widths: tuple[int, ...], varies: tuple[bool, ...], numbers: int) -> "FieldSplit":
        is_own = np.append(np.repeat(varies, widths), np.ones(numbers, bool))
        return FieldSplit(*(torch.from_numpy(np.flatnonzero(own)) for own in (~is_own, is_own)))


class SplitVectors(NamedTuple):
    """A batch's dense input, with the shared fields' vectors held only once."""

    shared: Tensor  # [1, the whole width], with zeros in the places that vary
    own: Tensor  # [B, those places]
    places: Tensor
    varies: tuple[bool, ...]  # for each field
    numbers: int  # They end `own`.

    def through(self, layer: nn.Linear) -> Tensor:
        """Apply a layer to the whole input. The shared part of its product is made once."""
        offset = functional.linear(self.shared, layer.weight, layer.bias)
        return torch.addmm(offset, self.own, layer.weight.index_select(1, self.places).T)

    def whole(self) -> tuple[Tensor, Tensor]:
        """Return the numbers and all the fields' vectors, as `TableModel.head` takes them."""
        inputs = self.shared.repeat(len(self.own), 1).index_copy_(1, self.places, self.own)
        width = inputs.shape[1] - self.numbers
        return inputs[:, width:], inputs[:, :width]
