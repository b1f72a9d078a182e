"""The element-wise operations before a sum, as a formula in the values that they begin with."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowmill.fusion import gradient, graph, terms
from rowmill.fusion.graph import Given, Mapped, Node, Primitive, Scalar, Taken
from rowmill.kernels.dense.row_functions import LaneFormula

_MOST_STEPS = 32


class Leaf(NamedTuple):
    """The element of a node that each term of the sum reads."""

    node: Node
    elements: np.ndarray


class Summand:
    """A node's elements as steps on leaves, which are the first nodes that are not element-wise."""

    def __init__(self, node: Node) -> None:
        self._values: list[Leaf | tuple[Primitive, list[int]]] = []
        self._seen: dict[tuple[Node, bytes], int] = {}
        self._steps_left = _MOST_STEPS
        self._visit(node, np.arange(node.size))
        leaves = [value for value in self._values if isinstance(value, Leaf)]
        self.sampled = [leaf for leaf in leaves if leaf.node.sampled]
        self.shared = [
            leaf for leaf in leaves if not (leaf.node.sampled or isinstance(leaf.node, Scalar))
        ]

    def _visit(self, node: Node, index: np.ndarray) -> int:
        if isinstance(node, Taken) and terms.is_selection(node):
            index, node = node.index[index], node.sources[0]
        key = node, index.tobytes()
        if key not in self._seen:
            if isinstance(node, Mapped) and self._steps_left:
                self._steps_left -= 1
                sources = [self._visit(source, index) for source in node.sources]
                self._values.append((node.primitive, sources))
            else:
                self._values.append(Leaf(node, index))
            self._seen[key] = len(self._values) - 1
        return self._seen[key]

    def _built(self, node_for: Callable[[Leaf], Node]) -> Node:
        nodes: list[Node] = []
        for value in self._values:
            if isinstance(value, Leaf):
                nodes.append(node_for(value))
            else:
                nodes.append(Mapped(value[0], [nodes[number] for number in value[1]]))
        return nodes[-1]

    def only(self, elements: np.ndarray) -> Node:
        """A node with some of the elements, which reads no more than those need."""
        return self._built(lambda leaf: graph.take([leaf.node], leaf.elements[elements]))

    @functools.cached_property
    def formulas(self) -> tuple[LaneFormula, LaneFormula]:
        """The value and the slopes of a `RowFormula`, if the sampled leaves are all one number."""
        row = Given((1,), True, any(leaf.node.needs_gradient for leaf in self.sampled))
        shared = {id(leaf): Given((1,), True, leaf.node.needs_gradient) for leaf in self.shared}

        def operand(leaf: Leaf) -> Node:
            if isinstance(leaf.node, Scalar):
                return graph.reshape(leaf.node, (1,))
            return shared.get(id(leaf), row)

        value, seed = self._built(operand), Given((1,), True, False)
        operands, slopes = [row, *shared.values()], gradient.derive([(value, seed)]).inputs
        wanted = [slopes.get(own) for own in operands]
        return _lane_formula(operands, [value]), _lane_formula([*operands, seed], wanted)


def _lane_formula(operands: Sequence[Node], results: Sequence[Node | None]) -> LaneFormula:
    """The steps from the operands to the results, which all have one element."""
    numbers, steps = {node: number for number, node in enumerate(operands)}, list[Any]()
    for node in graph.ancestors(filter(None, results)):
        if isinstance(node, Taken):
            numbers[node] = numbers[node.sources[0]]
        elif node not in numbers:
            numbers[node] = len(operands) + len(steps)
            if isinstance(node, Mapped):
                steps.append((node.primitive.emit, tuple(numbers[own] for own in node.sources)))
            else:
                assert isinstance(node, Scalar)
                with np.errstate(over="ignore"):
                    steps.append((None, (int(np.float32(node.value).view(np.int32)),)))
    found = [None if node is None else numbers[node] for node in results]
    return LaneFormula(tuple(steps), tuple(found))
