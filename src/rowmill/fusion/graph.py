"""The graph of one sample's values.

A *sampled* node has a value for each sample. Its `shape` keeps the tensor's first dimension,
divided by the batch size: so that is 1, unless the model has folded other dimensions into the
batch. Any other node is shared by all samples, and has its tensor's shape.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowmill.fusion.refusal import UnfusableError

Shape = tuple[int, ...]
NOWHERE = -1  # as an index: a zero
MAX_SIZE = 1 << 21  # of one sample's value, or of the terms in one of its small matrix products
_MOST_WEIGHTS = 1 << 28  # so that distances in bytes fit 32 bits

_numbering = itertools.count()


class Node:
    """Nodes are made after their sources, so `order` sorts any graph for evaluation."""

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
    """A tensor that each call supplies: an input, a lookup's result or a parameter."""

    def __init__(self, shape: Sequence[int], sampled: bool, needs_gradient: bool) -> None:
        super().__init__(shape)
        self.sampled, self.needs_gradient = sampled, needs_gradient


class Scalar(Node):
    def __init__(self, value: float) -> None:
        super().__init__(())
        self.value = value


class Noise(Node):
    """Uniform numbers in [0, 1), which follow from the call's seed and so need not be kept."""

    def __init__(self, like: Node) -> None:
        super().__init__(like.shape)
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


class Multiplied(Node):
    """The last dimension times a shared matrix, which is [outputs, inputs] unless `flipped`."""

    def __init__(self, source: Node, matrix: Node, flipped: bool) -> None:
        super().__init__((*source.shape[:-1], matrix.shape[flipped]), [source, matrix])
        self.flipped = flipped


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


def broadcast(operands: Sequence[Term]) -> list[Node]:
    nodes = [x if isinstance(x, Node) else Scalar(float(x)) for x in operands]
    shape = np.broadcast_shapes(*(node.shape for node in nodes))
    if any(node.sampled and len(node.shape) < len(shape) for node in nodes):
        raise mixes_samples()
    if math.prod(shape) > MAX_SIZE:
        raise UnfusableError(f"needs more than {MAX_SIZE:,} terms for each sample")
    return [
        node if node.shape == shape else take([node], np.broadcast_to(node.places(), shape))
        for node in nodes
    ]


def reshape(node: Node, shape: Sequence[int]) -> Node:
    return take([node], node.places().reshape(shape))


def starts_of(nodes: Iterable[Node]) -> list[int]:
    """Where each node begins when they are counted through, and where the last one ends."""
    return list(itertools.accumulate((node.size for node in nodes), initial=0))


def take(sources: Sequence[Node], index: np.ndarray) -> Node:
    """Slice, join, permute or broadcast. The result never has a `Taken` among its sources."""
    bases = [base for s in sources for base in (s.sources if isinstance(s, Taken) else [s])]
    starts, parts, first = starts_of(bases), [], 0
    for source in sources:
        own = source.index if isinstance(source, Taken) else np.arange(source.size)
        parts.append(np.where(own == NOWHERE, NOWHERE, own + starts[first]))
        first += len(source.sources) if isinstance(source, Taken) else 1
    flat = np.concatenate([*parts, [NOWHERE]])[index.reshape(-1)]

    # Keep only the bases that are read, each once.
    owners = np.searchsorted(starts, flat, side="right") - 1
    read = np.flatnonzero(np.bincount(owners + 1, minlength=len(bases) + 1)[1:])
    kept = list(dict.fromkeys(bases[owner] for owner in read))
    new_starts = dict(zip(kept, starts_of(kept), strict=False))
    shifts = [new_starts.get(base, 0) - start for base, start in zip(bases, starts, strict=False)]
    flat = flat + np.array([*shifts, 0])[owners]

    if len(kept) == 1 and np.array_equal(flat.reshape(index.shape), kept[0].places()):
        result = kept[0]
    elif len(kept) == 1 and _picks_dot_products(kept[0], flat):
        result = _only_dot_products(kept[0], flat.reshape(index.shape))
    else:
        result = Taken(kept, flat.reshape(index.shape))
    if result.sampled != any(source.sampled for source in sources):
        result = as_sampled(result)
    return result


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


def _picks_dot_products(node: Node, index: np.ndarray) -> bool:
    """Whether `index` wants only some results of a small matrix product, such as a triangle."""
    if not isinstance(node, Reduced) or node.maximum or len(index) >= node.size:
        return False
    terms = node.sources[0]
    is_product = isinstance(terms, Mapped) and terms.primitive is multiply
    return is_product and index.min() >= 0 and np.bincount(index).max() == 1


def _only_dot_products(node: Any, index: np.ndarray) -> Node:
    renumbered = np.full(node.size, NOWHERE)
    renumbered[index.reshape(-1)] = np.arange(index.size)
    groups = renumbered[node.groups]
    wanted = np.flatnonzero(groups != NOWHERE)
    factors = [take([factor], wanted) for factor in node.sources[0].sources]
    return Reduced(Mapped(multiply, factors), groups[wanted], index.shape, maximum=False)


def reduce(source: Node, groups: np.ndarray, shape: Shape, maximum: bool = False) -> Node:
    """`groups` has the flat position in the result of each of the source's elements."""
    groups = groups.reshape(-1)
    if np.bincount(groups, minlength=1).max() > 1:
        return Reduced(source, groups, shape, maximum)
    index = np.full(math.prod(shape), NOWHERE)
    index[groups] = np.arange(len(groups))
    picked = take([source], index.reshape(shape))
    return detach(picked) if maximum else picked


def ancestors(nodes: Iterable[Node], known: Any = ()) -> list[Node]:
    """The nodes and all that they need, in order. The sources of `known` nodes are not needed."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += () if node in known else node.sources
    return sorted(found, key=lambda node: node.order)
