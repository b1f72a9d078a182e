"""TorchDynamo, set up to trace one function for a back end of ours, without leaving a mark.

This is the part of `internals` that loads torch's compiler, so it is imported only when needed.
Its settings hold only while it traces, so they do not reach the user's own `torch.compile`.
"""

import builtins
import contextlib
import inspect
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from traceback import FrameSummary
from types import FunctionType
from typing import Any, NamedTuple, Protocol
from unittest import mock

import torch
from torch import _dynamo, _guards, fx
from torch._dynamo import exc, utils
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables import ConstantVariable, NumpyNdarrayVariable
from torch._dynamo.variables.dicts import ConstDictVariable
from torch._dynamo.variables.misc import RandomVariable
from torch._subclasses import fake_tensor

from rowmill.ops import internals

_WANTED_SETTINGS = {
    "allow_rnn": True,
    # Numbers that change, such as a count of steps, become inputs in place of constants.
    "allow_unspec_int_on_nn_module": True,
    "specialize_float": False,
    "specialize_int": False,
    "automatic_dynamic_shapes": True,
    "assume_static_by_default": True,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    # By default the compiler trades some of Python's meaning for speed.
    "use_numpy_random_stream": True,
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "replay_side_effects": True,
    # The caller rations the traces.
    "recompile_limit": 128,
    "accumulated_recompile_limit": 1 << 20,
    "error_on_recompile": False,
    "log_compilation_metrics": False,
    "run_gc_after_compile": False,
}
_SETTINGS = {name: own for name, own in _WANTED_SETTINGS.items() if hasattr(_dynamo.config, name)}
# With this, our traces of a function do not count towards the limits of anybody else's.
_ISOLATION = {"isolate_recompiles": True}
if not _ISOLATION.keys() <= inspect.signature(_dynamo.eval_frame._optimize).parameters.keys():
    _ISOLATION = {}
_SMALL_CONSTANT = 256  # numbers in an array whose values the compiler is to keep track of
_numbering = itertools.count()

keep_in_graphs = _dynamo.allow_in_graph


class GraphBreak(NamedTuple):
    """Python that TorchDynamo cannot follow, and that therefore runs between two graphs."""

    reason: str
    stack: Sequence[FrameSummary]


class Listener(Protocol):
    def tracing(self) -> contextlib.AbstractContextManager[None]:
        """Return what to enter around the tracing of each frame."""

    def note_break(self, found: GraphBreak) -> None: ...

    def note_class(self, kind: type) -> None:
        """Take note of a class that the traced Python has looked at, or at an instance of."""


def _preceded(kind: type, name: str, first: Callable[..., Any]) -> Any:
    """Return a patch that calls `first` before a method, or in its place if it has an answer."""
    method = getattr(kind, name)

    def both(*args: Any, **kwargs: Any) -> Any:
        answer = first(*args, **kwargs)
        return method(*args, **kwargs) if answer is None else answer

    return mock.patch.object(kind, name, both)


def _guard_missing_key(mapping: Any, _: Any, key: Any) -> None:
    """The compiler takes a key whose `KeyError` was caught to be missing for good."""
    if key not in mapping:
        mapping.install_dict_keys_match_guard()


def _constant_item(array: Any, tracer: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Read a number of a constant NumPy array, such as a slice's bound, without a graph break."""
    known = getattr(example_of(array.as_proxy().node), "constant", None)
    if name != "item" or args or known is None:
        return None
    with internals.ignoring_dispatch_modes():
        return ConstantVariable.create(known.item())


@contextlib.contextmanager
def _our_settings(listener: Listener) -> Iterator[None]:
    def note_guard(_: Any, kind: str, guarded_class: Any, code: Any, guarded: Any) -> None:
        for reference in filter(None, (guarded_class, guarded)):
            if isinstance(reference(), type):
                listener.note_class(reference())

    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.ERROR))  # its advice is meant for `torch.compile`
    try:
        with (
            _dynamo.config.patch(_SETTINGS),
            # The compiler would build the present state of a `random.Random` into the trace.
            mock.patch.object(RandomVariable, "is_supported_random_obj", return_value=False),
            _preceded(NumpyNdarrayVariable, "call_method", _constant_item),
            mock.patch.object(fake_tensor, "CONSTANT_NUMEL_LIMIT", _SMALL_CONSTANT, create=True),
            _preceded(
                ConstDictVariable, "getitem_const_raise_exception_if_absent", _guard_missing_key
            ),
            _preceded(_guards.Guard, "set_export_info", note_guard),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        logging.disable(disabled)


class _Converter:
    """Takes the place of the compiler's own converter of frames. What fails is run as written."""

    def __init__(self, original: Any, listener: Listener) -> None:
        self._convert, self._listener = original._inner_convert, listener
        self._torchdynamo_orig_backend = original._torchdynamo_orig_backend

    def _clone_with_backend(self, backend: Any) -> "_Converter":
        """Decline to have graphs cut at the buckets of `DistributedDataParallel`."""
        return self

    def __call__(self, frame: Any, *others: Any, skip: int = 0) -> Any:
        known = len(utils.graph_break_reasons)
        try:
            with _our_settings(self._listener), self._listener.tracing():
                return self._convert(frame, *others, skip=skip + 1)
        except Exception as error:
            code = frame.f_code
            start = [FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)]
            stack = getattr(error, "real_stack", None) or start
            self._listener.note_break(GraphBreak(str(error) or type(error).__name__, stack))
            # An error that the model itself raises says nothing about its later calls.
            is_lasting = not isinstance(error, exc.TorchRuntimeError) and "xception" not in str(
                error
            )
            return ConvertFrameReturn(apply_to_code=is_lasting)
        finally:
            for found in utils.graph_break_reasons[known:]:
                self._listener.note_break(GraphBreak(found.reason, found.user_stack))
            del utils.graph_break_reasons[known:]


def traced(
    function: Callable[..., Any],
    backend: Callable[[fx.GraphModule, list[Any]], Callable[..., Any]],
    listener: Listener,
) -> Callable[..., Any]:
    """Return a function that runs its tensor operations through `backend`, and its Python guarded.

    The compiler keeps `backend` and its results for good, so they should hold nothing large.
    """
    # The compiler keeps its traces, and what it learns of sizes, with the code and by its name.
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_numbering)}")
    context: Any = _dynamo.optimize(backend, **_ISOLATION)
    catcher = context.callback
    catcher._torchdynamo_orig_backend = _Converter(catcher._torchdynamo_orig_backend, listener)
    return context(
        FunctionType(code, {"__name__": function.__module__, "__builtins__": vars(builtins)})
    )


def example_of(node: fx.Node) -> Any:
    """Return a node's value, with fake tensors and symbolic numbers, or None if it has none."""
    return node.meta.get("example_value")


def symbol_of(number: Any) -> Any:
    """Return a symbolic number's expression, or the number itself if it turned out to be fixed."""
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return number
    expression = number.node.expr
    if not expression.is_number:
        return expression
    return int(expression) if isinstance(number, torch.SymInt) else float(expression)


def source_of(placeholder: fx.Node) -> str:
    """Return the Python expression by which a graph's input is found, such as `L['self'].mask`."""
    name = getattr(getattr(placeholder.meta.get("grapharg"), "source", None), "name", "")
    return name() if callable(name) else name


def is_bookkeeping(node: fx.Node) -> bool:
    """Return whether a node has nothing to do with the graph's results."""
    return node.target is torch._C._log_api_usage_once


def sets_gradient_mode(node: fx.Node) -> bool:
    return node.target is torch._C._set_grad_enabled
