"""A lookup as a short graph that stays right for every batch, and when translated to ONNX.

ONNX has no sorted search, shifts only unsigned integers, and before opset 26 cannot read bytes as
floats. And `index_add` must not be exported: torch's older exporter turns it into a scatter that
keeps only one of the values that share an index.

A graph cannot raise by itself, so bad input becomes a row that no table has.
"""

import math
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from rowmill.ops import internals
from rowmill.ops.layout import Layout
from rowmill.ops.lookup import inputs
from rowmill.ops.lookup.maximum import pool_maximum


def is_wanted() -> bool:
    """Return whether a graph is being recorded, which may be given to an exporter now or later."""
    if internals.is_exporting():
        return True
    return not torch.compiler.is_compiling() and internals.is_tracing()


class _StackFeatures:
    """These are the features that read one weight. A strict export cannot trace `Layout.stacks`."""

    def __init__(self, layout: Layout, number: int) -> None:
        self.number = number
        self.positions = [n for n, f in enumerate(layout.features) if f.stack == number]
        self.features = [layout.features[position] for position in self.positions]
        self.width = int(self.features[0].width)
        self.rows = max([int(f.base + f.rows) for f in self.features])


class ExportedCall:
    """This is one call. Its ids keep their shape: flat, [batch, length] or [batch, features]."""

    def __init__(
        self,
        layout: Layout,
        ids: Tensor,
        offsets: Tensor | None,
        sample_weights: Tensor | None,
        batch: int,
    ) -> None:
        self.layout, self.batch, self.sample_weights = layout, batch, sample_weights
        self.ids, self.bags, self.positions = ids.long(), None, None
        features = layout.features
        if offsets is not None:
            self.bags = _bag_numbers(offsets, ids.shape[0], len(features) * batch)
        if self.bags is not None and len(features) > 1:
            self.positions = self.bags // self.bags.new_full((), batch).clamp(min=1)
        self.bad = (self.ids < 0) | (self.ids >= self._by_id([int(f.rows) for f in features]))
        if offsets is not None:
            self.bad = self.bad | inputs.bad_offsets(layout, ids, offsets, batch).any()
        self.rows = self.ids
        if len(features) > 1:
            self.rows = self.ids + self._by_id([f.base for f in features])
        self.used = None  # marks the ids that are not padding, if any can be
        paddings = [-1 if f.padding is None else f.padding for f in features]
        if max(paddings) >= 0 and not layout.options.reads_padding:
            self.used = self.ids != self._by_id(paddings)

    def _by_id(self, by_feature: list[int]) -> Tensor | int:
        """Turn a value for each feature into one for each id."""
        if len(set(by_feature)) == 1:
            return by_feature[0]
        values = torch.tensor(by_feature, device=self.ids.device)
        return values if self.positions is None else values.index_select(0, self.positions)

    def output(self, weights: Sequence[Tensor], read: Callable[[int, Tensor], Tensor]) -> Tensor:
        """Return [batch, width].

        `read(stack, rows)` gives the rows of a stack that is not quantised.
        """
        bits, pooled = self.layout.options.bits, []
        for number, weight in enumerate(weights):
            stack = _StackFeatures(self.layout, number)
            rows, used, factors = self._select(stack)
            if bits:
                found = weight.index_select(0, rows.reshape(-1))
                vectors = _unpack(found, stack.width, bits).view(*rows.shape, stack.width)
            else:
                vectors = read(number, rows)
            if factors is not None:
                vectors = vectors * factors.to(vectors.dtype)[..., None]
            pool = self._pool_grid if self.bags is None else self._pool_flat
            pooled.append(pool(stack, vectors, used))
        if len(pooled) > 1:
            columns = [list(own.unbind(1)) for own in pooled]
            out = torch.cat([columns[f.stack].pop(0) for f in self.layout.features], 1)
        else:
            out = pooled[0].flatten(1)
        return out if bits else out.to(weights[0].dtype)

    def _select(self, stack: _StackFeatures) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return a stack's rows, which of them count, and their sample weights.

        The last two may be None.

        From a grid of ids it takes the stack's columns. Of flat ids it takes all, since the graph's
        shapes must not depend on values, and those of other stacks do not count.
        """
        rows, used, factors = self.rows, self.used, self.sample_weights
        several = len(stack.features) < len(self.layout.features)
        if several and self.bags is not None:
            own = cast(Tensor, self._by_id([f.stack for f in self.layout.features])) == stack.number
            rows, used = rows * own.long(), own if used is None else used & own
        rows = rows.masked_fill(self.bad, stack.rows)
        if used is not None and factors is not None:
            factors = factors.masked_fill(~used, 0)
        if several and self.bags is None:
            columns = torch.tensor(stack.positions, device=rows.device)
            rows = rows.index_select(1, columns)
            used, factors = (
                x if x is None else x.index_select(1, columns) for x in (used, factors)
            )
        return rows, used, factors

    def _pool_grid(self, stack: _StackFeatures, vectors: Tensor, used: Tensor | None) -> Tensor:
        """Return [batch, features, width] from ids without offsets. It needs no scatter."""
        pooling, unused = stack.features[0].pooling, None if used is None else ~used[..., None]
        if len(self.layout.features) > 1 or self.layout.options.reads_padding:  # one id a bag
            return vectors if unused is None else vectors.masked_fill(unused, 0)
        if unused is not None:
            vectors = vectors.masked_fill(unused, -math.inf if pooling == "max" else 0)
        if pooling == "sum":
            return vectors.sum(1, keepdim=True)
        counted = torch.ones_like(self.ids) if used is None else used.long()
        lengths = counted.sum(1, keepdim=True)[..., None]
        if pooling == "mean":
            return vectors.sum(1, keepdim=True) / lengths.clamp(min=1).to(vectors.dtype)
        floor = vectors.new_full((self.batch, 1, stack.width), -math.inf)  # The length may be 0.
        return torch.cat([vectors, floor], 1).max(1, keepdim=True)[0].masked_fill(lengths == 0, 0)

    def _pool_flat(self, stack: _StackFeatures, vectors: Tensor, used: Tensor | None) -> Tensor:
        """Return [batch, features, width] from ids with offsets."""
        assert self.bags is not None
        sources, count = self.bags, len(stack.features)
        if count < len(self.layout.features):  # Number the bags within the stack.
            slots = {position: slot for slot, position in enumerate(stack.positions)}
            shifts = [slots.get(n, 0) - n for n in range(len(self.layout.features))]
            sources = sources + self._by_id(shifts) * self.batch
        counted = torch.ones_like(sources, dtype=torch.bool) if used is None else used
        if stack.features[0].pooling == "max":
            pooled = pool_maximum(vectors, sources, counted, count * self.batch)
        else:
            vectors = vectors if used is None else vectors.masked_fill(~used[:, None], 0)
            pooled = _sum_by_index(vectors, sources, count * self.batch)
        pooled = pooled.view(count, self.batch, stack.width)
        means = [int(feature.pooling == "mean") for feature in stack.features]
        if any(means):
            lengths = _sum_by_index(counted.long(), sources, count * self.batch)
            lengths = lengths.view(count, self.batch, 1)
            if not all(means):
                lengths = lengths * torch.tensor(means, device=lengths.device).view(count, 1, 1)
            pooled = pooled / lengths.clamp(min=1).to(pooled.dtype)
        return pooled.transpose(0, 1)


def _sum_by_index(values: Tensor, index: Tensor, size: int) -> Tensor:
    """Add by index into `size` rows of zeros.

    Below opset 16, where ONNX cannot add at repeated indices, the exporter refuses
    `scatter_reduce`. It would take `scatter_add`, and get it wrong.
    """
    if values.dim() == 2:
        index = index[:, None].expand(-1, values.shape[1])
    return values.new_zeros(size, *values.shape[1:]).scatter_reduce(0, index, values, "sum")


def _bag_numbers(offsets: Tensor, count: int, bags: int) -> Tensor:
    """Return the bag of each of `count` ids, by counting the bags that begin before it."""
    starts = offsets.long().clamp(min=0).minimum(offsets.new_full((), count).long())
    begun = _sum_by_index(torch.ones_like(starts), starts, count + 1).cumsum(0)[:-1]
    return (begun - 1).minimum(starts.new_full((), bags - 1)).clamp(min=0)


def _unpack(packed: Tensor, width: int, bits: int) -> Tensor:
    """Unpack as `packed.unpack` does, by arithmetic on the bytes."""
    end, size = (width * bits + 7) // 8, 4 if bits == 8 else 2
    data = packed.long()
    scale, bias = (
        _floats(data[:, end : end + 2 * size].reshape(-1, size), size).view(-1, 2).unbind(1)
    )
    if bits == 8:
        return data[:, :end].float() * scale[:, None] + bias[:, None]
    places = [column * bits // 8 for column in range(width)]
    units = [2 ** (column * bits % 8) for column in range(width)]
    columns, divisors = (torch.tensor(own, device=data.device) for own in (places, units))
    codes = data.index_select(1, columns) // divisors % 2**bits
    return codes.float() * scale[:, None] + bias[:, None]


def _floats(data: Tensor, size: int) -> Tensor:
    """Return the float32 or float16 whose little-endian bytes each row holds, exactly."""
    fraction_bits, exponents = (23, 256) if size == 4 else (10, 32)
    word = (data * torch.tensor([256**place for place in range(size)], device=data.device)).sum(1)
    head, fraction = word // 2**fraction_bits, word % 2**fraction_bits  # head: sign and exponent
    powers = [2.0 ** (max(e, 1) - exponents // 2 + 1) for e in range(exponents - 1)] + [math.inf]
    signed = torch.tensor(powers + [-p for p in powers], dtype=torch.float32, device=data.device)
    leading = (head % exponents != 0).float()  # A subnormal number has no leading 1.
    return (leading + fraction.float() * 2.0**-fraction_bits) * signed[head]
