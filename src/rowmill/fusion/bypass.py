"""Repeating a call without entering TorchDynamo, whose guards take longer than a small call does.

That is possible for a call that is one graph and changes nothing in Python. Native probes check
that the model's state and the arguments' form are exactly those of a call that TorchDynamo passed.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rowmill.fusion.assumptions import UnknownGuardError, guard_on
from rowmill.fusion.guard import Guard
from rowmill.fusion.modes import MODE_PROBES
from rowmill.fusion.prepared import UnpreparableError, input_probes
from rowmill.fusion.replay import ValueCell, filled
from rowmill.fusion.trace import Trace
from rowmill.kernels.jit.checks import Checks, Probe
from rowmill.ops.dynamo.tracing import Assumption

_MOST_GEOMETRIES = 512
_SETTINGS = [
    (Probe.RESULT, operator.call, question)
    for question in (
        torch.get_default_dtype,
        torch.is_inference_mode_enabled,
        torch.are_deterministic_algorithms_enabled,
    )
]
DECLINED = object()


class GraphCall(NamedTuple):
    """A run of a graph's trace."""

    trace: Trace
    lengths: tuple[int, ...]
    passed: tuple[Any, ...]
    outputs: tuple[Any, ...]


def _flatten(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """Return the arguments' outline, and their values with one level of containers opened."""
    outline, values = list[Any](kwargs), list[Any]()
    for value in (*args, *kwargs.values()) if kwargs else args:
        kind = type(value)
        if kind is dict:
            outline.append(tuple(value))
            values += value.values()
        elif kind is tuple or kind is list:
            outline += kind, len(value)
            values += value
        else:
            outline.append(None)
            values.append(value)
    return outline, values


def _template(result: Any, outputs: Sequence[Any]) -> Any:
    """Return a result with a cell for each of the graph's outputs, of which it must be made."""
    if type(result) in (tuple, list) and result:
        return type(result)(_template(item, outputs) for item in result)
    if type(result) is dict and result:
        return {key: _template(item, outputs) for key, item in result.items()}
    for number, output in enumerate(outputs):
        if output is result and isinstance(result, Tensor):
            return ValueCell(number)
    if result is not None:
        raise UnpreparableError
    return None


class _Repeat:
    """Repeats one call, for arguments of exactly the same geometry."""

    def __init__(self, call: GraphCall, outline: list[Any], values: list[Any], result: Any) -> None:
        places = {id(value): n for n, value in enumerate(values) if isinstance(value, Tensor)}
        plain = (bool, int, float, str, type(None))
        if not all(id(value) in places or type(value) in plain for value in values):
            raise UnpreparableError
        self.outline, self.trace, self.lengths = outline, call.trace, call.lengths
        self._tensors = list(places.values())
        self._twins = [
            (n, places[id(v)]) for n, v in enumerate(values) if places.get(id(v), n) != n
        ]
        self.result = _template(result, call.outputs)
        self.others = [value for value in call.passed if id(value) not in places]
        others = iter(range(len(values), len(values) + len(self.others)))
        self.picks = [places[id(v)] if id(v) in places else next(others) for v in call.passed]
        probes = [*MODE_PROBES, *_SETTINGS, *input_probes(values, flat=set(), unread=set())]
        self.compare: Callable[[tuple[Any, ...]], Any] = Checks(probes, None, tuple(values)).compare

    def has_same_twins(self, values: list[Any]) -> bool:
        """Whether the same arguments are one tensor as before, which the Python may have asked."""
        if len(set(map(id, map(values.__getitem__, self._tensors)))) != len(self._tensors):
            return False
        return not self._twins or all(values[first] is values[last] for first, last in self._twins)


class Bypass:
    """The way around TorchDynamo for the calls of one graph.

    Args:
        assumptions: all of TorchDynamo's guards on the graph.
    """

    def __init__(self, assumptions: Sequence[Assumption]) -> None:
        self._assumptions = assumptions
        self._state: Guard | None = None
        self._repeats: dict[Any, _Repeat | None] = {}
        self._calls, self._next_try = 0, 1

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the model's result, or `DECLINED`."""
        outline, values = _flatten(args, kwargs)
        repeat = self._repeats.get(_key(values))
        if repeat is None or outline != repeat.outline or repeat.compare(tuple(values)) is None:
            return DECLINED
        state, trace = self._state, repeat.trace
        if state is None or not state.checks.holds() or trace.is_void:
            return DECLINED
        if not repeat.has_same_twins(values):
            return DECLINED
        values += repeat.others
        passed = tuple(map(values.__getitem__, repeat.picks))
        if (call := trace.whole_calls.get(repeat.lengths)) and (made := call.run(passed)):
            outputs = trace.assemble(passed, made)
        elif trace.guard.holds():
            outputs = trace.run(passed, repeat.lengths)
        else:
            return DECLINED
        result = repeat.result
        return outputs[result.number] if type(result) is ValueCell else filled(result, outputs)

    def learn(self, scope: Mapping[str, Mapping[str, Any]], call: GraphCall, result: Any) -> bool:
        """Take note of a call that TorchDynamo has just passed. Return whether to try `run`."""
        self._calls += 1
        if self._state is None or not self._state.checks.holds():
            # State that keeps changing is not worth the probes, so each try waits longer.
            if self._calls < self._next_try:
                return False
            self._state, self._repeats, self._next_try = None, {}, 4 * self._calls
            try:
                self._state = guard_on(self._assumptions, scope).start()
            except UnknownGuardError:
                return False
        outline, values = _flatten(scope["L"]["args"], scope["L"]["kwargs"])
        key, known = _key(values), self._repeats.get(_key(values))
        is_new = key not in self._repeats or (known is not None and known.trace is not call.trace)
        if is_new or self._calls.bit_count() == 1:
            if len(self._repeats) >= _MOST_GEOMETRIES:
                self._repeats = {}
            try:
                self._repeats[key] = _Repeat(call, outline, values, result)
            except UnpreparableError:
                self._repeats[key] = None
        return self._repeats.get(key) is not None


def _key(values: list[Any]) -> tuple[torch.Size, ...]:
    """Tell geometries apart roughly. One argument may be a single row that all samples share."""
    ends = values[:1] + values[-1:]
    return tuple([own.shape for own in ends if type(own) is Tensor and not own.is_nested])
