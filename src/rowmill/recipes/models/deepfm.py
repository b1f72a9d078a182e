"""DeepFM (Guo and others, 2017)."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor, nn

from rowmill.recipes.models.base import Field, FieldVectors, TableModel, dense_input, mlp
from rowmill.recipes.models.context import SplitVectors


class DeepFM(TableModel):
    """A linear term, a factorisation machine and a deep network on the same vectors, added up.

    The linear term reads the vectors instead of a second set of tables, and the machine's products
    are weighted for each output, so that any number of classes costs one lookup.
    """

    def __init__(
        self, fields: Sequence[Field], numbers: int, outputs: int, hidden: Sequence[int] = (128, 64)
    ) -> None:
        super().__init__(fields)
        self.linear = nn.Linear(self.width + numbers, outputs)
        self.stack = FieldVectors(fields)
        self.pairs = nn.Linear(self.stack.dim, outputs, bias=False)
        self.deep = mlp(self.width + numbers, hidden).append(nn.Linear(hidden[-1], outputs))

    def head(self, numbers: Tensor, embedded: Tensor) -> Tensor:
        vectors = self.stack(embedded)
        # The sum of v_i * v_j over all pairs of fields, in linear time.
        pairs = (vectors.sum(1).square() - (vectors * vectors).sum(1)) / 2
        inputs = dense_input(embedded, numbers)
        return self.linear(inputs) + self.pairs(pairs) + self.deep(inputs)

    def split_head(self, inputs: SplitVectors) -> Tensor:
        shared = self.stack(inputs.shared[:, : self.width])
        own = self.stack.of_some(inputs.own, inputs.varies)
        pairs = own.sum(1).add_(shared.sum(1)).square_()
        pairs.sub_((own * own).sum(1)).sub_((shared * shared).sum(1)).mul_(0.5)
        first, *others = self.deep
        hidden = inputs.through(cast(nn.Linear, first))
        for layer in others:
            hidden = layer(hidden)
        return inputs.through(self.linear) + self.pairs(pairs) + hidden

    def output_layers(self) -> list[nn.Linear]:
        return [self.linear, self.pairs, cast(nn.Linear, self.deep[-1])]
