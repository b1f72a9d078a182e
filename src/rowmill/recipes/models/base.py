"""What the stock models share: their tables, and small building blocks."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import rowmill as rm
from rowmill.recipes.models.context import FieldSplit, SplitVectors
from rowmill.recipes.models.inputs import SplitInput

INITIAL_SCALE = 0.1
# Fusing compiles a model of a new shape for a second or two, which only this many rows repay.
FUSE_FROM_ROWS = 100_000
# A text has many more parameters than a category, and overfits without these.
_WORD_DROPOUT = 0.1
_TEXT_DROPOUT = 0.3


@dataclass(frozen=True)
class Field:
    """A feature with a table of its own. Text fields come last, and are trained with dropout."""

    name: str
    rows: int
    dim: int
    text: bool = False
    freeze: bool = False


class FieldModel(nn.Module):
    """Has a table for each field. Training and the model folder take any such model."""

    gains_from_bf16 = False  # A model whose kernels take only float32 would lose them to autocast.

    def __init__(self, fields: Sequence[Field]) -> None:
        super().__init__()
        self.fields = tuple(fields)
        self.tables = rm.Tables({f.name: rm.Table(f.rows, f.dim, freeze=f.freeze) for f in fields})

    def dense_parameters(self) -> list[nn.Parameter]:
        return [p for name, p in self.named_parameters() if not name.startswith("tables.")]


class TableModel(FieldModel):
    """Looks up the fields. A subclass adds the dense layers, and `head` that applies them."""

    gains_from_bf16 = True

    def __init__(self, fields: Sequence[Field]) -> None:
        super().__init__(fields)
        self.width = sum(field.dim for field in fields)
        self._plain = sum(not field.text for field in fields)
        self.text_start = sum(field.dim for field in fields if not field.text)
        if any(field.text for field in fields[: self._plain]):
            raise ValueError("text fields must come after all the others")
        with torch.no_grad():
            for field in fields:
                self.tables.weight(field.name).normal_(std=INITIAL_SCALE)

    def head(self, numbers: Tensor, embedded: Tensor) -> Tensor:
        """Logits from the numbers [B, N] and the fields' vectors side by side [B, width]."""
        raise NotImplementedError

    def split_head(self, inputs: SplitVectors) -> Tensor:
        """Return what `head` would. A subclass may do the shared fields' part only once."""
        return self.head(*inputs.whole())

    def in_context(self, inputs: SplitInput) -> Tensor:
        """Return the outputs for inference. The fields that all rows share are looked up once."""
        own, shared, varies = inputs
        counts = shared.numbers.shape[1], own.numbers.shape[1]
        fields = tuple((field.name, field.dim) for field in self.fields)
        split, once = (
            FieldSplit.of(fields, varies, *counts),
            torch.zeros(1, self.width + sum(counts)),
        )
        values = shared.numbers
        if split.shared_names:
            values = dense_input(self.tables(*shared[1:], features=split.shared_names), values)
        once.index_copy_(1, split.shared, values)
        each = dense_input(self.tables(*own[1:], features=split.own_names), own.numbers)
        return self.split_head(SplitVectors(once, each, split.own, varies, sum(counts)))

    def output_layers(self) -> list[nn.Linear]:
        """Return the layers whose results add up to the outputs. The first has a bias."""
        raise NotImplementedError

    @torch.no_grad()
    def initialize(self, constant: Sequence[float]) -> None:
        """Make a new model predict about this `constant`, with untrained rows that say little."""
        self._shrink_rows()
        first, *others = self.output_layers()
        first.bias.copy_(torch.tensor(constant))
        for layer in others:
            if layer.bias is not None:
                layer.bias.zero_()

    def _shrink_rows(self) -> None:
        for field in self.fields[: self._plain]:
            self.tables.weight(field.name).mul_(0.1)

    def forward(
        self,
        numbers: Tensor,
        ids: Tensor,
        offsets: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        if offsets is None:
            return self.head(numbers, self.tables(ids))
        if not self.training or self._plain == len(self.fields):
            return self.head(numbers, self.tables(ids, offsets, weights))
        weights = _drop_words(ids, offsets, weights, self._plain, len(self.fields))
        embedded = _drop_tail(self.tables(ids, offsets, weights), self.text_start, _TEXT_DROPOUT)
        return self.head(numbers, embedded)


@torch.overrides.wrap_torch_function(lambda ids, *_: (ids,))
def _drop_words(
    ids: Tensor, offsets: Tensor, weights: Tensor | None, plain: int, fields: int
) -> Tensor:
    """The ids' weights, with dropout on the texts'. It reads a value, so tracers see one call."""
    first_word = int(offsets[plain * (len(offsets) - 1) // fields])
    return _drop_tail(
        torch.ones(len(ids)) if weights is None else weights, first_word, _WORD_DROPOUT
    )


def _drop_tail(values: Tensor, start: int, share: float) -> Tensor:
    """Dropout on the last dimension from `start` on."""
    return torch.cat([values[..., :start], functional.dropout(values[..., start:], share)], -1)


class FieldVectors(nn.Module):
    """[B, sum of widths] to [B, fields, dim], projecting the fields that have another width."""

    def __init__(self, fields: Sequence[Field]) -> None:
        super().__init__()
        self.dim = fields[0].dim
        runs = [(dim, len(list(run))) for dim, run in itertools.groupby(f.dim for f in fields)]
        self._runs, self._widths = runs, [dim * count for dim, count in runs]
        self.project = nn.ModuleList(
            nn.Identity() if dim == self.dim else nn.Linear(dim, self.dim, bias=False)
            for dim, _ in runs
        )

    def forward(self, embedded: Tensor) -> Tensor:
        if len(self._runs) == 1:
            return embedded.unflatten(1, (-1, self.dim))
        parts = zip(embedded.split(self._widths, 1), self._runs, self.project, strict=True)
        return torch.cat([to(x.unflatten(1, (n, dim))) for x, (dim, n), to in parts], 1)

    def of_some(self, embedded: Tensor, chosen: Sequence[bool]) -> Tensor:
        """Return the vectors of the `chosen` fields, with which `embedded` starts."""
        vectors, start, flags = [], 0, iter(chosen)
        for (dim, fields), project in zip(self._runs, self.project, strict=True):
            count = sum(itertools.islice(flags, fields))
            vectors.append(
                project(embedded.narrow(1, start, dim * count).unflatten(1, (count, dim)))
            )
            start += dim * count
        return torch.cat(vectors, 1) if len(vectors) > 1 else vectors[0]


def mlp(inputs: int, widths: Sequence[int]) -> nn.Sequential:
    """Linear layers, each followed by a ReLU."""
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise([inputs, *widths]):
        layers += [nn.Linear(before, after), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


def dense_input(*parts: Tensor) -> Tensor:
    """The parts side by side, cast once for all the layers that autocast would cast them for."""
    device = parts[0].device.type
    if torch.is_autocast_enabled(device):
        parts = tuple(part.to(torch.get_autocast_dtype(device)) for part in parts)
    parts = tuple(part for part in parts if part.size(1))
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def fused(model: nn.Module, precision: str = "fp32") -> nn.Module:
    """Fuse a stock model in place."""
    return rm.fuse(model, precision)


class SkipRandomInit(torch.overrides.TorchFunctionMode):
    """Skips `normal_`, which on the meta device spends a second importing torch's compiler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.normal_ else func(*args, **kwargs or {})
