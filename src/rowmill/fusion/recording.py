"""Recording the torch calls of one forward pass.

The calls really run, so torch itself checks shapes and promotes types. They run on copies of the
arguments and parameters, so nothing of the caller's changes.
"""

import functools
import linecache
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from rowmill.fusion import trees
from rowmill.fusion.refusal import UnfusableError
from rowmill.ops import internals

LIBRARY_FOLDERS = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))
_SIZES = {"shape", "size", "len", "numel", "nelement"}
_DESCRIPTIONS = _SIZES | {
    *("dim", "ndim", "ndimension", "dtype", "device", "layout", "element_size", "requires_grad"),
    *("is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "is_floating_point", "is_complex"),
    "is_contiguous",
}
_NEW_TENSORS = {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"}
_VALUE_READS = {"bool", "int", "float", "index", "item", "tolist", "equal", "allclose", "contains"}


class Traced:
    """A tensor between two changes. It is an argument, `outside` the call, or a call's result."""

    argument: int | None = None  # its position among the arguments' tensors
    outside: Tensor | None = None  # a parameter, a buffer or a constant
    constant = False  # made by the forward pass, the same each time
    call: "RecordedCall | None" = None
    varies = False  # it depends on the arguments
    drawn = False  # it is random, although it does not depend on the arguments
    sized_by: frozenset[int] = frozenset()  # the arguments whose lengths decide its shape

    def __init__(self, example: Any) -> None:
        self.example = example
        self.is_tensor = isinstance(example, Tensor) and not example.is_nested
        self.shape = tuple(example.shape) if self.is_tensor else ()
        self.dtype = example.dtype if self.is_tensor else None
        self.requires_grad = self.is_tensor and example.requires_grad
        self.version = internals.version(example) if self.is_tensor else 0

    @property
    def has_changed(self) -> bool:
        return self.is_tensor and internals.version(self.example) != self.version


class RecordedCall:
    """One call. Its `arguments` are `(args, kwargs)`, with a `Traced` for each tensor."""

    def __init__(self, function: Callable[..., Any], name: str, arguments: Any) -> None:
        self.function, self.name, self.arguments = function, name, arguments
        self.operands: list[Traced] = trees.leaves(arguments, Traced)
        self.results: list[Traced] = []
        self.where, self.grad_enabled = where_now(), torch.is_grad_enabled()
        self.is_lookup = self.in_place = False


class Sealed:
    """Stands in for a jagged batch, which can only be handed to a lookup."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise UnfusableError(f"reading .{name} of a jagged batch", where_now())


def place_of(file: str, line: int) -> str:
    return f'File "{file}", line {line}: {linecache.getline(file, line).strip()}'


def place_of_function(function: Any) -> str:
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return place_of(code.co_filename, code.co_firstlineno) if code else repr(function)


def where_now() -> str:
    """The innermost line of the model's own code, and the innermost module if that is torch's."""
    frame: FrameType | None = sys._getframe(1)
    inside = ""
    while frame is not None and frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
        if frame.f_code.co_name == "forward" and not inside:
            inside = f" (in {type(frame.f_locals.get('self')).__name__})"
        frame = frame.f_back
    return place_of(frame.f_code.co_filename, frame.f_lineno) + inside if frame else inside


def _name(function: Any) -> tuple[str, bool]:
    """A function's name in the catalogue, and whether that name says that it works in place."""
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
    if name in ("__ipow__", "__iand__", "__ior__", "__itruediv__", "__idiv__"):
        return name[3:-2], True
    return name.strip("_"), name == "__setitem__" or (name[-1] == "_" and name[-2] != "_")


class CallRecorder(TorchFunctionMode):
    """Notes every torch call that is made while it is entered. `tables` must not be touched."""

    def __init__(self, tables: set[int]) -> None:
        super().__init__()
        self.calls: list[RecordedCall] = []
        self.outside: list[Traced] = []
        self.measured: list[Traced] = []  # those whose first dimension the model has read
        self.refusal: UnfusableError | None = None  # kept, in case the model catches it
        self._tables, self._paused = tables, False
        self._known: dict[int, Traced] = {}  # by the id of the tensor, which `_held` keeps alive
        self._held: list[Any] = []
        self._protected: list[Traced] = []
        self._change: UnfusableError | None = None

    def _know(self, tensor: Any, traced: Traced) -> Traced:
        self._known[id(tensor)] = traced
        self._held.append(tensor)
        return traced

    def _copy(self, tensor: Tensor) -> Traced:
        traced = Traced(tensor.clone())
        self._protected.append(traced)
        return self._know(traced.example, traced)

    def stand_in(self, value: Any, position: int) -> Any:
        """What the model gets in place of an argument."""
        if isinstance(value, Tensor) and not value.is_nested:
            traced = self._copy(value)
            result = traced.example
        else:
            traced = self._know(result := Sealed(), Traced(value))
        traced.argument, traced.varies, traced.sized_by = position, True, frozenset([position])
        return result

    def refuse(self, what: str, where: str = "") -> NoReturn:
        self.refusal = self.refusal or UnfusableError(what, where or where_now())
        raise self.refusal

    def traced(self, tensor: Any) -> Traced:
        if id(tensor) in self._tables:
            self.refuse("a use of a table's weight outside its lookup")
        if isinstance(tensor, Tensor) and isinstance(tensor.grad_fn, BackwardCFunction):
            kind = tensor.grad_fn._forward_cls
            self.refuse(f"{kind.__name__}, an autograd function", place_of_function(kind.forward))
        if id(tensor) not in self._known:
            with torch.enable_grad():
                self.outside.append(self._know(tensor, self._copy(tensor)))
            self.outside[-1].outside = tensor
        traced = self._known[id(tensor)]
        if traced.has_changed:
            self.check_changes()
            self.refuse("a tensor that was changed through another view of it")
        return traced

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, in_place = _name(func)
        if self._paused or name in _DESCRIPTIONS:
            if name in _SIZES and not self._paused:
                self._note_size(name, *args, **kwargs)
            return func(*args, **kwargs)
        if name in ("embedding", "embedding_bag"):
            self.refuse(f"torch's own {name}; rm.convert(model) makes it one of rowmill's")
        if kwargs.get("out") is not None:
            self.refuse(f"{name} with out=")
        if name == "data":  # the same, but changes through it are counted
            func = Tensor.detach
        elif name in _NEW_TENSORS:  # they read no more than their tensor's type
            func, args = functools.partial(func, args[0].detach().new_empty(0)), args[1:]
        call = RecordedCall(func, name, trees.replace((args, kwargs), Tensor | Sealed, self.traced))
        call.in_place = bool(call.operands) and (in_place or kwargs.get("inplace") is True)
        return self._run(call)

    def _note_size(self, name: str, tensor: Tensor, dim: int | None = None) -> None:
        traced = self._known.get(id(tensor))
        if traced is not None and (dim is None or dim % max(len(traced.shape), 1) == 0):
            self.measured.append(traced)

    def _run(self, call: RecordedCall) -> Any:
        args, kwargs = trees.replace(call.arguments, Traced, lambda traced: traced.example)
        constant = all(operand.constant for operand in call.operands)
        varies = any(operand.varies for operand in call.operands)
        random_state = None if varies else torch.get_rng_state()
        result = call.function(*args, **kwargs)
        if self._change is None and any(traced.has_changed for traced in self._protected):
            what = f"{call.name}, which changes an argument, a parameter or a buffer in place"
            self._change = UnfusableError(what, call.where)
            self._protected = []
        tensors = [args[0]] if call.in_place else trees.leaves(result, Tensor)
        if not tensors and not constant:
            if call.name in _VALUE_READS:
                self.refuse(
                    f"control flow on values, or another use of one in Python ({call.name})"
                )
            self.refuse(f"{call.name}, which is not among its operations")
        drew = random_state is not None and not torch.equal(random_state, torch.get_rng_state())
        drew = drew or bool(trees.leaves(call.arguments, torch.Generator))
        constant = constant and not drew
        for tensor in tensors:
            self._add_result(call, tensor, constant).drawn = drew
        if not constant:
            self.calls.append(call)
        return result

    def _add_result(self, call: RecordedCall, tensor: Tensor, constant: bool = False) -> Traced:
        traced = self._know(tensor, Traced(tensor))
        if not call.grad_enabled and tensor.grad_fn is None:
            traced.requires_grad = False  # a view says that it does, but passes no gradient on
        if constant:
            traced.outside, traced.constant = tensor.detach().clone(), True
        else:
            traced.call = call
            traced.varies = any(operand.varies for operand in call.operands)
            traced.sized_by = traced.sized_by.union(*(o.sized_by for o in call.operands))
            call.results.append(traced)
        return traced

    def look_up(self, module: torch.nn.Module, arguments: Any, imitate: Callable[..., Any]) -> Any:
        """Note a call of `module` without making it, for it may admit keys or talk to other ranks.

        `imitate` takes the arguments, and gives a result and the tensors that decide its length.
        """
        self._paused = True
        try:
            traced = trees.replace(arguments, Tensor | Sealed, self.traced)
            call = RecordedCall(module, type(module).__name__, traced)
            args, kwargs = trees.replace(traced, Traced, lambda operand: operand.example)
            result, sizing = imitate(*args, **kwargs)
            call.is_lookup = True
            self.calls.append(call)
            own = self._add_result(call, result)
            deciding = [o for o in call.operands if any(o.example is value for value in sizing)]
            own.sized_by = frozenset().union(*(operand.sized_by for operand in deciding))
            return result
        finally:
            self._paused = False

    def check_changes(self) -> None:
        """This comes last, since another reason says more about BatchNorm in training."""
        if self._change is not None:
            raise self._change
