"""Calling a model through TorchDynamo, which watches all that its Python reads and changes."""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torch import Tensor, fx, nn

from rowmill.fusion import imitation
from rowmill.fusion.assumptions import is_of_arguments
from rowmill.fusion.bypass import DECLINED, Bypass
from rowmill.fusion.findings import Findings
from rowmill.fusion.guard import Guard
from rowmill.fusion.recording import LIBRARY_FOLDERS
from rowmill.fusion.refusal import Cause, UnsuitedError, place_of
from rowmill.fusion.traced_graph import TracedGraph, latest
from rowmill.kernels.jit.checks import Checks, Probe
from rowmill.nn import interception
from rowmill.nn.access import TableAccess, TableModule
from rowmill.ops.dynamo import tracing

_MOST_IN_A_ROW = 8  # calls that each need a new trace
_FIRST_PAUSE = 200  # calls that then run as they are written
_IMMUTABLE_TYPE = 1 << 8  # among a class's flags

tracing.keep_in_graphs(interception.look_up_by_id)


def call_model(model: nn.Module, replaced: Any, args: Any, kwargs: Any) -> Any:
    if replaced is not None:
        return replaced(*args, **kwargs)
    return type(model).forward(model, *args, **kwargs)


def _cause_of(found: tracing.GraphBreak) -> Cause:
    own = [frame for frame in found.stack if not frame.filename.startswith(LIBRARY_FOLDERS)]
    where = place_of(own[-1].filename, own[-1].lineno or 0) if own else ""
    reason = found.reason.strip().splitlines()[0].rstrip(".")
    if "generic_jump" in reason or "ata-dependent" in reason or ".item()" in reason:
        return Cause("control flow on a tensor's values, or another use of them in Python", where)
    if "Dynamic shape" in reason:
        return Cause("a result whose shape depends on a tensor's values", where)
    return Cause(f"Python that TorchDynamo cannot follow ({reason})", where)


class _Session:
    """One run of TorchDynamo's traces of a model. It watches what their guards do not."""

    def __init__(self, model: nn.Module, in_halves: bool, findings: Findings) -> None:
        self._model, self._in_halves, self._findings = model, in_halves, findings
        self._graphs: list[TracedGraph] = []
        self.frames = 0
        self._is_pure = False  # of the frame that is being traced
        self.bypass: Bypass | None = None  # that of the last call
        self._guard = Guard()
        self._guard.add_hooks(None)
        self._guard.start()
        self._attribute_counts, self._has_met_errors = Guard().start(), False
        self._tables: dict[TableModule, Any] = {}
        self._table_checks = Checks([], None)
        self._parameters = set(map(id, model.parameters()))
        myself = weakref.proxy(self)  # TorchDynamo keeps its back end for good
        self.call, self.variables = tracing.traced(
            call_model, lambda graph, _: myself._add_graph(graph), myself
        )

    def _add_graph(self, graph: fx.GraphModule) -> Callable[..., Any]:
        options = self._in_halves, not tracing.is_whole_call(), self._findings
        self._graphs.append(TracedGraph(graph, self._model, *options))
        self._is_pure = tracing.is_pure_call()
        own = weakref.ref(self._graphs[-1])
        return lambda *inputs: own()(inputs)  # type: ignore[misc]

    @contextlib.contextmanager
    def around_frame(self) -> Iterator[None]:
        self.frames += 1
        try:
            with interception.handled_by(self._imitate):
                yield
        finally:
            self._guard.start()
            self._attribute_counts.start()
            self._watch_tables()
            self._is_pure = False

    def _imitate(self, module: TableModule, args: Any) -> Tensor:
        self._tables[module] = _form_of(module)
        return imitation.outline_of_module(module, args).example()

    def note_break(self, found: tracing.GraphBreak) -> None:
        self._findings.add_cause(_cause_of(found))

    def note_assumptions(self, assumptions: list[tracing.Assumption]) -> None:
        if self._is_pure and assumptions:
            self._graphs[-1].bypass = Bypass(assumptions)

    def note_object(self, found: object, way: str) -> None:
        """Watch what TorchDynamo takes as fixed: methods, missing attributes and keys' order."""
        if isinstance(found, type):
            for base in () if issubclass(found, Tensor) else found.__mro__:
                if not base.__flags__ & _IMMUTABLE_TYPE:
                    self._guard.add_class(base)
        elif is_of_arguments(way) or isinstance(found, Tensor | ModuleType):
            return
        elif isinstance(found, OrderedDict):
            self._guard.add_order(found)
        else:
            self._attribute_counts.add_attribute_count(found)

    def note_error(self) -> None:
        self._has_met_errors = True

    def accept_new_attributes(self) -> None:
        """Allow for those that a traced call has set, unless a trace may rely on their absence."""
        if not self._has_met_errors:
            self._attribute_counts.accept_changes()

    def _watch_tables(self) -> None:
        probes: list[tuple[Probe, Any, Any]] = []
        for module in self._tables:
            for own in module.modules():
                probes += [(Probe.ITEM, own._parameters, name) for name in own._parameters]
            probes += [(Probe.TENSOR, weight, None) for weight in TableAccess(module).weights]
        self._table_checks = Checks(probes, None)

    def keeps_old_parameters(self) -> bool:
        """Return whether the model has dropped a parameter, which the traces would keep alive."""
        before, self._parameters = self._parameters, set(map(id, self._model.parameters()))
        return not before <= self._parameters

    def holds(self) -> bool:
        if not self._table_checks.holds():
            if any(_form_of(module) != form for module, form in self._tables.items()):
                return False
            self._watch_tables()
        return self._guard.holds() and self._attribute_counts.holds()


def _form_of(module: TableModule) -> tuple[Any, ...]:
    access = TableAccess(module)
    return access.output_dtype, access.layout.width, access.weights[0].device


class TracedCalls:
    """Traces a model's calls, and pauses while its Python keeps needing new traces."""

    def __init__(
        self, model: nn.Module, replaced: Any, in_halves: bool, findings: Findings
    ) -> None:
        self._model, self._replaced = model, replaced
        self._in_halves, self._findings = in_halves, findings
        self._session = _Session(model, in_halves, findings)
        self._in_a_row, self._paused, self._pause = 0, 0, _FIRST_PAUSE

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._paused:
            self._paused -= 1
            raise UnsuitedError
        session = self._session
        if not session.holds():
            session = self._start_again()
        elif session.bypass and (result := session.bypass.run(args, kwargs)) is not DECLINED:
            self._in_a_row = 0
            return result
        frames, traces, latest.call = session.frames, self._findings.traces, None
        try:
            result = session.call(self._model, self._replaced, args, kwargs)
        except Exception:
            if session.frames != frames:  # what was traced of a bad call is no use for good ones
                self._findings.causes.clear()
                self._start_again()
                self._count_trace()
            raise
        session.bypass = self._learn(session, args, kwargs, result)
        if session.frames == frames:
            self._in_a_row = 0
        else:
            session.accept_new_attributes()
            self._count_trace()
        if self._findings.traces != traces and session.keeps_old_parameters():
            self._start_again()
        if self._paused:
            self._findings.add_cause(Cause("Python whose state differs in every call"))
        self._findings.check()
        return result

    def _start_again(self) -> _Session:
        self._session = _Session(self._model, self._in_halves, self._findings)
        return self._session

    def _learn(self, session: _Session, args: Any, kwargs: Any, result: Any) -> Bypass | None:
        last, latest.call = latest.call, None
        if last is None:
            return None
        bypass, call = last
        own = {"model": self._model, "replaced": self._replaced, "args": args, "kwargs": kwargs}
        return bypass if bypass.learn({"L": own, "G": session.variables}, call, result) else None

    def _count_trace(self) -> None:
        self._in_a_row += 1
        if self._in_a_row >= _MOST_IN_A_ROW:
            self._paused, self._pause = self._pause, 2 * self._pause
