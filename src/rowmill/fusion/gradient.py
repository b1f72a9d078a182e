"""The backward graph, from one walk over the forward graph.

Every gradient in it belongs to one sample. For a node that all samples share, it is that sample's
part of the true gradient, and the parts are added up where they reach a parameter or a total.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rowmill.fusion import graph
from rowmill.fusion.graph import (
    NOWHERE,
    BatchTotal,
    Contracted,
    Given,
    Mapped,
    Multiplied,
    Node,
    Reduced,
    Taken,
    Window,
)


class BatchSum(Node):
    """Adds the source's elements, summed over the batch, to `groups` of a parameter's gradient."""

    def __init__(self, parameter: Node, source: Node, groups: np.ndarray) -> None:
        super().__init__((), [source])
        self.parameter, self.groups = parameter, groups


class OuterSum(Node):
    """Adds the outer products of two last dimensions to a window of a parameter's gradient."""

    def __init__(self, parameter: Node, window: Window, down: Node, across: Node) -> None:
        super().__init__((), [down, across])
        self.parameter, self.window = parameter, window


class Derived(NamedTuple):
    inputs: dict[Node, Node]  # the gradient of each sampled `Given`
    sums: list[BatchSum | OuterSum]  # the parts of the others' gradients


class _Contribution(NamedTuple):
    """A part of a node's gradient: `values` add to the flat positions `groups`."""

    values: Node
    groups: np.ndarray


def _total(node: Node, shares: list[_Contribution]) -> Node:
    """Shares that touch each position at most once, such as slices, are joined at no cost."""
    terms: list[Node] = []
    layers: list[tuple[list[Node], np.ndarray]] = []
    for values, groups in shares:
        if np.bincount(groups, minlength=1).max() > 1:
            terms.append(graph.reduce(values, groups, node.shape))
            continue
        layer = next((layer for layer in layers if (layer[1][groups] == NOWHERE).all()), None)
        if layer is None:
            layers.append(layer := ([], np.full(node.size, NOWHERE)))
        layer[1][groups] = graph.starts_of(layer[0])[-1] + np.arange(len(groups))
        layer[0].append(values)
    terms += [graph.take(sources, index.reshape(node.shape)) for sources, index in layers]
    return functools.reduce(operator.add, terms)


def derive(seeds: Iterable[tuple[Node, Node]]) -> Derived:
    """The gradients of all `Given` nodes that need one, from pairs of output and gradient."""
    derived = Derived({}, [])
    shares: dict[Node, list[_Contribution]] = defaultdict(list)

    def contribute(node: Node, values: Node | None, groups: np.ndarray | None = None) -> None:
        if values is None or not node.needs_gradient:
            return
        groups = np.arange(node.size) if groups is None else groups
        if isinstance(node, Given) and not node.sampled:
            derived.sums.append(BatchSum(node, values, groups))
        else:
            shares[node].append(_Contribution(values, groups))

    for output, seed in seeds:
        contribute(output, seed if output.sampled else seed / graph.BatchSize())
    for node in reversed(graph.ancestors(list(shares))):
        if node not in shares:
            continue
        gradient = _total(node, shares.pop(node))
        if isinstance(node, Given):
            derived.inputs[node] = gradient
        elif isinstance(node, Mapped) and node.primitive.derive is not None:
            parts = node.primitive.derive(gradient, node, *node.sources)
            for source, part in zip(node.sources, parts, strict=True):
                contribute(source, part)
        elif isinstance(node, Reduced):
            contribute(node.sources[0], graph.take([gradient], node.groups))
        elif isinstance(node, BatchTotal):
            whole = BatchTotal(gradient, node.places(), node.shape)
            contribute(node.sources[0], graph.take([whole], node.groups))
        elif isinstance(node, Contracted):
            left, right = node.sources
            if left.needs_gradient:
                contribute(left, graph.contract(gradient, graph.transpose(right)))
            if right.needs_gradient:
                contribute(right, graph.contract(*map(graph.transpose, (gradient, left))))
        elif isinstance(node, Taken):
            for source, start in zip(node.sources, graph.starts_of(node.sources), strict=False):
                if source.needs_gradient:
                    own = np.flatnonzero((node.index >= start) & (node.index < start + source.size))
                    contribute(source, graph.take([gradient], own), node.index[own] - start)
        elif isinstance(node, Multiplied):
            source, matrix = node.sources
            if matrix.needs_gradient:
                factors = (source, gradient) if node.flipped else (gradient, source)
                derived.sums.append(OuterSum(matrix, node.window, *factors))
            contribute(source, Multiplied(gradient, matrix, node.window, not node.flipped))
    return derived
