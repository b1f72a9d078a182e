"""A trace repeats one recorded run of a function, and a cache finds the trace that suits a call."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from rowmill.fusion import planning, trees
from rowmill.fusion.calls import Traced
from rowmill.fusion.guard import Guard
from rowmill.fusion.planning import Recordable, StepPlan
from rowmill.fusion.prepared import PreparedCall, UnpreparableError, is_native
from rowmill.fusion.refusal import Cause, StrictError, UnrecordableError, UnsuitedError
from rowmill.fusion.replay import Replayed, Step, ValueCell, filled
from rowmill.fusion.stretch import Stretch

_MOST_TRACES, _MOST_GEOMETRIES = 64, 512
_FREE_RECORDINGS, _CALLS_PER_RECORDING = 32, 200
_recording = threading.RLock()  # one at a time, because each restores torch's random state


def _split(steps: Sequence[Step]) -> tuple[list[Step], list[Step]]:
    """Return the steps that need Python, with all that they depend on, and then the others."""
    needed, first, last = set[int](), list[Step](), list[Step]()
    for step in reversed(steps):
        if not is_native(step) or not needed.isdisjoint(step.results):
            needed.update(step.reads)
            first.insert(0, step)
        else:
            last.insert(0, step)
    return first, last


def _can_prepare(steps: Sequence[Step]) -> bool:
    stretches = [step for step in steps if isinstance(step, Stretch)]
    if any(step.has_effect or step.graph.needs_gradient for step in stretches):
        return False
    return not any(isinstance(step, Replayed) and step.is_ordered for step in steps)


class Trace:
    """All that is needed to repeat a function's run on arguments of the same form.

    Args:
        guard: watches what the caller knows the run to rely on. The trace adds its tensors.

    Attributes:
        causes: why calls on the samples' values are left to torch.
        compiled: the number of calls in each stretch.
        stored: tensors that its owner knows it by, and that it keeps alive.
        whole_calls: by their lengths, the prepared calls that need no Python at all.
        whole_call: the latest of those.
    """

    stored: tuple[Tensor, ...] = ()

    def __init__(self, function: Recordable, arguments: Sequence[Any], guard: Guard) -> None:
        with _recording:
            recorder, result = planning.record(function, arguments)
        plan = StepPlan(function, recorder, result, self._narrow)
        self.causes: list[Cause] = plan.causes
        self.compiled, self._presumes_sizes = plan.compiled, plan.presumes_sizes
        self.is_all_torch = not (self.compiled or any(call.is_lookup for call in plan.calls))
        self.whole_reads = [
            (value.outside, call.where)
            for call in plan.calls
            for value in call.operands
            if value.is_table and not call.is_lookup and any(r.requires_grad for r in call.results)
        ]
        for value in recorder.outside:
            if value.outside is not None and not value.is_table:
                guard.add_tensor(value.outside)
        for tensor in plan.indices:
            guard.add_values(tensor)
        self.guard = guard.start()

        self._result = plan.cells.stored(result)
        self._rest, self._conditions, self._steps = plan.cells.rest, plan.conditions, plan.steps
        self._counted = [(number, function.axes[number]) for number in sorted(plan.counted)]
        self._lengths = self._lengths_of(arguments)
        self._fixed = [n for n, (number, _) in enumerate(self._counted) if number in plan.fixed]
        self._settings = {n: own for n, own in enumerate(arguments) if type(own) is int}
        self._is_narrow, self.is_void = False, False

        self._native: list[Step] = []
        if _can_prepare(plan.steps):
            self._steps, self._native = _split(plan.steps)
        made = {number for step in self._native for number in step.results}
        returned = plan.cells.numbers(trees.leaves(result, Traced))
        self._outputs = [number for number in dict.fromkeys(returned) if number in made]
        readers = Counter(number for step in self._native for number in step.reads)
        between = [n for step in self._steps for n in step.results if n in readers]
        self._inputs = [*range(len(arguments)), *between]
        self._resizable = [
            place
            for place, number in enumerate(self._inputs)
            if readers[number] == 1 and number not in plan.counted
        ]
        has_numbers = not all(isinstance(argument, Tensor) for argument in arguments)
        self._is_all_native = not (self._steps or (self._conditions and has_numbers))
        self._prepared: dict[tuple[int, ...], PreparedCall] = {}
        self.whole_calls = self._prepared if self._is_all_native else {}
        self._sightings = Counter[tuple[int, ...]]()
        self.whole_call: PreparedCall | None = None
        self.gives_one = isinstance(self._result, ValueCell) and len(self._outputs) == 1
        is_flat = type(result) is tuple and all(isinstance(value, Traced) for value in result)
        self._gives_outputs = is_flat and returned == self._outputs

    def _lengths_of(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        return tuple([arguments[number].shape[axis] for number, axis in self._counted])

    def _narrow(self) -> None:
        """A stretch has declined some shapes, so the next such call is to be recorded itself."""
        self.is_void, self._is_narrow = self._is_narrow, True
        if self._presumes_sizes:
            raise UnsuitedError

    def suits(self, arguments: Sequence[Any]) -> tuple[int, ...] | None:
        """Return the lengths of the arguments that count, if the trace is right for them."""
        lengths = self._lengths_of(arguments)
        if lengths != self._lengths:
            if self._is_narrow or any(lengths[n] != self._lengths[n] for n in self._fixed):
                return None
            # Broadcasting and `squeeze` treat a length of 1 apart.
            if any((a < 2) != (b < 2) for a, b in zip(lengths, self._lengths, strict=True)):
                return None
        if self._is_narrow and any(arguments[n] != own for n, own in self._settings.items()):
            return None
        if self._conditions:
            values = [*arguments, *self._rest]
            try:
                for step in self._conditions:
                    step.run(values)
            except UnsuitedError:
                return None
        return lengths

    def run(self, arguments: Sequence[Any], lengths: tuple[int, ...]) -> Any:
        values = [*arguments, *self._rest]
        for step in self._steps:
            step.run(values)
        if self._native:
            prepared = self._prepared.get(lengths)
            if prepared and (outputs := prepared.run(tuple(map(values.__getitem__, self._inputs)))):
                self.whole_call = self.whole_calls.get(lengths)
                return self.assemble(values, outputs)
            for step in self._native:
                step.run(values)
            self._prepare(values, lengths, len(arguments))
        return filled(self._result, values)

    def _prepare(self, values: list[Any], lengths: tuple[int, ...], argument_count: int) -> None:
        """Prepare the native steps, ever more rarely if that does not last or does not work."""
        if len(self._sightings) > _MOST_GEOMETRIES:
            self._sightings.clear()
            self._prepared.clear()
        self._sightings[lengths] += 1
        tensors = [id(own) for own in values[:argument_count] if isinstance(own, Tensor)]
        if self._sightings[lengths].bit_count() > 1 or len(set(tensors)) < len(tensors):
            return
        places = self._inputs, self._outputs, self._resizable
        with contextlib.suppress(UnpreparableError):
            if self._outputs:
                prepared = PreparedCall(self._native, values, *places, [self.guard.checks])
                self._prepared[lengths] = prepared
                self.whole_call = self.whole_calls.get(lengths)

    def assemble(self, values: Sequence[Any], outputs: tuple[Tensor, ...]) -> Any:
        """Return the function's result, from a prepared call's outputs and the values before it."""
        if self.gives_one:
            return outputs[0]
        if self._gives_outputs:
            return outputs
        values = [*values, *self._rest]
        for number, output in zip(self._outputs, outputs, strict=True):
            values[number] = output
        return filled(self._result, values)


class TraceCache:
    """The traces of one function, by the form of their arguments.

    A recording takes as long as many calls. So after the first few they are rationed, and a
    function whose form keeps changing runs in torch.
    """

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self._on_failure = on_failure
        self._traces: dict[Hashable, list[Trace]] = {}
        self._credit = _FREE_RECORDINGS * _CALLS_PER_RECORDING

    def find(
        self, form: Hashable, arguments: Sequence[Any], record: Callable[[], Trace]
    ) -> tuple[Trace, tuple[int, ...]] | None:
        """Return a trace and the lengths to run it with, or None if it is too soon to record."""
        if self._credit < _FREE_RECORDINGS * _CALLS_PER_RECORDING:
            self._credit += 1
        for trace in self._traces.get(form, ()):
            if not trace.is_void and (lengths := trace.suits(arguments)) is not None:
                if trace.guard.holds():
                    return trace, lengths
                trace.is_void = True
        if self._credit < _CALLS_PER_RECORDING:
            return None
        self._credit -= _CALLS_PER_RECORDING
        try:
            trace = record()
        except (StrictError, UnrecordableError, UnsuitedError):
            raise
        except Exception as error:
            self._on_failure(error)
            return None  # torch then raises it again, unless made-up values were the cause
        others = [own for own in self._traces.pop(form, ()) if not own.is_void]
        if len(self._traces) >= _MOST_TRACES:
            self._traces.pop(next(iter(self._traces)), None)
        self._traces[form] = [*others[1 - _MOST_TRACES :], trace]
        lengths = trace.suits(arguments)
        return None if lengths is None else (trace, lengths)

    def __contains__(self, form: Hashable) -> bool:
        return form in self._traces
