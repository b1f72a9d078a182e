"""Leaving out the elements that no output needs.

A model that reads only the last position of a transformer's result needs the feed-forward layers
at that position alone. One that reads a triangle of dot products needs half of them.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from rowmill.fusion import graph
from rowmill.fusion.graph import (
    NOWHERE,
    BatchTotal,
    Checked,
    Contracted,
    Given,
    Mapped,
    Multiplied,
    Node,
    Reduced,
    Taken,
)

_MOST_NEEDED = 0.75  # A node of which more is needed stays whole.


def _matrix_parts(node: Contracted, needed: np.ndarray) -> list[np.ndarray]:
    """The matrices, and the rows and the columns of those, in which anything is needed."""
    needed = needed.reshape(node.shape)
    return [np.flatnonzero(needed.any(others)) for others in ((1, 2), (0, 2), (0, 1))]


def _computed(node: Node, needed: np.ndarray) -> np.ndarray:
    """Which elements are computed, if these are needed. Products give whole rows and columns."""
    computed = needed
    if isinstance(node, Multiplied) and node.size:
        computed = needed.reshape(-1, node.shape[-1]).any(1).repeat(node.shape[-1])
    elif isinstance(node, Contracted):
        computed = np.zeros(node.size, bool)
        computed[node.places()[np.ix_(*_matrix_parts(node, needed))]] = True
    if isinstance(node, Taken) or computed.sum() <= _MOST_NEEDED * node.size:
        return computed
    return np.ones(node.size, bool)


def _read(node: Node, computed: np.ndarray) -> list[np.ndarray]:
    """The places in each source that the computed elements read, shaped as the source should be."""
    if isinstance(node, Reduced | BatchTotal):
        return [np.flatnonzero(computed[node.groups])]
    if isinstance(node, Multiplied):
        source = node.sources[0]
        positions = computed.reshape(-1, node.shape[-1])[:, 0]
        return [source.places().reshape(-1, source.shape[-1])[positions], np.zeros(1, np.int64)]
    if isinstance(node, Contracted):
        matrices, *sides = _matrix_parts(node, computed)
        pairs = zip(node.sources, sides, strict=True)
        return [source.places()[np.ix_(matrices, side)] for source, side in pairs]
    if isinstance(node, Taken):
        is_read = np.zeros(graph.starts_of(node.sources)[-1] + 1, bool)
        is_read[node.index[computed]] = True
        parts = np.split(is_read, graph.starts_of(node.sources)[1:])[:-1]
        return list(map(np.flatnonzero, parts))
    return [np.flatnonzero(computed)] * len(node.sources)


def _rebuilt(node: Node, computed: np.ndarray, sources: list[Node]) -> Node:
    """A node of the same shape that reads these sources, and has only the computed elements."""
    if isinstance(node, Taken):
        return graph.take(sources, np.where(computed, node.index, NOWHERE).reshape(node.shape))
    renumbered = np.where(computed, np.cumsum(computed) - 1, NOWHERE)
    shape, read = (int(computed.sum()),), _read(node, computed)
    parts = [graph.take([source], places) for source, places in zip(sources, read, strict=True)]
    compact: Node
    if isinstance(node, Mapped):
        compact = Mapped(node.primitive, parts)
    elif isinstance(node, Reduced):
        compact = Reduced(parts[0], renumbered[node.groups[read[0]]], shape, node.maximum)
    elif isinstance(node, BatchTotal):
        compact = BatchTotal(parts[0], renumbered[node.groups[read[0]]], shape)
    elif isinstance(node, Multiplied):
        compact = Multiplied(parts[0], sources[1], node.window, node.flipped)
    elif isinstance(node, Contracted):
        compact = graph.contract(*parts)
    else:
        assert isinstance(node, Checked)
        compact = Checked(parts[0], node.limit)
    return graph.take([compact], renumbered.reshape(node.shape))


def prune(outputs: Sequence[Node]) -> list[Node]:
    """Nodes with the same values as the outputs, which compute no more than they must."""
    nodes = graph.ancestors(outputs)
    needed = {node: np.zeros(node.size, bool) for node in nodes}
    for output in outputs:
        needed[output][:] = True
    for node in reversed(nodes):
        if node.sources and needed[node].any():
            needed[node] = _computed(node, needed[node])
            for source, places in zip(node.sources, _read(node, needed[node]), strict=True):
                needed[source][places] = True
    # In torch, a tensor that is only sliced away gets a gradient of zeros, which is not None.
    if any(isinstance(n, Given) and n.needs_gradient and not needed[n].any() for n in nodes):
        return list(outputs)
    return _rebuild(outputs, needed, {})


def substitute(outputs: Sequence[Node], substitutes: Mapping[Node, Node]) -> list[Node]:
    """The outputs as they are with other nodes in the places of some.

    A substitute may read what its node comes from, in which others may take their places too.
    """
    if not substitutes:
        return list(outputs)
    replaced, done = dict[Node, Node](), set[Node]()
    for node in graph.ancestors(outputs):
        own = substitutes.get(node, node)
        new = [part for part in graph.ancestors([own], done) if part not in done]
        (replaced[node],) = _rebuild([own], {n: np.ones(n.size, bool) for n in new}, replaced)
        done.update(new, [node])
    return [replaced[output] for output in outputs]


def _rebuild(
    outputs: Sequence[Node], needed: Mapping[Node, np.ndarray], replaced: dict[Node, Node]
) -> list[Node]:
    """`needed` has the elements to compute of each node, in the order of evaluation."""
    for node, computed in needed.items():
        sources = [replaced.get(source, source) for source in node.sources]
        is_same = tuple(sources) == node.sources and (isinstance(node, Taken) or computed.all())
        if sources and computed.any() and not is_same and node not in replaced:
            rebuilt = _rebuilt(node, computed, sources)
            replaced[node] = graph.as_sampled(rebuilt) if node.sampled else rebuilt
    return [replaced.get(output, output) for output in outputs]
