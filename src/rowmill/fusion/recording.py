"""Recording the torch calls of one run of a function.

The calls really run, so torch itself checks shapes and promotes types. They run on copies of the
arguments and parameters, and lookups are imitated, so nothing of the caller's changes.
"""

import functools
import operator
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from rowmill.fusion import imitation, numbers, trees
from rowmill.fusion.calls import RecordedCall, Traced, may_overlap, memory_of
from rowmill.fusion.refusal import Cause, UnrecordableError, place_of
from rowmill.nn import batches
from rowmill.nn.access import TableModule
from rowmill.nn.tables import Tables
from rowmill.ops import internals

_ROWMILL_FOLDER = os.path.dirname(os.path.dirname(__file__))
LIBRARY_FOLDERS = tuple(
    folder + os.sep
    for folder in (
        os.path.dirname(torch.__file__),
        os.path.join(_ROWMILL_FOLDER, "fusion"),
        os.path.join(_ROWMILL_FOLDER, "nn"),
    )
)
_SIZES = {"shape", "size", "len", "numel", "nelement"}
_DESCRIPTIONS = {
    *("dim", "ndim", "ndimension", "dtype", "device", "layout", "element_size", "requires_grad"),
    *("is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "is_floating_point", "is_complex"),
    "is_contiguous",
}
_NEW_TENSORS = {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"}
_CASTS = {"to", "type", "type_as", "float", "long", "int", "bool", "cpu"}
_VALUE_READS = {"bool", "int", "float", "index", "tolist", "equal", "allclose", "contains"}
_SIZED_BY_VALUES = {
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
    "pack_padded_sequence",
}
# These change what a tensor is, or involve autograd's engine.
_UNREPEATABLE = {
    *("requires_grad_", "detach_", "resize_", "resize_as_", "set_", "share_memory_"),
    *("retain_grad", "register_hook", "backward", "grad"),
}
_NORMS_WITH_STATISTICS = (nn.functional.batch_norm, nn.functional.instance_norm)


def where_now() -> str:
    """Return the innermost line of the model's code, and the innermost module that is torch's."""
    frame: FrameType | None = sys._getframe(1)
    inside = ""
    while frame is not None and frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
        if frame.f_code.co_name == "forward" and not inside:
            inside = f" (in {type(frame.f_locals.get('self')).__name__})"
        frame = frame.f_back
    return place_of(frame.f_code.co_filename, frame.f_lineno) + inside if frame else inside


def _name(function: Any) -> tuple[str, bool]:
    """Return a function's name in the catalogue, and whether it is the name of one that writes."""
    name = getattr(function, "__name__", repr(function))
    if name == "__get__":
        owner = function.__self__
        return getattr(owner, "__name__", None) or owner.fget.__name__, False
    if name == "__set__":
        return f"setting .{function.__self__.__name__}", False
    home = getattr(function, "__module__", None) or "torch"
    if home.partition(".")[0] != "torch":
        return f"{home}.{name}", False
    if function is Tensor.where:
        return "Tensor.where", False
    if name in ("__ipow__", "__iand__", "__ior__", "__ixor__", "__itruediv__", "__idiv__"):
        return name[3:-2], True
    is_in_place = name.endswith("_") and not name.endswith("__") and "foreach" not in name
    return name.strip("_"), is_in_place or name == "__setitem__"


def _is_sized_by_values(call: RecordedCall) -> bool:
    others = [
        operand for operand in call.operands[1:] if operand.is_tensor and not operand.constant
    ]
    if call.name == "getitem":
        return any(index.dtype == torch.bool or not index.shape for index in others)
    if call.name == "where":
        return len(call.arguments[0]) + len(call.arguments[1]) == 1
    return call.name in _SIZED_BY_VALUES or (call.name == "repeat_interleave" and bool(others))


def _updated_statistics(call: RecordedCall) -> list[Traced]:
    """Torch does not count these writes in the tensors' versions."""
    if call.function not in _NORMS_WITH_STATISTICS:
        return []
    given = imitation.by_name(call.function, *call.arguments)
    if not given.get("training", given.get("use_input_stats")):
        return []
    return trees.leaves((given["running_mean"], given["running_var"]), Traced)


def _on_empty(method: Callable[..., Tensor], like: Tensor) -> Callable[..., Tensor]:
    """Bind a method that reads no more than its tensor's type."""
    return functools.partial(method, like.detach().new_empty(0))


class CallRecorder(TorchFunctionMode):
    """Notes every torch call that is made while it is entered.

    Args:
        tables: the ids of the weights of the model's tables.
    """

    def __init__(self, tables: Collection[int]) -> None:
        super().__init__()
        self.calls: list[RecordedCall] = []
        self.outside: list[Traced] = []
        self.pinned: list[Traced] = []  # the numbers whose values Python has seen
        self.stale: set[Hashable] = set()  # memory that was read after a write through another view
        self.refusal: UnrecordableError | None = None  # kept, in case the function catches it
        self.where = ""  # for a caller that knows better than the stack does
        self._tables, self._paused = tables, False
        self._known: dict[int, Traced] = {}  # by the id of the tensor, which `_held` keeps alive
        self._held: list[Tensor] = []
        self._versions: dict[Traced, int] = {}
        self._memories: dict[Hashable, Hashable] = {}  # from a copy's memory to its original's
        self._own_memory: set[int] = set()
        self._writes = defaultdict[Hashable, list[tuple[int, Tensor]]](list)  # with the versions
        self._sizes: dict[tuple[Traced, int], Traced] = {}

    def refuse(self, what: str) -> NoReturn:
        self.refusal = self.refusal or UnrecordableError(Cause(what, self.where or where_now()))
        raise self.refusal

    def _know(self, tensor: Tensor, traced: Traced) -> Traced:
        self._known[id(tensor)] = traced
        self._held.append(tensor)
        if traced.outside is not tensor:
            self._own_memory.add(memory_of(tensor))
        return traced

    def _use_copy(self, traced: Traced, memory: Hashable) -> None:
        with torch.enable_grad():
            traced.example = traced.example.clone()
        traced.memory = self._memories[memory_of(traced.example)] = memory
        self._versions[traced] = internals.version(traced.example)
        self._know(traced.example, traced)

    def stand_in(self, value: Any, position: int, axis: int | None) -> Any:
        """Return what the function gets in place of an argument whose batch is along `axis`."""
        traced = Traced(value)
        traced.argument, traced.axis = position, axis
        traced.varies = True
        if not traced.is_tensor:
            return numbers.stand_in_for(self, traced)
        if axis is not None:
            traced.sized_by = frozenset([position])
        self._use_copy(traced, value.dtype)  # any two arguments of one type may share memory
        return traced.example

    def traced(self, value: Any, is_read: bool = True) -> Traced:
        """A table that is only looked up is not read, and so need not be copied."""
        if isinstance(value, numbers.StandIn):
            return value.traced
        traced = self._known.get(id(value)) or self._add_outside(value)
        is_whole = traced.call is not None and traced.call.has_effect and traced.call.grad_enabled
        if (
            isinstance(value.grad_fn, BackwardCFunction)
            and traced.outside is not value
            and not is_whole
        ):
            self.refuse(f"{type(value.grad_fn).__name__}, an autograd function")
        if is_read and traced not in self._versions:
            self._use_copy(traced, traced.memory)
        if is_read and self._was_overwritten(traced):
            self.stale.add(traced.memory)
            traced.varies |= traced.call is not None
            traced.requires_grad = traced.example.requires_grad
        return traced

    def _was_overwritten(self, traced: Traced) -> bool:
        since, writes = self._versions[traced], self._writes[traced.memory]
        if internals.version(traced.example) == since:
            return False
        later = [tensor for version, tensor in writes if version > since]
        return not later or any(may_overlap(traced.example, tensor) for tensor in later)

    def _add_outside(self, tensor: Tensor) -> Traced:
        is_table = id(tensor) in self._tables
        if not (is_table or type(tensor) in (Tensor, nn.Parameter)) or tensor.is_nested:
            self.refuse(f"a tensor of the class {type(tensor).__name__}")
        if not tensor.is_cpu:
            self.refuse(f"a tensor on the device {tensor.device}")
        if memory_of(tensor) in self._own_memory:  # as `torch.LongTensor(ids)` gives
            self.refuse("a view that was made without torch's knowledge")
        traced = Traced(tensor)
        traced.outside, traced.is_table = tensor, is_table
        self.outside.append(traced)
        return self._know(tensor, traced)

    def _new_call(self, function: Callable[..., Any], name: str, arguments: Any) -> RecordedCall:
        if torch.is_autocast_enabled("cpu") or torch.is_inference_mode_enabled():
            self.refuse("a block under autocast or inference mode")
        if internals.is_transformed():
            self.refuse("a transform of torch.func")
        traced = trees.replace(arguments, (Tensor, numbers.StandIn), self.traced)
        call = RecordedCall(function, name, traced)
        call.where = self.where or where_now()
        return call

    def unseen(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run a function of the recorder's own, whose torch calls are not to be recorded."""
        was_paused, self._paused = self._paused, True
        try:
            return function(*args)
        finally:
            self._paused = was_paused

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        name, in_place = _name(func)
        if getattr(func, "__name__", "") in _UNREPEATABLE or name.startswith("setting"):
            self.refuse(name)
        if name in _DESCRIPTIONS:
            return func(*args, **kwargs)
        if name in _SIZES:
            return self._read_size(name, *args, **kwargs)
        if func in imitation.TORCH_LOOKUPS:
            return self._look_up_weight(func, name, args, kwargs)
        if name in _NEW_TENSORS:
            func, args = _on_empty(func, args[0]), args[1:]
        kwargs = {key: value for key, value in kwargs.items() if key != "out" or value is not None}
        call = self._new_call(func, name, (args, kwargs))
        call.in_place = bool(call.operands) and (in_place or kwargs.get("inplace") is True)
        return self._run(call)

    def call_whole(self, function: Callable[..., Any], name: str, arguments: Any) -> Any:
        """Record one call of any function, without the torch calls that it makes."""

        def run() -> Any:
            call = self._new_call(function, name, arguments)
            is_numpy = type(function).__name__.startswith("numpy")
            call.has_effect = not (is_numpy or isinstance(function, type))
            return self._run(call)

        return self.unseen(run)

    def _run(self, call: RecordedCall) -> Any:
        args, kwargs = trees.replace(call.arguments, Traced, operator.attrgetter("example"))
        tensors = [operand for operand in call.operands if operand.is_tensor]
        versions = [internals.version(operand.example) for operand in tensors]
        random_state = torch.get_rng_state()
        generators = trees.leaves(call.arguments, torch.Generator)
        states = [generator.get_state() for generator in generators]
        # `detach` is the same as `data`, but writes through it are counted.
        result = (Tensor.detach if call.name == "data" else call.function)(*args, **kwargs)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        drew = bool(generators) or not torch.equal(random_state, torch.get_rng_state())
        call.written = _updated_statistics(call) + [
            operand
            for operand, version in zip(tensors, versions, strict=True)
            if internals.version(operand.example) != version
        ]
        for operand in call.written:
            target = (
                args[0]
                if call.in_place and operand.memory == tensors[0].memory
                else operand.example
            )
            self._writes[operand.memory].append((internals.version(target), target))
        if call.name in _CASTS and result is args[0] and call.operands[0].call is None:
            return result
        if call.name == "item":
            self.calls.append(call)
            call.add_result(result).sized_by_values = True
            return numbers.stand_in_for(self, call.results[0])
        results = [args[0]] if call.in_place else trees.leaves(result, Tensor)
        call.has_effect |= call.name.startswith("assert")
        if not (results or call.written or call.has_effect):
            if not all(operand.constant for operand in call.operands):
                is_read = call.name in _VALUE_READS
                self.refuse(
                    f"a use of a tensor's values in Python ({call.name})" if is_read else call.name
                )
            return result
        is_constant = not (drew or call.has_effect) and all(o.constant for o in call.operands)
        for tensor in results:
            traced = self._add_tensor(call, tensor)
            traced.drawn, traced.constant = drew, is_constant and not tensor.requires_grad
            traced.sized_by_values |= _is_sized_by_values(call)
            if traced.constant:
                traced.outside = tensor.clone()
        shared = {operand.memory for operand in tensors}
        is_alias = bool(results) and all(value.memory in shared for value in call.results)
        call.is_view = is_alias and not (call.written or call.in_place)
        self.calls.append(call)
        return result

    def _add_tensor(self, call: RecordedCall, tensor: Tensor) -> Traced:
        if tensor.is_nested or type(tensor) is not Tensor:
            self.refuse(f"{call.name}, which gives a nested tensor or a subclass")
        traced = self._know(tensor, call.add_result(tensor))
        traced.memory = self._memories.get(traced.memory, traced.memory)
        self._versions[traced] = internals.version(tensor)
        if not call.grad_enabled and tensor.grad_fn is None:
            traced.requires_grad = False  # a view says that it does, but passes no gradient on
        return traced

    # Numbers.

    def size(self, tensor: Tensor, dim: int) -> Any:
        traced = self._known.get(id(tensor))
        if traced is None:
            return self.unseen(tensor.size, dim)
        size = self.unseen(traced.example.size, dim)
        dim %= len(traced.shape)
        is_fixed = dim != traced.axis if traced.call is None else not traced.varies
        if is_fixed and not traced.sized_by_values:
            return size
        if (traced, dim) not in self._sizes:
            call = RecordedCall(Tensor.size, "size", ((traced, dim), {}))
            self.calls.append(call)
            self._sizes[traced, dim] = call.add_result(size)
        return numbers.stand_in_for(self, self._sizes[traced, dim])

    def _read_size(self, name: str, input: Tensor, dim: int | None = None) -> Any:
        if name == "len" or dim is not None:
            return self.size(input, dim or 0)
        sizes = [self.size(input, axis) for axis in range(input.dim())]
        if name in ("shape", "size"):
            return torch.Size(sizes)
        return functools.reduce(operator.mul, sizes, 1)

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Record arithmetic on numbers."""
        traced = trees.replace(operands, numbers.StandIn, self.traced)
        call = RecordedCall(function, "arithmetic", (traced, {}))
        examples = trees.replace(traced, Traced, operator.attrgetter("example"))
        self.calls.append(call)
        return numbers.stand_in_for(self, call.add_result(function(*examples)))

    def pin(self, number: Traced) -> Any:
        """Return a number's value, to which the recording is then tied."""
        if number.sized_by_values:
            self.refuse("a use in Python of a number that depends on a tensor's values")
        self.pinned.append(number)
        return number.example

    # Lookups.

    def look_up(self, module: TableModule, args: Any) -> Tensor:
        """Record a call of one of rowmill's modules."""
        return self.unseen(self._look_up_module, module, args)

    def _look_up_module(self, module: TableModule, args: Any) -> Tensor:
        if (
            isinstance(module, Tables)
            and isinstance(args[0], Mapping)
            and not trees.leaves(args[1:], (Tensor, str))
        ):
            args = (*self._flatten(module, args[0]), None)
        call = self._new_call(module, type(module).__name__, (args, {}))
        if not all(isinstance(leaf, Traced | str | None) for leaf in trees.leaves(call.arguments)):
            self.refuse("a lookup whose input is not made of tensors")
        examples = trees.replace(call.arguments, Traced, operator.attrgetter("example"))
        return self._add_lookup(call, imitation.outline_of_module(module, examples[0]))

    def _flatten(self, tables: Tables, batch: Mapping[str, Any]) -> batches.Flat:
        """Make the joining of a dict's features a call of its own, before the lookup."""
        call = self._new_call(batches.flatten, "joining ids", ((batch, tables.features), {}))
        flat = self._run(call)
        sizing = imitation.sizing_inputs(call.arguments[0][0], None)
        for result in call.results:
            result.sized_by = frozenset().union(*(value.sized_by for value in sizing))
        return flat

    def _look_up_weight(self, function: Any, name: str, args: Any, kwargs: Any) -> Tensor:
        args, kwargs = list(args), dict(kwargs)
        holder, key = (kwargs, "weight") if "weight" in kwargs else (args, 1)
        holder[key] = weight = self.traced(holder[key], is_read=False)
        weight.is_table = weight.outside is not None
        call = self._new_call(function, name, (tuple(args), kwargs))
        examples = trees.replace(call.arguments, Traced, operator.attrgetter("example"))
        return self._add_lookup(call, imitation.outline_of_function(function, *examples))

    def _add_lookup(self, call: RecordedCall, outline: imitation.Outline) -> Tensor:
        call.is_lookup = call.has_effect = True
        self.calls.append(call)
        result = self._add_tensor(call, outline.example())
        sizing = [self._known[id(tensor)] for tensor in outline.sizing]
        result.sized_by = frozenset().union(*(value.sized_by for value in sizing))
        return result.example
