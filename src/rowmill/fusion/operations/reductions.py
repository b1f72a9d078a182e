"""Sums, extremes, norms and softmax along dimensions. Sums and means may include the batch."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from rowmill.fusion import graph
from rowmill.fusion.graph import NOWHERE, Node, Primitive, Term
from rowmill.fusion.operations import elementwise as each
from rowmill.fusion.operations.catalogue import operation
from rowmill.fusion.refusal import UnfusableError

Dims = int | Sequence[int] | None
Dtype = torch.dtype | None
_LONGEST_PAIRWISE = 128  # dimension in which it is quick enough to pair each element with all


def axes_of(node: Node, dim: Dims) -> list[int]:
    rank = len(node.shape)
    given = [dim] if isinstance(dim, int) else dim or range(rank)
    return [axis % rank for axis in given] if rank else []


def inner_axis(node: Node, dim: int) -> int:
    """The number of a dimension that must not be the batch's."""
    if not node.shape or (node.sampled and dim % len(node.shape) == 0):
        raise graph.mixes_samples()
    return dim % len(node.shape)


def check_pairwise(length: int) -> None:
    if length > _LONGEST_PAIRWISE:
        raise UnfusableError(f"is quicker in torch, along more than {_LONGEST_PAIRWISE} elements")


def _reduced(node: Node, dim: Dims, keepdim: bool, maximum: bool = False) -> Node:
    axes = axes_of(node, dim)
    ones = [1 if axis in axes else size for axis, size in enumerate(node.shape)]
    groups = np.broadcast_to(np.arange(math.prod(ones)).reshape(ones), node.shape)
    shape = tuple(size for axis, size in enumerate(ones) if keepdim or axis not in axes)
    if not node.sampled or 0 not in axes:
        return graph.reduce(node, groups, shape, maximum)
    if maximum:
        raise graph.mixes_samples()
    return graph.BatchTotal(node, groups, shape)


def peak(input: Node, dim: Dims, keepdim: bool = True) -> Node:
    """The largest element that is not NaN. No gradient passes through it."""
    return _reduced(input, dim, keepdim, maximum=True)


def count_along(node: Node, dim: Dims) -> Term:
    axes = axes_of(node, dim)
    count = math.prod(node.shape[axis] for axis in axes)
    return graph.BatchSize() * count if node.sampled and 0 in axes else count


def _divided(node: Node, count: Term) -> Node:
    if isinstance(count, Node):
        return node * (1 / each.relu(count))
    return node * (1 / count if count > 0 else math.inf)


@operation("sum", gives_integers=True)
def total(input: Node, dim: Dims = None, keepdim: bool = False, *, dtype: Dtype = None) -> Node:
    if dtype not in (None, torch.float32):
        raise UnfusableError(f"adds in {dtype}")
    return _reduced(input, dim, keepdim)


@operation("mean")
def mean(input: Node, dim: Dims = None, keepdim: bool = False, *, dtype: Dtype = None) -> Node:
    return _divided(total(input, dim, keepdim), count_along(input, dim))


@operation("var")
def variance(
    input: Node,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Node:
    if isinstance(dim, bool):  # torch also takes `var(input, unbiased)`
        return variance(input, None, dim)
    # The deviations add up to zero, so no gradient would pass through the mean.
    deviations = input - graph.detach(mean(input, dim, keepdim=True))
    count = count_along(input, dim) - (int(unbiased) if correction is None else correction)
    return _divided(total(each.square(deviations), dim, keepdim), count)


# A vector of zeros has a length without a slope. Like torch, this takes the slope to be zero.
_length = Primitive(each.sqrt.emit, lambda g, y, x: [each.where(each.equal(y, 0), 0, g / (y + y))])

operation("std")(
    functools.wraps(variance)(lambda *args, **named: _length(variance(*args, **named)))
)


@operation("any", gives_truth=True)
def any_of(input: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    return each.greater(total(each.unequal(input, 0), dim, keepdim), 0)


@operation("all", gives_truth=True)
def _all_of(input: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    return each.equal(total(each.equal(input, 0), dim, keepdim), 0)


@operation("prod")
def _product(input: Node, dim: int, keepdim: bool = False, *, dtype: Dtype = None) -> Node:
    """The halves are multiplied until one element is left, so a zero needs no special care."""
    axis = inner_axis(input, dim)
    if not input.size:
        raise UnfusableError("has no elements")
    while (length := input.shape[axis]) > 1:
        first, second, odd = graph.split(input, [length // 2, length // 2 * 2], axis)
        input = graph.join([first * second, odd], axis)
    return total(input, axis, keepdim)


@operation("cumsum", gives_integers=True)
def _running_sum(input: Node, dim: int) -> Node:
    axis = inner_axis(input, dim)
    check_pairwise(length := input.shape[axis])
    graph.check_size((*input.shape, length))
    places = np.moveaxis(input.places(), axis, -1)[..., None, :]
    terms = np.where(np.tri(length, dtype=bool), places, NOWHERE)
    return total(graph.take([input], np.moveaxis(terms, -2, axis)), -1)


@operation("amax")
def largest(input: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    """The mean of the elements that win, so that a tie shares the gradient, as in torch."""
    wins = each.either(each.equal(input, peak(input, dim)), each.unequal(input, input))
    return total(each.where(wins, input / total(wins, dim, keepdim=True), 0), dim, keepdim)


operation("amin")(lambda input, dim=None, keepdim=False: -largest(-input, dim, keepdim))


@operation("glu")
def _gated(input: Node, dim: int = -1) -> Node:
    values, gates = graph.split(input, 2, inner_axis(input, dim))
    return values * each.sigmoid(gates)


def _shifted(input: Node, dim: int | None) -> Node:
    if dim is None:
        raise UnfusableError("has no dim")
    return input - peak(input, dim)


@operation("softmax", "special_softmax")
def softmax(input: Node, dim: int | None = None, dtype: Dtype = None, _stacklevel: int = 0) -> Node:
    powers = each.exp(_shifted(input, dim))
    return powers * (1 / total(powers, dim, keepdim=True))


@operation("log_softmax")
def _log_softmax(
    input: Node, dim: int | None = None, dtype: Dtype = None, _stacklevel: int = 0
) -> Node:
    shifted = _shifted(input, dim)
    return shifted - each.log(total(each.exp(shifted), dim, keepdim=True))


def finite_peak(input: Node, dim: Dims) -> Node:
    """What to subtract before `exp`, so that a line that is all minus infinity gives zeros."""
    top = peak(input, dim)
    return each.where(each.is_infinite(top), 0, top)


@operation("logsumexp")
def _log_sum_exp(input: Node, dim: Dims, keepdim: bool = False) -> Node:
    top = finite_peak(input, dim)
    sums = total(each.exp(input - top), dim, keepdim)
    return each.log(sums) + graph.reshape(top, sums.shape)


@operation("norm")
def norm(
    input: Node,
    p: float | str | None = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: Dtype = None,
) -> Node:
    if p is None or p in (2, "fro"):
        return _length(total(each.square(input), dim, keepdim))
    if p == math.inf:
        return largest(each.absolute(input), dim, keepdim)
    if isinstance(p, str) or p < 1:
        raise UnfusableError(f"has p={p!r}")
    powers = total(each.power(each.absolute(input), p), dim, keepdim)
    zero = each.equal(powers, 0)
    return each.where(zero, 0, each.power(each.where(zero, 1, powers), 1 / p))


@operation("linalg_vector_norm")
def _vector_norm(
    x: Node, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Dtype = None
) -> Node:
    return norm(x, ord, dim, keepdim)


@operation("linalg_norm")
def _linalg_norm(
    input: Node,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: Dtype = None,
) -> Node:
    if ord not in (None, "fro") and len(axes_of(input, dim)) > 1:
        raise UnfusableError(f"is a matrix norm with ord={ord!r}")
    return norm(input, ord, dim, keepdim)


@operation("normalize")
def normalize(input: Node, p: float = 2, dim: Dims = 1, eps: float = 1e-12) -> Node:
    return input / each.clamp(norm(input, p, dim, keepdim=True), eps)


@operation("cosine_similarity")
def _cosine(x1: Node, x2: Node, dim: int = 1, eps: float = 1e-8) -> Node:
    first, second = (normalize(x, 2, dim, eps) for x in graph.broadcast([x1, x2]))
    return total(first * second, dim)


@operation("pairwise_distance")
def _distance(x1: Node, x2: Node, p: float = 2, eps: float = 1e-6, keepdim: bool = False) -> Node:
    return norm(x1 - x2 + eps, p, -1, keepdim)
