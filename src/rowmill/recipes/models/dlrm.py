"""DLRM (Naumov and others, 2019)."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from rowmill.recipes.models.base import Field, FieldVectors, TableModel, dense_input, mlp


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
        self.stack = FieldVectors(fields)
        self.bottom = mlp(numbers or self.width, [*bottom, self.stack.dim])
        self.dots = PairwiseDots(len(fields) + 1)
        inputs = self.stack.dim + len(self.dots.places) + self.width - self.text_start
        self.top = mlp(inputs, hidden).append(nn.Linear(hidden[-1], outputs))

    def head(self, numbers: Tensor, embedded: Tensor) -> Tensor:
        own = self.bottom(numbers if numbers.size(1) else embedded)
        vectors = torch.cat([own.unsqueeze(1), self.stack(embedded).to(own.dtype)], 1)
        texts = [embedded[:, self.text_start :]] if self.text_start < self.width else []
        return self.top(dense_input(own, self.dots(vectors), *texts))

    def output_layers(self) -> list[nn.Linear]:
        return [cast(nn.Linear, self.top[-1])]

    def _shrink_rows(self) -> None:
        """The fields are seen only through their products, which would vanish."""


class PairwiseDots(nn.Module):
    """[B, count, D] to the count (count - 1) / 2 dot products below the diagonal."""

    def __init__(self, count: int) -> None:
        super().__init__()
        rows, columns = np.tril_indices(count, -1)
        pairs = np.zeros((count, count), np.int64)
        pairs[rows, columns] = pairs[columns, rows] = np.arange(len(rows))
        # Each pair's place in the flat square, and each place's pair.
        self.places, self.pairs = rows * count + columns, pairs.ravel()

    def forward(self, vectors: Tensor) -> Tensor:
        # Whatever watches torch's calls, as a tracer does, is shown the plain operations.
        if vectors.requires_grad and not torch.overrides.has_torch_function_unary(vectors):
            return _SymmetricGradient.apply(vectors, self.places, self.pairs)
        return _dots(vectors, self.places)


class _SymmetricGradient(torch.autograd.Function):
    """Autograd would scatter into zeros and multiply twice. Mirroring the gradient saves both."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, places: np.ndarray, pairs: np.ndarray) -> Tensor:
        ctx.save_for_backward(vectors)
        ctx.pairs = pairs
        return _dots(vectors, places)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (vectors,) = ctx.saved_tensors
        square = _pick(gradient, ctx.pairs).unflatten(1, (vectors.shape[1], -1))
        square.diagonal(dim1=1, dim2=2).zero_()
        return torch.bmm(square, vectors), None, None


def _dots(vectors: Tensor, places: np.ndarray) -> Tensor:
    return _pick(torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1), places)


def _pick(matrix: Tensor, places: np.ndarray) -> Tensor:
    columns = torch.from_numpy(places)
    # On a CPU `index_select` is slow for 16-bit floats, and `gather` widens them unless disguised.
    if matrix.element_size() != 2:
        return matrix.index_select(1, columns)
    return matrix.view(torch.int16).gather(1, columns.expand(len(matrix), -1)).view(matrix.dtype)
