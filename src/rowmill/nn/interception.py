"""Handing lookups to `rm.fuse` while it traces a model, so that it sees each as one call."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from rowmill.ops import internals

Handler = Callable[[Any, tuple[Any, ...]], Tensor]  # takes a module and its arguments


class _Tracing(threading.local):
    handler: Handler | None = None


_tracing = _Tracing()
_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    before, _tracing.handler = _tracing.handler, handler
    try:
        yield
    finally:
        _tracing.handler = before


@internals.constant_in_graphs
def is_active() -> bool:
    return _tracing.handler is not None


@internals.constant_in_graphs
def _remember(module: nn.Module) -> bool:
    _modules[id(module)] = module
    return True


def look_up(module: nn.Module, *args: object) -> Tensor:
    """Stand in for a module's `forward` while `is_active()`."""
    _remember(module)
    return look_up_by_id(id(module), *args)


@internals.never_compiled
def look_up_by_id(number: int, *args: object) -> Tensor:
    """Make a lookup. This is the call in TorchDynamo's graphs, which cannot hold a module."""
    module: Any = _modules[number]
    if _tracing.handler is not None:
        return _tracing.handler(module, args)
    return own_forward(module)(*args)


def own_forward(module: nn.Module) -> Callable[..., Tensor]:
    """Return the lookup itself, without the module's hooks or a subclass's `forward`."""
    kind = next(own for own in type(module).__mro__ if own.__module__.startswith("rowmill.nn."))
    return kind.forward.__get__(module)  # type: ignore[attr-defined]
