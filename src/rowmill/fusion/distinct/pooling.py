"""Running the sums over fields on a call's distinct rows, forward and backward."""

import functools
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rowmill.fusion import graph, program
from rowmill.fusion.distinct.rows import FieldGroups, NumberedIds
from rowmill.fusion.distinct.sums import FieldSum
from rowmill.kernels.dense import field_sums
from rowmill.kernels.dense.distinct import BLOCK
from rowmill.kernels.dense.field_sums import PoolingCall, Strip, StripParameter
from rowmill.kernels.dense.row_functions import RowFormula, RowFunction, RowProduct, strip_lanes
from rowmill.kernels.dense.tiles import Geometry
from rowmill.kernels.jit.launch import address_of, task_count, threads
from rowmill.kernels.jit.memory import Scratch
from rowmill.ops import internals


class RowPooling:
    """Takes the parameters and then each group's distinct rows, and gives a tensor for each sum.

    Attributes:
        parameters: the givens that the sums read besides the rows.
    """

    def __init__(self, sums: Sequence[FieldSum], groups: FieldGroups, geometry: Geometry) -> None:
        self._sums, self._groups, self._geometry = sums, groups, geometry
        self.parameters = list(dict.fromkeys(p.given for own in sums for p in own.parameters))
        self._held: list[array] = []
        self._strips = [strip for number in range(len(sums)) for strip in self._cut(number)]
        self._lines = sum(len(own.members) * -(-own.results // 16) for own in sums)
        self._reached = [self._reached_by(own) for own in sums]

    def _cut(self, number: int) -> Iterator[tuple[RowFunction, array]]:
        """The function and the description of each strip of a sum."""
        own, lanes = self._sums[number], strip_lanes(self._geometry)
        fields = {field: place for place, field in enumerate(self._groups.fields)}
        pitch, slot = 4 * own.members[0].field.width, len(self.parameters) + number
        for first in range(0, own.results, lanes):
            results, members = min(lanes, own.results - first), array("q")
            for field, column, offsets in sorted(own.members, key=lambda m: fields[m.field]):
                members.extend([fields[field], 4 * (column + first if own.formulas else column)])
                for offset, parameter in zip(offsets, own.parameters, strict=True):
                    members.append(4 * (offset + first * parameter.result_stride))
            self._held.append(members)
            place = slot, 4 * first, 4 * own.pooled.size
            words = array("q", Strip(address_of(members), len(own.members), results, *place))
            for given, down, across, _ in own.parameters:
                words.extend(StripParameter(self.parameters.index(given), 4 * down, 4 * across))
            if own.formulas is None:
                yield RowProduct(self._geometry, pitch, own.width), words
            else:
                yield RowFormula(pitch, results, *own.formulas), words

    def _reached_by(self, own: FieldSum) -> set[int]:
        """The inputs that a sum gives a gradient. A lookup's result gets one as a whole."""
        reached = {self.parameters.index(p.given) for p in own.parameters if p.is_trained}
        for number, group in enumerate(self._groups.groups, len(self.parameters)):
            if own.trains_rows and group.given == own.members[0].field.given:
                reached.add(number)
        return reached

    def _routines(self, backward: bool) -> array:
        words = array("q")
        for function, description in self._strips:
            words.extend([field_sums.strip_routine(function, backward), address_of(description)])
        return words

    _forward = functools.cached_property(lambda self: self._routines(backward=False))
    _backward = functools.cached_property(lambda self: self._routines(backward=True))

    def _call(
        self,
        strips: array,
        tasks: int,
        numbered: NumberedIds,
        inputs: Sequence[Tensor],
        pooled: Sequence[Tensor],
    ) -> tuple[PoolingCall, object]:
        """A kernel's arguments, and what keeps their memory alive."""
        count = len(self.parameters)
        table = numbered.table(numbered.addresses([rows.data_ptr() for rows in inputs[count:]]))
        tensors = array("q", map(Tensor.data_ptr, (*inputs[:count], *pooled)))
        memory = Scratch(field_sums.MEMORY_SIZE * min(tasks, threads()))
        call = PoolingCall(
            strips=address_of(strips),
            strip_count=len(self._strips),
            table=table.ctypes.data,
            fields=table.shape[1],
            batch=numbered.batch,
            tensors=address_of(tensors),
            memory=memory.address,
        )
        return call, (table, tensors, memory)

    def pool(self, numbered: NumberedIds, inputs: Sequence[Tensor]) -> list[Tensor]:
        batch = numbered.batch
        pooled = [program.batch_tensor(graph.shape_in_batch(s.pooled, batch)) for s in self._sums]
        is_large = task_count(batch * self._lines // 4) > 1
        tasks = len(self._strips) * -(-batch // BLOCK) if is_large else 1
        call, _held = self._call(self._forward, tasks, numbered, inputs, pooled)
        field_sums.pool_strips()(tasks, *call)
        return pooled

    def unpool(
        self,
        numbered: NumberedIds,
        inputs: Sequence[Tensor],
        gradients: list[Tensor | None],
        wanted: Sequence[bool],
        seeds: Sequence[Tensor | None],
    ) -> None:
        """Add to the inputs' `gradients`, and make those that are missing, given the sums'."""
        count, pairs = len(self.parameters), zip(self._reached, seeds, strict=True)
        targets = [0] * len(inputs)
        for number in set[int]().union(*(own for own, seed in pairs if seed is not None)):
            if not wanted[number]:
                continue
            if (gradient := gradients[number]) is None:
                gradient = gradients[number] = program.batch_tensor(inputs[number].shape)
                gradient[numbered.counts[number - count] if number >= count else 0 :].zero_()
            targets[number] = gradient.data_ptr()
        rows = numbered.addresses(targets[count:])
        others = array("q", targets[:count] + [0 if s is None else s.data_ptr() for s in seeds])
        tasks = min(task_count(numbered.batch * self._lines // 4), threads(), rows.shape[1])
        call, _held = self._call(self._backward, tasks, numbered, inputs, ())
        pitches = self._groups.pitches.ctypes.data
        field_sums.unpool_strips()(tasks, *call, rows.ctypes.data, pitches, address_of(others))

    def run(self, numbered: NumberedIds, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The parameters for the graph to read, and then the sums."""
        if any(self._reached) and internals.any_requires_grad(*inputs):
            return _apply((self, numbered), *inputs)
        return *inputs[: len(self.parameters)], *self.pool(numbered, inputs)


class PooledRows(torch.autograd.Function):
    """Gives the parameters as they are, and then the sums.

    The graph reads those aliases, so its fresh gradients come here, and are added to in place.
    """

    @staticmethod
    def forward(
        ctx: Any, call: tuple[RowPooling, NumberedIds], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.call, (pooling, numbered) = call, call
        ctx.shapes = [tensor.shape for tensor in inputs]
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        aliases = inputs[: len(pooling.parameters)]
        return *aliases, *pooling.pool(numbered, inputs)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = program.unchanged(ctx.saved_tensors, ctx.shapes)
        pooling, numbered = ctx.call
        count = len(pooling.parameters)
        gradients = [*given[:count], *[None] * (len(inputs) - count)]
        pooling.unpool(numbered, inputs, gradients, ctx.needs_input_grad[1:], given[count:])
        if not internals.keeps_graph():
            ctx.call = None
        return None, *gradients


_apply = internals.direct_apply(PooledRows)
