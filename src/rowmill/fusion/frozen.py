"""Recording `forward` directly, for a model whose Python depends on nothing but its modules.

That is true of torch's layers and rowmill's stock models. For any other it takes the user's word.
"""

import enum
import os
from collections.abc import Callable, Sized
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rowmill.fusion import trees
from rowmill.fusion.findings import Findings
from rowmill.fusion.guard import Guard, hooks_of, methods_of, names_read_by, own_bases
from rowmill.fusion.numbers import StandIn
from rowmill.fusion.planning import Recordable, table_weights
from rowmill.fusion.recording import CallRecorder
from rowmill.fusion.refusal import UnrecordableError, UnsuitedError
from rowmill.fusion.trace import Trace, TraceCache
from rowmill.nn.access import TableModule

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, np.number, enum.Enum)
_OWN_FOLDERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
_ALWAYS = (None,)  # an obstacle that never goes away


class NeedsTracerError(UnsuitedError):
    """This call's Python must be watched by TorchDynamo."""


def _is_stock_function(function: Any) -> bool:
    function = getattr(function, "fget", None) or getattr(function, "__func__", function)
    if isinstance(function, FunctionType):
        return function.__code__.co_filename.startswith(_OWN_FOLDERS)
    return not callable(function) or isinstance(function, BuiltinFunctionType)


def _is_stock(module: nn.Module) -> bool:
    bases = own_bases(type(module))
    if not all(base.__module__.startswith(("torch.nn.modules.", "rowmill.")) for base in bases):
        return False
    names = names_read_by(module) | {"forward"}
    functions = [own for base in bases for name, own in methods_of(base).items() if name in names]
    functions += [own for name, own in vars(module).items() if name in names - {"forward"}]
    return all(map(_is_stock_function, functions))


def _modules(model: nn.Module) -> list[nn.Module]:
    """Return the model's modules, without the parts of its tables."""
    children = () if isinstance(model, TableModule) else model.children()
    return [model, *(module for child in children for module in _modules(child))]


def _obstacle(model: nn.Module, is_trusted: bool) -> Sized:
    """Return what keeps the model from being recorded directly, for as long as it is not empty."""
    modules = _modules(model)
    if not is_trusted:
        forwards = [vars(module).get("forward") for module in modules[1:]]
        if any(getattr(own, "replaced", own) for own in forwards):
            return _ALWAYS
        if not all(map(_is_stock, modules)):
            return _ALWAYS
    return next((own for module in (None, *modules[1:]) for own in hooks_of(module) if own), ())


def _add_form(values: Any, form: list[Any], tensors: list[Tensor]) -> None:
    """List the tensors among some arguments, and all about them except their first dimensions."""
    for value in values:
        kind = type(value)
        if (kind is Tensor or kind is nn.Parameter) and not value.is_nested:
            shape = value.shape
            form += value.dtype, len(shape), shape[1:], value.requires_grad, value.is_cpu
            tensors.append(value)
        elif isinstance(value, _PLAIN):
            form += kind, value
        elif isinstance(value, Tensor | torch.fx.Proxy):
            raise UnsuitedError
        elif kind is dict:
            form += kind, tuple(value)
            _add_form(value.values(), form, tensors)
        elif isinstance(value, tuple | list):
            form += kind, len(value)
            _add_form(value, form, tensors)
        else:
            raise NeedsTracerError


class FrozenCalls:
    """Records and repeats a model's calls.

    Args:
        forward: the model's own, as it is written.
        is_trusted: the user has given their word, so the modules need not be stock ones.

    Attributes:
        obstacle: while it is not empty, the model's calls need TorchDynamo.
    """

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        in_halves: bool,
        is_trusted: bool,
        findings: Findings,
    ) -> None:
        self._model, self._forward, self._in_halves = model, forward, in_halves
        self._is_trusted, self._findings = is_trusted, findings
        self._cache, self._unrecordable = TraceCache(findings.add_failure), set[tuple[Any, ...]]()
        self.obstacle: Sized = ()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Trace]:
        """Return the model's result, and the trace that gave it."""
        form: list[Any] = [self._model.training, torch.is_grad_enabled()]
        tensors: list[Tensor] = []
        _add_form(args, form, tensors)
        if kwargs:
            _add_form((kwargs,), form, tensors)
        key = tuple(form)
        if self._unrecordable and key in self._unrecordable:
            raise NeedsTracerError
        try:
            found = self._cache.find(key, tensors, lambda: self._record((args, kwargs), tensors))
        except UnrecordableError:
            self._unrecordable.add(key)
            raise NeedsTracerError from None
        if found is None:
            raise UnsuitedError
        trace, lengths = found
        try:
            return trace.run(tensors, lengths), trace
        except UnsuitedError:  # a size that Python has seen depends on more than was thought
            self._unrecordable.add(key)
            raise

    def _record(self, arguments: Any, tensors: list[Tensor]) -> Trace:
        self.obstacle = _obstacle(self._model, self._is_trusted)
        if self.obstacle:
            raise NeedsTracerError
        if not all(tensor.is_cpu and tensor.layout is torch.strided for tensor in tensors):
            raise UnsuitedError
        guard = Guard()
        guard.add_hooks(None)
        guard.add_model(self._model, is_called=True)
        axes = [0 if tensor.dim() else None for tensor in tensors]
        function = Recordable(
            lambda recorder, stand_ins: self._run_on(recorder, arguments, stand_ins),
            axes,
            table_weights(self._model),
            self._in_halves,
            is_part=False,
        )
        trace = Trace(function, tensors, guard)
        self._findings.add_trace(trace)
        self._findings.check()
        return trace

    def _run_on(self, recorder: CallRecorder, arguments: Any, stand_ins: list[Tensor]) -> Any:
        """Run `forward`, and see to it that it has changed nothing that a replay would not."""
        remaining = iter(stand_ins)
        args, kwargs = trees.replace(arguments, Tensor, lambda _: next(remaining))
        holders = [vars(module) for module in _modules(self._model)]
        holders += [holder["_buffers"] for holder in holders]
        before = [holder.copy() for holder in holders]
        given = list(map(id, trees.leaves((args, kwargs))))
        try:
            result = self._forward(*args, **kwargs)
        except AttributeError:
            recorder.refuse("a use of a size that its stand-in does not support")
        finally:
            changed = [
                (holder, was)
                for holder, was in zip(holders, before, strict=True)
                if list(map(id, holder.values())) != list(map(id, was.values()))
            ]
            for holder, was in changed:
                holder.update(was)
                for name in holder.keys() - was.keys():
                    del holder[name]
        if changed or given != list(map(id, trees.leaves((args, kwargs)))):
            recorder.refuse("a change to a module or an argument")
        if not all(isinstance(leaf, (Tensor, StandIn, *_PLAIN)) for leaf in trees.leaves(result)):
            recorder.refuse("a result that is not made of tensors")
        lasting = {id(own) for holder in holders for own in holder.values()}
        lasting.update(map(id, self._model.parameters()))
        touched = {operand.memory for call in recorder.calls for operand in call.written}
        returned = [recorder.unseen(recorder.traced, own) for own in trees.leaves(result, Tensor)]
        touched.update(value.memory for value in returned)
        if any(v.memory in touched and id(v.outside) not in lasting for v in recorder.outside):
            recorder.refuse("a tensor that may have been made for this call alone")
        return result
