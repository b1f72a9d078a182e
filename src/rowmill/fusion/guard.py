"""Noticing that a model is no longer the one that was recorded.

The check runs before every call, so it is made of a few loops that Python runs natively.
"""

import contextlib
import operator
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType, ModuleType
from typing import Any

from torch import Tensor, nn

from rowmill.fusion.recording import LIBRARY_FOLDERS
from rowmill.fusion.shadow import GLOBAL_HOOKS, HOOKS, LOOKUPS, walk

_PLAIN = (bool, int, float, str, type(None))
_LONGEST = 256  # of the lists and dicts whose items are watched
_DEPTH = 2
_form = operator.attrgetter("shape", "requires_grad")
_full_form = operator.attrgetter("shape", "requires_grad", "dtype", "device", "layout", "__class__")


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


_LIBRARIES = sys.stdlib_module_names | {"numpy"}
_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}


class Guard:
    """Holds while the modules, their settings and hooks, and the forms of `tensors` are as now.

    `addresses` are those of the tensors at the last check. The values of `indices` are watched too.
    """

    def __init__(
        self,
        model: nn.Module,
        readings: Readings,
        tensors: Sequence[Tensor],
        indices: Sequence[Tensor],
    ) -> None:
        self._names = readings.names
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._sized: list[Any] = []
        self._empty: list[Any] = list(GLOBAL_HOOKS)
        for _, module in walk(model):
            self._watch_module(module, module is model)
        for holder, name in readings.variables:
            if not callable(holder[name]) and not isinstance(holder[name], ModuleType):
                self._watch(holder, name, _DEPTH)
        self._values = list(map(operator.getitem, self._holders, self._keys))
        self._lengths = list(map(len, self._sized))

        self._tensors, self._indices = list(tensors), list(indices)
        self._full_forms = self._describe()
        self._forms = list(map(_form, tensors))
        self._contiguous = [tensor for tensor in tensors if tensor.is_contiguous()]
        self._pin()
        self._index_bytes = [view.tobytes() for view in self._index_views]

    def _watch_module(self, module: nn.Module, is_root: bool) -> None:
        own = vars(module)
        if isinstance(module, LOOKUPS):  # it is called, and its result is checked
            return
        self._empty += [] if is_root else [own[kind] for kind in HOOKS]
        self._sized.append(own)
        for name in own.keys() & self._names - _BOOKKEEPING:
            self._watch(own, name, _DEPTH)
        for kind in ("_modules", "_parameters", "_buffers"):
            self._sized += [own[kind]] if own[kind] else []
            for name in own[kind]:
                self._watch(own[kind], name, 0)
            if kind == "_modules" and own[kind]:  # deleting from a Sequential makes a new dict
                self._watch(own, kind, 0)

    def _watch(self, holder: Any, key: Any, depth: int) -> None:
        value = holder[key]
        self._holders.append(holder)
        self._keys.append(key)
        if not depth or isinstance(value, Tensor | nn.Module | ModuleType | type):
            return
        if isinstance(value, list | dict) and len(value) <= _LONGEST:
            self._sized.append(value)
            for inner in value if isinstance(value, dict) else range(len(value)):
                self._watch(value, inner, depth - 1)
        elif isinstance(getattr(value, "__dict__", None), dict) and not callable(value):
            for name in vars(value).keys() & self._names:
                self._watch(vars(value), name, depth - 1)

    def _describe(self) -> list[Any]:
        return [(_full_form(tensor), tensor.is_neg()) for tensor in self._tensors]

    def _pin(self) -> None:
        """While this holds their memory, no other tensor can take one of these addresses."""
        self._pinned = [tensor.detach() for tensor in self._tensors]
        self._index_views = [tensor.numpy() for tensor in self._indices]
        self.addresses = list(map(Tensor.data_ptr, self._tensors))

    def _settings_are_equal(self, values: list[Any]) -> bool:
        """A number that is set anew before each step is another object with the same value."""
        return all(
            new is old or (type(new) is type(old) and type(old) in _PLAIN and new == old)
            for new, old in zip(values, self._values, strict=True)
        )

    def holds(self) -> bool:
        try:
            values = list(map(operator.getitem, self._holders, self._keys))
        except LookupError:
            return False
        if any(map(operator.is_not, values, self._values)) and not self._settings_are_equal(values):
            return False
        if any(self._empty) or list(map(len, self._sized)) != self._lengths:
            return False
        if list(map(Tensor.data_ptr, self._tensors)) != self.addresses:
            if self._describe() != self._full_forms:
                return False
            self._pin()
        if self._indices and [view.tobytes() for view in self._index_views] != self._index_bytes:
            return False
        return list(map(_form, self._tensors)) == self._forms and all(
            map(Tensor.is_contiguous, self._contiguous)
        )
