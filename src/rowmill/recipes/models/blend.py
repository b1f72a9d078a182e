"""Several stock models as one."""

import itertools
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from rowmill.recipes.models.base import Field, TableModel
from rowmill.recipes.models.context import SplitVectors


class Blend(TableModel):
    """Adds up the outputs of its members, whose output layers include their shares.

    A field's table holds all the members' vectors side by side, so there is still one lookup.

    Args:
        members: Their own tables are dropped. Each may lack some of the `fields`.
    """

    def __init__(self, fields: Sequence[Field], members: Sequence[TableModel]) -> None:
        super().__init__(fields)
        self.members = nn.ModuleList(members)
        self._spans: list[dict[str, tuple[int, int]]] = []  # of each member, within a field's row
        taken = dict.fromkeys((field.name for field in fields), 0)
        for member in members:
            del member.tables
            self._spans.append(
                {f.name: (taken[f.name], taken[f.name] + f.dim) for f in member.fields}
            )
            taken |= {name: end for name, (_, end) in self._spans[-1].items()}
        # Neighbouring fields that the members divide alike are sliced together.
        forms = [(f.dim, [spans.get(f.name) for spans in self._spans]) for f in fields]
        self._runs = [(len(list(run)), *form) for form, run in itertools.groupby(forms)]

    @property
    def _models(self) -> list[TableModel]:
        return [cast(TableModel, member) for member in self.members]

    def head(self, numbers: Tensor, embedded: Tensor) -> Tensor:
        pieces = embedded.split([count * dim for count, dim, _ in self._runs], 1)
        outputs = []
        for number, member in enumerate(self._models):
            parts = [
                piece.unflatten(1, (count, dim))[:, :, span[0] : span[1]].flatten(1)
                for piece, (count, dim, spans) in zip(pieces, self._runs, strict=True)
                if (span := spans[number])
            ]
            outputs.append(member.head(numbers, torch.cat(parts, 1)))
        return sum(outputs[1:], outputs[0])

    def split_head(self, inputs: SplitVectors) -> Tensor:
        widths, outputs = tuple(field.dim for field in self.fields), []
        for member, spans in zip(self._models, self._spans, strict=True):
            own = tuple(spans.get(field.name) for field in self.fields)
            outputs.append(member.split_head(inputs.narrowed(widths, own)))
        return sum(outputs[1:], outputs[0])

    def output_layers(self) -> list[nn.Linear]:
        return [layer for member in self._models for layer in member.output_layers()]

    @torch.no_grad()
    def fill(self, models: Sequence[TableModel], shares: Sequence[float]) -> None:
        """Take the weights of trained `models`, to give the sum of their outputs times `shares`."""
        for member, spans, model, share in zip(
            self._models, self._spans, models, shares, strict=True
        ):
            for name, (start, end) in spans.items():
                self.tables.weight(name)[:, start:end] = model.tables.weight(name)
            for own, trained in zip(member.parameters(), model.dense_parameters(), strict=True):
                own.copy_(trained)
            for layer in member.output_layers():
                for parameter in layer.parameters():
                    parameter.mul_(share)
