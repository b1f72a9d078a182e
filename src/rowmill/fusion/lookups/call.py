"""The function that stands for many lookups in a recorded model."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rowmill.fusion.lookups.single import Probes, SingleLookup
from rowmill.fusion.module_lookups import LookupMemory
from rowmill.fusion.refusal import UnsuitedError
from rowmill.kernels.jit.checks import Checks
from rowmill.kernels.jit.launch import Launch
from rowmill.ops.lookup.joined import JoinedLookup, LookupField


class JoinedMember(NamedTuple):
    """One of the lookups that were joined. Its ids are named by the numbers of their sources.

    It has either `elements`, each a source and a position among a sample's values there, or `bags`,
    the source of its ids and that of any offsets.
    """

    single: SingleLookup
    elements: tuple[tuple[int, int], ...]
    bags: tuple[int, ...]
    shape: tuple[int, ...]  # of a sample in its result
    output: int
    column: int

    def fields(self) -> list[LookupField] | None:
        """Return its fields, or None if it must now be made by itself."""
        layout, width = self.single.layout(), self.shape[-1]
        if layout is None or layout.width != width:
            return None
        table = self.single.weight, layout
        if self.bags:
            source, offsets, *_ = *self.bags, None
            return [LookupField(*table, source, None, offsets, self.output, self.column)]
        return [
            LookupField(*table, source, position, None, self.output, self.column + number * width)
            for number, (source, position) in enumerate(self.elements)
        ]

    def run(self, sources: Sequence[Tensor]) -> Tensor:
        """Make the lookup by itself."""
        if self.bags:
            return self.single(*(sources[number] for number in self.bags))
        parts = []
        for number, own in itertools.groupby(self.elements, lambda element: element[0]):
            values, positions = sources[number], [position for _, position in own]
            first, end = positions[0], positions[0] + len(positions)
            values = values.reshape(len(values), math.prod(values.shape[1:]))
            is_run = positions == list(range(first, end))
            parts.append((values[:, first:end] if is_run else values[:, positions]).long())
        ids = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return self.single(ids if self.single.pools else ids.reshape(len(ids), *self.shape[:-1]))


class JoinedCall:
    """Takes the sources of its members' ids, and gives a tuple of outputs for any batch size.

    Where the joined kernels cannot take the tables or the ids, the members are looked up one by
    one, which also raises their own error for a bad id.

    Args:
        members: the lookups. Those that share an output lie side by side in it, in this order.
        shapes: the shape of a sample in each output.
        source_shapes: the shape of a sample in each source.
    """

    def __init__(
        self,
        members: Sequence[JoinedMember],
        shapes: Sequence[tuple[int, ...]],
        source_shapes: Sequence[tuple[int, ...]],
    ) -> None:
        self.members, self._shapes = members, shapes
        # A position means something only in a source of the shape that it was found in.
        used = {number for member in members for number, _ in member.elements}
        self._source_shapes = {number: source_shapes[number] for number in used}
        self._joined: tuple[JoinedLookup, Checks] | None = None

    def _current(self) -> tuple[JoinedLookup, Checks] | None:
        """Return the joined lookup for the tables as they are now, and the checks that say so."""
        if (joined := self._joined) is not None and not joined[0].is_stale and joined[1].holds():
            return joined
        fields: list[LookupField] = []
        for member in self.members:
            if (own := member.fields()) is None or not JoinedLookup.is_possible(own[:1]):
                return None
            fields += own
        lookup = JoinedLookup(fields, self._shapes, self._source_shapes)
        probes: Probes = list(lookup.checks.probes)
        found: list[object] = [lookup]
        for member in self.members:
            member.single.watch(probes, found)
        self._joined = joined = lookup, Checks(probes, found)
        return joined

    def __call__(self, *sources: Tensor) -> Tensor | tuple[Tensor, ...]:
        if (joined := self._current()) is not None and (outputs := joined[0].run(sources)):
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        if any(sources[number].shape[1:] != shape for number, shape in self._source_shapes.items()):
            raise UnsuitedError
        parts: list[list[Tensor]] = [[] for _ in self._shapes]
        for member in self.members:
            parts[member.output].append(member.run(sources))
        if len({len(part) for own in parts for part in own}) > 1:
            raise UnsuitedError  # the sources had one length only by chance
        return tuple(
            own[0] if own[0].shape[1:] == shape else torch.cat([part.flatten(1) for part in own], 1)
            for own, shape in zip(parts, self._shapes, strict=True)
        )

    def launches(
        self, memory: LookupMemory, result: Tensor | Sequence[Tensor], *sources: Tensor
    ) -> Launch | None:
        """Return the launches that repeat a finished call without gradients, if any can."""
        if (joined := self._current()) is None:
            return None
        lookup, checks = joined
        if lookup.needs_python or (plan := lookup.plan(sources)) is None:
            return None
        outputs = [result] if isinstance(result, Tensor) else result
        words = [memory.address(tensor) for tensor in (*sources, *outputs)]
        for number in lookup.flat:
            ids = sources[number]
            words.append(len(ids) if number in lookup.shaped else memory.length(ids))
        memory.probes += checks.probes
        memory.keep((checks, plan))
        return plan.launches(memory.table(words))
