"""Noticing that a model is no longer the one that was recorded."""

import contextlib
import operator
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence, Sized
from types import CodeType, FrameType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rowmill.fusion.recording import LIBRARY_FOLDERS
from rowmill.fusion.shadow import LOOKUPS, hooks_of
from rowmill.kernels.jit.checks import Checks, Probe
from rowmill.ops import backend

_PLAIN = (bool, int, float, str, type(None))
_LONGEST = 256  # of the containers and arrays whose items are watched
_DEPTH = 2
_LIBRARIES = sys.stdlib_module_names | {"numpy", "torch", "rowmill"}
_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}
_ANSWERS: dict[Probe, Callable[[Any, Any], Any]] = {  # what each probe finds, but for addresses
    Probe.ITEM: operator.getitem,
    Probe.ATTRIBUTE: getattr,
    Probe.TYPE: lambda value, _: type(value),
    Probe.LENGTH: lambda value, _: len(value),
    Probe.TENSOR: lambda t, _: str((t.dtype, t.shape, backend.in_memory(t) and t.stride())),
}


def _is_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARIES


class Readings:
    """The names that the model's code mentions, and the variables outside it that it can read."""

    def __init__(self) -> None:
        self.names = {"training", "forward"}
        self.variables: list[tuple[dict[str, Any], str]] = []
        self.searched: set[type] = set()  # classes whose attributes may be read by computed names
        self._seen: set[CodeType] = set()

    def _note(self, frame: FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        if code in self._seen:
            return
        self._seen.add(code)
        is_own = not code.co_filename.startswith(LIBRARY_FOLDERS)
        if is_own or "self" in code.co_varnames[:1]:
            self.names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
        if is_own and not _is_library(frame.f_globals.get("__name__", "")):
            if not {"getattr", "vars", "__dict__"}.isdisjoint(code.co_names):
                self.searched.update(map(type, frame.f_locals.values()))
            self.variables += [(frame.f_globals, n) for n in code.co_names if n in frame.f_globals]

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(self._note)
        try:
            yield
        finally:
            sys.settrace(before)


class Watchlist:
    """What must stay as it is. Of modules' and other objects' attributes, only `names` count.

    All attributes count in instances of the `searched` classes.
    """

    def __init__(self, names: Collection[str], searched: Collection[type] = ()) -> None:
        self._names, self._searched, self._seen = names, searched, set[int]()
        self.by_value: list[Any] = []  # sets and arrays, whose items no probe can tell apart
        self.probes: list[tuple[Probe, Any, Any]] = []
        self.found: list[Any] = []  # while these live, no other object can take their addresses

    def _probe(self, kind: Probe, first: Any, second: Any = None) -> None:
        self.probes.append((kind, first, second))
        self.found.append(_ANSWERS[kind](first, second))

    def add_hooks(self, module: nn.Module | None) -> None:
        """Those of this module, or with None, those of all modules."""
        for hooks in hooks_of(module):
            self._probe(Probe.LENGTH, hooks)

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new

    def _names_in(self, value: Any) -> set[str]:
        own = set(getattr(value, "__dict__", ()))
        return own if type(value) in self._searched else own.intersection(self._names)

    def add_model(self, module: nn.Module, is_called: bool = False) -> None:
        """With its submodules. Lookups are left out: they are called, and their results checked."""
        if not isinstance(module, LOOKUPS) and self._is_new(module):
            self.add_module(module)
            if not is_called:
                self.add_hooks(module)
            for child in module.children():
                self.add_model(child)

    def add_module(self, module: nn.Module) -> None:
        own = vars(module)
        self._probe(Probe.LENGTH, own)
        self._add_class(type(module))
        for name in self._names_in(module) - _BOOKKEEPING:
            self.add(own, name)
        for kind in ("_parameters", "_buffers", "_modules"):
            is_container = kind == "_modules" and isinstance(module, Sized)
            if is_container:
                self.add(own, kind, depth=0)  # deleting from it makes a new dict
            if is_container or own[kind]:
                self._probe(Probe.LENGTH, own[kind])
            for name in own[kind]:
                self.add(own[kind], name, depth=0)

    def add(self, holder: Any, key: Any, depth: int = _DEPTH) -> None:
        self._probe(Probe.ITEM, holder, key)
        if depth:
            self._add_contents(holder[key], depth)

    def _add_contents(self, value: Any, depth: int) -> None:
        if isinstance(value, nn.Module):
            self.add_model(value)
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, tuple):
            for item in value[:_LONGEST]:
                self._add_contents(item, depth)
        elif isinstance(value, list | dict | deque | set):
            self._probe(Probe.LENGTH, value)
            if len(value) <= _LONGEST and isinstance(value, set):
                self.by_value.append(value)
            elif len(value) <= _LONGEST:
                for key in value if isinstance(value, dict) else range(len(value)):
                    self.add(value, key, depth - 1)
        elif isinstance(value, np.ndarray):
            self.by_value += [value] if value.size <= _LONGEST else []
        elif isinstance(value, ModuleType):
            if not _is_library(value.__name__):
                for name in self._names_in(value):
                    self.add(vars(value), name, depth - 1)
        elif isinstance(value, MethodType) and not isinstance(value.__self__, nn.Module):
            self._add_contents(value.__self__, depth)
        elif callable(value) and _is_library(type(value).__module__):
            return  # a function has no settings, and a fused `forward` changes as it is called
        elif not isinstance(value, (Tensor, *_PLAIN)):
            self._add_object(value, depth)

    def _add_object(self, value: Any, depth: int) -> None:
        kind = type(value)
        if self._add_class(kind) and hasattr(value, "__dict__"):
            self._probe(Probe.LENGTH, vars(value))  # a new attribute would hide the class's
        for name in self._names_in(value):
            self.add(vars(value), name, depth - 1)
        for name in () if _is_library(kind.__module__) else self._names:
            if isinstance(getattr(kind, name, None), MemberDescriptorType) and hasattr(value, name):
                self._probe(Probe.ATTRIBUTE, value, name)

    def _add_class(self, kind: type) -> bool:
        """The settings, not the methods, of a class of the user's. Says whether it has any."""
        bases = [base for base in kind.__mro__ if not _is_library(base.__module__)]
        settings = [
            (base, name)
            for base in bases
            for name in self._names_in(base)
            if not hasattr(vars(base)[name], "__get__") and not name.startswith("__")
        ]
        if settings and self._is_new(kind):
            for base in bases:
                self._probe(Probe.LENGTH, vars(base))
            for base, name in settings:
                self.add(vars(base), name)
        return bool(settings)

    def add_tensor(self, tensor: Tensor, reads: bool = True) -> None:
        """Its class comes first, since a table with pending decay must not be asked for more."""
        self._probe(Probe.TYPE, tensor)
        if torch.is_grad_enabled():
            self._probe(Probe.ATTRIBUTE, tensor, "requires_grad")
        if reads:
            self._probe(Probe.TENSOR, tensor)

    def is_alike(self) -> bool:
        """Whether at most tensors have moved, and numbers been set anew to the values they had."""
        try:
            found = [_ANSWERS[kind](first, second) for kind, first, second in self.probes]
        except (LookupError, AttributeError):
            return False
        pairs = zip(found, self.found, strict=True)
        if not all(a is b or (type(a) is type(b) in _PLAIN and a == b) for a, b in pairs):
            return False
        self.found = found
        return True


class Guard:
    """Holds while the modules, their settings and hooks, and the forms of `tensors` are as now.

    The values of `indices` are watched too. `checks` is replaced whenever a tensor has moved.
    """

    def __init__(
        self,
        model: nn.Module,
        readings: Readings,
        tensors: Sequence[Tensor],
        indices: Sequence[Tensor],
    ) -> None:
        self._watchlist = watchlist = Watchlist(readings.names, readings.searched)
        watchlist.add_hooks(None)
        watchlist.add_model(model, is_called=True)
        for holder, name in readings.variables:
            value = holder[name]
            if not (isinstance(value, ModuleType) and _is_library(value.__name__)):
                watchlist.add(holder, name)
        for tensor in tensors:
            watchlist.add_tensor(tensor)
        self._indices = indices
        self._log()
        self._values = self._values_now()

    def _log(self) -> None:
        self.by_value = [*(tensor.numpy() for tensor in self._indices), *self._watchlist.by_value]
        self.checks = Checks(self._watchlist.probes, self._watchlist.found)

    def _values_now(self) -> list[Any]:
        return [set(v) if isinstance(v, set) else v.tobytes() for v in self.by_value]

    def values_hold(self) -> bool:
        return not self.by_value or self._values_now() == self._values

    def value_probes(self) -> list[tuple[Probe, Any, Any]]:
        """`values_hold` as probes. A `bytearray` can be compared with a contiguous array."""
        probes = [
            (Probe.RESULT, (bytearray(was) if type(was) is bytes else was).__eq__, value)
            for was, value in zip(self._values, self.by_value, strict=True)
        ]
        if all(equals(value) is True for _, equals, value in probes):
            return probes
        return [(Probe.RESULT, Guard.values_hold, self)]

    def holds(self) -> bool:
        if not self.checks.holds():
            if not self._watchlist.is_alike():
                return False
            self._log()
        return self.values_hold()
