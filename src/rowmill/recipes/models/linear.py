"""A model without interactions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rowmill.recipes.models.base import Field, TableModel, dense_input
from rowmill.recipes.models.context import SplitVectors


class Linear(TableModel):
    """One linear layer on the fields' vectors: logistic regression, and on text fastText."""

    def __init__(self, fields: Sequence[Field], numbers: int, outputs: int) -> None:
        super().__init__(fields)
        self.output = nn.Linear(self.width + numbers, outputs)

    def head(self, numbers: Tensor, embedded: Tensor) -> Tensor:
        return self.output(dense_input(embedded, numbers))

    def split_head(self, inputs: SplitVectors) -> Tensor:
        return inputs.through(self.output)

    def output_layers(self) -> list[nn.Linear]:
        return [self.output]

    @torch.no_grad()
    def initialize(self, constant: Sequence[float]) -> None:
        super().initialize(constant)
        if self.output.out_features == 1:
            # Each row is then its value's weight in a plain linear model.
            self.output.weight[:, : self.text_start] = 1 / self.fields[0].dim
            self.output.weight[:, self.width :] = 0
