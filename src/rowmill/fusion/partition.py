"""Cutting the recorded calls into compiled stretches, and the calls that torch runs between them.

Time passes in stages. In each, torch's calls run first, and then the stretches, one for each batch
size. Every call gets the earliest stage that its operands allow, so the stretches are few.
"""

import math
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import nn

from rowmill.fusion.calls import RecordedCall, Traced
from rowmill.fusion.lowering import (
    COMPARISONS,
    FILLS,
    BatchPlace,
    Lowering,
    Needs,
    OperandAxes,
    is_number_call,
    is_setting,
    source_of,
)
from rowmill.fusion.operations import CATALOGUE, views
from rowmill.fusion.refusal import Cause, UnfusableError


def _preparing_lookups(calls: Sequence[RecordedCall]) -> set[RecordedCall]:
    """Return the calls that prepare lookups' input, as far back as the last that has weights."""
    found, waiting = set[RecordedCall](), [call for call in calls if call.is_lookup]
    while waiting:
        for call in (operand.call for operand in waiting.pop().operands):
            if call is None or call in found:
                continue
            if not any(isinstance(operand.outside, nn.Parameter) for operand in call.operands):
                found.add(call)
                waiting.append(call)
    return found


def _returned_intermediates(
    calls: Sequence[RecordedCall], returned: Sequence[Traced]
) -> set[Traced]:
    """Return the values that the caller gets, and through which later calls' gradients pass.

    The caller may hook such a gradient or ask for it, so it must not stay inside a stretch.
    """
    differentiated = [call for call in calls if any(own.requires_grad for own in call.results)]
    read = {value for call in differentiated for value in call.operands if value.requires_grad}
    return read.intersection(returned)


class Partition:
    """Decides where each call runs.

    Args:
        calls: all that are needed, in order.
        returned: the values that the function returns.
        checked: sizes that must be computed besides, unless a stretch makes their tensors.
        exposed: memory whose views must be true views, since the caller may write through them.
    """

    def __init__(
        self,
        calls: Sequence[RecordedCall],
        returned: Sequence[Traced],
        checked: Sequence[Traced],
        exposed: set[Hashable],
    ) -> None:
        self.places: dict[Traced, BatchPlace] = {}
        self.causes: dict[RecordedCall, Cause] = {}
        self.stages: dict[RecordedCall, int] = {}  # of the calls that torch runs
        self.outputs: dict[Lowering, list[Traced]] = {}
        self._homes: dict[RecordedCall, Lowering] = {}
        self._floating: dict[RecordedCall, OperandAxes] = {}
        self._lowerings: dict[tuple[int, int], Lowering] = {}
        self._earliest: dict[tuple[Traced, BatchPlace | None], int] = {}
        self._exposed, self._provided = exposed, set[Traced]()
        self._intermediates = _returned_intermediates(calls, returned)
        preparing, last_draw = _preparing_lookups(calls), list[RecordedCall]()
        for value in (operand for call in calls for operand in call.operands):
            if value.argument is not None and value.axis is not None:
                self.places[value] = BatchPlace(value.shape[value.axis], value.axis)
        for call in calls:
            if is_number_call(call):
                continue
            is_true_view = call.is_view and not self._intermediates.isdisjoint(call.results)
            call.is_ordered |= is_true_view
            if call.is_lookup or call in preparing or is_true_view or not self._compile(call):
                if any(result.drawn for result in call.results):
                    call.after, last_draw = call.after + last_draw, [call]
                self._leave_to_torch(call)
        effects = [call for call in self._homes if call.has_effect]
        operands = [value for call in self.stages for value in call.operands]
        self.checked = [size for size in checked if not self._is_compiled(size)]
        for value in (*returned, *self.checked, *operands):
            self._provide(value)
        self.needs = self._close(effects)

    # When values are there.

    def _stage_of(self, call: RecordedCall, plan: OperandAxes | None) -> int:
        """Return the first stage at which a call can run: by this plan, or with None in torch."""
        stages = [0]
        for earlier in call.after:
            home = self._homes.get(earlier)
            if home is None:
                stages.append(self.stages[earlier])
            else:  # A stretch can update the same running statistics twice.
                stages.append(home.stage if plan and plan.batch == home.batch else home.stage + 1)
        for value in call.operands:
            place = None if plan is None else BatchPlace(plan.batch, plan.axes.get(value))
            stages.append(self._available(value, place))
        return max(stages)

    def _available(self, value: Traced, place: BatchPlace | None) -> int:
        """Return the first stage at which a stretch can read a value so, or with None torch can."""
        if (value, place) not in self._earliest:
            self._earliest[value, place] = self._find_earliest(value, place)
        return self._earliest[value, place]

    def _find_earliest(self, value: Traced, place: BatchPlace | None) -> int:
        call = value.call
        if call is None:
            return 0
        if is_number_call(call):
            if place is None or is_setting(value):
                return self._stage_of(call, None)
            own = {o: self.places[o].axis for o in call.operands if o in self.places}
            return self._stage_of(call, OperandAxes(place.batch, own))
        home = self._homes.get(call)
        if home is None or (place != self.places[value] and self._is_replayed(value)):
            return self._stage_of(call, None)
        stays_inside = place == self.places[value] and value not in self._intermediates
        return home.stage if stays_inside else home.stage + 1

    def _is_replayed(self, value: Traced) -> bool:
        """Whether torch, and not a stretch, is to make a view that torch or the caller needs."""
        call, source = value.call, source_of(value)
        if call is None or call not in self._floating:
            return False
        size, whole = math.prod(value.shape), math.prod(source.shape)
        if not call.is_view or value.memory in self._exposed or size > whole:
            return True
        # The gradient of each of many slices would be as large as the whole.
        return source.call not in self._homes and not (value.requires_grad and 4 * size < whole)

    # Placing calls.

    def _length(self, value: Traced) -> int:
        """Return the size of the dimension that seems to have a tensor's samples, or else 0."""
        place = self.places.get(value)
        if place is None or place.axis is None or not value.shape:
            return 0
        return value.shape[place.axis]

    def _leaders(self, call: RecordedCall) -> list[Traced]:
        """Return the operands whose batch the call may work on, the likeliest first."""
        candidates = [
            value
            for value in call.operands
            if value.is_tensor and (self._length(value) or value.call in self._homes)
        ]

        def merit(value: Traced) -> tuple[bool, int, bool, int]:
            place = self.places[value]
            is_compiled = source_of(value).call in self._homes
            return self._length(value) > 1, self._available(value, place), is_compiled, -place.batch

        leaders: dict[BatchPlace, Traced] = {}
        for value in sorted(candidates, key=merit, reverse=True):
            leaders.setdefault(self.places[value], value)
        return list(leaders.values())

    def _axis_beside(self, call: RecordedCall, value: Traced, leader: Traced) -> int | None:
        """Return the dimension of an operand that has the same samples as the leader, if any."""
        (batch, axis), own = self.places[leader], self.places.get(value)
        if value is leader or (own == (batch, None) and value.call in self._homes):
            return self.places[value].axis
        entry, ranks = CATALOGUE.get(call.name), (len(value.shape), len(leader.shape))
        broadcasts = entry.broadcasts if entry else 0
        joins = call.name in views.JOINS
        if axis is not None and (joins or 0 < broadcasts <= min(ranks)):
            aligned = axis + ranks[0] - ranks[1]
            fits = aligned >= 0 and leader.shape and value.shape[aligned] == leader.shape[axis]
            if fits and (value.varies or batch > 1):
                return aligned
            if not joins:
                return None
        length = self._length(value)
        return own.axis if own and length and length % batch == 0 else None

    def _plans(self, call: RecordedCall) -> Iterator[OperandAxes]:
        tensors = [value for value in call.operands if value.is_tensor]
        entry, leaders = CATALOGUE.get(call.name), self._leaders(call)
        if entry is not None and entry.batch_axes is not None and leaders:
            args, kwargs = call.arguments
            axes = dict(zip(tensors, entry.batch_axes(*args, **kwargs)[0], strict=True))
            value, axis = next((value, axis) for value, axis in axes.items() if axis is not None)
            own = self.places.get(value)
            yield OperandAxes(own.batch if own and own.axis == axis else value.shape[axis], axes)
            return
        for leader in leaders:
            batch = self.places[leader].batch
            axes = {value: self._axis_beside(call, value, leader) for value in tensors}
            # A tensor with a batch of its own would have its size built into the graph.
            shared = [value for value, axis in axes.items() if axis is None]
            if not any(
                self._length(value) > 1
                and (value.call in self._homes or batch in (1, self._length(value)))
                for value in shared
            ):
                yield OperandAxes(batch, axes)
        if not leaders and (call.name in FILLS or call.name in views.VIEWS):
            sizes = [number.call for number in call.operands if not number.is_tensor]
            for size in (size for size in sizes if size is not None and size.name == "size"):
                tensor, dim = size.arguments[0]
                if self._length(tensor) and self.places[tensor].axis == dim:
                    yield OperandAxes(self.places[tensor].batch, {})

    def _is_wanted(self, call: RecordedCall) -> bool:
        """Whether a call works on the samples' floats, which the kernels are meant for."""
        return any(
            value.dtype == torch.float32 and (self._length(value) or value.call in self._homes)
            for value in call.operands
        )

    def _compile(self, call: RecordedCall) -> bool:
        reason = "touches memory that is overwritten in place"
        is_free = call.is_view or call.name in FILLS
        masks = call.name in COMPARISONS or any(v.dtype == torch.bool for v in call.operands)
        is_tried = call.name in views.VIEWS or is_free or masks
        is_tried = is_tried or any(v.dtype == torch.float32 for v in call.results)
        is_tried = is_tried or any(source_of(v).call in self._homes for v in call.operands)
        if (is_tried or self._is_wanted(call)) and not call.is_ordered and call.results:
            reasons = []
            for plan in self._plans(call):
                try:
                    self._lower(call, plan, is_free)
                    return True
                except UnfusableError as error:
                    reasons.append(error.what)
            reason = reasons[0] if reasons else "mixes the samples of a batch"
        elif not call.is_ordered:
            reason = "is not among its operations"
        elif any(value.is_table for value in call.operands):
            reason = "reads a table's whole weight"
        if self._is_wanted(call):
            self.causes[call] = Cause(f"{call.name}, which {reason}", call.where)
        return False

    def _lower(self, call: RecordedCall, plan: OperandAxes, is_free: bool) -> None:
        if any(axis is not None and 0 in value.shape for value, axis in plan.axes.items()):
            raise UnfusableError("takes an empty tensor")
        is_outside = all(v.outside is not None and v.outside.is_contiguous() for v in call.written)
        if call.has_effect and not (call.written and is_outside):
            raise UnfusableError("is not among its operations")
        key = self._stage_of(call, plan), plan.batch
        if key not in self._lowerings:
            self._lowerings[key] = Lowering(*key, self.places, self._floating)
        results = self._lowerings[key].lower(call, plan)
        self._homes[call] = self._lowerings[key]
        if is_free:
            self._floating[call] = plan
        for value, placed in zip(call.results, results, strict=True):
            self.places[value] = BatchPlace(plan.batch, placed.axis)

    def _leave_to_torch(self, call: RecordedCall) -> None:
        self.stages[call] = self._stage_of(call, None)
        for value in call.results:
            if value.varies and value.shape and (place := self._guess_place(call, value)):
                self.places[value] = place

    def _guess_place(self, call: RecordedCall, value: Traced) -> BatchPlace | None:
        """A wrong guess costs only time, since a stretch checks the shapes that it is given."""
        known = sorted(filter(self._length, call.operands), key=self._length, reverse=True)
        if not known or (call.is_lookup and call.name not in ("embedding", "Embedding")):
            return BatchPlace(value.shape[0], 0)
        length, (batch, axis) = self._length(known[0]), self.places[known[0]]
        dims = [dim for dim, size in enumerate(value.shape) if size == length]
        if dims:
            return BatchPlace(batch, axis if axis in dims else dims[0])
        is_reduced = math.prod(value.shape) * length <= math.prod(known[0].shape)
        if is_reduced and not value.sized_by_values:
            return None
        return BatchPlace(value.shape[0], 0)

    # What each stretch must give.

    def _provide(self, value: Traced) -> None:
        """See to it that a value exists as torch's own tensor or number."""
        waiting = [value]
        while waiting:
            value = waiting.pop()
            call = value.call
            if call is None or call in self.stages or value in self._provided:
                continue
            self._provided.add(value)
            if is_number_call(call) or self._is_replayed(value):
                self.stages[call] = self._stage_of(call, None)
                waiting += call.operands
            else:
                self.outputs.setdefault(self._homes[call], []).append(value)

    def _close(self, effects: Sequence[RecordedCall]) -> dict[Lowering, Needs]:
        """Provide what the stretches read, from the last to the first."""
        needs = {}
        for lowering in sorted(self._lowerings.values(), key=lambda own: -own.stage):
            reached = lowering.needs(self.outputs.get(lowering, ())).calls
            for call in effects:
                if self._homes[call] is lowering and call not in reached:
                    self._provide(call.results[0])
            if lowering in self.outputs:
                own = needs[lowering] = lowering.needs(self.outputs[lowering])
                for value in (*(value for value, _ in own.givens), *own.counts):
                    self._provide(value)
        return needs

    def _is_compiled(self, size: Traced) -> bool:
        assert size.call is not None
        return source_of(size.call.operands[0]).call in self._homes
