"""Lookups under `torch.compile` and `torch.export`.

- Training with sparse gradients leaves the graph, since a compiled backward pass has none.
- Inference calls the kernels through a custom operator. Under `fullgraph`, that includes a sparse
  table in eval mode with autograd left on, whose backward pass then raises.
- Dense gradients, and exported programs, are plain torch operations. Those load without rowmill.
"""

import ast
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rowmill.ops import internals
from rowmill.ops.layout import Feature, Layout, Options
from rowmill.ops.lookup import eager, inputs, portable
from rowmill.ops.state import guard, table, tripwire

_REASON = "rowmill's sparse gradients cannot be part of a graph; for inference, call eval()"
_run_outside = torch.compiler.disable(eager.run, reason=_REASON)
_limit_outside = torch.compiler.disable(eager.limit_norms, reason=_REASON)


def _original(weight: Tensor) -> Tensor:
    """A graph may hand over an alias of a parameter, which knows nothing of pending decay."""
    if table.find_state(weight) is None:
        for state in table.decaying_states():
            if (original := state.weight_behind(weight)) is not None:
                return original
    return weight


def _unguarded(weight: Tensor) -> Tensor:
    """Return an alias whose uses the compiler can trace. Our operators see to its pending decay."""
    if type(weight) is not guard.DecayingParameter:
        return weight
    with torch._C.DisableTorchFunctionSubclass():  # the compiler knows it only by this name
        return weight.view_as(weight)


@torch.compiler.assume_constant_result
def _settle_shaped(*shape: int) -> None:
    table.settle_shaped(shape)


@torch.compiler.assume_constant_result
def _written(*values: object) -> str:
    return repr(values)


def _describe(layout: Layout) -> str:
    """Use plain tuples, since the compiler empties a named one that was made while it traced."""
    features = tuple([(*feature,) for feature in layout.features])
    return _written(features, (*layout.options,), layout.heights)


@functools.lru_cache(maxsize=1024)
def _layout(description: str) -> Layout:
    features, options, heights = ast.literal_eval(description)
    return Layout(tuple(Feature(*feature) for feature in features), Options(*options), heights)


@torch.library.custom_op("rowmill::lookup", mutates_args=())
def _lookup(
    layout: str,
    weights: list[Tensor],
    ids: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
    batch: int,
) -> Tensor:
    with torch.no_grad():
        return eager.run(_layout(layout), [*map(_original, weights)], ids, offsets, sample_weights)


@_lookup.register_fake
def _(
    layout: str, weights: list[Tensor], ids: Tensor, offsets: object, _: object, batch: int
) -> Tensor:
    dtype = torch.float32 if _layout(layout).options.bits else weights[0].dtype
    return weights[0].new_empty(batch, _layout(layout).width, dtype=dtype)


@torch.library.custom_op("rowmill::no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor, like: Tensor) -> Tensor:
    raise RuntimeError(
        "a table with sparse gradients cannot be trained under fullgraph=True; "
        "compile without it, or give the table sparse=False"
    )


@_no_gradient.register_fake
def _(gradient: Tensor, like: Tensor) -> Tensor:
    return torch.empty_like(like)


def _refuse_backward(ctx: internals.Context, gradient: Tensor) -> tuple[object, ...]:
    for_weights = [_no_gradient(gradient, w) if w.requires_grad else None for w in ctx.weights]
    return None, for_weights, None, None, None, None


_lookup.register_autograd(
    _refuse_backward, setup_context=lambda ctx, inputs, output: setattr(ctx, "weights", inputs[1])
)


@torch.library.custom_op("rowmill::checked_ids", mutates_args=())
def _checked_ids(
    layout: str, weights: list[Tensor], ids: Tensor, offsets: Tensor | None, batch: int
) -> Tensor:
    """Whatever reads the weights needs these ids, and so comes after their decay is settled."""
    inputs.check_values(_layout(layout), ids, offsets, batch)
    for weight in map(_original, weights):
        if (state := table.find_state(weight)) is not None:
            state.settle()
    return ids.clone(memory_format=torch.contiguous_format)


@_checked_ids.register_fake
def _(layout: str, weights: object, ids: Tensor, offsets: object, batch: int) -> Tensor:
    return ids.new_empty(ids.shape)


tripwire.install_by_name(("rowmill",))  # these are given weights whose decay is pending


def _leaves_graph(layout: Layout, weights: Sequence[Tensor], training: bool) -> bool:
    wants_sparse = layout.options.sparse and eager.needs_gradient(weights, None)
    return (
        wants_sparse
        and not internals.is_exporting()
        and (training or not internals.compiles_one_graph())
    )


def _checked(
    layout: Layout, weights: Sequence[Tensor], ids: Tensor, offsets: Tensor | None, batch: int
) -> Tensor:
    """Return ids for plain torch operations, which read the weights as they are stored."""
    if internals.is_exporting():
        for weight in weights:
            _settle_shaped(*map(int, weight.shape))
        return ids
    detached = [weight.detach() for weight in weights]
    return _checked_ids(_describe(layout), detached, ids, offsets, batch)


def lookup(
    layout: Layout,
    weights: Sequence[Tensor],
    ids: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
    training: bool,
) -> Tensor:
    if _leaves_graph(layout, weights, training):
        return _run_outside(layout, weights, ids, offsets, sample_weights)
    weights = [_unguarded(weight) for weight in weights]
    batch = inputs.batch_size(layout, ids, offsets, sample_weights)
    wants_sparse = layout.options.sparse and eager.needs_gradient(weights, None)
    differentiable = eager.needs_gradient(weights, sample_weights) and not wants_sparse
    if not (differentiable or internals.is_exporting()):
        return _lookup(_describe(layout), list(weights), ids, offsets, sample_weights, batch)
    ids, decays = _checked(layout, weights, ids, offsets, batch), [None for weight in weights]
    return portable.lookup(layout, weights, decays, ids, offsets, sample_weights, batch, True)


def _limit_inside(
    layout: Layout,
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
    limit: float,
    order: float,
) -> None:
    weight = _unguarded(weight)
    ids = _checked(layout, [weight], ids, offsets, inputs.batch_size(layout, ids, offsets, None))
    eager.limit_norms(layout, weight, ids, offsets, sample_weights, limit, order)


def norm_limiter(layout: Layout, weight: Tensor, training: bool) -> Callable[..., None]:
    """Return what stands for `limit_norms`."""
    return _limit_outside if _leaves_graph(layout, [weight], training) else _limit_inside
