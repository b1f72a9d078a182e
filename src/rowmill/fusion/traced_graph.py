"""Running one of TorchDynamo's graphs, which is a function of tensors and numbers alone."""

import operator
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from rowmill.fusion import trees
from rowmill.fusion.bypass import Bypass, GraphCall
from rowmill.fusion.findings import Findings
from rowmill.fusion.guard import Guard
from rowmill.fusion.modes import kernels_can_run
from rowmill.fusion.numbers import StandIn
from rowmill.fusion.planning import Recordable, table_weights
from rowmill.fusion.recording import CallRecorder
from rowmill.fusion.refusal import UnrecordableError, UnsuitedError, place_of
from rowmill.fusion.trace import Trace, TraceCache
from rowmill.nn import interception
from rowmill.ops.dynamo import graphs

_PLACE = re.compile(r'File "(.+)", line (\d+)')
_ARRAY = "___from_numpy("
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
_SEEN_BY_MODES = ("_operator", "torch", "torch.functional", "torch.nn.functional", "torch._C.")


class _Latest(threading.local):
    call: tuple[Bypass, GraphCall] | None = None


latest = _Latest()  # this thread's last run of a graph that has a bypass


def _where(node: fx.Node) -> str:
    places = _PLACE.findall(node.stack_trace or "")
    own = [place for place in places if "/rowmill/fusion/" not in place[0]]
    if own:
        return place_of(own[-1][0], int(own[-1][1]))
    modules = list(node.meta.get("nn_module_stack", {}).values())
    return f"(in {modules[-1][1].__name__})" if modules else ""


def _is_seen_by_modes(function: Any) -> bool:
    """Whether calling it comes down to calls of torch's functions, and nothing else."""
    if isinstance(function, type):  # such as `torch.LongTensor`
        return False
    home = getattr(function, "__module__", None) or ""
    is_plain = home in _SEEN_BY_MODES or home.startswith(_SEEN_BY_MODES[-1])
    return is_plain or function is getattr or function is interception.look_up_by_id


def _copy_arrays_quietly(graph: fx.GraphModule) -> None:
    """A NumPy array has become a tensor here, of which `torch.tensor` would warn in each call."""
    for node in graph.graph.find_nodes(op="call_function", target=torch.tensor):
        data = node.args[0] if len(node.args) == 1 else None
        if isinstance(data, fx.Node) and node.kwargs.keys() <= {"dtype", "device"}:
            example = graphs.example_of(data)
            if isinstance(example, Tensor) and not example.requires_grad:
                with graph.graph.inserting_before(node):
                    copy = graph.graph.call_method("to", (data,), {**node.kwargs, "copy": True})
                copy.meta = node.meta
                node.replace_all_uses_with(copy)
                graph.graph.erase_node(node)
                graph.recompile()


def _picker(positions: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class _GraphRun(fx.Interpreter):
    """Runs a graph for the recorder.

    Args:
        sizes: for each symbol, the input and its dimension that have that size.
    """

    def __init__(
        self, graph: fx.GraphModule, recorder: CallRecorder, sizes: dict[Any, tuple[Tensor, int]]
    ) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self.extra_traceback = False
        self._recorder, self._sizes = recorder, sizes
        self.inputs: dict[fx.Node, Any] = {}

    def run_node(self, n: fx.Node) -> Any:
        recorder, example = self._recorder, graphs.example_of(n)
        if isinstance(example, torch.SymInt | torch.SymFloat):
            symbol = graphs.symbol_of(example)
            if isinstance(symbol, int | float):
                return symbol
            if symbol in self._sizes:
                return recorder.size(*self._sizes[symbol])
        if n.op == "placeholder":
            return self.inputs[n]
        if graphs.is_bookkeeping(n):
            return None
        recorder.where = _where(n) if n.op != "output" else ""
        if n.op != "call_function" or graphs.sets_gradient_mode(n):
            return super().run_node(n)
        function: Any = n.target
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        name = getattr(function, "__name__", type(function).__name__)
        if function is operator.getitem and not isinstance(args[0], Tensor):
            return function(*args)
        has_tensors = trees.leaves((args, kwargs), Tensor) or trees.leaves(example, Tensor)
        if not has_tensors and isinstance(example, _NUMBERS) and not kwargs:
            return (
                recorder.compute(function, *args)
                if trees.leaves(args, StandIn)
                else function(*args)
            )
        if not has_tensors:
            recorder.refuse(f"{name}, which changes how torch runs")
        if isinstance(function, type) and args and getattr(args[0], "dtype", None) == example.dtype:
            return args[0][...]  # which is all that `torch.LongTensor(ids)` does
        if _is_seen_by_modes(function):
            return function(*args, **kwargs)
        return recorder.call_whole(function, name, (args, kwargs))


class TracedGraph:
    """Records a graph when it first runs, and from then on repeats the recording.

    The inputs that the model holds, such as parameters, are *stored*: a trace is for these very
    tensors. The others are its arguments.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        model: nn.Module,
        in_halves: bool,
        is_part: bool,
        findings: Findings,
    ) -> None:
        _copy_arrays_quietly(graph)
        self._graph, self._model = graph, model
        self._in_halves, self._findings = in_halves, findings
        self._is_part = is_part
        self.bypass: Bypass | None = None
        self._nodes = [node for node in graph.graph.nodes if node.op == "placeholder"]
        self._sources = list(map(graphs.source_of, self._nodes))
        self._cache, self._is_left_to_torch = TraceCache(findings.add_failure), False
        self._arrays: dict[int, Tensor | None] = {
            number: None
            for number, source in enumerate(self._sources)
            if _ARRAY in source and isinstance(graphs.example_of(self._nodes[number]), Tensor)
        }
        self._last_stored: tuple[Any, ...] = ()
        self._stored: list[int] | None = None
        self._batch_axis, self._may_move_batch = 0, True
        self._recorded: tuple[list[torch.Size], int] | None = None  # shapes, and the trace's parts

    def _sort_inputs(self, inputs: Sequence[Any], stored: list[int]) -> None:
        examples = list(map(graphs.example_of, self._nodes))
        shapes = {
            number: list(map(graphs.symbol_of, example.shape))
            for number, example in enumerate(examples)
            if isinstance(example, Tensor) and number not in stored
        }
        self._sizes = {
            size: (number, dim)
            for number, shape in reversed(shapes.items())
            for dim, size in enumerate(shape)
            if not isinstance(size, int)
        }
        self._passed = [
            number
            for number, example in enumerate(examples)
            if number in shapes or (number not in stored and not self._is_implied(example))
        ]
        axes = {
            number: min(self._batch_axis, len(shape) - 1)
            for number, shape in shapes.items()
            if shape and not graphs.is_held(self._sources[number])
        }
        self._axes = [axes.get(number) for number in self._passed]
        self._widths = list(
            {
                size: (number, dim)
                for number, shape in shapes.items()
                for dim, size in enumerate(shape)
                if dim != axes.get(number) and not isinstance(size, int)
            }.values()
        )
        self._pick_stored, self._pick_passed = _picker(stored), _picker(self._passed)
        self._stored, self._last_stored = stored, ()
        self._cache = TraceCache(self._findings.add_failure)

    def _is_implied(self, number: Any) -> bool:
        symbol = graphs.symbol_of(number)
        return isinstance(symbol, int | float) or symbol in self._sizes

    def _with_known_arrays(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Each call wraps a NumPy array in a new tensor. Go on using the first of those."""
        given = list(inputs)
        for number, known in self._arrays.items():
            if known is None or _layout(known) != _layout(given[number]):
                known = self._arrays[number] = given[number]
            given[number] = known
        return tuple(given)

    def __call__(self, inputs: tuple[Any, ...]) -> Any:
        if not self._is_left_to_torch and kernels_can_run():
            inputs = self._with_known_arrays(inputs) if self._arrays else inputs
            try:
                if (found := self._find(inputs, self._findings)) is not None:
                    trace, lengths = found
                    passed = self._pick_passed(inputs)
                    outputs = trace.run(passed, lengths)
                    if self.bypass is not None:
                        latest.call = self.bypass, GraphCall(trace, lengths, passed, outputs)
                    return outputs
            except UnrecordableError as error:
                self._is_left_to_torch = True
                self._findings.add_cause(error.cause)
            except UnsuitedError:
                self._is_left_to_torch = True
        return self._graph.forward(*inputs)

    def _find(
        self, inputs: tuple[Any, ...], findings: Findings
    ) -> tuple[Trace, tuple[int, ...]] | None:
        if self._stored is None:
            pairs = enumerate(zip(inputs, self._sources, strict=True))
            self._sort_inputs(inputs, [n for n, (own, source) in pairs if _is_stored(own, source)])
        stored, before = self._pick_stored(inputs), self._last_stored
        if before and not all(map(operator.is_, stored, before)):
            # A buffer that is replaced, rather than overwritten, is better passed as an argument.
            triples = zip(self._stored or (), stored, before, strict=True)
            kept = [n for n, now, was in triples if now is was or isinstance(now, nn.Parameter)]
            if len(kept) < len(stored):
                self._sort_inputs(inputs, kept)
                stored = self._pick_stored(inputs)
        form = (*map(id, stored), *[inputs[number].shape[dim] for number, dim in self._widths])
        self._last_stored = stored
        if self._may_move_batch and form not in self._cache and self._move_batch(inputs):
            return self._find(inputs, findings)
        return self._cache.find(
            form, self._pick_passed(inputs), lambda: self._record(inputs, findings)
        )

    def _shapes(self, inputs: tuple[Any, ...]) -> list[torch.Size]:
        pairs = zip(self._pick_passed(inputs), self._axes, strict=True)
        return [value.shape for value, axis in pairs if axis is not None]

    def _move_batch(self, inputs: tuple[Any, ...]) -> bool:
        """Take the second dimension for the batch, if it alone varies and that compiles as well."""
        if self._recorded is None or self._stored is None:
            return False
        (before, parts), self._may_move_batch = self._recorded, False
        pairs = [(a, b) for a, b in zip(before, self._shapes(inputs), strict=True) if len(a) > 1]
        if not pairs or not all(a[0] == b[0] and a[1] != b[1] for a, b in pairs):
            return False
        self._batch_axis = 1
        self._sort_inputs(inputs, self._stored)
        found = self._find(inputs, Findings(strict=False))
        if found is None or _parts(found[0]) > parts:
            self._batch_axis = 0
            self._sort_inputs(inputs, self._stored)
        return True

    def _record(self, inputs: tuple[Any, ...], findings: Findings) -> Trace:
        passed = self._pick_passed(inputs)
        for value in passed:
            is_plain = (
                type(value) in (Tensor, nn.Parameter) and value.is_cpu and not value.is_nested
            )
            if not (is_plain or type(value) in (int, float)):
                raise UnsuitedError

        def run(recorder: CallRecorder, stand_ins: list[Any]) -> Any:
            given = list(inputs)
            for number, stand_in in zip(self._passed, stand_ins, strict=True):
                given[number] = stand_in
            sizes = {symbol: (given[number], dim) for symbol, (number, dim) in self._sizes.items()}
            runner = _GraphRun(self._graph, recorder, sizes)
            runner.inputs = dict(zip(self._nodes, given, strict=True))
            result = tuple(runner.run(enable_io_processing=False))
            recorder.unseen(trees.replace, result, Tensor, recorder.traced)
            if not {id(value.outside) for value in recorder.outside} <= set(map(id, inputs)):
                recorder.refuse("a function that makes a tensor without torch's knowledge")
            return result

        tables = table_weights(self._model)
        function = Recordable(run, self._axes, tables, self._in_halves, self._is_part)
        trace = Trace(function, passed, Guard())
        trace.stored = self._pick_stored(inputs)  # so that their ids stay theirs
        self._recorded = self._shapes(inputs), _parts(trace)
        # Replaying torch's own calls is slower than running the graph's code.
        self._is_left_to_torch = trace.is_all_torch and self._is_part
        findings.add_trace(trace)
        if not self._is_part:
            findings.check()
        return trace


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _parts(trace: Trace) -> int:
    return len(trace.compiled) + len(trace.causes)


def _is_stored(value: Any, source: str) -> bool:
    if isinstance(value, nn.Parameter):
        return True
    is_number = "___as_tensor(" in source
    return isinstance(value, Tensor) and value.is_leaf and not is_number and graphs.is_held(source)
