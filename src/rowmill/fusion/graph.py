"""The graph of one sample's values.

A *sampled* node has a value for each sample. Its `shape` keeps the tensor's first dimension,
divided by the batch size: so that is 1, unless the model has folded other dimensions into the
batch. Any other node is shared by all samples, and has its tensor's shape.
"""

import itertools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowmill.fusion.refusal import UnfusableError

Shape = tuple[int, ...]
NOWHERE = -1  # as an index: a zero
MAX_SIZE = 1 << 18  # of one sample's value. A tile of larger ones is far beyond any cache.
_MOST_WEIGHTS = 1 << 28  # so that distances in bytes fit 32 bits

_numbering = itertools.count()


class Node:
    """Nodes are made after their sources, so `order` sorts any graph for evaluation."""

    is_count = False  # whether its values are known to be small whole numbers

    def __init__(self, shape: Sequence[int], sources: Sequence["Node"] = ()) -> None:
        self.shape, self.sources, self.order = tuple(shape), tuple(sources), next(_numbering)
        self.size = math.prod(shape)
        if self.size > _MOST_WEIGHTS:
            raise UnfusableError(f"has a tensor of more than {_MOST_WEIGHTS:,} numbers")
        self.sampled: bool = any(source.sampled for source in sources)
        self.needs_gradient: bool = any(source.needs_gradient for source in sources)

    def places(self) -> np.ndarray:
        """The flat position of each element."""
        return np.arange(self.size).reshape(self.shape)

    def __add__(self, other: "Term") -> "Node":
        return add(self, other)

    def __sub__(self, other: "Term") -> "Node":
        return subtract(self, other)

    def __rsub__(self, other: "Term") -> "Node":
        return subtract(other, self)

    def __mul__(self, other: "Term") -> "Node":
        return multiply(self, other)

    def __truediv__(self, other: "Term") -> "Node":
        return divide(self, other)

    def __rtruediv__(self, other: "Term") -> "Node":
        return divide(other, self)

    def __neg__(self) -> "Node":
        return multiply(self, -1)

    __radd__, __rmul__ = __add__, __mul__


Term = Node | float


class Given(Node):
    """A tensor that each call supplies: an input, a lookup's result or a parameter.

    A call overwrites a shared one with its `updated` value, if it has one, as BatchNorm does with
    its running statistics.
    """

    updated: Node | None = None

    def __init__(self, shape: Sequence[int], sampled: bool, needs_gradient: bool) -> None:
        super().__init__(shape)
        self.sampled, self.needs_gradient = sampled, needs_gradient


class Scalar(Node):
    def __init__(self, value: float) -> None:
        super().__init__(())
        self.value = value


class Constant(Node):
    """Numbers that an operation brings with it, such as the positions along a dimension."""

    def __init__(self, values: np.ndarray) -> None:
        super().__init__(values.shape)
        self.values = values.astype(np.float32).reshape(-1)


class BatchSize(Node):
    def __init__(self) -> None:
        super().__init__(())


class Noise(Node):
    """Uniform numbers in [0, 1), which follow from the call's seed and so need not be kept."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.sampled = True


class Taken(Node):
    """Elements of the sources, which `index` counts through one after another."""

    def __init__(self, sources: Sequence[Node], index: np.ndarray) -> None:
        super().__init__(index.shape, sources)
        self.index = index.reshape(-1)


class Primitive(NamedTuple):
    """An element-wise operation. Call it on nodes and numbers, which are broadcast.

    Args:
        emit: writes its code, given a kernel's `Value` for each operand.
        derive: gives each operand's gradient or None, from the result's gradient, the result and
            the operands. Without it no gradient passes.
    """

    emit: Callable[..., Any]
    derive: Callable[..., Sequence[Node | None]] | None = None

    def __call__(self, *operands: Term) -> Node:
        return Mapped(self, broadcast(operands))


class Mapped(Node):
    def __init__(self, primitive: Primitive, sources: Sequence[Node]) -> None:
        super().__init__(sources[0].shape, sources)
        self.primitive = primitive
        self.needs_gradient &= primitive.derive is not None


class Reduced(Node):
    """Each element is the sum, or the maximum, of the source's elements in its group."""

    def __init__(self, source: Node, groups: np.ndarray, shape: Shape, maximum: bool) -> None:
        super().__init__(shape, [source])
        self.groups, self.maximum = groups.reshape(-1), maximum
        self.needs_gradient &= not maximum  # it only serves to steady a softmax


class BatchTotal(Node):
    """Each element is the sum of the source's elements in its group, over all samples."""

    def __init__(self, source: Node, groups: np.ndarray, shape: Shape) -> None:
        super().__init__(shape, [source])
        self.groups, self.sampled = groups.reshape(-1), False


class Window(NamedTuple):
    """A matrix within a contiguous tensor. Distances count numbers."""

    offset: int
    rows: int
    columns: int
    pitch: int  # between its rows


class Multiplied(Node):
    """The last dimension times a window of a parameter: [outputs, inputs] unless `flipped`."""

    def __init__(self, source: Node, parameter: Node, window: Window, flipped: bool) -> None:
        outputs = window.columns if flipped else window.rows
        super().__init__((*source.shape[:-1], outputs), [source, parameter])
        self.window, self.flipped = window, flipped


class Contracted(Node):
    """Products of a sample's own matrices: [g, m, k] and [g, n, k] give [g, m, n]."""

    def __init__(self, left: Node, right: Node) -> None:
        super().__init__((*left.shape[:2], right.shape[1]), [left, right])


class Checked(Node):
    """The source's values, which are indices. The call fails unless all are in `range(limit)`."""

    def __init__(self, source: Node, limit: int) -> None:
        super().__init__(source.shape, [source])
        self.limit, self.needs_gradient = limit, False


add = Primitive(lambda a, b: a + b, lambda g, y, a, b: (g, g))
subtract = Primitive(lambda a, b: a - b, lambda g, y, a, b: (g, -g))
multiply = Primitive(lambda a, b: a * b, lambda g, y, a, b: (g * b, g * a))
divide = Primitive(lambda a, b: a / b, lambda g, y, a, b: (g / b, -g * (y / b)))
detach = Primitive(lambda x: x)


def shape_in_batch(node: Node, batch: int) -> Shape:
    if node.sampled and node.shape:
        return (node.shape[0] * batch, *node.shape[1:])
    return node.shape


def mixes_samples() -> UnfusableError:
    return UnfusableError(
        "mixes the samples of a batch, or does not have them as its first dimension"
    )


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_SIZE:
        raise UnfusableError(f"is quicker in torch, with over {MAX_SIZE:,} numbers for each sample")


def broadcast(operands: Sequence[Term]) -> list[Node]:
    nodes = [x if isinstance(x, Node) else Scalar(float(x)) for x in operands]
    shape = np.broadcast_shapes(*(node.shape for node in nodes))
    if any(node.sampled and len(node.shape) < len(shape) for node in nodes):
        raise mixes_samples()
    if math.prod(shape) > max(node.size for node in nodes):
        check_size(shape)
    return [
        node if node.shape == shape else take([node], np.broadcast_to(node.places(), shape))
        for node in nodes
    ]


def reshape(node: Node, shape: Sequence[int]) -> Node:
    return take([node], node.places().reshape(shape))


def transpose(node: Node, first: int = -2, second: int = -1) -> Node:
    return take([node], node.places().swapaxes(first, second))


def split(node: Node, sections: int | Sequence[int], axis: int) -> list[Node]:
    """Equal parts, or the parts between these positions."""
    return [take([node], places) for places in np.split(node.places(), sections, axis)]


def join(nodes: Sequence[Node], axis: int) -> Node:
    starts = zip(nodes, starts_of(nodes), strict=False)
    return take(nodes, np.concatenate([node.places() + start for node, start in starts], axis))


def starts_of(nodes: Iterable[Node]) -> list[int]:
    """Where each node begins when they are counted through, and where the last one ends."""
    return list(itertools.accumulate((node.size for node in nodes), initial=0))


def take(sources: Sequence[Node], index: np.ndarray) -> Node:
    """Slice, join, permute or broadcast. The result never has a `Taken` among its sources."""
    bases, flat = list(sources), index.reshape(-1)
    if any(isinstance(source, Taken) for source in sources):
        bases, flat = _through_views(sources, flat)
    if len(bases) != 1 or not (flat != NOWHERE).any():
        bases, flat = _without_unread(bases, flat)
    if len(bases) == 1 and index.shape == bases[0].shape and _is_identity(flat):
        result = bases[0]
    else:
        result = Taken(bases, flat.reshape(index.shape))
    return as_sampled(result) if any(source.sampled for source in sources) else result


def _is_identity(index: np.ndarray) -> bool:
    return np.array_equal(index, np.arange(len(index)))


def _through_views(sources: Sequence[Node], index: np.ndarray) -> tuple[list[Node], np.ndarray]:
    """The same elements, counted through the sources of those sources that are `Taken`."""
    bases, parts, start = list[Node](), [], 0
    for source in sources:
        own_bases = source.sources if isinstance(source, Taken) else (source,)
        own = source.index if isinstance(source, Taken) else np.arange(source.size)
        parts.append(np.where(own == NOWHERE, NOWHERE, own + start) if start else own)
        bases += own_bases
        start += sum(base.size for base in own_bases)
    return bases, np.concatenate([*parts, [NOWHERE]])[index]


def _without_unread(bases: list[Node], index: np.ndarray) -> tuple[list[Node], np.ndarray]:
    """The same elements, counted through only the bases that are read, each once."""
    starts = starts_of(bases)
    owners = np.searchsorted(starts, index, side="right") - 1
    read = np.flatnonzero(np.bincount(owners + 1, minlength=len(bases) + 1)[1:])
    kept = list(dict.fromkeys(bases[owner] for owner in read))
    new_starts = dict(zip(kept, starts_of(kept), strict=False))
    shifts = [new_starts.get(base, 0) - start for base, start in zip(bases, starts, strict=False)]
    return kept, index + np.array([*shifts, 0])[owners]


def as_sampled(node: Node) -> Node:
    """A shared value, repeated for each sample."""
    if node.sampled:
        return node
    if isinstance(node, Taken):
        result = Taken(node.sources, node.index.reshape(node.shape))
    else:
        result = Taken([node], node.places())
    result.sampled = True
    return result


def contract(left: Node, right: Node) -> Node:
    """`Contracted`, or a sum of products where the matrices would not fill a block of registers."""
    (matrices, downs, depth), acrosses = left.shape, right.shape[1]
    shape = matrices, downs, acrosses
    if min(downs, acrosses, depth) > 1 and downs * acrosses >= 8:
        return Contracted(left, right)
    factors = [
        take([node], np.broadcast_to(np.expand_dims(node.places(), axis), (*shape, depth)))
        for node, axis in ((left, 2), (right, 1))
    ]
    return reduce(Mapped(multiply, factors), np.arange(math.prod(shape)).repeat(depth), shape)


def reduce(source: Node, groups: np.ndarray, shape: Shape, maximum: bool = False) -> Node:
    """`groups` has the flat position in the result of each of the source's elements."""
    groups = groups.reshape(-1)
    if np.bincount(groups, minlength=1).max() > 1:
        return Reduced(source, groups, shape, maximum)
    index = np.full(math.prod(shape), NOWHERE)
    index[groups] = np.arange(len(groups))
    picked = take([source], index.reshape(shape))
    return detach(picked) if maximum else picked


def ancestors(nodes: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The nodes and all that they need, in order. The sources of `known` nodes are not needed."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += () if node in known else node.sources
    return sorted(found, key=lambda node: node.order)


def used(outputs: Iterable[Node], givens: Iterable[Given]) -> set[Node]:
    """The nodes that a call needs for these outputs, and to update any of these givens."""
    return set(ancestors([*outputs, *(g.updated for g in givens if g.updated is not None)]))
