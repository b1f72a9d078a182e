"""The private names of torch's that rowmill relies on. Check this file after upgrading torch.

Any release of torch may drop one. So each is looked up when the engine is first used, with a
fallback that is slower and gives the same results. A name that can have no fallback raises an error
when it is called, so that only the feature that needs it is lost. The names that load torch's
compiler are in the package `dynamo`.
"""

import contextlib
import datetime
import functools
import operator
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel

Function = TypeVar("Function", bound=Callable[..., object])
Switch = Callable[[], AbstractContextManager[object]]


def _find(name: str, fallback: object = ...) -> Any:
    """Return the object that is named as "module:attribute", or else the fallback."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            f"this feature needs {name.replace(':', '.')}, which torch {torch.__version__} lacks; "
            "upgrade rowmill, or install an earlier torch"
        )

    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return refuse if fallback is ... else fallback


def _has(*names: str) -> bool:
    return all(_find(name, None) is not None for name in names)


# Context managers.


class _ExitsWhenDropped(functools.partial[object]):
    """This wraps the `__exit__` of a native context manager, and also calls it on being freed.

    From Python 3.14 on, Ctrl-C can come between `__enter__` and the block, and `__exit__` is then
    skipped. No method here is written in Python, where Ctrl-C could come again.
    """

    __enter__ = property(operator.attrgetter("func.__self__.__enter__"))
    __exit__ = __del__ = functools.partial.__call__


def _interruptible(switch: Switch) -> Callable[[], Any]:
    """Make up for the destructor that torch's other native context managers have."""
    if sys.version_info < (3, 14):
        return switch

    def make() -> object:
        if torch.compiler.is_dynamo_compiling():  # It can follow only torch's own.
            return switch()
        return _ExitsWhenDropped(switch().__exit__)

    return make


_no_functions = _find("torch._C:DisableTorchFunction", None)
_no_subclasses = _find("torch._C:DisableTorchFunctionSubclass", _no_functions)
ignoring_subclasses = _interruptible(_no_subclasses)
ignoring_torch_functions = _interruptible(_no_functions or _no_subclasses)
ignoring_dispatch_modes = _find(
    "torch.utils._python_dispatch:_disable_current_modes", contextlib.nullcontext
)
below_autograd = _find("torch._C:_AutoDispatchBelowAutograd", torch.no_grad)
# Ctrl-C can come inside `torch.inference_mode`, which would then restore stale dispatch keys later.
inference_mode = _find("torch._C:_InferenceMode", torch.inference_mode)


# Tensors and their memory.


def _call_plainly(
    cls: type,
    func: Callable[..., object],
    types: object,
    args: Iterable[object] = (),
    kwargs: Mapping[str, object] | None = None,
) -> object:
    with ignoring_subclasses():
        return func(*args, **kwargs or {})


FakeTensor = _find("torch._subclasses:FakeTensor", type("FakeTensor", (), {}))
tree_leaves = _find("torch.utils._pytree:tree_leaves")
tree_map_only = _find("torch.utils._pytree:tree_map_only")
increment_versions = _find("torch._C:_increment_version", torch.autograd.graph.increment_version)
make_subclass = _find("torch:Tensor._make_subclass", lambda kind, t: t.detach().as_subclass(kind))
make_wrapper_subclass = _find("torch:Tensor._make_wrapper_subclass")
CAN_WRAP = _has("torch:Tensor._make_wrapper_subclass")  # If not, a sparse gradient is a COO tensor.
no_torch_function = _find("torch._C:_disabled_torch_function_impl", classmethod(_call_plainly))
set_data = _find("torch:Tensor.data.__set__")  # for a subclass that has its own `data`
unscale_gradients = _find("torch:_amp_foreach_non_finite_check_and_unscale_")  # `GradScaler`'s
zero_all = _find("torch:_foreach_zero_", lambda tensors: list(map(Tensor.zero_, tensors)))
copy_all = _find("torch:_foreach_copy_")
has_kernel = _find("torch._C:_dispatch_has_kernel_for_dispatch_key", lambda name, key: False)
swap_contents = _find("torch._C:_swap_tensor_impl")  # of two tensors, which keep their identities
any_requires_grad = _find("torch._C:_any_requires_grad", lambda t: any(x.requires_grad for x in t))
# This gives two storages each other's memory. Torch has it from 2.13 on.
swap_memory = _find("torch:UntypedStorage._swap_data_ptr_", None)
slice_storage = _find("torch._C:StorageBase.__getitem__")
_use_count = _find("torch._C:_storage_Use_Count", lambda storage: sys.maxsize)


def private_operator(name: str) -> object:
    """Return an operator of ATen's for a subclass to handle, or None if torch lacks it."""
    return _find(f"torch:ops.aten.{name}.default", None)


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def storage_users(storage: torch.UntypedStorage) -> int:
    """Return how many tensors, and slices of the storage, use it."""
    return _use_count(storage._cdata) - 1  # less the Python object itself


def version(tensor: Tensor) -> int:
    """Return a number that rises with each write that autograd knows of."""
    return tensor._version


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


# Dispatch keys.

_parse_key = _find("torch._C:_dispatch_key_parse", lambda name: None)
_key_set = _find("torch._C:DispatchKeySet", None)
_exclude_keys = _find("torch._C:_ExcludeDispatchKeyGuard", None)
_keys_of = _find("torch._C:_dispatch_keys", None)
_no_dispatch = _find("torch._C:_DisableTorchDispatch", None)
operator_names = _find("torch._C:_dispatch_get_all_op_names")  # such as "aten::add.Tensor"
operator_named = _find("torch._library.utils:lookup_op")

# This is a dispatch key that torch leaves unused, and that comes before autograd's.
SPARE_KEY = "TESTING_ONLY_GenericWrapper"
_spare_key = _parse_key(SPARE_KEY)
# If not, nothing can guard a weight, and exact decay writes every row at every step.
HAS_SPARE_KEY = (
    CAN_WRAP
    and None not in (_spare_key, _key_set, _exclude_keys, _keys_of, _no_dispatch)
    and _has("torch._C:_dispatch_get_all_op_names", "torch._library.utils:lookup_op")
)


def _ignoring_keys(*names: str) -> Switch:
    if not HAS_SPARE_KEY:
        return contextlib.nullcontext
    sets = [_key_set(key) for key in map(_parse_key, names) if key is not None]
    return functools.partial(_exclude_keys, functools.reduce(operator.or_, sets))


ignoring_spare_key = _ignoring_keys(SPARE_KEY)
# Within this, `torch.func` and `jit.trace` see nothing either.
ignoring_transforms = _ignoring_keys(
    SPARE_KEY, "Tracer", "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"
)


class _KeyCarrier(Tensor):
    """Only a wrapper subclass can be made with a key of our choice."""

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, *_: object, **__: object) -> object:
        return NotImplemented


def has_spare_key(tensor: Tensor) -> bool:
    return HAS_SPARE_KEY and _keys_of(tensor).has(_spare_key)


def with_spare_key(tensor: Tensor) -> Tensor:
    """Return a plain alias of a tensor that carries the spare key."""
    dtype, device = tensor.dtype, tensor.device
    carrier = make_wrapper_subclass(
        _KeyCarrier, (0,), dtype=dtype, device=device, _extra_dispatch_keys=_key_set(_spare_key)
    )
    result = torch.empty(0, dtype=dtype, device=device)
    with _no_dispatch(), ignoring_spare_key():
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        set_data(result, carrier.set_(tensor.untyped_storage(), *place))
    return result


# Modes of running. A mode that cannot be detected counts as on, which leads to plain torch.

dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", lambda: 1)
in_function_mode = _find("torch._C:_is_torch_function_mode_enabled", lambda: True)
is_tracing = _find("torch._C:_is_tracing", _find("torch.jit:is_tracing", lambda: False))
_innermost_transform = _find("torch._C:_functorch.peek_interpreter_stack")
_has_transforms = _find(
    "torch._C:_are_functorch_transforms_active", lambda: _innermost_transform() is not None
)
_forward_level = functools.partial(vars(forward_ad).get, "_current_level", -1)
# These are what `is_transformed` asks, as functions that native checks can call.
TRANSFORM_QUESTIONS = _has_transforms, is_tracing, _forward_level
_has_forward_gradients = _find("torch._C:_is_fwd_grad_enabled", lambda: True)


def is_transformed() -> bool:
    """Return whether `torch.func`, forward-mode AD or `jit.trace` needs ordinary operations."""
    return _has_transforms() or is_tracing() or getattr(forward_ad, "_current_level", -1) >= 0


def is_inside_autograd_function() -> bool:
    """An autograd function's forward runs without forward-mode gradients, unlike `no_grad`."""
    return not (_has_forward_gradients() or torch.is_inference_mode_enabled())


# The compiler.

outside_graphs = _find("torch:_disable_dynamo", torch.compiler.disable)  # It loads when called.
_compile_context = _find("torch._guards:CompileContext.try_get", torch.compiler.is_compiling)


def never_compiled(function: Function) -> Function:
    """Keep `torch.compile` out of a function that torch calls back, and out of all that it calls.

    Unlike `torch.compiler.disable`, this costs a call nothing and does not load the compiler.
    """
    frames = _find("torch._C:_dynamo.eval_frame", None)
    try:
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return outside_graphs(function)
    return function


def constant_in_graphs(function: Function) -> Function:
    """Do as `torch.compiler.assume_constant_result` does, without loading the compiler.

    The compiler then calls the function for real, rather than tracing it.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_in_graphs
def is_exporting() -> bool:
    """The compiler of torch 2.10 and 2.11 takes `torch.compiler.is_exporting` itself as True."""
    return torch.compiler.is_exporting()


def is_compiler_at_work() -> bool:
    """Return whether `torch.compile` is at work in this thread, for code that it does not trace."""
    return bool(_compile_context())


@constant_in_graphs
def compiles_one_graph() -> bool:
    tracer = _find("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx", object)()
    return getattr(tracer, "one_graph", False)


# Autograd's engine.

Context = Any  # an autograd function's `ctx`, which takes attributes of every name
keeps_graph = _find("torch._C:_autograd._get_current_graph_task_keep_graph", lambda: True)
# Whether the running pass is a plain `backward()`, which adds to the gradient of every leaf.
accumulates_everywhere = _find("torch.autograd:_is_checkpoint_valid", lambda: False)
# This takes a function, which is called when the running backward pass has ended.
after_backward = _find("torch.autograd:Variable._execution_engine.queue_callback")
_current_node = _find("torch._C:_current_autograd_node")
# This gives the number of the backward pass that this thread is in, or -1.
backward_pass = _find(
    "torch._C:_current_graph_task_id", lambda: -1 if _current_node() is None else 0
)
_next_node_number = _find("torch._C:_autograd._get_sequence_nr", None)
_saved_tensor_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks", None)


def place_in_graph() -> tuple[int, object]:
    """Return the number that the next node will get, and the innermost hooks for saved tensors.

    Each checkpointed block has hooks of its own.
    """
    if _next_node_number is None or _saved_tensor_hooks is None:
        return 0, None
    return _next_node_number(), _saved_tensor_hooks(True)


def running_node() -> tuple[int, bool]:
    """Return the number of the backward pass's node, and whether it is written in Python."""
    if _next_node_number is None or _saved_tensor_hooks is None:
        raise RuntimeError(f"raw keys cannot be recomputed under torch {torch.__version__}")
    if (node := _current_node()) is None:
        return _next_node_number(), False
    return node._sequence_nr(), isinstance(node, torch.autograd.function.FunctionCtx)


_probing = threading.Lock()
_probe_hooks = 0  # how many `has_gradient_hooks` has registered


def hooks_ever_registered() -> int:
    """Return how many hooks of any kind the program has registered in this process."""
    with _probing:
        return torch.utils.hooks.RemovableHandle.next_id - _probe_hooks


def has_gradient_hooks(leaf: Tensor) -> bool:
    """Return whether a hook on a leaf, or on its accumulating node, would see its gradient."""
    global _probe_hooks
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(leaf).node
    # A node shows its hooks only through the handle of another.
    with _probing, node.register_prehook(id) as before, node.register_hook(id) as after:
        _probe_hooks += 2
        on_node = any(len(handle.hooks_dict_ref() or ()) > 1 for handle in (before, after))
    on_leaf = ("_backward_hooks", "_post_accumulate_grad_hooks")
    return on_node or any(getattr(leaf, hooks, True) for hooks in on_leaf)


def direct_apply(function: Any) -> Callable[..., Any]:
    """Return an autograd function's `apply` without the wrappers, whose only job is torch.func."""
    if not hasattr(function, "_backward_cls"):
        return function.apply
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


# The processor.

has_bfloat16_products = _find("torch.cpu:_is_avx512_bf16_supported", lambda: False)

# Optimizers and DistributedDataParallel.

_pre_hooks = _find("torch.optim.optimizer:_global_optimizer_pre_hooks", {"unknown": None})
_post_hooks = _find("torch.optim.optimizer:_global_optimizer_post_hooks", True)
_is_profiling = _find("torch.autograd:_profiler_enabled", lambda: True)
find_tensors = _find("torch.nn.parallel.distributed:_find_tensors")  # in a model's output


def is_observed(optimizer: torch.optim.Optimizer, ignored_hook: object) -> bool:
    """Return whether the profiler or any hook, but that global one, wants to see a step."""
    return bool(
        getattr(optimizer, "_optimizer_step_pre_hooks", True)
        or getattr(optimizer, "_optimizer_step_post_hooks", True)
        or (_pre_hooks and any(hook is not ignored_hook for hook in list(_pre_hooks.values())))
        or _post_hooks
        or _is_profiling()
    )


def default_group_timeout() -> datetime.timedelta | None:
    world: Any = torch.distributed.group.WORLD
    try:
        return world._get_backend(torch.device("cpu")).options._timeout
    except AttributeError:
        return None


def running_ddp() -> DistributedDataParallel | None:
    """Return the DistributedDataParallel whose forward is running."""
    return getattr(DistributedDataParallel, "_active_ddp_module", None)
