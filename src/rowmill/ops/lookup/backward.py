"""The autograd function of a compiled lookup, and its backward pass."""

from typing import Any

import torch
from torch import Tensor

from rowmill.kernels.jit.launch import address_of, task_count
from rowmill.kernels.tables import backward as kernels
from rowmill.kernels.tables.lookup import NO_ENTRY, SOURCE_MASK
from rowmill.kernels.tables.rows import RowFormat
from rowmill.ops import backend, internals
from rowmill.ops.gradient.delivery import Destination
from rowmill.ops.gradient.grouping import Staged
from rowmill.ops.layout import StackLayout
from rowmill.ops.lookup import inputs, portable
from rowmill.ops.lookup.record import Record
from rowmill.ops.state.table import pending_decay

SECOND_BACKWARD = "Trying to backward through a lookup a second time; "
"pass retain_graph=True to the first backward"
Gradients = tuple[Tensor | None, list[Tensor | None]]  # of the flat sample weights; of each stack


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, sample_weights: Tensor | None, *weights: Tensor) -> Tensor:
        plan, decays, ids, offsets = call
        layout = plan.layout
        ctx.destinations = destinations = []
        for number, weight in enumerate(weights):
            table, stack = plan.trained_tables[number], layout.stacks[number]
            destinations.append(table and Destination(weight, table, stack, layout.options.sparse))
        ctx.plan = plan
        ctx.record = record = Record(ids.numel(), plan.features, plan.bags)
        ctx.weights = weights
        ctx.saved = sample_weights is not None and sample_weights.requires_grad
        if ctx.saved:
            ctx.save_for_backward(sample_weights, *weights)
        return plan.run(weights, decays, ids, offsets, sample_weights, record)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        record = ctx.record
        if record is None:
            raise RuntimeError(SECOND_BACKWARD)
        # Unpacking raises if a table, which the sample weights' gradient reads, has since changed.
        given = ctx.saved_tensors[0] if ctx.saved else None
        how = _differentiably if torch.is_grad_enabled() else _on_kernels
        for_samples, for_weights = how(ctx, record, gradient, given)
        if given is not None and for_samples is not None:
            if given.dim() == 2 and ctx.plan.features > 1:
                for_samples = for_samples.view(-1, ctx.plan.batch).t()
            for_samples = for_samples.reshape(given.shape).to(given.dtype)
        if not internals.keeps_graph():
            ctx.record = None  # a loss that is kept for logging must not keep the ids
        return None, for_samples, *for_weights


apply_lookup = internals.direct_apply(Lookup)  # torch.func never comes here


def _on_kernels(ctx: Any, record: Record, gradient: Tensor, given: Tensor | None) -> Gradients:
    dtype = ctx.plan.dtype
    if not (backend.in_memory(gradient) and gradient.stride(1) == 1 and gradient.dtype is dtype):
        copy = torch.empty(gradient.shape, dtype=dtype, device=backend.CPU)
        gradient = copy.copy_(gradient.to_dense())
    factors = record.sample_weights
    if record.shares is not None:
        factors = record.shares if factors is None else factors * record.shares
    for_samples = None if given is None else gradient.new_zeros(record.count, dtype=torch.float32)
    for_weights: list[Tensor | None] = []
    for number, stager in enumerate(ctx.plan.stagers):
        destination = ctx.destinations[number]
        if for_samples is not None:
            stack, part = ctx.plan.layout.stacks[number], stager.copy(record, gradient, factors)
            _add_sample_weight_gradient(record, stack, ctx.weights[number], part, for_samples)
        elif destination is not None:
            # Sums by row must be no larger than the copy by bag.
            condenses = stager.may_condense and record.count <= ctx.plan.bags
            part = (stager.condense if condenses else stager.copy)(record, gradient, factors)
        for_weights.append(destination and destination.deliver(part))
    return for_samples, for_weights


def _add_sample_weight_gradient(
    record: Record, stack: StackLayout, weight: Tensor, part: Staged, out: Tensor
) -> None:
    decay = pending_decay(weight)
    stored = weight if decay is None else decay.stored
    if stored.shape != stack.shape or not backend.is_table(stored):
        raise RuntimeError("a table was replaced between a lookup and its backward pass")
    rows = RowFormat.of(backend.DTYPE_NAMES[stored.dtype], stack.width)
    kernels.sample_weight_gradient(rows, stack.maximum)(
        task_count(record.count * stack.lines),
        features=address_of(stack.feature_records),
        feature_count=len(stack.positions),
        weight=stored.data_ptr(),
        row_stride=stored.stride(0) * stored.element_size(),
        width=stack.width,
        stamps=0 if decay is None else decay.stamps.data_ptr(),
        product=0 if decay is None else backend.float64_bits(decay.product),
        entries=record.entries,
        bounds=record.bounds,
        staged=part.gradients,
        winners=part.winners,
        out=out.data_ptr(),
    )


def _differentiably(ctx: Any, record: Record, gradient: Tensor, given: Tensor | None) -> Gradients:
    """The same in torch operations, for `create_graph`."""
    plan, layout = ctx.plan, ctx.plan.layout
    entries = record.view(record.entries, record.count, torch.int64)
    bounds = record.view(record.bounds, plan.features + 1, torch.int64).tolist()
    means = record.view(record.factors, plan.bags, torch.float32).view(-1, plan.batch)
    factors = record.sample_weights if given is None else inputs.by_feature(layout, given)
    for_samples, for_weights = gradient.new_zeros(record.count, dtype=torch.float32), []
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
        places = places[entries[places] != NO_ENTRY]
        rows, sources = (entries[places] >> 32) & SOURCE_MASK, entries[places] & SOURCE_MASK
        values = bags[sources]
        if stack.maximum:
            winners = torch.from_numpy(record.winners[stack].block).view(torch.int32)
            values = values * (winners[: bags.numel()].view_as(bags)[sources] == places[:, None])
        if given is not None:
            vectors = portable.read_rows(weight, rows, None)
            for_samples = for_samples.index_add(0, places, (values * vectors).sum(1))
        for scale in (factors, record.shares):
            values = values if scale is None else values * scale[places, None]
        for_weights.append(destination and destination.deliver_rows(rows, values))
    return None if given is None else for_samples, for_weights
