"""The deep and cross network, version 2 (Wang and others, 2021)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rowmill.recipes.models.base import Field, TableModel, dense_input, mlp


class DCN(TableModel):
    """Low-rank cross layers, x <- x + x0 * (U V x + b), beside a deep network."""

    def __init__(
        self,
        fields: Sequence[Field],
        numbers: int,
        outputs: int,
        hidden: Sequence[int] = (128, 64),
        crosses: int = 2,
        rank: int = 32,
    ) -> None:
        super().__init__(fields)
        width = self.width + numbers
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
            for _ in range(crosses)
        )
        self.deep = mlp(width, hidden)
        self.output = nn.Linear(width + hidden[-1], outputs)

    def head(self, numbers: Tensor, embedded: Tensor) -> Tensor:
        crossed = inputs = dense_input(embedded, numbers)
        for cross in self.crosses:
            crossed = torch.addcmul(crossed, inputs, cross(crossed))
        return self.output(torch.cat([crossed, self.deep(inputs)], 1))

    def output_layers(self) -> list[nn.Linear]:
        return [self.output]
