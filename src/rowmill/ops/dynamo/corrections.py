"""The settings and patches under which TorchDynamo keeps to Python's meaning.

They hold only while it traces a frame for us, so they do not reach the user's `torch.compile`.
"""

import collections
import contextlib
import dataclasses
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

from torch._dynamo import config, exc, pgo
from torch._dynamo.variables import ConstantVariable, NumpyNdarrayVariable, builder
from torch._dynamo.variables.dicts import ConstDictVariable
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.misc import RandomVariable
from torch._subclasses import fake_tensor

from rowmill.ops import internals
from rowmill.ops.dynamo.graphs import example_of, is_held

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
    "rewrite_assert_with_torch_assert": False,
    # The caller rations the traces.
    "recompile_limit": 128,
    "accumulated_recompile_limit": 1 << 20,
    "error_on_recompile": False,
    "log_compilation_metrics": False,
    "run_gc_after_compile": False,
}
_SETTINGS = {name: own for name, own in _WANTED_SETTINGS.items() if hasattr(config, name)}
_SMALL_CONSTANT = 256  # numbers in an array whose values the compiler is to keep track of
_note_sizes = builder.record_automatic_dynamic


def preceded(kind: type, name: str, first: Callable[..., Any]) -> Any:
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


def _with_any_batch(tracer: Any, name: str, tensor: Any) -> Any:
    """Take the first dimension as variable from the start, which saves a second trace."""
    seen = _note_sizes(tracer, name, tensor)
    if is_held(name) or not (isinstance(seen.size, tuple) and seen.size):
        return seen
    return dataclasses.replace(seen, size=(pgo.auto_dynamic, *seen.size[1:]))


def _break_graph(reason: str) -> NoReturn:
    exc.unimplemented(gb_type=reason, context="", explanation=reason, hints=[])


def _keep_cache(function: Any, *_: Any) -> None:
    """The compiler would call a memoised function anew, and might get another answer."""
    home = getattr(function.wrapper_obj, "__module__", None) or ""
    if hasattr(function.wrapper_obj, "cache_info") and home.partition(".")[0] != "torch":
        _break_graph("a function with a cache")


def _keep_bound(_: Any, sequence: Any) -> None:
    """The compiler would forget the limit of a deque's length."""
    if isinstance(sequence, collections.deque) and sequence.maxlen is not None:
        _break_graph("a deque with a maxlen")


@contextlib.contextmanager
def corrected() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.ERROR))  # its advice is meant for `torch.compile`
    try:
        with (
            config.patch(_SETTINGS),
            # The compiler would build the present state of a `random.Random` into the trace.
            mock.patch.object(RandomVariable, "is_supported_random_obj", return_value=False),
            mock.patch.object(fake_tensor, "CONSTANT_NUMEL_LIMIT", _SMALL_CONSTANT, create=True),
            preceded(NumpyNdarrayVariable, "call_method", _constant_item),
            preceded(
                ConstDictVariable, "getitem_const_raise_exception_if_absent", _guard_missing_key
            ),
            preceded(WrapperUserFunctionVariable, "call_function", _keep_cache),
            preceded(builder.VariableBuilder, "wrap_listlike", _keep_bound),
            mock.patch.object(builder, "record_automatic_dynamic", _with_any_batch),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        logging.disable(disabled)
