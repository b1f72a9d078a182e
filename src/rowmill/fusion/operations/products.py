"""Matrix products. Each is a contraction of two operands whose dimensions have labels."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rowmill.fusion import graph, terms
from rowmill.fusion.graph import Given, Multiplied, Node, Taken, Window
from rowmill.fusion.operations import elementwise as each
from rowmill.fusion.operations.catalogue import operation
from rowmill.fusion.operations.normalisation import affine
from rowmill.fusion.refusal import UnfusableError

Labels = Sequence[Hashable]
_FEW_OUTPUTS = 2  # a product with so few is quicker as a formula than in blocks of registers
_MOST_WINDOWS = 1024  # of one parameter, such as a matrix for each field or expert


class _Factor(NamedTuple):
    """A node, with labels for those of its dimensions whose size is not 1."""

    node: Node
    sizes: dict[Hashable, int]

    @classmethod
    def of(cls, node: Node, labels: Labels) -> "_Factor":
        if len(set(labels)) < len(labels):
            raise UnfusableError("takes a diagonal")
        pairs = zip(labels, node.shape, strict=True)
        return cls(node, {label: size for label, size in pairs if size != 1})

    def places(self, *axes: Labels) -> np.ndarray:
        """The flat positions, with one axis for each list of labels. An absent label has size 1."""
        own = list(self.sizes)
        order = [own.index(label) for labels in axes for label in labels if label in own]
        shape = [math.prod(self.sizes.get(label, 1) for label in labels) for labels in axes]
        return (
            self.node.places().reshape(*self.sizes.values(), 1).transpose(*order, -1).reshape(shape)
        )

    def arranged(self, *axes: Labels) -> Node:
        return graph.take([self.node], self.places(*axes))

    def summed_to(self, needed: Labels) -> "_Factor":
        sizes = {label: size for label, size in self.sizes.items() if label in needed}
        if len(sizes) == len(self.sizes):
            return self
        lines = self.arranged(list(sizes), [label for label in self.sizes if label not in sizes])
        groups = np.arange(lines.shape[0]).repeat(lines.shape[1])
        return _Factor(graph.reduce(lines, groups, lines.shape[:1]), sizes)


def _window(places: np.ndarray) -> tuple[Window, bool] | None:
    """The window whose [outputs, inputs] lie at these places, and whether it is flipped."""
    for flipped, own in ((False, places), (True, places.T)):
        offset, pitch, (rows, columns) = int(own[0, 0]), int(own[1, 0] - own[0, 0]), own.shape
        if own[0, 1] != offset + 1 or pitch < columns:
            continue
        if np.array_equal(own, offset + np.add.outer(np.arange(rows) * pitch, np.arange(columns))):
            return Window(offset, rows, columns, pitch), flipped
    return None


def _times_weights(left: Node, right: Node, places: np.ndarray, runs: Sequence[int]) -> Node | None:
    """[g, m, k] times the [g, n, k] at `places` of `right`, if those are windows of a parameter.

    `runs` has the numbers of adjacent n that may be one window, the largest first.
    """
    if isinstance(right, Taken) and terms.is_selection(right):
        places, right = right.index[places], right.sources[0]
    if not isinstance(right, Given) or right.sampled or not left.size:
        return None
    matrices, outputs, depth = places.shape
    for run in runs:
        if run <= _FEW_OUTPUTS or matrices * outputs > _MOST_WINDOWS * run:
            break
        windows = list(map(_window, places.reshape(-1, run, depth)))
        if None not in windows:
            sources = graph.split(left, matrices, 0)
            parts = [
                Multiplied(sources[number * run // outputs], right, *window)
                for number, window in enumerate(filter(None, windows))
            ]
            index = np.arange(graph.starts_of(parts)[-1]).reshape(matrices, -1, left.shape[1], run)
            return graph.take(parts, index.swapaxes(1, 2).reshape(matrices, -1, outputs))
    return None


def _product(left: _Factor, right: _Factor, needed: Labels) -> _Factor:
    """The product, summed over all labels that are not needed."""
    if not left.node.sampled and right.node.sampled:
        left, right = right, left
    left, right = left.summed_to([*needed, *right.sizes]), right.summed_to([*needed, *left.sizes])
    shared = [label for label in right.sizes if label in left.sizes]
    if any(left.sizes[label] != right.sizes[label] for label in shared):
        raise graph.mixes_samples()
    both = [label for label in shared if label in needed]
    summed = [label for label in shared if label not in needed]
    downs = [label for label in left.sizes if label not in shared]
    acrosses = [label for label in right.sizes if label not in shared]
    every: Mapping[Hashable, int] = left.sizes | right.sizes
    if not summed:
        axes = [[label] for label in needed if label in every]
        product = left.arranged(*axes) * right.arranged(*axes)
        return _Factor(product, {label: every[label] for (label,) in axes})
    sizes = {label: every[label] for label in (*both, *downs, *acrosses)}
    graph.check_size(list(sizes.values()))
    matrices, places = left.arranged(both, downs, summed), right.places(both, acrosses, summed)
    runs = [math.prod(every[label] for label in acrosses[n:]) for n in range(len(acrosses))]
    if weighted := _times_weights(matrices, right.node, places, runs):
        return _Factor(weighted, sizes)
    graph.check_size(places.shape)
    return _Factor(graph.contract(matrices, graph.take([right.node], places)), sizes)


def contraction(operands: Sequence[tuple[Node, Labels]], wanted: Labels) -> Node:
    """The product of the operands, summed over the labels that are not wanted."""
    if any(node.sampled and labels and labels[0] not in wanted[:1] for node, labels in operands):
        raise graph.mixes_samples()
    result, *others = (_Factor.of(node, labels) for node, labels in operands)
    while others:
        factor, *others = others
        later = [label for other in others for label in other.sizes]
        result = _product(result, factor, list(dict.fromkeys([*wanted, *later])))
    return result.summed_to(wanted).arranged(*([label] for label in wanted))


def _leading(node: Node, last: int) -> list[Hashable]:
    """Labels for all but the last dimensions. They count from the end, as broadcasting does."""
    return list(range(last - len(node.shape), 0))


@operation("matmul", "bmm", "mm", "mv", "linalg_matmul", broadcasts=3)
def matmul(input: Node, other: Node) -> Node:
    down = ["m"] if len(input.shape) > 1 else []
    across = ["n"] if len(other.shape) > 1 else []
    left, right = _leading(input, 2), _leading(other, 2)
    operands = (input, [*left, *down, "k"]), (other, [*right, "k", *across])
    return contraction(operands, [*max(left, right, key=len), *down, *across])


operation("rmatmul", broadcasts=3)(lambda input, other: matmul(other, input))


@operation("linear", broadcasts=0)
def linear(input: Node, weight: Node, bias: Node | None = None) -> Node:
    leading, outputs = _leading(input, 1), ["n"] if len(weight.shape) > 1 else []
    operands = (input, [*leading, "k"]), (weight, [*outputs, "k"])
    return affine(contraction(operands, [*leading, *outputs]), None, bias)


@operation("bilinear", broadcasts=0)
def _bilinear(input1: Node, input2: Node, weight: Node, bias: Node | None = None) -> Node:
    leading = _leading(input1, 1)
    operands = (input2, [*leading, "j"]), (weight, "nij"), (input1, [*leading, "i"])
    return affine(contraction(operands, [*leading, "n"]), None, bias)


@operation("addmm", "baddbmm", broadcasts=3)
def _add_product(
    input: Node, mat1: Node, other: Node, *, beta: float = 1, alpha: float = 1
) -> Node:
    product = each.scaled(matmul(mat1, other), alpha)
    return graph.add(each.scaled(input, beta) if beta else 0, product)


@operation("tensordot", broadcasts=0)
def _tensordot(a: Node, b: Node, dims: int | Sequence[Sequence[int]] = 2) -> Node:
    if isinstance(dims, int):
        dims = range(-dims, 0), range(dims)
    if not isinstance(dims, Sequence):
        raise UnfusableError("has a tensor for its dims")
    left = [f"a{axis}" for axis in range(len(a.shape))]
    right = [f"b{axis}" for axis in range(len(b.shape))]
    for own, other in zip(*dims, strict=True):
        right[other] = left[own]
    wanted = [label for label in (*left, *right) if (label in left) != (label in right)]
    return contraction([(a, left), (b, right)], wanted)


@operation("einsum", broadcasts=0)
def _einsum(equation: str, *operands: Node | Sequence[Node]) -> Node:
    if not isinstance(equation, str):
        raise UnfusableError("has lists for its subscripts")
    nodes = [node for own in operands for node in ([own] if isinstance(own, Node) else own)]
    left, arrow, right = equation.replace(" ", "").partition("->")
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))

    def labels(subscripts: str, hidden: int) -> list[Hashable]:
        before, ellipsis, after = subscripts.partition("...")
        return [*before, *range(-hidden if ellipsis else 0, 0), *after]

    pairs = list(zip(nodes, left.split(","), strict=True))
    hidden = [len(node.shape) - len(own.replace("...", "")) for node, own in pairs]
    labelled = [(node, labels(own, n)) for (node, own), n in zip(pairs, hidden, strict=True)]
    return contraction(labelled, labels(right, max(hidden)))
