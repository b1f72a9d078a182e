"""A lookup outside `torch.compile`: on the kernels where they can run it, else portably."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rowmill.ops import backend, internals
from rowmill.ops.layout import Layout
from rowmill.ops.lookup import forward, inputs, packed, portable
from rowmill.ops.lookup.backward import apply_lookup
from rowmill.ops.state import table
from rowmill.ops.state.decay import PendingDecay
from rowmill.ops.unique import unique

_MAX_PLANS = 512


def check_weights(layout: Layout, weights: Sequence[Tensor]) -> None:
    bits, dtype = layout.options.bits, weights[0].dtype
    for stack, weight in zip(layout.stacks, weights, strict=True):
        shape = (stack.shape[0], packed.row_bytes(stack.width, bits)) if bits else stack.shape
        if weight.shape != shape:
            raise ValueError(
                f"the weight of table {stack.features[0].table!r} must have shape {list(shape)}, "
                f"not {list(weight.shape)}"
            )
        if weight.dtype != (torch.uint8 if bits else dtype):
            raise TypeError(
                f"the weight of table {stack.features[0].table!r} must be "
                f"{torch.uint8 if bits else dtype}, not {weight.dtype}"
            )


def needs_gradient(weights: Sequence[Tensor], sample_weights: Tensor | None) -> bool:
    tensors = [*weights] if sample_weights is None else [*weights, sample_weights]
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def run(
    layout: Layout,
    weights: Sequence[Tensor],
    ids: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
) -> Tensor:
    """Pool each feature's bags, and return them side by side as [batch, layout.width].

    `weights` has one tensor for each stack. `inputs` describes the forms of the ids.
    """
    if transformed := internals.is_transformed():
        for weight in weights:
            table.settle_shaped(tuple(map(int, weight.shape)))
    decays = list(map(table.pending_decay, weights))
    if not any(decays):
        return _run(layout, weights, decays, ids, offsets, sample_weights, transformed)
    return table.retry_if_settled(_run_decaying, layout, weights, ids, offsets, sample_weights)


def _run_decaying(
    layout: Layout,
    weights: Sequence[Tensor],
    ids: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
) -> Tensor:
    decays = list(map(table.pending_decay, weights))
    return _run(layout, weights, decays, ids, offsets, sample_weights, False)


def _run(
    layout: Layout,
    weights: Sequence[Tensor],
    decays: Sequence[PendingDecay | None],
    ids: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
    transformed: bool,
) -> Tensor:
    form = None
    if not transformed and backend.kernels_allowed():
        try:  # noqa: SIM105  (on the hot path)
            form = forward.form_of(weights, decays, ids, offsets, sample_weights)
        except (AttributeError, TypeError, RuntimeError):
            pass  # the checks below say what is wrong, if anything

    plan = layout.plans.get(form)
    if plan is None:
        batch = inputs.batch_size(layout, ids, offsets, sample_weights)
        check_weights(layout, weights)
        trains = needs_gradient(weights, sample_weights)
        call = (ids, offsets, sample_weights, batch)
        if (
            form is None
            or (trains and layout.options.bits)
            or not forward.accepts(layout, list(map(table.stored_rows, weights)), *call)
        ):
            static = transformed or not backend.has_values(ids)
            return portable.lookup(layout, weights, decays, *call, static)
        ids, offsets = forward.normalise_input(layout, ids, offsets)
        weighted = sample_weights is not None
        plan = forward.LookupPlan(layout, weights, decays, ids, offsets, weighted, trains, batch)
        # A sparse tensor reports strides of zero, and must not find a plan.
        strided = any(ids.stride()) and (offsets is None or any(offsets.stride()))
        if strided and ids is call[0] and offsets is call[1]:
            if len(layout.plans) >= _MAX_PLANS:
                layout.plans.clear()
            layout.plans[form] = plan
    if plan.needs_gradient:
        return apply_lookup((plan, decays, ids, offsets), sample_weights, *weights)
    return plan.run(weights, decays, ids, offsets, sample_weights, None)


@torch.no_grad()
def limit_norms(
    layout: Layout,
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
    limit: float,
    order: float,
) -> None:
    """Shrink the looked-up rows of one table in place, as torch's `max_norm` does."""
    batch = inputs.batch_size(layout, ids, offsets, sample_weights)
    if ids.device != weight.device:
        return  # the lookup refuses these
    if torch.compiler.is_compiling() or internals.is_transformed() or not backend.has_values(ids):
        torch.embedding_renorm_(weight, ids.contiguous(), limit, order)
        return
    inputs.check_values(layout, ids, offsets, batch)
    rows = unique(ids, sorted=False).long()
    values = portable.read_rows(weight, rows, table.pending_decay(weight))
    norms = torch.linalg.vector_norm(values, order, dim=1)
    if (over := norms > limit).any():
        rows, scale = rows[over], limit / (norms[over] + 1e-7)
        stored = table.stored_rows(weight)
        stored[rows] = (stored[rows] * scale[:, None]).to(weight.dtype)
        internals.increment_versions([weight])
