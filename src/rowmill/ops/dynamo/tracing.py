"""Tracing a function with TorchDynamo, and learning what each trace relies on."""

import builtins
import contextlib
import inspect
import itertools
from collections.abc import Callable, Sequence
from traceback import FrameSummary
from types import FunctionType
from typing import Any, NamedTuple, Protocol

from torch import _dynamo, _guards, fx
from torch._dynamo import exc, utils
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables import TensorVariable

from rowmill.ops.dynamo.corrections import corrected, preceded

# With this, our traces of a function do not count towards the limits of anybody else's.
_ISOLATION = {"isolate_recompiles": True}
if not _ISOLATION.keys() <= inspect.signature(_dynamo.eval_frame._optimize).parameters.keys():
    _ISOLATION = {}
_MARK = "_is_traced_for_rowmill"  # among the globals of the outermost function
_numbering = itertools.count()

keep_in_graphs = _dynamo.allow_in_graph


class GraphBreak(NamedTuple):
    """Python that TorchDynamo cannot follow, and that therefore runs between two graphs."""

    reason: str
    stack: Sequence[FrameSummary]


class Assumption(NamedTuple):
    """One of TorchDynamo's guards: its kind, the expression that it checks, and a key, if any."""

    kind: str
    way: str
    key: Any


class Listener(Protocol):
    def around_frame(self) -> contextlib.AbstractContextManager[None]:
        """Return what to enter around the tracing of each frame."""

    def note_break(self, found: GraphBreak) -> None: ...

    def note_error(self) -> None:
        """Take note that the traced Python has raised an exception, which it may have caught."""

    def note_assumptions(self, assumptions: list[Assumption]) -> None:
        """Take note of all guards of the frame that the last graph belongs to."""

    def note_object(self, found: object, way: str) -> None:
        """Take note of an object or class that the traced Python has looked at, and where it is."""


class _Converter:
    """Takes the place of the compiler's own converter of frames. What fails is run as written."""

    def __init__(self, original: Any, listener: Listener) -> None:
        self._convert, self._listener = original._inner_convert, listener
        self._torchdynamo_orig_backend = original._torchdynamo_orig_backend

    def _clone_with_backend(self, backend: Any) -> "_Converter":
        """Decline to have graphs cut at the buckets of `DistributedDataParallel`."""
        return self

    def _note_guard(self, guard: Any, kind: str, of_class: Any, code: Any, of_object: Any) -> None:
        """`of_class` and `of_object` are weak references, if there can be any."""
        for reference in (of_class, of_object):
            if reference is not None:
                self._listener.note_object(reference(), guard.name)

    def __call__(self, frame: Any, *others: Any, skip: int = 0) -> Any:
        known = len(utils.graph_break_reasons)
        try:
            noting = preceded(_guards.Guard, "set_export_info", self._note_guard)
            catching = preceded(
                InstructionTranslatorBase,
                "exception_handler",
                lambda *_: self._listener.note_error(),
            )
            with corrected(), noting, catching, self._listener.around_frame():
                return self._convert(frame, *others, skip=skip + 1)
        except Exception as error:
            code = frame.f_code
            start = [FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)]
            stack = getattr(error, "real_stack", None) or start
            self._listener.note_break(GraphBreak(str(error) or type(error).__name__, stack))
            # An error that the model itself raises says nothing about its later calls.
            is_models = (
                isinstance(error, exc.TorchRuntimeError) or "exception" in str(error).lower()
            )
            return ConvertFrameReturn(apply_to_code=not is_models)
        finally:
            for found in utils.graph_break_reasons[known:]:
                self._listener.note_break(GraphBreak(found.reason, found.user_stack))
            del utils.graph_break_reasons[known:]


def traced(
    function: Callable[..., Any],
    backend: Callable[[fx.GraphModule, list[Any]], Callable[..., Any]],
    listener: Listener,
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return a function that runs its tensor operations through `backend`, and its Python guarded.

    The globals that the guards speak of come with it. The compiler keeps `backend` and its results
    for good, so they should hold nothing large.
    """
    # The compiler keeps its traces, and what it learns of sizes, with the code and by its name.
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_numbering)}")
    context: Any = _dynamo.optimize(
        backend,
        guard_export_fn=lambda guards: listener.note_assumptions(list(map(_assumption, guards))),
        **_ISOLATION,
    )
    catcher = context.callback
    catcher._torchdynamo_orig_backend = _Converter(catcher._torchdynamo_orig_backend, listener)
    variables = {"__name__": function.__module__, "__builtins__": vars(builtins), _MARK: True}
    return context(FunctionType(code, variables)), variables


def is_whole_call() -> bool:
    """For a back end: return whether the graph has all tensor operations of the traced function."""
    tracer = InstructionTranslator.current_tx()
    return _MARK in tracer.f_globals and not (
        tracer.output.compile_subgraph_reason.graph_break or "resume" in tracer.f_code.co_name
    )


def _changes_anything(effects: Any) -> bool:
    """The compiler counts a new tensor as changed, even if nothing has been done to it."""
    changed = filter(effects.is_modified, effects.id_to_variable.values())
    return bool(effects.tensor_hooks or effects.save_for_backward) or any(
        type(own) is not TensorVariable or own.source or own in effects.store_attr_mutations
        for own in changed
    )


def is_pure_call() -> bool:
    """For a back end: return whether the traced function does nothing but call this graph."""
    output = InstructionTranslator.current_tx().output
    return is_whole_call() and not (output.random_calls or _changes_anything(output.side_effects))


def _assumption(guard: Any) -> Assumption:
    keywords = getattr(guard.create_fn, "keywords", {})
    return Assumption(guard.create_fn_name(), guard.name, keywords.get("key", keywords.get("attr")))
