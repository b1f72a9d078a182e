"""Joining element-wise nodes into formulas, which compute them without storing the steps."""

from array import array
from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import numpy as np

from rowmill.fusion.assembly import RowList
from rowmill.fusion.gradient import BatchSum
from rowmill.fusion.graph import BatchTotal, Mapped, Node, Reduced, Taken
from rowmill.kernels.dense.formulas import Formula, Origin
from rowmill.kernels.jit.code import Value

# Counted in operands and steps. Longer formulas run out of registers, and are seldom shared.
_LONGEST_FORMULA = 16


class Operand(NamedTuple):
    """See `Origin` for what the setting and the column hold."""

    origin: Origin
    setting: int = 0
    column: RowList | np.ndarray | None = None


def is_selection(node: Node) -> bool:
    """Whether a node just picks from one source, which then need not have rows."""
    return isinstance(node, Taken) and len(node.sources) == 1 and bool((node.index >= 0).all())


def choose_stored(nodes: Sequence[Node], known: Container[Node]) -> set[Node]:
    """The element-wise nodes that get rows. Any other is part of the formulas that read it."""
    selections = set(filter(is_selection, nodes))
    stored, reads = set[Node](), Counter[Node]()
    for node in nodes:
        if isinstance(node, Taken) or node in known:
            continue
        takes_formula = isinstance(node, Mapped | Reduced | BatchTotal | BatchSum)
        for source in set(node.sources):
            bases = source.sources if isinstance(source, Taken) else (source,)
            if takes_formula and (source in selections or not isinstance(source, Taken)):
                reads[bases[0]] += source.size
            else:
                stored.update(base for base in bases if isinstance(base, Mapped))
    lengths: dict[Node, int] = {}
    for node in nodes:
        length = 1
        if node in selections:
            length = lengths[node.sources[0]]
        elif isinstance(node, Mapped) and node not in stored and node not in known:
            length += sum(lengths[source] for source in set(node.sources))
            if reads[node] > node.size or length > _LONGEST_FORMULA:
                stored.add(node)
        lengths[node] = 1 if node in stored else length
    return stored


class FormulaBuilder:
    """Writes some elements of a node as a formula.

    Args:
        operand_for: gives the operand with some elements of a node, or None for a node that is to
            be computed as a part of the formula.
    """

    def __init__(self, operand_for: Callable[[Node, np.ndarray], Operand | None]) -> None:
        self._operand_for = operand_for
        self._operands: list[Operand] = []
        self._steps: list[tuple[Callable[..., Value], list[int]]] = []
        self._seen: dict[tuple[Node, bytes], int] = {}

    def operand(self, operand: Operand) -> int:
        self._operands.append(operand)
        return len(self._operands) - 1

    def step(self, function: Callable[..., Value], arguments: list[int]) -> int:
        """Steps are numbered from -1 down, until the number of operands is known."""
        self._steps.append((function, arguments))
        return -len(self._steps)

    def value(self, node: Node, index: np.ndarray) -> int:
        if isinstance(node, Taken) and is_selection(node):
            index, node = node.index[index], node.sources[0]
        key = node, index.tobytes() if node.size > 1 else b""
        if key in self._seen:
            return self._seen[key]
        if (operand := self._operand_for(node, index)) is not None:
            self._seen[key] = self.operand(operand)
        else:
            assert isinstance(node, Mapped)
            arguments = [self.value(source, index) for source in node.sources]
            self._seen[key] = self.step(node.primitive.emit, arguments)
        return self._seen[key]

    def settings(self) -> array:
        return array("q", [operand.setting for operand in self._operands])

    def columns(self) -> list[RowList | np.ndarray]:
        return [operand.column for operand in self._operands if operand.column is not None]

    def formula(self) -> Formula:
        count = len(self._operands)
        steps = tuple(
            (function, tuple(a if a >= 0 else count - 1 - a for a in arguments))
            for function, arguments in self._steps
        )
        return Formula(tuple(operand.origin for operand in self._operands), steps)
