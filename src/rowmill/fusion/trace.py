"""One recorded form of call: making it, and running it again."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from rowmill.fusion import graph, trees
from rowmill.fusion.direct import DirectCalls, Joined, LookupCall
from rowmill.fusion.guard import Guard, Readings
from rowmill.fusion.lowering import Lowering, origins
from rowmill.fusion.program import FusedGraph
from rowmill.fusion.recording import CallRecorder, RecordedCall, Traced, place_of_function
from rowmill.fusion.refusal import UnfusableError, UnsuitedError
from rowmill.fusion.replay import PLAIN, Replayed, ValueCell, filled
from rowmill.fusion.shadow import LOOKUPS, Shadow, check_hooks, walk
from rowmill.ops import backend


@runtime_checkable
class JaggedBatch(Protocol):
    """TorchRec's `KeyedJaggedTensor`."""

    def weights_or_none(self) -> Any: ...

    def offsets(self) -> Tensor: ...


class Supplied(NamedTuple):
    """A given tensor that differs from call to call."""

    number: int  # of its cell
    node: graph.Node
    dtype: Any


class Recording(NamedTuple):
    recorder: CallRecorder
    readings: Readings
    result: Any  # with a `Traced` for each tensor
    lowering: Lowering


def record(model: nn.Module, arguments: Any, lengths: Sequence[int]) -> Recording:
    """Run the model on stand-ins for `(args, kwargs)`. Even the random state is kept."""
    check_hooks(model)
    lookups = [module for _, module in walk(model) if isinstance(module, LOOKUPS)]
    recorder = CallRecorder({id(weight) for module in lookups for weight in module.parameters()})
    shadow, readings, positions = Shadow(model, recorder), Readings(), iter(range(len(lengths)))
    grad_enabled = torch.is_grad_enabled()
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.set_grad_enabled(grad_enabled),
        torch.autograd.graph.saved_tensors_hooks(_nothing, _nothing),
    ):
        args, kwargs = trees.replace(
            arguments,
            (Tensor, JaggedBatch),
            lambda given: recorder.stand_in(given, next(positions)),
        )
        given = trees.outline((args, kwargs))
        with recorder, readings.collecting():
            result = shadow.model.forward(*args, **kwargs)
        if recorder.refusal is not None:
            raise recorder.refusal
        result = trees.replace(result, Tensor, recorder.traced)
        _check_result(model, result)
        lowering = Lowering(recorder.calls, trees.leaves(result, Traced), lengths)
    recorder.check_changes()
    shadow.check_changes()
    if trees.outline((args, kwargs)) != given:
        what = "a forward pass that changes a list, a dict or a dataclass among its arguments"
        raise UnfusableError(what, place_of_function(type(model).forward))
    return Recording(recorder, readings, result, lowering)


def _nothing(tensor: Any) -> Any:
    """No backward pass follows a recording, and checkpointing must not count its tensors."""
    return None


def _check_result(model: nn.Module, result: Any) -> None:
    for leaf in trees.ends(result):
        if not isinstance(leaf, (Traced, *PLAIN)):
            what = f"a forward pass that returns a {type(leaf).__name__}"
            raise UnfusableError(what, place_of_function(type(model).forward))


class Trace:
    """All that one form of call needs. `fused` is None if the kernels have nothing to do in it.

    `counted` are the arguments whose lengths matter. Unless the trace suits `any_batch`, they must
    be the `lengths` that it was recorded with.
    """

    def __init__(
        self, model: nn.Module, arguments: Any, lengths: Sequence[int], in_halves: bool
    ) -> None:
        recorder, readings, result, lowering = record(model, arguments, lengths)
        used = graph.used(lowering.outputs.values(), lowering.givens.values())
        givens = {value: node for value, node in lowering.givens.items() if node in used}
        fixed = {key: node for key, node in givens.items() if _is_read_in_place(*key)}
        supplied = {key: node for key, node in givens.items() if key not in fixed}
        self.fixed = [value.outside for value, _ in fixed]
        others = [v.outside for v in recorder.outside if (v, False) not in fixed]
        watched = [tensor for tensor in (*self.fixed, *others) if tensor is not None]
        self.fused: FusedGraph | None = None
        if any(node.sampled for node in supplied.values()) and all(map(_is_ordinary, watched)):
            nodes = [*fixed.values(), *supplied.values()]
            self.fused = FusedGraph(nodes, list(lowering.outputs.values()), in_halves)
        indices = [value.outside for value in lowering.indices if value.outside is not None]
        watched = list(filter(_is_ordinary, watched))
        self.guard = Guard(model, readings, watched, indices if self.fused else [])

        measured = {value for value in recorder.measured if value.sized_by}
        sources = {value for value, _ in supplied} | measured
        self.counted = frozenset[int]().union(*(value.sized_by for value in sources))
        self.lengths, self.any_batch = lengths, lowering.any_batch and not measured

        returned = [
            value for value in trees.leaves(result, Traced) if value not in lowering.outputs
        ]
        looked_up = [value for call in lowering.lookups for value in call.results]
        inner = {value for value in measured if lowering.is_inside(value)}
        needed = origins([*(sources - inner), *returned, *looked_up])
        calls = [call for call in recorder.calls if not needed.isdisjoint(call.results)]
        values = needed.union(lowering.outputs, *(call.results for call in calls))
        cells = {v: ValueCell(v.argument) for v in values if v.argument is not None}
        rest = [value for value in values if value not in cells]
        cells.update((value, ValueCell(len(lengths) + n)) for n, value in enumerate(rest))
        self.rest = [value.outside for value in rest]
        self.steps = [Replayed(call, cells, measured) for call in calls]
        self._lookups: list[LookupCall] | None = None  # if they can run in the graph's native call
        self._direct: DirectCalls | None = None
        read = origins([*returned, *(value for call in calls for value in call.operands)])
        learns = any(
            value.requires_grad for value in needed.union(v for v, _ in fixed).difference(looked_up)
        )
        if read.isdisjoint(looked_up) and not (learns and torch.is_grad_enabled()):
            self._join(calls)
        self.supplied = [
            Supplied(cells[v].number, node, v.dtype) for (v, _), node in supplied.items()
        ]
        self.supplied_batch = next((given for given in self.supplied if given.node.sampled), None)
        self._outputs = [cells[value].number for value in lowering.outputs]
        self._result = trees.replace(result, Traced, cells.__getitem__)
        self.gives_one = isinstance(result, Traced)
        self._copied = [cells[value].number for value in returned if value.constant]

    def _join(self, calls: list[RecordedCall]) -> None:
        """Put the lookups last, for a call in which nothing else reads their results."""
        pairs = list(zip(calls, self.steps, strict=True))
        lookups = [LookupCall.of(step) for call, step in pairs if call.is_lookup]
        if (
            self.fused is not None
            and not (self.fused.is_random or self.fused.mixes_samples)
            and all(lookups)
        ):
            self._lookups = [lookup for lookup in lookups if lookup]
            self.steps = [step for call, step in sorted(pairs, key=lambda pair: pair[0].is_lookup)]

    def _direct_calls(self) -> DirectCalls:
        assert self.fused is not None
        assert self._lookups is not None
        if (direct := self._direct) is None or not direct.checks.holds():
            supplied = [(given.number, given.node) for given in self.supplied]
            direct = DirectCalls(self.fused, self.guard, self._lookups, self.fixed, supplied)
            self._direct = direct
        return direct

    def run(self, arguments: list[Any]) -> tuple[Any, "Shortcut | None"]:
        """The model's result from the tensors among its arguments, and a way to repeat the call."""
        values, steps = arguments + self.rest, self.steps
        if self._lookups is not None:
            first_lookup = len(steps) - len(self._lookups)
            for step in steps[:first_lookup]:
                step.run(values)
            steps = steps[first_lookup:]
            joined, tensors = self._direct_calls().find(values)
            if joined is not None and (outputs := joined.run(tensors)) is not None:
                if joined.shortcut is None:
                    served = None if first_lookup else joined.as_builtin(tuple(arguments), tensors)
                    joined.shortcut = served is not None and Shortcut(self, served, joined)
                return self.assemble(values, outputs), joined.shortcut or None
        for step in steps:
            step.run(values)
        return self.assemble(values, self._run_graph(values)), None

    def _run_graph(self, values: list[Any]) -> Sequence[Tensor]:
        assert self.fused is not None
        assert self.supplied_batch is not None
        number, node, _ = self.supplied_batch
        batch = len(values[number]) // node.shape[0]
        tensors: list[Any] = self.fixed.copy()
        for number, node, dtype in self.supplied:
            tensor = values[number]
            if tensor.dtype is not dtype or tensor.shape != graph.shape_in_batch(node, batch):
                raise UnsuitedError
            if not (backend.in_memory(tensor) or tensor.numel() == 0):
                raise UnsuitedError
            tensors.append((tensor if dtype is torch.float32 else tensor.float()).contiguous())
        return self.fused.run(tensors, batch)

    def assemble(self, values: list[Any], outputs: Sequence[Tensor]) -> Any:
        if self.gives_one:
            return outputs[0]
        for number, output in zip(self._outputs, outputs, strict=False):
            values[number] = output
        for number in self._copied:
            values[number] = values[number].clone()
        return filled(self._result, values)


class Shortcut:
    """Repeats a small call without gradients, for arguments that are all tensors.

    `run(args)` gives the graph's outputs, or none if the call or the model is not as it was.
    """

    def __init__(self, trace: Trace, run: Callable[[tuple], tuple], joined: Joined) -> None:
        self.trace, self.joined, self.run = trace, joined, run

    def assemble(self, args: tuple[Any, ...], outputs: Sequence[Tensor]) -> Any:
        return self.trace.assemble([*args, *self.trace.rest], outputs)


def _is_ordinary(tensor: Tensor) -> bool:
    return backend.in_memory(tensor) or (tensor.is_cpu and tensor.numel() == 0)


def _is_read_in_place(value: Traced, sampled: bool) -> bool:
    outside = value.outside
    is_float = value.dtype == torch.float32
    return outside is not None and not sampled and is_float and outside.is_contiguous()
