"""Noticing that the tensors, modules or classes which a trace relies on have changed."""

import functools
import gc
import operator
from collections.abc import Callable, Collection, Iterable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from rowmill.kernels.jit.checks import Checks, Probe
from rowmill.nn.access import TableModule
from rowmill.ops import backend

_PLAIN = (bool, int, float, str, type(None))
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_ANSWERS: dict[Probe, Callable[[Any, Any], Any]] = {  # what each probe finds, but for addresses
    Probe.ITEM: operator.getitem,
    Probe.ATTRIBUTE: getattr,
    Probe.RESULT: operator.call,
    Probe.TYPE: lambda value, _: type(value),
    Probe.LENGTH: lambda value, _: len(value),
    Probe.TENSOR: lambda t, _: str((t.dtype, t.shape, backend.in_memory(t) and t.stride())),
}


def hooks_of(module: nn.Module | None) -> list[dict[int, Any]]:
    """Return a module's own hooks, or with None those that are on all modules."""
    if module is None:
        return [getattr(nn.modules.module, f"_global{kind}") for kind in _HOOKS]
    return [vars(module)[kind] for kind in _HOOKS]


def has_keys(example: Iterable[Any]) -> Callable[[Iterable[Any]], bool]:
    """Return a test of whether a mapping has the keys that this one has now, in the same order."""
    keys = list(example)
    return lambda mapping: list(mapping) == keys


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(own) for own in code.co_consts if isinstance(own, CodeType))
    return set(code.co_names).union(*inner)


def methods_of(kind: type) -> dict[str, Any]:
    """Return the functions, properties and the like that a class itself defines."""
    return {name: value for name, value in vars(kind).items() if hasattr(type(value), "__get__")}


def own_bases(kind: type) -> list[type]:
    """Return a module's class and its bases, short of `nn.Module`."""
    return [base for base in kind.__mro__ if base not in nn.Module.__mro__]


def names_read_by(module: nn.Module) -> set[str]:
    """Return the names that the methods of a module's class mention."""
    methods = [own for base in own_bases(type(module)) for own in methods_of(base).values()]
    functions = [getattr(method, "fget", method) for method in methods]
    codes = [function.__code__ for function in functions if isinstance(function, FunctionType)]
    return {"training"}.union(*map(_names_in, codes))


class Guard:
    """Holds while all that was added is as it was then. Call `start` after the last addition."""

    checks: Checks  # replaced whenever a tensor has moved

    def __init__(self) -> None:
        self._probes: list[tuple[Probe, Any, Any]] = []
        self._found: list[Any] = []  # while these live, no other object can take their addresses
        self._seen: dict[int, object] = {}

    def probe(self, kind: Probe, first: Any, second: Any = None) -> None:
        self._probes.append((kind, first, second))
        self._found.append(_ANSWERS[kind](first, second))

    def _is_new(self, holder: object) -> bool:
        is_new = id(holder) not in self._seen
        self._seen[id(holder)] = holder
        return is_new

    def _add_items(self, holder: dict[str, Any], names: Iterable[str]) -> None:
        for name in names:
            self.probe(Probe.ITEM, holder, name)

    def add_tensor(self, tensor: Tensor) -> None:
        self.probe(Probe.TYPE, tensor)
        if torch.is_grad_enabled():
            self.probe(Probe.ATTRIBUTE, tensor, "requires_grad")
        if tensor.layout is torch.strided:
            self.probe(Probe.TENSOR, tensor)

    def add_values(self, tensor: Tensor) -> None:
        """Watch what a small tensor holds."""
        self.probe(Probe.RESULT, functools.partial(torch.equal, tensor.clone()), tensor)

    def add_hooks(self, module: nn.Module | None) -> None:
        for hooks in hooks_of(module):
            self.probe(Probe.LENGTH, hooks)

    def add_class(self, kind: type) -> None:
        """Watch the methods of a class that Python lets a program change."""
        if self._is_new(kind):
            (own,) = gc.get_referents(vars(kind))  # the dict itself is quicker to probe
            self.probe(Probe.LENGTH, own)
            self._add_items(own, methods_of(kind))

    def add_order(self, mapping: Collection[Any]) -> None:
        if len(mapping) > 1 and self._is_new(mapping):
            self.probe(Probe.RESULT, has_keys(mapping), mapping)

    def add_attribute_count(self, holder: object) -> None:
        if type(own := getattr(holder, "__dict__", None)) is dict and self._is_new(own):
            self.probe(Probe.LENGTH, own)

    def add_model(self, model: nn.Module, is_called: bool = False) -> None:
        """Watch the modules, their hooks and methods, and the attributes that these mention.

        Args:
            is_called: the model's own hooks run in any case.
        """
        own = vars(model)
        if not is_called:
            self.add_hooks(model)
        self.probe(Probe.LENGTH, own)
        self.probe(Probe.TYPE, model)
        for base in own_bases(type(model)):
            self.add_class(base)
        if isinstance(model, TableModule):  # it is called, and its result is checked
            return
        self._add_items(own, own.keys() & (names_read_by(model) | {"_modules", "forward"}))
        for kind in ("_parameters", "_buffers", "_modules"):
            if own[kind] or kind == "_modules":
                self.probe(Probe.LENGTH, own[kind])
                self._add_items(own[kind], own[kind])
        for child in model.children():
            self.add_model(child)

    def start(self) -> "Guard":
        self.checks = Checks(self._probes, self._found)
        return self

    def accept_changes(self) -> None:
        """From now on, hold while all is as it is now."""
        self._found = [_ANSWERS[kind](first, second) for kind, first, second in self._probes]
        self.start()

    def _is_alike(self) -> bool:
        """Whether at most tensors have moved, and numbers been set anew to the values they had."""
        found = []
        for (kind, first, second), before in zip(self._probes, self._found, strict=True):
            try:
                now = _ANSWERS[kind](first, second)
            except (LookupError, AttributeError):
                return False
            if not (now is before or (type(now) is type(before) in _PLAIN and now == before)):
                return False
            found.append(now)
        self._found = found
        return True

    def holds(self) -> bool:
        if self.checks.holds():
            return True
        return self._is_alike() and bool(self.start())
