"""Elements that are chosen by a sample's own values: extremes, ranks and indices.

Every sample of a tile may choose another element. So a choice is a mask over the whole dimension,
and the chosen element is the sum under that mask.
"""

import functools

import numpy as np

from rowmill.fusion import graph
from rowmill.fusion.graph import Checked, Constant, Node, Primitive, Term
from rowmill.fusion.operations import elementwise as each
from rowmill.fusion.operations import reductions
from rowmill.fusion.operations.catalogue import operation
from rowmill.fusion.operations.reductions import inner_axis, peak, total
from rowmill.fusion.refusal import UnfusableError

_valued_as = Primitive(lambda x, value: value, lambda g, y, x, value: (g, None))


def _positions(length: int, axis: int, rank: int) -> Node:
    """The numbers from 0 along one dimension, to be broadcast over the others."""
    return Constant(np.arange(length).reshape(length, *[1] * (rank - 1 - axis)))


def _spread(node: Node, axis: int) -> Node:
    """The node with a dimension moved to the end, and a dimension of 1 left in its place."""
    return graph.take([node], node.places()[..., None].swapaxes(axis, -1))


def _chosen(mask: Node, values: Term, axis: int, keepdim: bool = False) -> Node:
    return total(each.where(mask, values, 0), axis, keepdim)


def first_extreme(input: Node, dim: int, keepdim: bool, sign: int) -> tuple[Node, Node]:
    """The first largest element, or the first NaN, and its index. With -1 it is the smallest."""
    axis, keys = inner_axis(input, dim), graph.detach(input if sign > 0 else -input)
    length = input.shape[axis]
    positions = _positions(length, axis, len(input.shape))
    earliness = each.where(each.equal(keys, peak(keys, axis)), length - positions, 0)
    earliness = each.where(each.unequal(keys, keys), 2 * length - positions, earliness)
    wins = each.equal(earliness, peak(earliness, axis))
    indices = _chosen(wins, positions, axis, keepdim)
    return _chosen(wins, input, axis, keepdim), indices


def _extreme(
    sign: int,
    input: Node,
    dim: int | Node | None = None,
    keepdim: bool = False,
    *,
    other: Node | None = None,
) -> Node | tuple[Node, Node]:
    """Torch's `max` and `min` take a dimension, or another tensor in its place."""
    if isinstance(dim, int):
        return first_extreme(input, dim, keepdim, sign)
    if (other := other or dim) is None:
        return reductions.largest(input * sign) * sign
    return each.extreme(each.greater if sign > 0 else each.less, input, other)


def _extreme_index(sign: int, input: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    if dim is None:
        raise graph.mixes_samples()
    return first_extreme(input, dim, keepdim, sign)[1]


for _name, _sign in (("max", 1), ("min", -1)):
    operation(_name, gives_integers=True)(functools.partial(_extreme, _sign))
    operation(f"arg{_name}", gives_integers=True)(functools.partial(_extreme_index, _sign))


def _ranked(input: Node, count: int | None, dim: int, descending: bool) -> tuple[Node, Node]:
    """The first elements in sorted order, and their indices. Ties keep their order."""
    axis, rank, keys = inner_axis(input, dim), len(input.shape) + 1, graph.detach(input)
    reductions.check_pairwise(length := input.shape[axis])
    own, others = graph.reshape(keys, (*keys.shape, 1)), _spread(keys, axis)
    low, high = (own, others) if descending else (others, own)
    # NaN counts as the largest number. Of two elements that tie, the earlier is ahead.
    is_not_above = each.either(each.at_most(low, high), each.unequal(high, high))
    is_not_below = each.either(each.at_least(low, high), each.unequal(low, low))
    is_earlier = each.less(_positions(length, rank - 1, rank), _positions(length, axis, rank))
    ranks = total(each.where(is_earlier, is_not_above, 1 - is_not_below), -1)
    wanted = _positions(length if count is None else count, axis, rank)
    mask = each.equal(_spread(ranks, axis), wanted)
    indices = _chosen(mask, _positions(length, rank - 1, rank), -1)
    return _chosen(mask, _spread(input, axis), -1), indices


@operation("topk", gives_integers=True)
def _top(
    input: Node, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Node, Node]:
    if not sorted:
        raise UnfusableError("leaves the order of its results to torch")
    return _ranked(input, k, dim, largest)


@operation("sort", gives_integers=True)
def _sort(
    input: Node, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> tuple[Node, Node]:
    return _ranked(input, None, dim, descending)


@operation("argsort", gives_integers=True)
def _order(input: Node, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Node:
    return _ranked(input, None, dim, descending)[1]


def _corner(node: Node, shape: tuple[int, ...]) -> Node:
    return graph.take([node], node.places()[tuple(map(slice, shape))])


def _check_samples(input: Node, index: Node) -> None:
    """An index with fewer rows than the input would leave out some of the batch."""
    if not (input.sampled and index.sampled and input.shape[0] == index.shape[0]):
        raise graph.mixes_samples()


def _gathered(input: Node, axis: int, index: Node) -> Node:
    length, rank = input.shape[axis], len(input.shape) + 1
    wanted = graph.reshape(Checked(index, length), (*index.shape, 1))
    mask = each.equal(wanted, _positions(length, rank - 1, rank))
    return _chosen(mask, _spread(input, axis), -1)


@operation("gather", gives_truth=True, gives_integers=True)
def gather(input: Node, dim: int, index: Node) -> Node:
    axis = inner_axis(input, dim)
    _check_samples(input, index)
    reductions.check_pairwise(min(index.shape[axis], input.shape[axis]))
    shape = (*index.shape[:axis], input.shape[axis], *index.shape[axis + 1 :])
    return _gathered(_corner(input, shape), axis, index)


@operation("take_along_dim", gives_truth=True)
def _take_along(input: Node, indices: Node, dim: int) -> Node:
    axis = inner_axis(input, dim)
    _check_samples(input, indices)
    indices = each.where(each.less(indices, 0), indices + input.shape[axis], indices)
    return _gathered(input, axis, indices)


@operation("one_hot", gives_integers=True)
def _one_hot(index: Node, num_classes: int = -1) -> Node:
    if num_classes < 0:
        raise graph.mixes_samples()
    wanted = graph.reshape(Checked(index, num_classes), (*index.shape, 1))
    return each.equal(wanted, _positions(num_classes, 0, 1))


def _scattered(input: Node, dim: int, index: Node, values: Term) -> tuple[Node, Term]:
    """A mask of the input's shape and one more dimension, along which lie the index and values."""
    axis = inner_axis(input, dim)
    _check_samples(input, index)
    if np.delete(index.shape, axis).tolist() != np.delete(input.shape, axis).tolist():
        raise UnfusableError("has an index that does not span the input's other dimensions")
    positions = _positions(input.shape[axis], axis, len(input.shape) + 1)
    mask = each.equal(_spread(Checked(index, input.shape[axis]), axis), positions)
    if isinstance(values, Node) and values.shape:
        _check_samples(values, index)
        values = _spread(_corner(values, index.shape), axis)
    return mask, values


@operation("scatter_add")
def _scatter_add(input: Node, dim: int, index: Node, src: Node) -> Node:
    return input + _chosen(*_scattered(input, dim, index, src), -1)


@operation("scatter", gives_truth=True)
def _scatter(
    input: Node, dim: int, index: Node, src: Term | None = None, *, value: float = 0
) -> Node:
    """Of several values for one place the last wins, but all get its gradient, as in torch."""
    mask, values = _scattered(input, dim, index, value if src is None else src)
    turns = mask * (_positions(mask.shape[-1], 0, 1) + 1)
    last = _chosen(each.both(mask, each.equal(turns, peak(turns, -1))), values, -1)
    written = _valued_as(_chosen(mask, values, -1), last)
    return each.where(reductions.any_of(mask, -1), written, input)


def _triangle(is_upper: bool, input: Node, diagonal: int = 0) -> Node:
    inner_axis(input, -2)
    last = diagonal - 1 if is_upper else diagonal
    is_lower = np.tri(input.shape[-2], input.shape[-1], last, dtype=bool)
    return graph.take([input], np.where(is_lower != is_upper, input.places(), graph.NOWHERE))


operation("triu", gives_truth=True)(functools.partial(_triangle, True))
operation("tril", gives_truth=True)(functools.partial(_triangle, False))
