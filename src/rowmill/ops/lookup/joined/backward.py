"""The backward pass of a joined lookup."""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rowmill.kernels.jit.launch import address_of, task_count
from rowmill.kernels.jit.memory import Scratch
from rowmill.kernels.tables.backward import stage
from rowmill.kernels.tables.lookup import NO_ENTRY, SOURCE_MASK, FeatureRecord
from rowmill.kernels.tables.rows import RowFormat
from rowmill.ops import backend, internals
from rowmill.ops.gradient.delivery import GradientTarget, JoinedTarget
from rowmill.ops.gradient.grouping import StagedGradient
from rowmill.ops.gradient.joined import JoinedPart, JoinedTables
from rowmill.ops.gradient.rows import TableSpec
from rowmill.ops.layout import table_record
from rowmill.ops.lookup.backward import SECOND_BACKWARD
from rowmill.ops.lookup.joined.fields import LookupField
from rowmill.ops.lookup.joined.plan import FieldPlace

OutputGradients = Sequence[Tensor | None]


class SavedIds:
    """A private copy of a call's ids as entries, and 1 / length for each of its mean bags."""

    def __init__(self, bounds: array, batch: int) -> None:
        self.bounds, self.batch = bounds, batch
        self._memory = Scratch(8 * bounds[-1] + 4 * batch * (len(bounds) - 1))
        self.entries = self._memory.address
        self.factors = self.entries + 8 * bounds[-1]

    def of_field(self, position: int) -> tuple[Tensor, Tensor]:
        """Return copies of one field's entries and factors."""
        block, count = torch.from_numpy(self._memory.block), self.bounds[-1]
        entries = block.view(torch.int64)[self.bounds[position] : self.bounds[position + 1]]
        factors = block[8 * count :].view(torch.float32)[position * self.batch :][: self.batch]
        return entries.clone(), factors.clone()


class _PlacedField(NamedTuple):
    field: LookupField
    place: FieldPlace


class _StagedTables:
    """Trained tables of one width and one `sparse` setting, whose gradients are staged together.

    The fields' positions go table by table, from `first` on, and their slots output by output.
    """

    def __init__(self, fields: Sequence[LookupField], numbers: Sequence[int], first: int) -> None:
        by_table: dict[int, list[int]] = {}
        for number in numbers:
            by_table.setdefault(id(fields[number].weight), []).append(number)
        positions = dict(zip(itertools.chain(*by_table.values()), itertools.count(first)))
        by_output = sorted(numbers, key=lambda number: fields[number].output)
        self.places = {n: FieldPlace(positions[n], slot) for slot, n in enumerate(by_output)}
        self._tables = [
            [_PlacedField(fields[n], self.places[n]) for n in own] for own in by_table.values()
        ]

        self.weights = [own[0].field.weight for own in self._tables]
        records = [
            table_record(own[0].place.position, own[-1].place.position + 1, 0, len(weight))
            for own, weight in zip(self._tables, self.weights, strict=True)
        ]
        self._joined = JoinedTables(list(map(TableSpec.of, self.weights)), records)
        self._width = fields[numbers[0]].table.width
        self._sparse = fields[numbers[0]].layout.options.sparse
        self._skips = any(fields[number].table.padding is not None for number in numbers)
        self.gradient_target = JoinedTarget(self.weights, self._joined, self._sparse)

        self._features: dict[int, array] = {}  # of each output, for the staging kernel
        for number in by_output:
            field = fields[number]
            feature = FeatureRecord(
                positions[number], 0, 0, field.column, field.table.pooling == "mean", 0, 0, 0
            )
            self._features.setdefault(field.output, array("q")).extend(feature)

    def _stage(self, saved: SavedIds, gradients: OutputGradients) -> JoinedPart:
        """Copy the fields' gradients, and note their largest magnitude."""
        width, batch = self._width, saved.batch
        copy = Scratch(4 * len(self.places) * batch * width)
        kernel, target, peak = stage(RowFormat.of("float32", width)), copy.address, 0
        for output, features in self._features.items():
            count = len(features) // len(FeatureRecord._fields)
            if (gradient := gradients[output]) is not None:
                largest = kernel(
                    task_count(count * batch * (1 + width // 16) // 2),
                    features=address_of(features),
                    feature_count=count,
                    width=width,
                    batch=batch,
                    gradient=gradient.data_ptr(),
                    gradient_stride=gradient.nbytes // batch,
                    factors=saved.factors,
                    staged=target,
                )
                peak = max(peak, largest)
            target += 4 * count * batch * width
        records, bounds = self._joined.records, saved.bounds
        entry_count = bounds[records[-1].end] - bounds[records[0].first]
        staged = StagedGradient(
            tables=self._joined.words,
            bounds=address_of(bounds),
            entries=saved.entries,
            most=entry_count,
            gradients=copy.address,
            bound=backend.from_float32_bits(peak) * entry_count,
            owners=(saved, copy),
            skips=self._skips,
        )
        return JoinedPart(staged, bounds)

    def _gradient_targets(self) -> Iterator[GradientTarget]:
        for weight, spec in zip(self.weights, self._joined.specs, strict=True):
            yield GradientTarget(weight, spec, None, self._sparse)

    def on_kernels(self, saved: SavedIds, gradients: OutputGradients) -> Sequence[Tensor | None]:
        """Return what autograd is to be given for each weight."""
        part = self._stage(saved, gradients)
        if all(gradients[output] is not None for output in self._features):
            return self.gradient_target.deliver(part)
        # A table gets no gradient from a field whose output the loss does not depend on.
        results: list[Tensor | None] = []
        for own, gradient_target in zip(self._tables, self._gradient_targets(), strict=True):
            used = [place.position for field, place in own if gradients[field.output] is not None]
            records = [table_record(p, p + 1, 0, gradient_target.table.shape[0]) for p in used]
            parts = tuple((part.within(record), 1.0) for record in records)
            results.append(gradient_target.deliver_all(parts) if parts else None)
        return results

    def differentiably(self, saved: SavedIds, gradients: OutputGradients) -> list[Tensor | None]:
        """Do the same in torch operations, for `create_graph`."""
        results: list[Tensor | None] = []
        for own, gradient_target in zip(self._tables, self._gradient_targets(), strict=True):
            rows, values = [], []
            for field, place in own:
                if (gradient := gradients[field.output]) is None:
                    continue
                entries, factors = saved.of_field(place.position)
                entries = entries[entries != NO_ENTRY]
                bags = gradient.flatten(1)[:, field.column : field.column + self._width]
                if field.table.pooling == "mean":
                    bags = bags * factors[:, None]
                rows.append((entries >> 32) & SOURCE_MASK)
                values.append(bags[(entries & SOURCE_MASK) - place.slot * saved.batch])
            results.append(
                gradient_target.deliver_rows(torch.cat(rows), torch.cat(values)) if rows else None
            )
        return results


class JoinedBackward:
    """The part of a joined lookup that gets gradients in the present gradient mode."""

    def __init__(self, fields: Sequence[LookupField], output_count: int) -> None:
        numbers: dict[tuple[int, bool], list[int]] = {}
        for number, field in enumerate(fields):
            if field.weight.requires_grad and torch.is_grad_enabled():
                key = field.table.width, field.layout.options.sparse
                numbers.setdefault(key, []).append(number)
        self.groups: list[_StagedTables] = []
        self.places: dict[int, FieldPlace] = {}
        for own in numbers.values():
            self.groups.append(_StagedTables(fields, own, len(self.places)))
            self.places |= self.groups[-1].places
        self.weights = [weight for group in self.groups for weight in group.weights]
        trained = {fields[number].output for number in self.places}
        self.frozen_outputs = [output for output in range(output_count) if output not in trained]


class _Attach(torch.autograd.Function):
    """Makes outputs that are already filled depend on the weights."""

    @staticmethod
    def forward(
        ctx: internals.Context, call: tuple[JoinedBackward, SavedIds, Sequence[Tensor]], *_: Tensor
    ) -> tuple[Tensor, ...]:
        backward, ctx.saved, outputs = call
        ctx.groups = backward.groups
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*map(outputs.__getitem__, backward.frozen_outputs))
        return tuple(outputs)

    @staticmethod
    @internals.never_compiled
    def backward(ctx: internals.Context, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if (saved := ctx.saved) is None:
            raise RuntimeError(SECOND_BACKWARD)
        results: list[Tensor | None] = [None]
        if torch.is_grad_enabled():
            for group in ctx.groups:
                results += group.differentiably(saved, gradients)
        else:
            readable = list(map(_readable, gradients))
            for group in ctx.groups:
                results += group.on_kernels(saved, readable)
        if not internals.keeps_graph():
            ctx.saved = None  # a loss that is kept for logging must not keep the ids
        return tuple(results)


def _readable(gradient: Tensor | None) -> Tensor | None:
    if gradient is None or (backend.in_memory(gradient) and gradient.is_contiguous()):
        return gradient
    copy = torch.empty(gradient.shape, dtype=torch.float32, device=backend.CPU)
    return copy.copy_(gradient.to_dense())


_apply = internals.direct_apply(_Attach)


def attach(
    backward: JoinedBackward, saved: SavedIds, outputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Return the outputs as autograd's results of a lookup in the trained weights."""
    if (ddp := internals.running_ddp()) is not None:
        for group in backward.groups:
            group.gradient_target.note_replication(ddp)
    return _apply((backward, saved, outputs), *backward.weights)
