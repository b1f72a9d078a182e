"""A stock model's layers for a batch in which some fields are the same in every row."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


class FieldSplit(NamedTuple):
    """Where some fields' vectors lie in a model's dense input, which ends with the numbers."""

    shared: Tensor  # the places of what every row has alike
    own: Tensor  # the other places
    shared_names: tuple[str, ...]
    own_names: tuple[str, ...]

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(
        fields: tuple[tuple[str, int], ...],
        varies: tuple[bool, ...],
        shared_numbers: int,
        own_numbers: int,
    ) -> "FieldSplit":
        """`fields` has each one's name and width. One of the two counts of numbers is 0."""
        widths = [*(width for _, width in fields), shared_numbers, own_numbers]
        is_own = np.repeat([*varies, False, True], widths)
        shared, own = (torch.from_numpy(np.flatnonzero(mask)) for mask in (~is_own, is_own))
        names: dict[bool, list[str]] = {False: [], True: []}
        for (name, _), field_varies in zip(fields, varies, strict=True):
            names[field_varies].append(name)
        return FieldSplit(shared, own, tuple(names[False]), tuple(names[True]))


class SplitVectors(NamedTuple):
    """A batch's dense input, with the shared fields' vectors held only once."""

    shared: Tensor  # [1, the whole width], with zeros in the places that vary
    own: Tensor  # [B, those places]
    places: Tensor
    varies: tuple[bool, ...]  # for each field
    numbers: int  # They end the whole input.

    def through(self, layer: nn.Linear) -> Tensor:
        """Apply a layer to the whole input. The shared part of its product is made once."""
        offset = functional.linear(self.shared, layer.weight, layer.bias)
        return torch.addmm(offset, self.own, layer.weight.index_select(1, self.places).T)

    def whole(self) -> tuple[Tensor, Tensor]:
        """Return the numbers and all the fields' vectors, as `TableModel.head` takes them."""
        inputs = self.shared.repeat(len(self.own), 1).index_copy_(1, self.places, self.own)
        width = inputs.shape[1] - self.numbers
        return inputs[:, width:], inputs[:, :width]
