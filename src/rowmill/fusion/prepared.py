"""A prepared call: inference on input of one geometry, as one native call that checks all first.

The launches of the lookups and stretches are made once. Where they name a tensor of the call, they
hold a placeholder, which each call replaces by the address.
"""

import functools
import operator
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rowmill.fusion.calls import memory_of
from rowmill.fusion.distinct.lookups import PostponedLookup
from rowmill.fusion.modes import MODE_PROBES
from rowmill.fusion.module_lookups import module_launches
from rowmill.fusion.replay import Replayed, SizeCheck, Step
from rowmill.fusion.stretch import Stretch
from rowmill.kernels.jit import launch
from rowmill.kernels.jit.checks import Argument, Checks, Probe
from rowmill.kernels.jit.memory import Scratch
from rowmill.kernels.jit.served import MOST_TENSORS, STACK_BYTES, served
from rowmill.nn.access import TableModule
from rowmill.ops import backend

# Placeholder n is `_PLACEHOLDER + (n << _SHIFT)`, plus a distance. It is no address and no float.
_PLACEHOLDER, _SHIFT = 0x7FF4 << 48, 40
_ALIGNMENT = 64

ProbeList = list[tuple[Probe, Any, Any]]


class UnpreparableError(Exception):
    """This call needs Python between its launches."""


def _placeholder(number: int) -> int:
    return _PLACEHOLDER + (number << _SHIFT)


def is_native(step: Step) -> bool:
    """Return whether a step may need no Python in a prepared call."""
    if isinstance(step, Stretch):
        return not step.conversions
    if not isinstance(step, Replayed):
        return isinstance(step, SizeCheck)
    if step.is_lookup:
        owner = getattr(step.function, "__self__", None)
        return isinstance(owner, TableModule) or hasattr(step.function, "launches")
    return (step.is_view or step.gives_number) and not step.reads_values


class LaunchMemory:
    """Says where the tensors of a finished call will be in later ones.

    Args:
        inputs: the values that each call is passed.
        outputs: the tensors that it makes.
        resizable: the positions of the inputs whose length nothing but one lookup depends on.
    """

    def __init__(
        self, inputs: Sequence[Any], outputs: Sequence[Tensor], resizable: Sequence[int]
    ) -> None:
        self.probes: ProbeList = []
        self.words, self.size, self.kept = array("q"), 0, list[object]()
        self.lengths: list[tuple[int, int]] = []
        self.operands: list[Tensor] = []  # of the step that is being prepared
        self.unplaced = {memory_of(t): (len(inputs) + n, t) for n, t in enumerate(outputs)}
        self._own = len(inputs) + len(outputs)
        self._resizable = {id(inputs[number]): number for number in resizable}
        self._addresses: dict[int, int] = {}
        for number, value in enumerate(inputs):
            self._addresses.setdefault(id(value), _placeholder(number))

    def address(self, tensor: Tensor) -> int:
        """Return the address of an operand, of a view of one, or of a tensor that stays put."""
        if id(tensor) in self._addresses:
            return self._addresses[id(tensor)]
        bases = {id(own): own for own in self.operands if memory_of(own) == memory_of(tensor)}
        if not bases.keys() & self._addresses.keys():
            self.keep(tensor)
            return tensor.data_ptr()
        if len(bases) > 1:
            raise UnpreparableError
        (base,) = bases.values()
        return self._addresses[id(base)] + tensor.data_ptr() - base.data_ptr()

    def allocate(self, size: int) -> int:
        start = self.size
        self.size += -(-size // _ALIGNMENT) * _ALIGNMENT
        return _placeholder(self._own) + start

    def table(self, words: Sequence[int]) -> int:
        """Return the address of each call's own copy of these words, which may be placeholders."""
        start = 8 * len(self.words)
        self.words.extend(words)
        return _placeholder(self._own + 1) + start

    def length(self, ids: Tensor, weights: Tensor | None = None) -> int:
        """Return the number of flat ids, which may then differ from call to call."""
        given = (ids, ids if weights is None else weights)
        if not all(id(tensor) in self._resizable and tensor.dim() == 1 for tensor in given):
            return ids.numel()
        self.lengths.append((self._resizable[id(given[0])], self._resizable[id(given[1])]))
        return _placeholder(self._own + 1 + len(self.lengths))

    def keep(self, thing: object) -> None:
        self.kept.append(thing)

    def add_view(self, view: Tensor) -> None:
        if not any(memory_of(view) == memory_of(operand) for operand in self.operands):
            raise UnpreparableError  # with these strides it was a copy
        self._addresses[id(view)] = self.address(view)

    def add_result(self, result: Tensor) -> None:
        if result.requires_grad or not result.is_contiguous():
            raise UnpreparableError
        if (place := self.unplaced.pop(memory_of(result), None)) is None:
            self._addresses[id(result)] = self.allocate(result.nbytes)
            return
        number, output = place
        if not output.is_contiguous() or output.nbytes != result.nbytes:
            raise UnpreparableError
        self._addresses[id(result)] = _placeholder(number)


def _launches(step: Step, values: list[Any], memory: LaunchMemory) -> launch.Launch | None:
    memory.operands = [values[n] for n in step.reads if isinstance(values[n], Tensor)]
    results = [values[number] for number in step.results]
    if isinstance(step, PostponedLookup) and step.is_pending(values):
        return None
    if isinstance(step, Stretch):
        batch, given = step.batch(values), [values[number] for number in step.givens]
        tensors = step.tensors(values, batch) if batch else None
        if tensors is None or not all(map(operator.is_, tensors, given)):
            return None
        if step.looks_for_repeats(batch):
            return None
        addresses = list(map(memory.address, given))
        for result in results:
            memory.add_result(result)
        return step.graph.launches(memory, addresses + list(map(memory.address, results)), batch)
    if not isinstance(step, Replayed) or step.gives_number:
        return b""  # the geometry decides all sizes
    for result in results:
        (memory.add_view if step.is_view else memory.add_result)(result)
    if step.is_view:
        return b""
    function: Any = step.function
    args, kwargs = step.arguments(values)
    result = results[0] if len(results) == 1 else tuple(results)
    if hasattr(function, "launches"):
        return function.launches(memory, result, *args, **kwargs)
    return module_launches(function.__self__, memory, results[0], *args)


def input_probes(inputs: Sequence[Any], flat: set[int], unread: set[int]) -> ProbeList:
    """Return probes of the inputs' geometry, or their values if they are no tensors.

    Args:
        flat: the positions of tensors that may have any length.
        unread: those of numbers that may have any value.
    """
    probes: ProbeList = []
    for number, value in enumerate(inputs):
        argument = Argument(number)
        probes.append((Probe.TYPE, argument, None))
        if not isinstance(value, Tensor):
            if number not in unread:
                probes.append((Probe.RESULT, functools.partial(operator.eq, value), argument))
            continue
        if not (backend.in_memory(value) or value.numel() == 0) or value.is_nested:
            raise UnpreparableError
        probes += (Probe.RESULT, Tensor.is_neg, argument), (Probe.ATTRIBUTE, argument, "is_nested")
        if torch.is_grad_enabled():
            probes.append((Probe.ATTRIBUTE, argument, "requires_grad"))
        probes.append((Probe.FLAT if number in flat else Probe.TENSOR, argument, None))
    return probes


class PreparedCall:
    """`run(inputs)` gives the outputs. It gives none if an id is bad, or anything is not as now.

    Args:
        steps: they have just run, and filled in the `values`.
        inputs: the places among the values of what each call is passed.
        outputs: likewise of the tensors that it is to make.
        resizable: as for `LaunchMemory`.
        guards: all else that the steps rely on.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        values: list[Any],
        inputs: Sequence[int],
        outputs: Sequence[int],
        resizable: Sequence[int],
        guards: Sequence[Checks],
    ) -> None:
        given, made = tuple(values[n] for n in inputs), [values[n] for n in outputs]
        if len(given) + len(made) > MOST_TENSORS or not all(type(t) is Tensor for t in made):
            raise UnpreparableError
        memory, launches = LaunchMemory(given, made, resizable), b""
        if len(memory.unplaced) != len(made):
            raise UnpreparableError
        for step in steps:
            if (own := _launches(step, values, memory)) is None:
                raise UnpreparableError
            launches += own
        self._first_launch, self._words = len(memory.words), memory.words + array("q", launches)
        if memory.unplaced or 8 * len(self._words) > STACK_BYTES:
            raise UnpreparableError
        self._blanks = [
            (place, *divmod(word - _PLACEHOLDER, 1 << _SHIFT))
            for place, word in enumerate(self._words)
            if 0 <= word - _PLACEHOLDER < (2 * MOST_TENSORS + 2) << _SHIFT
        ]
        self._examples, self._memory = tuple(map(torch.empty_like, made)), memory
        memory.operands = []
        probes = [probe for guard in guards for probe in guard.probes] + memory.probes
        self._model_probes, self._held = probes, (guards, memory.kept)
        read = {number for step in steps for number in step.reads}
        unread = {place for place, number in enumerate(inputs) if number not in read}
        flat = {number for pair in memory.lengths for number in pair}
        threads = (Probe.RESULT, operator.call, torch.get_num_threads)
        probes = [*MODE_PROBES, threads, *probes, *input_probes(given, flat, unread)]
        self.run: Callable[[tuple[Any, ...]], tuple[Tensor, ...]] = served(
            Checks(probes, self._held, given),
            self._words,
            self._first_launch,
            self._blanks,
            len(given),
            self._examples,
            memory.size,
            memory.lengths,
        )
        if not all(guard.holds() for guard in guards):  # another thread has changed the model
            raise UnpreparableError


class PinnedCall:
    """A prepared call on tensors that the caller refills, with no checks and nothing to fill in.

    `run()` computes `output` from what the arguments now hold, and gives 0 unless an id is bad. It
    may run only while `holds()`, or if nobody can have changed the model. One thread at a time may
    use it, and the arguments must keep their memory.
    """

    def __init__(self, call: PreparedCall, arguments: tuple[Tensor, ...]) -> None:
        self.output = torch.empty_like(call._examples[0])
        words, memory = call._words[:], Scratch(call._memory.size)
        sources = [tensor.data_ptr() for tensor in (*arguments, self.output)]
        sources += memory.address, launch.address_of(words)
        sources += [len(arguments[number]) for number, _ in call._memory.lengths]
        for place, source, distance in call._blanks:
            words[place] = sources[source] + distance
        self._held = call, arguments, words, memory
        self.launches = words[call._first_launch :].tobytes()
        function, *prepared = launch.as_call(self.launches)
        self.run = functools.partial(function, *prepared)
        threads = (Probe.RESULT, operator.call, torch.get_num_threads)
        with torch.no_grad():
            self.holds = Checks([threads, *call._model_probes], call).holds
