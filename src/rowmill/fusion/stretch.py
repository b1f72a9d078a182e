"""A stretch: recorded calls that run together as one compiled graph."""

import functools
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rowmill.fusion import graph
from rowmill.fusion.calls import RecordedCall, Traced, gradient_ends, origins
from rowmill.fusion.distinct.graphs import DistinctRows
from rowmill.fusion.distinct.lookups import PostponedLookup
from rowmill.fusion.lookups.fields import looked_up_fields
from rowmill.fusion.lowering import Key, Lowering, Needs
from rowmill.fusion.operations.views import BatchMultiple
from rowmill.fusion.program import FusedGraph
from rowmill.fusion.replay import Cells, Replayed
from rowmill.ops import backend


def _as_given(dtype: torch.dtype | None, axis: int | None, copies: bool, value: Any) -> Any:
    """Return a value as the graph takes it: float32 and contiguous, with the batch first."""
    if dtype is None:
        return torch.tensor(value, dtype=torch.float32, device=backend.CPU)
    if value.dtype is not dtype or value.dim() <= (axis or -1):
        return value  # which the stretch will decline
    moved = value.movedim(axis, 0) if axis else value
    return moved.to(torch.float32, memory_format=torch.contiguous_format, copy=copies)


def conversion(key: Key, copies: bool) -> RecordedCall | None:
    """Return the call that makes a value fit to be given to a graph, if it needs one.

    Args:
        copies: the value might be overwritten before the backward pass reads it.
    """
    value, axis = key
    if value.dtype == torch.float32 and value.example.is_contiguous() and not (axis or copies):
        return None
    function = functools.partial(_as_given, value.dtype, axis, copies)
    call = RecordedCall(function, "conversion", ((value,), {}))
    result = call.add_result(torch.empty(0, device=backend.CPU))
    if value.constant:
        result.outside = function(value.outside)
    return call


class Output(NamedTuple):
    """How a result of the graph becomes the tensor that torch would have made."""

    axis: int
    dtype: torch.dtype
    is_contiguous: bool

    def restore(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.dtype).movedim(0, self.axis) if self.axis else tensor.to(self.dtype)
        return tensor.contiguous() if self.is_contiguous else tensor


def replays(
    outputs: Sequence[Traced], needs: Needs, order: dict[RecordedCall, int], cells: Cells
) -> list[Replayed]:
    """Return the steps by which torch computes what a stretch would."""
    known = {*(value for value, _ in needs.givens), *needs.counts}
    calls = {value.call for value in origins(outputs, known) - known if value.call is not None}
    return [Replayed(call, cells) for call in sorted(calls, key=order.__getitem__)]


class Stretch:
    """Runs a graph if the values have the shapes that it was built for, and else torch's calls.

    Args:
        sources: for each of the graph's givens, the value that is passed for it.
        on_miss: called before torch takes over.
        overwritten: the memory that the function writes to.
        private: the results of `Tables` whose lookups may wait until the stretch runs.

    Attributes:
        postponed: the steps that are to make those lookups that do wait, by their givens.
    """

    def __init__(
        self,
        lowering: Lowering,
        needs: Needs,
        outputs: Sequence[Traced],
        sources: Sequence[Traced],
        fallback: Sequence[Replayed],
        cells: Cells,
        in_halves: bool,
        on_miss: Callable[[], None],
        overwritten: Container[Hashable],
        private: Container[Traced],
    ) -> None:
        nodes = [lowering.givens[key] for key in needs.givens]
        placed = [lowering.computed[value] for value in outputs]
        by_value = {value: node for (value, _), node in zip(needs.givens, nodes, strict=True)}
        differentiated = [
            [by_value[value] for value in gradient_ends(output, by_value)] for output in outputs
        ]
        self.graph = FusedGraph(
            nodes, [own.node for own in placed], in_halves, differentiated=differentiated
        )
        self.givens, self.results = cells.numbers(sources), cells.numbers(outputs)
        self.has_effect = any(call.has_effect for call in needs.calls)
        # Parameters and constants are watched by the trace's guard.
        self._supplied = [
            (place, node)
            for place, (node, value) in enumerate(zip(nodes, sources, strict=True))
            if value.outside is None or node.sampled
        ]
        self._counts = [(cells.number(number), count) for number, count in needs.counts.items()]
        self.reads = [*self.givens, *(number for number, _ in self._counts)]
        self.reads += cells.numbers(value for value, _ in needs.givens)
        pairs = zip(needs.givens, sources, nodes, strict=True)
        rows = [
            own
            if key == (own, 0) and node.shape[0] == 1 and own.memory not in overwritten
            else None
            for key, own, node in pairs
        ]
        fields, ids = looked_up_fields(rows)
        read = [value for value, _ in needs.givens]
        alone = [n for n, own in enumerate(read) if own in private and read.count(own) == 1]
        self._distinct = distinct = DistinctRows.of(self.graph, fields, alone)
        self._ids = cells.numbers(ids) if distinct else []
        self.postponed = {
            place: PostponedLookup(call, cells, distinct.fewest_samples)
            for place in (distinct.unmade if distinct else ())
            if distinct and (call := sources[place].call)
        }
        self.reads += self._ids
        first, node = next((place, node) for place, node in self._supplied if node.sampled)
        self._first, self._rows_per_sample = self.givens[first], node.shape[0]
        self._batch, self._any_batch = lowering.batch, needs.any_batch and lowering.batch > 1
        self._shapes: tuple[int, list[tuple[int, tuple[int, ...]]]] = (-1, [])
        self.conversions = [
            (place, Output(own.axis or 0, value.example.dtype, value.example.is_contiguous()))
            for place, (own, value) in enumerate(zip(placed, outputs, strict=True))
            if own.axis or value.dtype != torch.float32
        ]
        self._fallback, self._on_miss = fallback, on_miss

    def batch(self, values: list[Any]) -> int:
        shape = values[self._first].shape
        return shape[0] // self._rows_per_sample if shape else 0

    def tensors(
        self, values: list[Any], batch: int, pending: Container[int] = ()
    ) -> list[Tensor] | None:
        """Return the graph's givens, or None if it cannot take these values.

        Args:
            pending: the givens that only stand in for a lookup's result.
        """
        # Broadcasting and `squeeze` treat a batch of one apart.
        if batch != self._batch and not (self._any_batch and batch > 1):
            return None
        for number, count in self._counts:
            if values[number] != (count.factor * batch if type(count) is BatchMultiple else count):
                return None
        known_batch, shapes = self._shapes
        if known_batch != batch:
            shapes = [(place, graph.shape_in_batch(node, batch)) for place, node in self._supplied]
            self._shapes = batch, shapes
        tensors = list(map(values.__getitem__, self.givens))
        for place, shape in shapes:
            tensor = tensors[place]
            if tensor.dtype is not torch.float32 or tensor.shape != shape:
                return None
            if not (backend.in_memory(tensor) or 0 in shape or place in pending):
                return None
            tensors[place] = tensor.contiguous()
        return tensors

    def looks_for_repeats(self, batch: int) -> bool:
        """Return whether a call of this size chooses its graph by how often its ids repeat."""
        return self._distinct is not None and batch >= self._distinct.fewest_samples

    def _on_distinct_rows(self, values: list[Any], batch: int) -> Sequence[Tensor] | None:
        """Return the outputs, or else None after making the lookups that have waited."""
        pending = {place: own for place, own in self.postponed.items() if own.is_pending(values)}
        outputs, ids = None, [values[number] for number in self._ids]
        tensors = self.tensors(values, batch, pending) if self.looks_for_repeats(batch) else None
        if self._distinct is not None and tensors is not None:
            outputs = self._distinct.run(tensors, batch, ids, pending)
        for lookup in pending.values() if outputs is None else ():
            lookup.whole(values)
        return outputs

    def run(self, values: list[Any]) -> None:
        batch = self.batch(values)
        outputs = None if self._distinct is None else self._on_distinct_rows(values, batch)
        if outputs is None:
            tensors = self.tensors(values, batch) if batch else None
            if tensors is None:
                if batch:
                    self._on_miss()
                for step in self._fallback:
                    step.run(values)
                return
            outputs = self.graph.run(tensors, batch)
        for number, output in zip(self.results, outputs, strict=True):
            values[number] = output
        for place, form in self.conversions:
            values[self.results[place]] = form.restore(outputs[place])
