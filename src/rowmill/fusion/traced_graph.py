"""Running one of TorchDynamo's graphs, which is a function of tensors and numbers alone."""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from rowmill.fusion import trees
from rowmill.fusion.findings import Findings
from rowmill.fusion.guard import Guard
from rowmill.fusion.modes import kernels_can_run
from rowmill.fusion.numbers import StandIn
from rowmill.fusion.planning import Recordable, table_weights
from rowmill.fusion.recording import CallRecorder
from rowmill.fusion.refusal import UnrecordableError, UnsuitedError, place_of
from rowmill.fusion.trace import Trace, TraceCache
from rowmill.nn import interception
from rowmill.ops import dynamo

_PLACE = re.compile(r'File "(.+)", line (\d+)')
_STORED = re.compile(r"G\[|L\['(self|model)'\]|\._(parameters|buffers|modules)\[")
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
_SEEN_BY_MODES = ("_operator", "torch", "torch.functional", "torch.nn.functional", "torch._C.")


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
        recorder, example = self._recorder, dynamo.example_of(n)
        if isinstance(example, torch.SymInt | torch.SymFloat):
            symbol = dynamo.symbol_of(example)
            if isinstance(symbol, int | float):
                return symbol
            if symbol in self._sizes:
                return recorder.size(*self._sizes[symbol])
        if n.op == "placeholder":
            return self.inputs[n]
        if dynamo.is_bookkeeping(n):
            return None
        recorder.where = _where(n) if n.op != "output" else ""
        if n.op != "call_function" or dynamo.sets_gradient_mode(n):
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
        if _is_seen_by_modes(function):
            return function(*args, **kwargs)
        return recorder.call_whole(function, name, (args, kwargs))


class TracedGraph:
    """Records a graph when it first runs, and from then on repeats the recording.

    The inputs that the model holds, such as parameters, are *stored*: a trace is for these very
    tensors. The others are its arguments.
    """

    def __init__(
        self, graph: fx.GraphModule, model: nn.Module, in_halves: bool, findings: Findings
    ) -> None:
        self._graph, self._model = graph, model
        self._in_halves, self._findings = in_halves, findings
        self.is_part = True
        self._nodes = [node for node in graph.graph.nodes if node.op == "placeholder"]
        self._sources = list(map(dynamo.source_of, self._nodes))
        self._cache, self._is_unrecordable = TraceCache(findings.add_failure), False
        self._latest: tuple[tuple[Any, ...], Trace | None] = (), None
        self._stored: list[int] | None = None

    def _sort_inputs(self, inputs: Sequence[Any], stored: list[int]) -> None:
        examples = list(map(dynamo.example_of, self._nodes))
        shapes = {
            number: list(map(dynamo.symbol_of, example.shape))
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
        axes = self._batch_axes(shapes)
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
        self._latest, self._cache, self._stored = (
            ((), None),
            TraceCache(self._findings.add_failure),
            stored,
        )

    def _is_implied(self, number: Any) -> bool:
        symbol = dynamo.symbol_of(number)
        return isinstance(symbol, int | float) or symbol in self._sizes

    def _batch_axes(self, shapes: dict[int, list[Any]]) -> dict[int, int]:
        """The batch is the first dimension, unless all inputs have been seen to vary in another."""
        shapes = {
            number: shape
            for number, shape in shapes.items()
            if shape and not _STORED.search(self._sources[number])
        }
        varying = {
            number: [dim for dim, size in enumerate(shape) if not isinstance(size, int)]
            for number, shape in shapes.items()
        }
        if all(len(dims) == 1 for dims in varying.values()):
            return {number: dims[0] for number, dims in varying.items()}
        return dict.fromkeys(shapes, 0)

    def __call__(self, inputs: tuple[Any, ...]) -> Any:
        stored, trace = self._latest
        if trace is not None and (call := trace.whole_call) is not None:
            passed = self._pick_passed(inputs)
            is_same = all(map(operator.is_, self._pick_stored(inputs), stored))
            if is_same and (outputs := call.run(passed)):
                return trace.assemble(passed, outputs)
        if not self._is_unrecordable and kernels_can_run():
            try:
                if (found := self._find(inputs)) is not None:
                    return found[0].run(self._pick_passed(inputs), found[1])
            except UnrecordableError as error:
                self._is_unrecordable = True
                self._findings.add_cause(error.cause)
            except UnsuitedError:
                self._is_unrecordable = True
        return self._graph.forward(*inputs)

    def _find(self, inputs: tuple[Any, ...]) -> tuple[Trace, tuple[int, ...]] | None:
        if self._stored is None:
            pairs = enumerate(zip(inputs, self._sources, strict=True))
            self._sort_inputs(inputs, [n for n, (own, source) in pairs if _is_stored(own, source)])
        stored, before = self._pick_stored(inputs), self._latest[0]
        if before and not all(map(operator.is_, stored, before)):
            # A buffer that is replaced, rather than overwritten, is better passed as an argument.
            triples = zip(self._stored or (), stored, before, strict=True)
            kept = [n for n, now, was in triples if now is was or isinstance(now, nn.Parameter)]
            if len(kept) < len(stored):
                self._sort_inputs(inputs, kept)
                stored = self._pick_stored(inputs)
        form = (*map(id, stored), *[inputs[number].shape[dim] for number, dim in self._widths])
        found = self._cache.find(form, self._pick_passed(inputs), lambda: self._record(inputs))
        self._latest = stored, found[0] if found else None
        return found

    def _record(self, inputs: tuple[Any, ...]) -> Trace:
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

        # Replaced parameters must not be kept alive.
        present = set(map(id, self._model.parameters()))
        self._cache.forget(lambda trace: not present.issuperset(trace.parameters))
        tables = table_weights(self._model)
        function = Recordable(run, self._axes, tables, self._in_halves, self.is_part)
        trace = Trace(function, passed, Guard())
        trace.stored = self._pick_stored(inputs)  # so that their ids stay theirs
        trace.parameters = present.intersection(map(id, trace.stored))
        self._findings.add_trace(trace)
        if not self.is_part:
            self._findings.check()
        return trace


def _is_stored(value: Any, source: str) -> bool:
    if isinstance(value, nn.Parameter):
        return True
    return (
        isinstance(value, Tensor)
        and value.is_leaf
        and bool(_STORED.search(source))
        and "___" not in source
    )
