"""The autograd function of a compiled lookup, and its backward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rowmill.kernels.jit.launch import address_of, task_count
from rowmill.kernels.tables import backward as kernels
from rowmill.kernels.tables.lookup import NO_ENTRY, SOURCE_MASK
from rowmill.kernels.tables.rows import RowFormat
from rowmill.ops import backend, internals
from rowmill.ops.gradient.delivery import GradientTarget
from rowmill.ops.gradient.grouping import StagedGradient
from rowmill.ops.layout import StackLayout
from rowmill.ops.lookup import inputs, portable
from rowmill.ops.lookup.forward import LookupPlan
from rowmill.ops.lookup.saved import SavedLookup
from rowmill.ops.state.decay import PendingDecay
from rowmill.ops.state.table import pending_decay
from rowmill.ops.unused import skipped_if_unused

SECOND_BACKWARD = "Trying to backward through a lookup a second time; pass retain_graph=True"
Gradients = tuple[Tensor | None, list[Tensor | None]]  # of the flat sample weights; of each stack


@skipped_if_unused
class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: internals.Context,
        call: tuple[LookupPlan, Sequence[PendingDecay | None], Tensor, Tensor | None],
        sample_weights: Tensor | None,
        *weights: Tensor,
    ) -> Tensor:
        plan, decays, ids, offsets = call
        layout = plan.layout
        ctx.gradient_targets = gradient_targets = []
        for number, weight in enumerate(weights):
            table, stack = plan.trained_tables[number], layout.stacks[number]
            gradient_targets.append(
                table and GradientTarget(weight, table, stack, layout.options.sparse)
            )
        ctx.plan = plan
        ctx.saved = saved = SavedLookup(ids.numel(), plan.features, plan.bags)
        ctx.weights = weights
        ctx.learns_sample_weights = sample_weights is not None and sample_weights.requires_grad
        if ctx.learns_sample_weights:
            ctx.save_for_backward(sample_weights, *weights)
        return plan.run(weights, decays, ids, offsets, sample_weights, saved)

    @staticmethod
    def backward(ctx: internals.Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved
        if saved is None:
            raise RuntimeError(SECOND_BACKWARD)
        # Unpacking raises if a table, which the sample weights' gradient reads, has since changed.
        given = ctx.saved_tensors[0] if ctx.learns_sample_weights else None
        how = _differentiably if torch.is_grad_enabled() else _on_kernels
        for_samples, for_weights = how(ctx, saved, gradient, given)
        if given is not None and for_samples is not None:
            if given.dim() == 2 and ctx.plan.features > 1:
                for_samples = for_samples.view(-1, ctx.plan.batch).t()
            for_samples = for_samples.reshape(given.shape).to(given.dtype)
        if not internals.keeps_graph():
            ctx.saved = None  # a loss that is kept for logging must not keep the ids
        return None, for_samples, *for_weights


apply_lookup = internals.direct_apply(Lookup)  # torch.func never comes here


def _on_kernels(
    ctx: internals.Context, saved: SavedLookup, gradient: Tensor, given: Tensor | None
) -> Gradients:
    dtype = ctx.plan.dtype
    if not (backend.in_memory(gradient) and gradient.stride(1) == 1 and gradient.dtype is dtype):
        copy = torch.empty(gradient.shape, dtype=dtype, device=backend.CPU)
        gradient = copy.copy_(gradient.to_dense())
    factors = saved.sample_weights
    if saved.inverse_counts is not None:
        factors = saved.inverse_counts if factors is None else factors * saved.inverse_counts
    for_samples = None if given is None else gradient.new_zeros(saved.count, dtype=torch.float32)
    for_weights: list[Tensor | None] = []
    for number, stager in enumerate(ctx.plan.stagers):
        gradient_target = ctx.gradient_targets[number]
        if for_samples is not None:
            stack, part = ctx.plan.layout.stacks[number], stager.copy(saved, gradient, factors)
            _add_sample_weight_gradient(saved, stack, ctx.weights[number], part, for_samples)
        elif gradient_target is not None:
            # Sums by row must be no larger than the copy by bag.
            condenses = stager.may_condense and saved.count <= ctx.plan.bags
            part = (stager.condense if condenses else stager.copy)(saved, gradient, factors)
        for_weights.append(gradient_target and gradient_target.deliver(part))
    return for_samples, for_weights


def _add_sample_weight_gradient(
    saved: SavedLookup, stack: StackLayout, weight: Tensor, part: StagedGradient, out: Tensor
) -> None:
    decay = pending_decay(weight)
    stored = weight if decay is None else decay.stored
    if stored.shape != stack.shape or not backend.is_table(stored):
        raise RuntimeError("a table was replaced between a lookup and its backward pass")
    rows = RowFormat.of(backend.DTYPE_NAMES[stored.dtype], stack.width)
    kernels.sample_weight_gradient(rows, stack.maximum)(
        task_count(saved.count * stack.lines),
        features=address_of(stack.feature_records),
        feature_count=len(stack.positions),
        weight=stored.data_ptr(),
        row_stride=stored.stride(0) * stored.element_size(),
        width=stack.width,
        stamps=0 if decay is None else decay.stamps.data_ptr(),
        product=0 if decay is None else backend.float64_bits(decay.product),
        entries=saved.entries,
        bounds=saved.bounds,
        staged=part.gradients,
        winners=part.winners,
        out=out.data_ptr(),
    )


def _differentiably(
    ctx: internals.Context, saved: SavedLookup, gradient: Tensor, given: Tensor | None
) -> Gradients:
    """Do the same in torch operations, for `create_graph`."""
    plan, layout = ctx.plan, ctx.plan.layout
    entries = saved.view(saved.entries, saved.count, torch.int64)
    bounds = saved.view(saved.bounds, plan.features + 1, torch.int64).tolist()
    means = saved.view(saved.factors, plan.bags, torch.float32).view(-1, plan.batch)
    factors = saved.sample_weights if given is None else inputs.by_feature(layout, given)
    for_samples, for_weights = gradient.new_zeros(saved.count, dtype=torch.float32), []
    for stack, weight, gradient_target in zip(
        layout.stacks, ctx.weights, ctx.gradient_targets, strict=True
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
            winners = torch.from_numpy(saved.winners[stack].block).view(torch.int32)
            values = values * (winners[: bags.numel()].view_as(bags)[sources] == places[:, None])
        if given is not None:
            vectors = portable.read_rows(weight, rows, None)
            for_samples = for_samples.index_add(0, places, (values * vectors).sum(1))
        for scale in (factors, saved.inverse_counts):
            values = values if scale is None else values * scale[places, None]
        for_weights.append(gradient_target and gradient_target.deliver_rows(rows, values))
    return None if given is None else for_samples, for_weights
