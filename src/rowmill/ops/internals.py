"""The private names of torch's that rowmill relies on, so that a new torch is checked here."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.nn.parallel.distributed import DistributedDataParallel, _find_tensors
from torch.optim import optimizer as _optimizers
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FakeTensor", "tree_leaves", "tree_map_only"]

Function = TypeVar("Function", bound=Callable[..., Any])
_C: Any = torch._C

# Tensors and their memory.

increment_versions = _C._increment_version
make_subclass = Tensor._make_subclass
make_wrapper_subclass: Any = Tensor._make_wrapper_subclass
no_torch_function = _C._disabled_torch_function_impl
set_data = _C.TensorBase.data.__set__  # for a subclass that has its own `data`
unscale_gradients = torch._amp_foreach_non_finite_check_and_unscale_  # as `GradScaler` does
zero_all = torch._foreach_zero_
copy_all = torch._foreach_copy_
has_kernel = _C._dispatch_has_kernel_for_dispatch_key
swap_contents = _C._swap_tensor_impl  # of two tensor objects, which keep their identities
any_requires_grad = _C._any_requires_grad
# Context managers.
ignoring_subclasses = _C.DisableTorchFunctionSubclass
ignoring_torch_functions = _C.DisableTorchFunction
ignoring_dispatch_modes = _disable_current_modes
below_autograd = _C._AutoDispatchBelowAutograd
# Ctrl-C can come inside `torch.inference_mode`, which would then restore stale dispatch keys later.
inference_mode = _C._InferenceMode

# Gives two storages each other's memory. Older versions of torch lack it.
swap_memory: Any = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)
slice_storage = _C.StorageBase.__getitem__

# A dispatch key that torch leaves unused, and that comes before autograd's.
SPARE_KEY = "TESTING_ONLY_GenericWrapper"
_spare_key = _C._dispatch_key_parse(SPARE_KEY)
_spare_keys = _C.DispatchKeySet(_spare_key)
ignoring_spare_key = functools.partial(_C._ExcludeDispatchKeyGuard, _spare_keys)


# Within this, `torch.func` and `jit.trace` see nothing, and the spare key has no effect.
_TRANSFORMS = ("Tracer", "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode")
_transform_keys = (_C.DispatchKeySet(_C._dispatch_key_parse(name)) for name in _TRANSFORMS)
ignoring_transforms = functools.partial(
    _C._ExcludeDispatchKeyGuard, functools.reduce(operator.or_, _transform_keys, _spare_keys)
)


operator_names = _C._dispatch_get_all_op_names  # such as "aten::add.Tensor"
operator_named = torch._library.utils.lookup_op


class _KeyCarrier(Tensor):
    """Only a wrapper subclass can be made with a key of our choice."""

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


def has_spare_key(tensor: Tensor) -> bool:
    return _C._dispatch_keys(tensor).has(_spare_key)


def with_spare_key(tensor: Tensor) -> Tensor:
    """A plain alias of a tensor that carries the spare key."""
    form: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
    carrier = make_wrapper_subclass(_KeyCarrier, (0,), _extra_dispatch_keys=_spare_keys, **form)
    result = torch.empty(0, **form)
    with _C._DisableTorchDispatch(), ignoring_spare_key():
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        set_data(result, carrier.set_(tensor.untyped_storage(), *place))
    return result


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors, and slices of the storage, use it."""
    return _C._storage_Use_Count(storage._cdata) - 1  # less the Python object itself


def version(tensor: Tensor) -> int:
    """A number that rises with each write that autograd knows of."""
    return tensor._version


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


# Modes of running.

dispatch_modes = _C._len_torch_dispatch_stack
in_function_mode = _C._is_torch_function_mode_enabled
is_tracing = _C._is_tracing  # under `jit.trace`
_has_transforms = _C._are_functorch_transforms_active


def is_transformed() -> bool:
    """Whether `torch.func`, forward-mode AD or `jit.trace` needs ordinary torch operations."""
    return _has_transforms() or is_tracing() or forward_ad._current_level >= 0


# What that asks, as functions that run no Python.
_forward_level = functools.partial(vars(forward_ad).get, "_current_level")
TRANSFORM_QUESTIONS = _has_transforms, is_tracing, _forward_level


def is_inside_autograd_function() -> bool:
    """An autograd function's forward runs without forward-mode gradients, unlike `no_grad`."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


# The compiler.


def never_compiled(function: Function) -> Function:
    """Keep `torch.compile` out of a function that torch calls back, and out of all that it calls.

    Unlike `torch.compiler.disable`, this costs a call nothing and does not load the compiler.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


outside_graphs = torch._disable_dynamo  # a decorator, which loads the compiler at the first call


def is_exporting() -> bool:
    """As `torch.compiler.is_exporting`, which the compiler of torch 2.10 and 2.11 takes as True."""
    return torch.compiler.is_exporting()


# This is `torch.compiler.assume_constant_result`, without loading the compiler: it then calls the
# function for real, rather than tracing it.
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_compiler_at_work() -> bool:
    """Whether `torch.compile` is at work in this thread, for code that it does not trace."""
    return torch._guards.CompileContext.try_get() is not None


def compiles_one_graph() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().one_graph


compiles_one_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]

# Autograd's engine.

Context = Any  # an autograd function's `ctx`, which takes attributes of every name
keeps_graph = _C._autograd._get_current_graph_task_keep_graph
next_node_number = (
    _C._autograd._get_sequence_nr
)  # nodes are numbered as the forward pass makes them


# Whether the running pass is a plain `backward()`, which adds to the gradient of every leaf.
accumulates_everywhere = torch.autograd._is_checkpoint_valid


def hooks_ever_registered() -> int:
    """Return how many hooks of any kind Python code has registered in this process."""
    return torch.utils.hooks.RemovableHandle.next_id


def has_gradient_hooks(leaf: Tensor) -> bool:
    """Return whether a hook on a leaf, or on its accumulating node, would see its gradient."""
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(leaf).node
    # A node shows its hooks only through the handle of another.
    with node.register_prehook(id) as before, node.register_hook(id) as after:
        on_node = any(len(handle.hooks_dict_ref() or ()) > 1 for handle in (before, after))
    return on_node or bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward pass has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_pass() -> int:
    """The number of the backward pass that this thread is in, or -1."""
    return _C._current_graph_task_id()


def running_node() -> tuple[int, bool]:
    """The number of the node that a backward pass is in, and whether it is written in Python."""
    node = _C._current_autograd_node()
    if node is None:
        return next_node_number(), False
    return node._sequence_nr(), isinstance(node, _C._FunctionBase)


def saved_tensor_hooks() -> object:
    """The innermost hooks for saved tensors, or None. Each checkpointed block has its own."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


def direct_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply` without the Python wrappers, whose only job is torch.func."""
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


# Optimizers and DistributedDataParallel.

_pre_hooks, _post_hooks = (
    _optimizers._global_optimizer_pre_hooks,
    _optimizers._global_optimizer_post_hooks,
)


_is_profiling = torch.autograd._profiler_enabled


def is_observed(optimizer: torch.optim.Optimizer, ignored_hook: object) -> bool:
    """Whether the profiler or any hook, but that global one, wants to see this optimizer's step."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or (_pre_hooks and any(hook is not ignored_hook for hook in list(_pre_hooks.values())))
        or _post_hooks
        or _is_profiling()
    )


find_tensors = _find_tensors  # in a model's output, as DistributedDataParallel does


def default_group_timeout() -> Any:
    world: Any = torch.distributed.group.WORLD
    return world._get_backend(torch.device("cpu")).options._timeout


def running_ddp() -> Any:
    """The DistributedDataParallel whose forward is running, or None."""
    return DistributedDataParallel._active_ddp_module
