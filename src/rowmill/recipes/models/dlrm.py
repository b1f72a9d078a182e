"""DLRM (Naumov and others, 2019)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rowmill.recipes.models.base import Field, Stack, TableModel, dense_input, mlp


class DLRM(TableModel):
    """A network on the dot products of all pairs of vectors, one of them made from the numbers.

    Without numbers, that vector is made from the fields, or a lone field would have no partner.
    A few dot products cannot carry a text, so texts' vectors also go to the network as they are.
    """

    def __init__(
        self,
        fields: Sequence[Field],
        numbers: int,
        outputs: int,
        hidden: Sequence[int] = (128, 64),
        bottom: Sequence[int] = (64,),
    ) -> None:
        super().__init__(fields)
        self.stack = Stack(fields)
        self.bottom = mlp(numbers or self.width, [*bottom, self.stack.dim])
        pairs = (len(fields) + 1) * len(fields) // 2
        inputs = self.stack.dim + pairs + self.width - self.text_start
        self.top = mlp(inputs, hidden).append(nn.Linear(hidden[-1], outputs))

    def head(self, numbers: Tensor, embedded: Tensor) -> Tensor:
        own = self.bottom(numbers if numbers.shape[1] else embedded)
        vectors = torch.cat([own.unsqueeze(1), self.stack(embedded).to(own.dtype)], 1)
        texts = embedded[:, self.text_start :]
        return self.top(dense_input(own, PairwiseDots.apply(vectors), texts))


class PairwiseDots(torch.autograd.Function):
    """[B, F, D] to the F (F - 1) / 2 dot products below the diagonal."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        count = vectors.shape[1]
        rows, columns = torch.tril_indices(count, count, -1)
        ctx.save_for_backward(vectors)
        return _pick(torch.bmm(vectors, vectors.mT).flatten(1), rows * count + columns)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (vectors,) = ctx.saved_tensors
        count = vectors.shape[1]
        rows, columns = torch.tril_indices(count, count, -1)
        index = torch.zeros(count, count, dtype=torch.int64)
        index[rows, columns] = index[columns, rows] = torch.arange(len(rows))
        square = _pick(gradient, index.flatten()).unflatten(1, (count, count))
        square.diagonal(dim1=1, dim2=2).zero_()
        return torch.bmm(square, vectors)


def _pick(matrix: Tensor, columns: Tensor) -> Tensor:
    # On a CPU `index_select` is slow for 16-bit floats, and `gather` widens them unless disguised.
    if matrix.element_size() != 2:
        return matrix.index_select(1, columns)
    return matrix.view(torch.int16).gather(1, columns.expand(len(matrix), -1)).view(matrix.dtype)
