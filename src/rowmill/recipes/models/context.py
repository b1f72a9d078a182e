"""A stock model's layers for a batch in which some fields are the same in every row."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

Spans = tuple[tuple[int, int] | None, ...]  # for each field, some columns of its vector or none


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

    def narrowed(self, widths: tuple[int, ...], spans: Spans) -> "SplitVectors":
        """Return the input of a model that reads only these `spans` of fields of these `widths`."""
        columns, own, places = _narrowing(
            widths, spans, self.varies, self.numbers, len(self.places)
        )
        varies = tuple(flag for flag, span in zip(self.varies, spans, strict=True) if span)
        vectors = self.shared.index_select(1, columns), self.own.index_select(1, own)
        return SplitVectors(*vectors, places, varies, self.numbers)

    def whole(self) -> tuple[Tensor, Tensor]:
        """Return the numbers and all the fields' vectors, as `TableModel.head` takes them."""
        inputs = self.shared.repeat(len(self.own), 1).index_copy_(1, self.places, self.own)
        width = inputs.shape[1] - self.numbers
        return inputs[:, width:], inputs[:, :width]


@functools.lru_cache(maxsize=256)
def _narrowing(
    widths: tuple[int, ...], spans: Spans, varies: tuple[bool, ...], numbers: int, own_width: int
) -> list[Tensor]:
    """Return the columns that are kept of the whole input and of `own`, and the latter's places."""
    is_own = np.repeat(varies, widths)
    is_own = np.append(is_own, np.full(numbers, own_width > is_own.sum()))
    is_kept = np.arange(len(is_own)) >= sum(widths)
    for start, span in zip(np.cumsum([0, *widths]), spans, strict=False):
        if span:
            is_kept[start + span[0] : start + span[1]] = True
    masks = is_kept, is_kept[is_own], is_own[is_kept]
    return [torch.from_numpy(np.flatnonzero(mask)) for mask in masks]
