"""Layers that scale and shift by statistics: a sample's own, or the whole batch's."""

from collections.abc import Sequence

import numpy as np

from rowmill.fusion import graph
from rowmill.fusion.graph import Given, Node, Term
from rowmill.fusion.operations import elementwise as each
from rowmill.fusion.operations.catalogue import operation
from rowmill.fusion.operations.reductions import count_along, inner_axis, mean
from rowmill.fusion.refusal import UnfusableError


def affine(input: Node, weight: Node | None, bias: Node | None) -> Node:
    scaled = input if weight is None else input * weight
    return scaled if bias is None else scaled + bias


def by_channel(values: Node, input: Node) -> Node:
    """A number for each channel, shaped to be broadcast over the input's later dimensions."""
    return graph.reshape(values, (values.size, *[1] * (len(input.shape) - 2)))


def _last_axes(input: Node, normalized_shape: Sequence[int]) -> list[int]:
    return [inner_axis(input, dim) for dim in range(-len(normalized_shape), 0)]


@operation("layer_norm", broadcasts=0)
def layer_norm(
    input: Node,
    normalized_shape: Sequence[int],
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
) -> Node:
    axes = _last_axes(input, normalized_shape)
    centred = input - mean(input, axes, keepdim=True)
    scale = each.rsqrt(mean(each.square(centred), axes, keepdim=True) + eps)
    return affine(centred * scale, weight, bias)


@operation("rms_norm", broadcasts=0)
def _rms_norm(
    input: Node,
    normalized_shape: Sequence[int],
    weight: Node | None = None,
    eps: float | None = None,
) -> Node:
    squares = mean(each.square(input), _last_axes(input, normalized_shape), keepdim=True)
    eps = float(np.finfo(np.float32).eps) if eps is None else eps
    return affine(input * each.rsqrt(squares + eps), weight, None)


@operation("group_norm", broadcasts=0)
def _group_norm(
    input: Node,
    num_groups: int,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
) -> Node:
    groups = graph.reshape(input, (input.shape[0], num_groups, -1))
    scaled = graph.reshape(layer_norm(groups, groups.shape[2:], eps=eps), input.shape)
    return affine(scaled, weight and by_channel(weight, input), bias and by_channel(bias, input))


def _follow(running: Node | None, statistic: Node, momentum: Term) -> None:
    """Move a running statistic towards the batch's, after any earlier move in the same call."""
    if running is None:
        return
    if not isinstance(running, Given) or running.sampled:
        raise UnfusableError("has running statistics that are not a whole buffer")
    before = running.updated or running
    running.updated = graph.detach(statistic * momentum + before * (1 - momentum))


@operation("batch_norm", broadcasts=0)
def _batch_norm(
    input: Node,
    running_mean: Node | None,
    running_var: Node | None,
    weight: Node | None = None,
    bias: Node | None = None,
    training: bool = False,
    momentum: Term = 0.1,
    eps: float = 1e-5,
) -> Node:
    if training:
        axes = [0, *range(2, len(input.shape))]
        centre = mean(input, axes)
        # A second pass keeps the variance accurate when the mean is large. The deviations add up
        # to zero, so no gradient would pass through their mean, and backward needs one pass less.
        spread = mean(each.square(input - by_channel(graph.detach(centre), input)), axes)
        count = count_along(input, axes)
        _follow(running_mean, centre, momentum)
        _follow(running_var, spread * (count / (count - 1)), momentum)
    else:
        assert running_mean is not None
        assert running_var is not None
        centre, spread = (
            (given.updated or given) if isinstance(given, Given) else given
            for given in (running_mean, running_var)
        )
    scale = by_channel(affine(each.rsqrt(spread + eps), weight, None), input)
    return affine(input - by_channel(centre, input), scale, bias and by_channel(bias, input))
