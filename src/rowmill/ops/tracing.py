"""Lookups under `torch.compile` and `torch.export`.

- Training with sparse gradients leaves the graph, since a compiled backward pass has none.
- Inference calls the kernels through a custom operator.
- Dense gradients, and exported programs, are plain torch operations. Those load without rowmill.
"""

import ast
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from rowmill.ops import inputs, portable
from rowmill.ops import lookup as eager
from rowmill.ops.layout import Feature, Layout, Options

_outside_graph = torch.compiler.disable(eager.run)


@torch.compiler.assume_constant_result
def _describe(features: tuple[Feature, ...], options: Options) -> str:
    return repr(([tuple(feature) for feature in features], tuple(options)))


@functools.lru_cache(maxsize=1024)
def _layout(description: str) -> Layout:
    features, options = ast.literal_eval(description)
    return Layout(tuple(Feature(*feature) for feature in features), Options(*options))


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
        return eager.run(_layout(layout), weights, ids, offsets, sample_weights)


@_lookup.register_fake
def _(
    layout: str, weights: list[Tensor], ids: Tensor, offsets: object, _: object, batch: int
) -> Tensor:
    dtype = torch.float32 if _layout(layout).options.bits else weights[0].dtype
    return weights[0].new_empty(batch, _layout(layout).width, dtype=dtype)


@torch.library.custom_op("rowmill::checked_ids", mutates_args=())
def _checked_ids(layout: str, ids: Tensor, offsets: Tensor | None, batch: int) -> Tensor:
    inputs.check_values(_layout(layout), ids, offsets, batch)
    return ids.clone(memory_format=torch.contiguous_format)


@_checked_ids.register_fake
def _(layout: str, ids: Tensor, offsets: object, batch: int) -> Tensor:
    return ids.new_empty(ids.shape)


def lookup(
    layout: Layout,
    weights: Sequence[Tensor],
    ids: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
    training: bool,
) -> Tensor:
    batch = inputs.batch_size(layout, ids, offsets, sample_weights)
    if not torch.compiler.is_exporting():
        differentiable = eager.needs_gradient(weights, sample_weights)
        if differentiable and training and layout.options.sparse:
            return _outside_graph(layout, weights, ids, offsets, sample_weights)
        description = _describe(layout.features, layout.options)
        if not differentiable:
            return _lookup(description, list(weights), ids, offsets, sample_weights, batch)
        ids = _checked_ids(description, ids, offsets, batch)
    decays = [None for weight in weights]
    return portable.lookup(layout, weights, decays, ids, offsets, sample_weights, batch, True)
