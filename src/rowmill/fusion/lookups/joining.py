"""The pass over a recording that replaces its single lookups by joined ones."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rowmill.fusion.calls import RecordedCall, Traced, memory_of
from rowmill.fusion.lookups.call import JoinedCall, JoinedMember
from rowmill.fusion.lookups.ids import CASTS, MOVES, Element, IdTracer
from rowmill.fusion.lookups.single import RecordedLookup, read_lookup
from rowmill.ops.lookup.joined import suits_joining
from rowmill.ops.state.table import stored_rows

# Calls that prepare ids, and that may run earlier than they were written.
_MOVABLE = {
    *CASTS,
    *MOVES,
    *("size", "arithmetic", "arange", "expand", "expand_as", "repeat", "t", "T", "transpose"),
    *(
        "add",
        "radd",
        "sub",
        "rsub",
        "mul",
        "rmul",
        "neg",
        "abs",
        "div",
        "truediv",
        "floor",
        "round",
    ),
    *(
        "floordiv",
        "floor_divide",
        "mod",
        "remainder",
        "fmod",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
    ),
    *("clamp", "clamp_min", "clamp_max", "clip", "where", "masked_fill", "bucketize", "cumsum"),
    *("eq", "ne", "lt", "le", "gt", "ge", "invert"),
}


class _Candidate(NamedTuple):
    """A lookup that can be joined, with its ids as `JoinedMember` has them."""

    lookup: RecordedLookup
    elements: tuple[Element, ...]
    bags: tuple[Traced, ...]

    @property
    def result(self) -> Traced:
        return self.lookup.call.results[0]

    @property
    def sources(self) -> list[Traced]:
        return [*self.bags, *dict.fromkeys(element.source for element in self.elements)]


def _candidate(lookup: RecordedLookup, tracer: IdTracer) -> _Candidate | None:
    call, single, ids, offsets, is_weighted = lookup
    (result,), layout = call.results, single.layout()
    if layout is None or not suits_joining(single.weight, layout):
        return None
    if call.is_ordered or call.after or is_weighted or not ids.shape or 0 in result.shape:
        return None
    if single.pools and len(ids.shape) != (2 if offsets is None else 1):
        return None  # its own error says so
    if single.pools and ids.shape[1:] != (1,):
        return _Candidate(lookup, (), (ids,) if offsets is None else (ids, offsets))
    return _Candidate(lookup, tuple(tracer.elements(ids)), ())


def _candidates(calls: Sequence[RecordedCall]) -> dict[RecordedCall, _Candidate]:
    """Return the lookups that can be joined. Those in a table that the model writes to cannot."""
    lookups = [lookup for call in calls if call.is_lookup and (lookup := read_lookup(call))]
    written = {value.memory for call in calls for value in call.written}
    written.update(_memory(lookup) for lookup in lookups if lookup.single.limits_norms)
    awaited = {earlier for call in calls for earlier in call.after}
    batch_sizes = {
        value.argument: value.shape[value.axis]
        for call in calls
        for value in call.operands
        if value.argument is not None and value.axis is not None
    }
    tracer, candidates = IdTracer(), {}
    for lookup in lookups:
        if lookup.call not in awaited and _memory(lookup) not in written:
            candidate = _candidate(lookup, tracer)
            if candidate and all(_is_batch_first(s, batch_sizes) for s, _ in candidate.elements):
                candidates[lookup.call] = candidate
    return candidates


def _is_batch_first(source: Traced, batch_sizes: dict[int, int]) -> bool:
    """Return whether all dimensions but the first seem to keep their sizes from call to call."""
    if source.argument is not None:
        return source.axis in (0, None)
    sizes = {batch_sizes.get(number, 1) for number in source.sized_by} - {1}
    return len(source.shape) == 1 or not (source.sized_by_values or sizes & set(source.shape[1:]))


def _memory(lookup: RecordedLookup) -> Hashable:
    return memory_of(stored_rows(lookup.single.weight))


def _reached(calls: Sequence[RecordedCall], wanted: Sequence[Traced]) -> dict[Traced, int]:
    """Return for each value a bit for every wanted value whose gradient would reach it."""
    reached: dict[Traced, int] = defaultdict(int)
    for number, value in enumerate(wanted):
        reached[value] |= 1 << number
    for call in reversed(calls):
        for result in call.results:
            if result.requires_grad:
                for operand in call.operands:
                    reached[operand] |= reached[result]
    return reached


def _cut(packed: Tensor, index: tuple[slice | None, ...]) -> Tensor:
    return packed[index]


class _LookupGroup:
    """Lookups that become one call, which stands where the first of them did."""

    def __init__(self, position: int) -> None:
        self.position = position
        self.candidates: list[_Candidate] = []
        self.moved: set[RecordedCall] = set()  # later calls that must now come before it

    def take(self, candidate: _Candidate, positions: dict[RecordedCall, int]) -> bool:
        """Add a lookup, unless its ids cannot be ready in time."""
        moved = set()
        waiting = [source.call for source in candidate.sources]
        while waiting:
            call = waiting.pop()
            if call is None or call in moved or positions[call] < self.position:
                continue
            if call.name not in _MOVABLE or call.is_lookup or call.written or call.after:
                return False
            moved.add(call)
            waiting += [operand.call for operand in call.operands]
        self.candidates.append(candidate)
        self.moved |= moved
        return True

    def calls(self, reached: dict[Traced, int], exposed: set[Hashable]) -> list[RecordedCall]:
        """Return the joined call, and those that cut the lookups' results out of its outputs.

        Results of one vector a sample share an output if the same gradients reach them. Any other
        is an output by itself, as is one whose memory is `exposed` to writes.
        """
        by_output: dict[Hashable, list[_Candidate]] = defaultdict(list)
        for candidate in self.candidates:
            is_alone = len(candidate.elements) > 1 or candidate.result.memory in exposed
            by_output[candidate.result if is_alone else reached[candidate.result]].append(candidate)

        sources = list(dict.fromkeys(s for candidate in self.candidates for s in candidate.sources))
        members: list[JoinedMember] = []
        shapes, columns = [], {}
        for output, own in enumerate(by_output.values()):
            known: dict[Hashable, int] = {}  # a lookup that is repeated is made once
            width = 0
            for candidate in own:
                single, shape = candidate.lookup.single, candidate.result.shape[1:]
                elements = tuple((sources.index(s), position) for s, position in candidate.elements)
                bags = tuple(map(sources.index, candidate.bags))
                if (key := (single.identity, elements, bags)) not in known:
                    members.append(JoinedMember(single, elements, bags, shape, output, width))
                    known[key], width = width, width + shape[-1]
                columns[candidate.result] = known[key]
            shapes.append(own[0].result.shape[1:] if len(own) == 1 else (width,))

        function = JoinedCall(members, shapes, [source.shape[1:] for source in sources])
        joined = self._new_call(function, "joined lookups", tuple(sources))
        joined.is_lookup = joined.has_effect = True
        calls = [joined]
        for own, shape in zip(by_output.values(), shapes, strict=True):
            if len(own) == 1:
                joined.adopt(own[0].result)
                continue
            packed = _add_packed(joined, [candidate.result for candidate in own], shape[0])
            for candidate in own:
                first, (*ones, width) = columns[candidate.result], candidate.result.shape[1:]
                index = (slice(None), *(None for _ in ones), slice(first, first + width))
                calls.append(self._new_call(_cut, "getitem", (packed, index)))
                calls[-1].is_view = True
                calls[-1].adopt(candidate.result)
        return calls

    def _new_call(
        self, function: Callable[..., object], name: str, args: tuple[object, ...]
    ) -> RecordedCall:
        call, first = RecordedCall(function, name, (args, {})), self.candidates[0].lookup.call
        call.where, call.grad_enabled = first.where, first.grad_enabled
        return call


def _add_packed(joined: RecordedCall, parts: Sequence[Traced], width: int) -> Traced:
    """Give a joined call the output that holds these results."""
    example = torch.zeros(parts[0].shape[0], width, dtype=torch.float32, device="cpu")
    packed = joined.add_result(example.requires_grad_(any(part.requires_grad for part in parts)))
    packed.sized_by = frozenset().union(*(part.sized_by for part in parts))
    return packed


def _share_memory(calls: Iterable[RecordedCall]) -> None:
    """Note that results which are now cut from an output, and their views, lie in its memory."""
    moved: dict[Hashable, Hashable] = {}
    for call in calls:
        if call.function is _cut:
            moved[call.results[0].memory] = call.operands[0].memory
        for value in call.results:
            value.memory = moved.get(value.memory, value.memory)


def join_lookups(calls: Sequence[RecordedCall], wanted: Sequence[Traced]) -> list[RecordedCall]:
    """Return the calls with their lookups joined. Some that cut out ids may now be needless.

    Args:
        calls: a recording, in order.
        wanted: the values that it returns.
    """
    candidates, positions = _candidates(calls), {call: n for n, call in enumerate(calls)}
    groups: dict[int, _LookupGroup] = {}  # by their positions
    latest: dict[Hashable, _LookupGroup] = {}
    for call, candidate in candidates.items():
        result = candidate.result
        kind = result.shape[0], result.varies, result.sized_by_values, call.grad_enabled
        if kind not in latest or not latest[kind].take(candidate, positions):
            latest[kind] = groups[positions[call]] = _LookupGroup(positions[call])
            latest[kind].take(candidate, positions)

    reached = _reached(calls, wanted)
    exposed = {value.memory for call in calls for value in call.written}
    exposed.update(value.memory for value in wanted)
    ordered: dict[RecordedCall, None] = {}  # a call that was moved keeps its first place
    for position, call in enumerate(calls):
        if (group := groups.get(position)) is not None:
            moved = sorted(group.moved, key=positions.__getitem__)
            ordered.update(dict.fromkeys([*moved, *group.calls(reached, exposed)]))
        elif call not in candidates:
            ordered[call] = None
    _share_memory(ordered)
    return list(ordered)
