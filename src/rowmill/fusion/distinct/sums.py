"""Finding a graph's sums over fields, whose terms are each a function of one field's row."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rowmill.fusion import graph
from rowmill.fusion.distinct.formulas import Summand
from rowmill.fusion.graph import NOWHERE, Given, Multiplied, Node, Reduced, Taken, Window
from rowmill.fusion.lookups.fields import LookedUpField
from rowmill.kernels.dense.row_functions import LaneFormula

_WIDEST_PRODUCT = 128  # columns of a row that one member of a product takes


class SumMember(NamedTuple):
    """Adjacent columns of a field, and where its numbers begin in each parameter."""

    field: LookedUpField
    column: int
    offsets: tuple[int, ...]


class SumParameter(NamedTuple):
    """The distances between a member's numbers: from result to result, and column to column."""

    given: Node
    result_stride: int
    column_stride: int
    is_trained: bool


class FieldSum(NamedTuple):
    """A sum over members of one width: a product, or a formula with a result for each column.

    Attributes:
        pooled: takes the sum's place in the graph. It may have more elements than `results`.
    """

    members: list[SumMember]
    width: int
    results: int
    parameters: list[SumParameter]
    formulas: tuple[LaneFormula, LaneFormula] | None
    trains_rows: bool
    pooled: Given

    def numbers(self, parameter: int, member: SumMember) -> np.ndarray:
        """The elements of a parameter that a member reads."""
        _, down, across, _ = self.parameters[parameter]
        steps = np.add.outer(np.arange(self.results) * down, np.arange(self.width) * across)
        return member.offsets[parameter] + steps.reshape(-1)


class SplitNode(NamedTuple):
    """A node as its sums over fields, and as a node that reads those in place of the rows."""

    sums: list[FieldSum]
    substitute: Node


class SumFinder:
    """Splits nodes. A number of a row is known by its *place* among those of all the fields.

    Args:
        lanes: the multiple to which a product's results are filled up.
    """

    def __init__(
        self, givens: Sequence[Given], fields: Sequence[LookedUpField], lanes: int
    ) -> None:
        self._fields, self._lanes = fields, lanes
        self._owners = np.arange(len(fields)).repeat([field.width for field in fields])
        self._starts = np.searchsorted(self._owners, np.arange(len(fields)))
        self._places: dict[Node, np.ndarray] = {}
        for field, first in zip(fields, self._starts, strict=True):
            given = givens[field.given]
            places = self._places.setdefault(given, np.full(given.size, NOWHERE))
            places[field.start : field.start + field.width] = first + np.arange(field.width)

    def split(self, node: Node) -> SplitNode | None:
        if isinstance(node, Multiplied) and node.sampled and node.size == node.shape[-1]:
            return self._product(node)
        if isinstance(node, Reduced) and node.sampled and not node.maximum:
            return self._reduction(node)
        return None

    def _places_in(self, node: Node) -> np.ndarray:
        """The place of each element, or NOWHERE for those that are no number of a row."""
        bases = node.sources if isinstance(node, Taken) else (node,)
        parts = [self._places.get(base, np.full(base.size, NOWHERE)) for base in bases]
        places = np.concatenate([*parts, [NOWHERE]])
        return places[node.index] if isinstance(node, Taken) else places[:-1]

    def _runs(
        self, elements: np.ndarray, places: np.ndarray
    ) -> Iterator[tuple[np.ndarray, LookedUpField, int]]:
        """Cut the elements into runs of a field's adjacent columns, and give the first column."""
        own = places[elements]
        ends = (np.diff(own) != 1) | (np.diff(self._owners[own]) != 0)
        for run in np.split(elements, np.flatnonzero(ends) + 1):
            owner = self._owners[places[run[0]]]
            yield run, self._fields[owner], int(places[run[0]] - self._starts[owner])

    def _product(self, node: Multiplied) -> SplitNode | None:
        (source, matrix), window = node.sources, node.window
        places = self._places_in(source)
        strides = (1, window.pitch) if node.flipped else (window.pitch, 1)
        groups: dict[tuple[int, int, int], list[SumMember]] = defaultdict(list)
        for first, end in _spans(places != NOWHERE):
            for run, field, column in self._runs(np.arange(first, end), places):
                for start in range(0, len(run), _WIDEST_PRODUCT):
                    offset = window.offset + int(run[start]) * strides[1]
                    key = field.given, field.width, min(len(run) - start, _WIDEST_PRODUCT)
                    groups[key].append(SumMember(field, column + start, (offset,)))
        if not groups or not _is_fixed(matrix):
            return None
        parameters = [SumParameter(matrix, *strides, matrix.needs_gradient)]
        sums, terms, shape = [], [], (1, node.size + -node.size % self._lanes)
        for (_, _, width), members in groups.items():
            trains = source.needs_gradient
            pooled = Given(shape, True, node.needs_gradient)
            sums.append(FieldSum(members, width, node.size, parameters, None, trains, pooled))
            terms.append(graph.take([pooled], node.places()))
        for first, end in _spans(places == NOWHERE):
            part, offset = source.places()[..., first:end], window.offset + first * strides[1]
            sizes = (end - first, window.columns) if node.flipped else (window.rows, end - first)
            own = Window(offset, *sizes, window.pitch)
            terms.append(Multiplied(graph.take([source], part), matrix, own, node.flipped))
        return SplitNode(sums, sum(terms[1:], terms[0]))

    def _reduction(self, node: Reduced) -> SplitNode | None:
        summand = Summand(node.sources[0])
        if not summand.sampled or not all(_is_fixed(leaf.node) for leaf in summand.shared):
            return None
        places, *others = (self._places_in(leaf.node)[leaf.elements] for leaf in summand.sampled)
        for other in others:
            places = np.where(places == other, places, NOWHERE)
        elements = np.flatnonzero(places != NOWHERE)
        if not len(elements):
            return None
        # A number that is read several times, as by a product with two outputs, joins one run each.
        elements = elements[np.argsort(places[elements], kind="stable")]
        turns = np.arange(len(elements)) - np.searchsorted(places[elements], places[elements])
        groups: dict[tuple[int, int, bytes, tuple[int, ...]], list[SumMember]] = defaultdict(list)
        for run, field, column in self._runs(elements[np.argsort(turns, kind="stable")], places):
            numbers = [leaf.elements[run] for leaf in summand.shared]
            strides = tuple(int(own[1] - own[0]) if len(run) > 1 else 0 for own in numbers)
            if any(
                (np.diff(own) != step).any() for own, step in zip(numbers, strides, strict=True)
            ):
                return None
            key = field.given, field.width, node.groups[run].astype(np.int64).tobytes(), strides
            groups[key].append(SumMember(field, column, tuple(int(own[0]) for own in numbers)))
        targets = [np.frombuffer(key[2], np.int64) for key in groups]
        if 2 * sum(map(len, targets)) > len(elements):
            return None  # it adds within the fields, and not over them
        trains, *trained = (slope is not None for slope in summand.formulas[1].results)
        sums = []
        for (key, members), width in zip(groups.items(), map(len, targets), strict=True):
            uses = zip(summand.shared, key[3], trained, strict=True)
            parameters = [SumParameter(leaf.node, step, 0, flag) for leaf, step, flag in uses]
            pooled = Given((1, width), True, trains or any(trained))
            sums.append(
                FieldSum(members, width, width, parameters, summand.formulas, trains, pooled)
            )
        parts = [graph.reshape(own.pooled, (own.width,)) for own in sums]
        total = graph.reduce(graph.join(parts, 0), np.concatenate(targets), node.shape)
        if len(rest := np.flatnonzero(places == NOWHERE)):
            total += graph.reduce(summand.only(rest), node.groups[rest], node.shape)
        return SplitNode(sums, total)


def _is_fixed(node: Node) -> bool:
    """Whether a node is a tensor that all samples share, and that the call leaves as it is."""
    return isinstance(node, Given) and not node.sampled and node.updated is None


def _spans(flags: np.ndarray) -> list[list[int]]:
    """The beginning and the end of each run of true flags."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()
