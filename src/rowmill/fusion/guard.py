"""Noticing that a model is no longer the one that was recorded."""

import contextlib
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Sequence, Sized
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from rowmill.fusion.recording import LIBRARY_FOLDERS
from rowmill.fusion.shadow import LOOKUPS, hooks_of, walk
from rowmill.kernels.dense.checks import Checks, Probe
from rowmill.ops import backend

_PLAIN = (bool, int, float, str, type(None))
_LONGEST = 256  # of the lists and dicts whose items are watched
_DEPTH = 2
_LIBRARIES = sys.stdlib_module_names | {"numpy"}
_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}
_ANSWERS: dict[Probe, Callable[[Any, Any], Any]] = {  # what each probe finds, but for addresses
    Probe.ITEM: operator.getitem,
    Probe.ATTRIBUTE: getattr,
    Probe.TYPE: lambda value, _: type(value),
    Probe.LENGTH: lambda value, _: len(value),
    Probe.TENSOR: lambda t, _: str((t.dtype, t.shape, backend.in_memory(t) and t.stride())),
}


class Readings:
    """The names that the model's code mentions, and the variables outside it that it can read."""

    def __init__(self) -> None:
        self.names = {"training", "forward"}
        self.variables: list[tuple[dict[str, Any], str]] = []
        self._seen: set[CodeType] = set()

    def _note(self, frame: FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        if code in self._seen:
            return
        self._seen.add(code)
        is_own = not code.co_filename.startswith(LIBRARY_FOLDERS)
        if is_own or "self" in code.co_varnames[:1]:
            self.names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
        if is_own and frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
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
    """What must stay as it is. Of modules' and other objects' attributes, only `names` count."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self.probes: list[tuple[Probe, Any, Any]] = []
        self.found: list[Any] = []  # while these live, no other object can take their addresses

    def _probe(self, kind: Probe, first: Any, second: Any = None) -> None:
        self.probes.append((kind, first, second))
        self.found.append(_ANSWERS[kind](first, second))

    def add_hooks(self, module: nn.Module | None) -> None:
        """Those of this module, or with None, those of all modules."""
        for hooks in hooks_of(module):
            self._probe(Probe.LENGTH, hooks)

    def add_module(self, module: nn.Module) -> None:
        own = vars(module)
        self._probe(Probe.LENGTH, own)
        for name in (own.keys() & self._names) - _BOOKKEEPING:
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
        value = holder[key]
        if not depth or isinstance(value, Tensor | nn.Module | ModuleType | type):
            return
        if isinstance(value, list | dict) and len(value) <= _LONGEST:
            self._probe(Probe.LENGTH, value)
            for inner in value if isinstance(value, dict) else range(len(value)):
                self.add(value, inner, depth - 1)
        elif isinstance(getattr(value, "__dict__", None), dict) and not callable(value):
            for name in vars(value).keys() & self._names:
                self.add(vars(value), name, depth - 1)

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
        except LookupError:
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
        self._watchlist = watchlist = Watchlist(readings.names)
        watchlist.add_hooks(None)
        for _, module in walk(model):
            if not isinstance(module, LOOKUPS):  # those are called, and their results checked
                watchlist.add_module(module)
                if module is not model:
                    watchlist.add_hooks(module)
        for holder, name in readings.variables:
            if not callable(holder[name]) and not isinstance(holder[name], ModuleType):
                watchlist.add(holder, name)
        for tensor in tensors:
            watchlist.add_tensor(tensor)
        self.indices = indices
        self._log()
        self._index_bytes = [view.tobytes() for view in self._index_views]

    def _log(self) -> None:
        self._index_views = [tensor.numpy() for tensor in self.indices]
        self.checks = Checks(self._watchlist.probes, self._watchlist.found)

    def indices_hold(self) -> bool:
        return not self.indices or [v.tobytes() for v in self._index_views] == self._index_bytes

    def holds(self) -> bool:
        if not self.checks.holds():
            if not self._watchlist.is_alike():
                return False
            self._log()
        return self.indices_hold()
