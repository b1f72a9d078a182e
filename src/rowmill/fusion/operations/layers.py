"""Sums within a sample, normalisations and matrix products."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowmill.fusion import graph
from rowmill.fusion.graph import Given, Multiplied, Node, Primitive
from rowmill.fusion.operations import elementwise as each
from rowmill.fusion.operations.catalogue import operation
from rowmill.fusion.refusal import UnfusableError

Dims = int | Sequence[int] | None
_FEW_OUTPUTS = 2  # a product with so few is quicker as a formula than in blocks of registers


def _axes(node: Node, dim: Dims) -> list[int]:
    rank = len(node.shape)
    given = [dim] if isinstance(dim, int) else dim or range(rank)
    axes = [axis % max(rank, 1) for axis in given]
    if node.sampled and 0 in axes:
        raise graph.mixes_samples()
    return axes


def _reduced(node: Node, dim: Dims, keepdim: bool, maximum: bool = False) -> Node:
    axes = _axes(node, dim)
    ones = [1 if axis in axes else size for axis, size in enumerate(node.shape)]
    groups = np.broadcast_to(np.arange(math.prod(ones)).reshape(ones), node.shape)
    shape = [size for axis, size in enumerate(ones) if keepdim or axis not in axes]
    return graph.reduce(node, groups, tuple(shape), maximum)


def _count(node: Node, dim: Dims) -> int:
    return math.prod(node.shape[axis] for axis in _axes(node, dim))


@operation("sum")
def total(input: Node, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Node:
    return _reduced(input, dim, keepdim)


@operation("mean")
def mean(input: Node, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Node:
    count = _count(input, dim)
    return total(input, dim, keepdim) * (1 / count if count else math.nan)


@operation("amax")
def largest(input: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    """The mean of the elements that win, so that a tie shares the gradient, as in torch."""
    top = _reduced(input, dim, keepdim=True, maximum=True)
    wins = each.either(each.equal(input, top), each.unequal(input, input))
    return total(each.where(wins, input / total(wins, dim, keepdim=True), 0), dim, keepdim)


operation("amin")(lambda input, dim=None, keepdim=False: -largest(-input, dim, keepdim))


@operation("glu")
def _gated(input: Node, dim: int = -1) -> Node:
    (axis,) = _axes(input, dim)
    values, gates = (graph.take([input], half) for half in np.split(input.places(), 2, axis))
    return values * each.sigmoid(gates)


def _shifted(input: Node, dim: int | None) -> Node:
    if dim is None:
        raise UnfusableError("has no dim")
    return input - _reduced(input, dim, keepdim=True, maximum=True)


@operation("softmax")
def _softmax(input: Node, dim: int | None = None, dtype: Any = None, _stacklevel: int = 0) -> Node:
    powers = each.exp(_shifted(input, dim))
    return powers * (1 / total(powers, dim, keepdim=True))


@operation("log_softmax")
def _log_softmax(
    input: Node, dim: int | None = None, dtype: Any = None, _stacklevel: int = 0
) -> Node:
    shifted = _shifted(input, dim)
    return shifted - each.log(total(each.exp(shifted), dim, keepdim=True))


# A vector of zeros has a length without a slope. Like torch, this takes the slope to be zero.
_length = Primitive(each.sqrt.emit, lambda g, y, x: [each.where(each.equal(y, 0), 0, g / (y + y))])


@operation("norm")
def norm(
    input: Node,
    p: Any = 2,
    dim: Dims = None,
    keepdim: bool = False,
    out: None = None,
    dtype: Any = None,
) -> Node:
    if p in (2, "fro", None):
        return _length(total(each.square(input), dim, keepdim))
    if p == "nuc" or not 1 <= p < math.inf:
        raise UnfusableError(f"has p={p!r}")
    powers = total(each.power(each.absolute(input), p), dim, keepdim)
    zero = each.equal(powers, 0)
    return each.where(zero, 0, each.power(each.where(zero, 1, powers), 1 / p))


@operation("linalg_vector_norm")
def _vector_norm(
    x: Node, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Node:
    return norm(x, ord, dim, keepdim)


@operation("linalg_norm")
def _linalg_norm(
    input: Node, ord: Any = None, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Node:
    if ord not in (None, "fro") and len(_axes(input, dim)) > 1:
        raise UnfusableError(f"is a matrix norm with ord={ord!r}")
    return norm(input, ord, dim, keepdim)


@operation("normalize")
def normalize(
    input: Node, p: float = 2, dim: Dims = 1, eps: float = 1e-12, out: None = None
) -> Node:
    return input / each.clamp(norm(input, p, dim, keepdim=True), eps)


@operation("cosine_similarity")
def _cosine(x1: Node, x2: Node, dim: int = 1, eps: float = 1e-8) -> Node:
    first, second = (normalize(x, 2, dim, eps) for x in graph.broadcast([x1, x2]))
    return total(first * second, dim)


def _affine(input: Node, weight: Node | None, bias: Node | None) -> Node:
    scaled = input if weight is None else input * weight
    return scaled if bias is None else scaled + bias


@operation("layer_norm", broadcasts=0)
def _layer_norm(
    input: Node,
    normalized_shape: Sequence[int],
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
) -> Node:
    dims = range(-len(normalized_shape), 0)
    centred = input - mean(input, dims, keepdim=True)
    scale = 1 / each.sqrt(mean(each.square(centred), dims, keepdim=True) + eps)
    return _affine(centred * scale, weight, bias)


@operation("batch_norm", broadcasts=0)
def _batch_norm(
    input: Node,
    running_mean: Node | None,
    running_var: Node | None,
    weight: Node | None = None,
    bias: Node | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Node:
    if training or running_mean is None or running_var is None:
        raise UnfusableError("uses the batch's own statistics, as BatchNorm does in training")

    def by_channel(node: Any) -> Any:
        return node and graph.reshape(node, (node.size, *[1] * (len(input.shape) - 2)))

    scale = _affine(1 / each.sqrt(running_var + eps), weight, None)
    return _affine(input - by_channel(running_mean), by_channel(scale), by_channel(bias))


def _swapped(node: Node) -> Node:
    return graph.take([node], node.places().swapaxes(-1, -2))


def _times_weights(input: Node, matrix: Node) -> Node | None:
    """`input @ matrix` by the routine for weights, if `matrix` is a given one or its transpose."""
    if len(matrix.shape) != 2 or matrix.shape[1] <= _FEW_OUTPUTS or not input.size:
        return None
    for flipped, candidate in ((True, matrix), (False, _swapped(matrix))):
        if isinstance(candidate, Given) and not candidate.sampled:
            return Multiplied(input, candidate, flipped)
    return None


def _with_axis(node: Node, axis: int) -> Node:
    return graph.take([node], np.expand_dims(node.places(), axis))


@operation("matmul", "bmm", "mm", "mv", broadcasts=3)
def matmul(input: Node, other: Node) -> Node:
    if (other.sampled and len(other.shape) < 3) or (input.sampled and len(input.shape) < 2):
        raise graph.mixes_samples()
    if product := _times_weights(input, other):
        return product
    if len(other.shape) == 1:
        return total(input * other, -1)
    if len(input.shape) == 1:
        return total(_with_axis(input, -1) * other, -2)
    if not input.sampled and (product := _times_weights(_swapped(other), _swapped(input))):
        return _swapped(product)
    return total(_with_axis(input, -2) * _with_axis(_swapped(other), -3), -1)


@operation("linear", broadcasts=0)
def _linear(input: Node, weight: Node, bias: Node | None = None) -> Node:
    if weight.sampled:
        raise graph.mixes_samples()
    return _affine(matmul(input, _swapped(weight) if weight.shape[1:] else weight), None, bias)


@operation("addmm", "baddbmm", broadcasts=3)
def _add_product(
    input: Node, mat1: Node, other: Node, *, beta: float = 1, alpha: float = 1
) -> Node:
    product = each.scaled(matmul(mat1, other), alpha)
    return graph.add(each.scaled(input, beta) if beta else 0, product)


def _spelled_out(equation: str, nodes: Sequence[Node]) -> tuple[list[str], str]:
    """The subscripts of the operands and of the result, with digits in place of an ellipsis."""
    left, arrow, wanted = equation.replace(" ", "").partition("->")
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    pairs = list(zip(nodes, left.split(","), strict=True))
    hidden = [len(node.shape) - len(own.replace("...", "")) for node, own in pairs]
    digits = "".join(chr(ord("0") + number) for number in range(max(hidden)))
    subscripts = [
        own.replace("...", digits[len(digits) - count :])
        for (_, own), count in zip(pairs, hidden, strict=True)
    ]
    return subscripts, wanted.replace("...", digits)


@operation("einsum", broadcasts=0)
def _einsum(equation: str, *operands: Any) -> Node:
    nodes = operands[0] if isinstance(operands[0], list | tuple) else operands
    subscripts, wanted = _spelled_out(equation, nodes)
    if any(len(set(own)) < len(own) for own in subscripts):
        raise UnfusableError("takes a diagonal")
    pairs = list(zip(nodes, subscripts, strict=True))
    if any(node.sampled and own[0] != wanted[:1] for node, own in pairs):
        raise graph.mixes_samples()
    letters = list(dict.fromkeys(wanted + "".join(subscripts)))
    factors = []
    for node, own in pairs:
        places = node.places().transpose(np.argsort([letters.index(letter) for letter in own]))
        shape = [node.shape[own.index(letter)] if letter in own else 1 for letter in letters]
        factors.append(graph.take([node], places.reshape(shape)))
    terms = functools.reduce(operator.mul, factors)
    return total(terms, range(len(wanted), len(letters))) if len(letters) > len(wanted) else terms
