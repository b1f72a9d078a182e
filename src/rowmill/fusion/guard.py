"""Noticing that a model is no longer the one that was recorded.

The check runs before every call, so it is made of a few loops that Python runs natively.
"""

import contextlib
import sys
from collections.abc import Collection, Iterator, Sequence
from operator import attrgetter, getitem, is_
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from rowmill.fusion.recording import LIBRARY_FOLDERS
from rowmill.fusion.shadow import GLOBAL_HOOKS, HOOKS, LOOKUPS, Compiled, walk
from rowmill.ops import backend

_PLAIN = (bool, int, float, str, type(None))
_LONGEST = 256  # of the lists and dicts whose items are watched
_DEPTH = 2
_LIBRARIES = sys.stdlib_module_names | {"numpy"}
_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}
_shape, _training_form = attrgetter("shape"), attrgetter("shape", "requires_grad")
_full_form = attrgetter("shape", "dtype", "device")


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
    """Entries of dicts and lists that must stay as they are. Of attributes, only `names` count."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._sized: list[Any] = []
        self._children: list[dict[str, Any]] = []
        self._hooks: list[Any] = []

    def add_hooks(self, module: nn.Module | None) -> None:
        """There must be none on this module, or with None, none on all modules."""
        self._hooks += GLOBAL_HOOKS if module is None else [vars(module)[kind] for kind in HOOKS]

    def add_module(self, module: nn.Module) -> None:
        own = vars(module)
        self._sized.append(own)
        for name in (own.keys() & self._names) - _BOOKKEEPING:
            self.add(own, name)
        for kind in ("_parameters", "_buffers"):
            for name in own[kind]:
                self.add(own[kind], name)
        if isinstance(module, nn.ParameterList | nn.ParameterDict):
            self._sized.append(own["_parameters"])
        if own["_modules"] or isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            self._children.append(own["_modules"])
            self.add(own, "_modules", depth=0)  # deleting from a container makes a new dict

    def add(self, holder: Any, key: Any, depth: int = _DEPTH) -> None:
        value = holder[key]
        self._holders.append(holder)
        self._keys.append(key)
        if not depth or isinstance(value, Tensor | nn.Module | ModuleType | type | Compiled):
            return
        if isinstance(value, list | dict) and len(value) <= _LONGEST:
            self._sized.append(value)
            for inner in value if isinstance(value, dict) else range(len(value)):
                self.add(value, inner, depth - 1)
        elif isinstance(getattr(value, "__dict__", None), dict) and not callable(value):
            for name in vars(value).keys() & self._names:
                self.add(vars(value), name, depth - 1)

    def freeze(self) -> None:
        """Note how everything is now."""
        self._values = list(map(getitem, self._holders, self._keys))
        self._lengths = list(map(len, self._sized))
        self._children_then = list(map(dict, self._children))

    def _are_equal(self) -> bool:
        """A number that is set anew before each step is another object with the same value."""
        return all(
            new is old or (type(new) is type(old) and type(old) in _PLAIN and new == old)
            for new, old in zip(map(getitem, self._holders, self._keys), self._values, strict=True)
        )

    def holds(self) -> bool:
        try:
            return (
                (
                    all(map(is_, map(getitem, self._holders, self._keys), self._values))
                    or self._are_equal()
                )
                and self._children == self._children_then
                and not any(self._hooks)
                and list(map(len, self._sized)) == self._lengths
            )
        except LookupError:
            return False


class Guard:
    """Holds while the modules, their settings and hooks, and the forms of `tensors` are as now.

    The values of `indices` are watched too. `addresses` is a new list whenever a tensor has moved.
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
        watchlist.freeze()

        self._tensors, self._indices = list(tensors), list(indices)
        self._form = _training_form if torch.is_grad_enabled() else _shape
        self._full_forms, self._forms = self._describe(), list(map(self._form, tensors))
        self._contiguous = list(filter(Tensor.is_contiguous, tensors))
        self._pin()
        self._index_bytes = [view.tobytes() for view in self._index_views]

    def _describe(self) -> list[Any]:
        return [(_full_form(t), backend.in_memory(t) and t.stride()) for t in self._tensors]

    def _pin(self) -> None:
        """While this holds their memory, no other tensor can take one of these addresses."""
        self._pinned = [tensor.detach() for tensor in self._tensors]
        self._index_views = [tensor.numpy() for tensor in self._indices]
        self.addresses = list(map(Tensor.data_ptr, self._tensors))

    def holds(self) -> bool:
        if not self._watchlist.holds():
            return False
        if list(map(Tensor.data_ptr, self._tensors)) != self.addresses:
            if self._describe() != self._full_forms:
                return False
            self._pin()
        if self._indices and [view.tobytes() for view in self._index_views] != self._index_bytes:
            return False
        return list(map(self._form, self._tensors)) == self._forms and all(
            map(Tensor.is_contiguous, self._contiguous)
        )
