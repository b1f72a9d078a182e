"""Lookups on the compiled kernels, forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rowmill.kernels import backward, lookup
from rowmill.kernels.launch import address_of, task_count
from rowmill.kernels.memory import Scratch
from rowmill.kernels.rows import RowFormat
from rowmill.ops import backend, decay, inputs, portable
from rowmill.ops.delivery import Destination
from rowmill.ops.gradient import RowGradient, magnitude
from rowmill.ops.grouping import Staged
from rowmill.ops.layout import Layout, Stack
from rowmill.ops.unique import number_values


def accepts(
    layout: Layout,
    weights: Sequence[Tensor],
    ids: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
    batch: int,
) -> bool:
    for weight in weights:
        if not (
            (layout.options.bits or weight.dtype in backend.DTYPE_NAMES)
            and backend.in_memory(weight)
            and (weight.stride(1) == 1 or weight.shape[1] == 1)
            and weight.shape[0] <= lookup.MAX_ROWS
        ):
            return False
    return (
        backend.kernels_allowed()
        and backend.in_memory(ids)
        and (offsets is None or backend.in_memory(offsets))
        and (sample_weights is None or backend.in_memory(sample_weights))
        and 0 < ids.numel() <= lookup.MAX_ENTRIES
        and batch * len(layout.features) <= lookup.MAX_ENTRIES
    )


def _decay_arguments(pending: decay.PendingDecay | None) -> tuple[int, int]:
    if pending is None:
        return 0, 0
    return pending.stamps.data_ptr(), backend.float64_bits(pending.product)


class Record:
    """All that a backward pass needs of the input, in memory that the caller cannot refill."""

    __slots__ = (
        *("batch", "bounds", "count", "entries", "factors", "layout", "memory"),
        *("sample_weights", "shares", "winners"),
    )

    def __init__(self, layout: Layout, count: int, batch: int) -> None:
        self.layout, self.count, self.batch = layout, count, batch
        features = len(layout.features)
        self.memory = Scratch(8 * (count + features + 1) + 4 * features * batch)
        self.entries = self.memory.address
        self.bounds = self.entries + 8 * count
        self.factors = self.bounds + 8 * (features + 1)
        self.winners: dict[Stack, Scratch] = {}
        self.sample_weights: Tensor | None = None
        self.shares: Tensor | None = None  # 1 / each id's frequency

    def view(self, address: int, count: int, dtype: torch.dtype) -> Tensor:
        start = address - self.memory.address
        return torch.from_numpy(self.memory.block[start : start + count * dtype.itemsize]).view(
            dtype
        )

    def gradient_weights(self) -> Tensor | None:
        if self.shares is None or self.sample_weights is None:
            return self.sample_weights if self.shares is None else self.shares
        return self.sample_weights * self.shares


def forward(
    layout: Layout,
    weights: Sequence[Tensor],
    decays: Sequence[decay.PendingDecay | None],
    ids: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
    batch: int,
    record: Record | None = None,
) -> Tensor:
    features, count, options = len(layout.features), ids.numel(), layout.options
    if offsets is not None:
        if offsets.dtype != ids.dtype:
            ids, offsets = ids.long(), offsets.long()
        offsets = offsets.contiguous()
        id_size = offset_size = ids.element_size()
        place = (ids.stride(0) * id_size, 0, offsets.data_ptr(), offsets.shape[0])
    else:
        id_size, offset_size, length = ids.element_size(), 0, count // (features * batch)
        if length > 1:
            ids = ids.contiguous()
            place = (id_size, 0, 0, length)
        else:
            down, across = ids.stride()
            place = (down * id_size, (across - down * batch) * id_size, 0, 1)
    factors = 0
    if sample_weights is not None:
        sample_weights = inputs.by_feature(layout, sample_weights.detach())
        sample_weights = sample_weights.to(torch.float32, copy=record is not None).contiguous()
        factors = sample_weights.data_ptr()

    dtype = torch.float32 if options.bits else weights[0].dtype
    out = backend.new_output(batch, layout.width, dtype)
    shared = (
        *(ids.data_ptr(), count, *place, factors, batch, features * batch),
        *(out.data_ptr(), layout.width * dtype.itemsize),
        *((0, 0, 0) if record is None else (record.entries, record.bounds, record.factors)),
    )
    form = (id_size, offset_size, not offset_size and place[3] == 1, factors != 0)
    for stack, weight, pending in zip(layout.stacks, weights, decays, strict=True):
        key = (form, options, dtype, pending is not None, record is not None)
        kernel = stack.kernels.get(key)
        if kernel is None:
            name = f"uint{options.bits}" if options.bits else backend.DTYPE_NAMES[dtype]
            traits = (stack.maximum, stack.skips, options.reads_padding and stack.skips, *key[3:])
            variant = lookup.Variant(RowFormat.of(name, stack.width), *form, *traits)
            kernel = stack.kernels[key] = lookup.lookup(variant)
        own, winners = len(stack.positions), 0
        if stack.maximum and record is not None:
            record.winners[stack] = Scratch(4 * own * batch * stack.width)
            winners = record.winners[stack].address
        if kernel(
            task_count((count // features + batch) * own * (1 + stack.width // 16)),
            *(address_of(stack.feature_records), own, weight.data_ptr()),
            *(weight.stride(0) * weight.element_size(), stack.width),
            *_decay_arguments(pending),
            winners,
            *shared,
        ):
            inputs.check_values(layout, ids, offsets, batch)
            raise ValueError("the ids or offsets changed while they were being looked up")

    if record is not None:
        record.sample_weights = sample_weights
        if options.by_frequency:
            _, inverse, counts = number_values(ids.reshape(-1))
            record.shares = counts.float().reciprocal_()[inverse]
    return out


def _stage(record: Record, stack: Stack, gradient: Tensor) -> tuple[Scratch, float]:
    bags = len(stack.positions) * record.batch
    staged = Scratch(4 * bags * stack.width)
    kernel = stack.kernels.get(gradient.dtype)
    if kernel is None:
        rows = RowFormat.of(backend.DTYPE_NAMES[gradient.dtype], stack.width)
        kernel = stack.kernels[gradient.dtype] = backward.stage(rows)
    peak = kernel(
        task_count(bags * (1 + stack.width // 16) // 2),
        *(address_of(stack.feature_records), len(stack.positions), stack.width, record.batch),
        *(gradient.data_ptr(), gradient.stride(0) * gradient.element_size()),
        *(record.factors, staged.address),
    )
    return staged, backend.from_float32_bits(peak)


def _add_sample_weight_gradient(
    record: Record, stack: Stack, weight: Tensor, staged: Scratch, out: Tensor
) -> None:
    rows = RowFormat.of(backend.DTYPE_NAMES[weight.dtype], stack.width)
    backward.sample_weight_gradient(rows, stack.maximum)(
        task_count(record.count * (1 + stack.width // 16)),
        *(address_of(stack.feature_records), len(stack.positions), weight.data_ptr()),
        *(weight.stride(0) * weight.element_size(), stack.width),
        *_decay_arguments(decay.pending(weight)),
        *(record.entries, record.bounds, staged.address),
        record.winners[stack].address if stack.maximum else 0,
        out.data_ptr(),
    )


def _backward(
    ctx: Any, record: Record, gradient: Tensor, given: Tensor | None
) -> tuple[Any, list[Tensor | None]]:
    if not (backend.in_memory(gradient) and gradient.stride(1) == 1):
        gradient = torch.empty(gradient.shape, dtype=gradient.dtype, device="cpu").copy_(
            gradient.to_dense()
        )
    factors = record.gradient_weights()
    largest = record.count * (1 if factors is None else magnitude(factors))
    for_samples = (
        torch.zeros(record.count, dtype=torch.float32, device="cpu") if given is not None else None
    )
    for_weights: list[Tensor | None] = []
    for number, stack in enumerate(record.layout.stacks):
        destination = ctx.destinations[number]
        for_weights.append(None)
        if destination is None and for_samples is None:
            continue
        staged, peak = _stage(record, stack, gradient)
        if for_samples is not None:
            _add_sample_weight_gradient(record, stack, ctx.weights[number], staged, for_samples)
        if destination is not None:
            part = Staged(
                *(stack.table_records, record.bounds, record.entries, record.count, staged.address),
                0 if factors is None else factors.data_ptr(),
                record.winners[stack].address if stack.maximum else 0,
                *(stack.skips, peak * largest, (record, staged, factors)),
            )
            for_weights[-1] = destination.deliver(RowGradient(destination.table, ((part, 1.0),)))
    return for_samples, for_weights


def _differentiable_backward(
    ctx: Any, record: Record, gradient: Tensor, given: Tensor | None
) -> tuple[Any, list[Tensor | None]]:
    """The same in torch operations, for `create_graph`."""
    layout, batch = record.layout, record.batch
    entries = record.view(record.entries, record.count, torch.int64)
    bounds = record.view(record.bounds, len(layout.features) + 1, torch.int64).tolist()
    means = record.view(record.factors, len(layout.features) * batch, torch.float32).view(-1, batch)
    factors = record.sample_weights if given is None else inputs.by_feature(layout, given)
    for_samples, for_weights = torch.zeros(record.count, device="cpu"), []
    for stack, weight, destination in zip(
        layout.stacks, ctx.weights, ctx.destinations, strict=True
    ):
        bags = torch.cat(
            [
                gradient[:, column : column + stack.width].float()
                * (means[at, :, None].clone() if layout.features[at].pooling == "mean" else 1)
                for at, column in zip(stack.positions, stack.columns, strict=True)
            ]
        )
        places = torch.cat([torch.arange(bounds[at], bounds[at + 1]) for at in stack.positions])
        places = places[entries[places] != lookup.NO_ENTRY]
        rows = (entries[places] >> 32) & lookup.SOURCE_MASK
        sources = entries[places] & lookup.SOURCE_MASK
        values = bags[sources]
        if stack.maximum:
            winners = torch.from_numpy(record.winners[stack].block).view(torch.int32)
            values = values * (winners[: bags.numel()].view_as(bags)[sources] == places[:, None])
        if given is not None:
            vectors = portable.read_rows(weight, rows, decay.pending(weight))
            for_samples = for_samples.index_add(0, places, (values * vectors).sum(1))
        for scale in (factors, record.shares):
            values = values if scale is None else values * scale[places, None]
        for_weights.append(destination and destination.deliver_rows(rows, values))
    return None if given is None else for_samples, for_weights


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, sample_weights: Tensor | None, *weights: Tensor) -> Tensor:
        layout, ids, offsets, batch = call
        ctx.destinations = [
            Destination(weight, stack, layout.options.sparse) if weight.requires_grad else None
            for stack, weight in zip(layout.stacks, weights, strict=True)
        ]
        ctx.record, ctx.weights = Record(layout, ids.numel(), batch), weights
        if ctx.needs_input_grad[1]:
            ctx.save_for_backward(sample_weights, *weights)
        decays = [decay.pending(weight) for weight in weights]
        return forward(layout, weights, decays, ids, offsets, sample_weights, batch, ctx.record)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        record = ctx.record
        if record is None:
            raise RuntimeError(
                "Trying to backward through a lookup a second time; "
                "pass retain_graph=True to the first backward"
            )
        # Unpacking raises if a table, which the sample weights' gradient reads, has since changed.
        given = ctx.saved_tensors[0] if ctx.needs_input_grad[1] else None
        how = _differentiable_backward if torch.is_grad_enabled() else _backward
        for_samples, for_weights = how(ctx, record, gradient, given)
        if given is not None:
            several = given.dim() == 2 and len(record.layout.features) > 1
            for_samples = for_samples.view(-1, record.batch).t() if several else for_samples
            for_samples = for_samples.reshape(given.shape).to(given.dtype)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.record = None  # a loss that is kept for logging must not keep the ids
        return None, for_samples, *for_weights
