"""Lookups in plain torch operations: for any device and dtype, and the kernels' readable twin."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rowmill.ops import backend, internals
from rowmill.ops.gradient.delivery import GradientTarget
from rowmill.ops.gradient.rows import TableSpec
from rowmill.ops.layout import Layout
from rowmill.ops.lookup import exportable, inputs, packed
from rowmill.ops.lookup.maximum import pool_maximum
from rowmill.ops.state.decay import PendingDecay
from rowmill.ops.state.table import pending_decay
from rowmill.ops.unused import skipped_if_unused


@skipped_if_unused
class _Gather(torch.autograd.Function):
    """`weight[rows]` in float32 or wider, with a gradient in the form that the table wants."""

    @staticmethod
    def forward(
        ctx: internals.Context,
        weight: Tensor,
        rows: Tensor,
        trained: Tensor,
        by_frequency: bool,
        to: GradientTarget,
    ) -> Tensor:
        ctx.save_for_backward(rows, trained)
        ctx.by_frequency, ctx.gradient_target = by_frequency, to
        return read_rows(weight, rows, pending_decay(weight))

    @staticmethod
    def backward(ctx: internals.Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, trained = ctx.saved_tensors
        rows, gradient = rows[trained], gradient[trained]
        if ctx.by_frequency:
            _, inverse, counts = rows.unique(return_inverse=True, return_counts=True)
            gradient = gradient / counts[inverse][:, None]
        return ctx.gradient_target.deliver_rows(rows, gradient), None, None, None, None


def read_rows(weight: Tensor, rows: Tensor, pending: PendingDecay | None, **options: Any) -> Tensor:
    """With `pending`, the result has no gradient; without, any pending decay is settled."""
    if pending is not None:
        return pending.true_rows(rows)
    dtype = backend.compute_dtype(weight.dtype) if weight.is_floating_point() else weight.dtype
    return torch.nn.functional.embedding(rows, weight, **options).to(dtype)


def _read_as_torch(
    layout: Layout, weight: Tensor, rows: Tensor, pending: PendingDecay | None
) -> Tensor:
    """Read rows with torch's own dense gradient."""
    options = layout.options
    padding = layout.features[0].padding if options.reads_padding else None
    return read_rows(
        weight, rows, pending, padding_idx=padding, scale_grad_by_freq=options.by_frequency
    )


class _PortableCall:
    """This is one call. When `static`, no shape and no branch depends on a tensor's values."""

    def __init__(
        self,
        layout: Layout,
        ids: Tensor,
        offsets: Tensor | None,
        sample_weights: Tensor | None,
        batch: int,
        static: bool,
    ) -> None:
        self.layout, self.batch, self.static = layout, batch, static
        self.bags = inputs.bag_numbers(layout, ids, offsets, batch)
        self.positions = self.bags // self.bags.new_full((), batch).clamp(min=1)
        self.ids = inputs.ClassifiedIds(
            layout, inputs.by_feature(layout, ids).long(), self.positions
        )
        self.sample_weights = None
        if sample_weights is not None:
            self.sample_weights = inputs.by_feature(layout, sample_weights)
        # A traced graph cannot raise by itself. Bad input becomes a row that no table has.
        self.bad = self.ids.bad
        if static and offsets is not None:
            self.bad = self.bad | inputs.bad_offsets(layout, ids, offsets, batch).any()

    def _vectors(
        self, number: int, weight: Tensor, pending: PendingDecay | None, own: Tensor | slice
    ) -> Tensor:
        options = self.layout.options
        rows = torch.where(self.ids.stack == number, self.ids.rows, 0)
        rows = rows.masked_fill(self.bad, weight.shape[0])[own]
        if options.bits:
            width = next(f.width for f in self.layout.features if f.stack == number)
            return packed.unpack(weight.index_select(0, rows), width, options.bits)
        if self.static or not (weight.requires_grad and torch.is_grad_enabled()):
            return _read_as_torch(self.layout, weight, rows, pending)
        trained = ~(self.ids.padding | self.ids.absent)[own]
        gradient_target = GradientTarget(
            weight, TableSpec.of(weight), self.layout.stacks[number], options.sparse
        )
        return _Gather.apply(weight, rows, trained, options.by_frequency, gradient_target)

    def pool(self, number: int, weight: Tensor, pending: PendingDecay | None) -> Tensor:
        """Return one stack's output, as [its features, batch, width]."""
        features = [f for f in self.layout.features if f.stack == number]
        counted = self.ids.stack == number
        own = slice(None) if self.static else counted
        if not self.layout.options.reads_padding:
            counted = counted & ~self.ids.padding
        counted, used = counted[own], (counted & ~self.ids.absent)[own]
        slots = [features.index(f) if f.stack == number else 0 for f in self.layout.features]
        shift = torch.tensor(slots, device=weight.device)[self.positions] - self.positions
        sources, bags = (self.bags + shift * self.batch)[own], len(features) * self.batch

        vectors = self._vectors(number, weight, pending, own)
        if self.sample_weights is not None:
            factors = torch.where(used, self.sample_weights[own], 0)
            vectors = torch.where(used[:, None], vectors, 0) * factors.to(vectors.dtype)[:, None]
        if features[0].pooling == "max":
            pooled = pool_maximum(vectors, sources, used, bags)
        else:
            vectors = vectors.masked_fill(~used[:, None], 0)
            pooled = vectors.new_zeros(bags, vectors.shape[1]).index_add(0, sources, vectors)
        pooled = pooled.view(len(features), self.batch, vectors.shape[1])
        if any([f.pooling == "mean" for f in features]):  # noqa: C419  (torch.compile wants a list)
            lengths = sources.new_zeros(bags).index_add(0, sources, counted.long())
            means = torch.tensor([f.pooling == "mean" for f in features], device=weight.device)
            divisors = torch.where(means[:, None], lengths.view(len(features), self.batch), 1)
            pooled = pooled / divisors.clamp(min=1)[..., None]
        return pooled if self.layout.options.bits else pooled.to(weight.dtype)


def lookup(
    layout: Layout,
    weights: Sequence[Tensor],
    decays: Sequence[PendingDecay | None],
    ids: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
    batch: int,
    static: bool = False,
) -> Tensor:
    for tensor in (*weights, offsets, sample_weights):
        if tensor is not None and tensor.device != ids.device:
            raise ValueError(
                f"the ids are on {ids.device}, but table {layout.features[0].table!r} "
                f"or another input is on {tensor.device}"
            )
    if not (weights[0].is_floating_point() or layout.options.reads_padding or layout.options.bits):
        raise TypeError(
            f"the bags of table {layout.features[0].table!r} need floats, not {weights[0].dtype}"
        )
    if not static:
        inputs.check_values(layout, ids, offsets, batch)
    elif exportable.is_wanted():

        def read(stack: int, rows: Tensor) -> Tensor:
            return _read_as_torch(layout, weights[stack], rows, decays[stack])

        exported = exportable.ExportedCall(layout, ids, offsets, sample_weights, batch)
        return exported.output(weights, read)
    call = _PortableCall(layout, ids, offsets, sample_weights, batch, static)
    pooled = [list(call.pool(n, weight, decays[n]).unbind()) for n, weight in enumerate(weights)]
    return torch.cat([pooled[feature.stack].pop(0) for feature in layout.features], 1)
