"""Catches the readers of a weight that no Python class can: native code that is handed the tensor.

`torch.tensor(weight)` and TorchScript are such. While decay is pending a weight carries one more
dispatch key, so that any operation on it comes here first.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from rowmill.ops import internals

# These read no values, and pass without a stop. The first is how `.data` checks what it is given.
_VALUELESS = """_has_compatible_shallow_copy_type empty_like zeros_like ones_like new_empty
    new_zeros new_ones new_full is_pinned"""

_handlers: list[Callable[..., object]] = []  # the one that `install` made


@functools.cache
def install(settle: Callable[[Tensor], None]) -> object:
    """Have `settle` called on every wired tensor that an operation is about to use."""

    @internals.never_compiled
    def tripped(operation: Callable[..., object], *args: object, **kwargs: object) -> object:
        with internals.ignoring_spare_key(), internals.ignoring_subclasses():
            for leaf in internals.tree_leaves((args, kwargs)):
                if isinstance(leaf, Tensor) and internals.has_spare_key(leaf):
                    settle(leaf)
                    with internals.ignoring_transforms():  # it may be an alias that nobody knew
                        internals.set_data(leaf, unwired(leaf))
            return operation(*args, **kwargs)

    everything, aten = (torch.library.Library(name, "IMPL") for name in ("_", "aten"))
    everything.fallback(tripped, internals.SPARE_KEY)
    for name in _VALUELESS.split():
        aten.impl(name, torch.library.fallthrough_kernel, internals.SPARE_KEY)
    _handlers.append(tripped)
    return everything, aten  # the registrations last as long as these


@internals.never_compiled
def _tripped_by_name(name: str, /, *args: object, **kwargs: object) -> object:
    return _handlers[0](internals.operator_named(name), *args, **kwargs)


@functools.cache
def install_by_name(spaces: tuple[str, ...] = ("aten", "prims")) -> object:
    """Repeat the registration for each operator in some namespaces, which takes a moment.

    Under a dispatch mode torch cannot call a fallback that is written in Python, and a compiled
    graph's first run is under one.
    """
    libraries = {space: torch.library.Library(space, "IMPL") for space in spaces}
    for name in internals.operator_names():
        space, _, own = name.partition("::")
        if space in spaces and own not in _VALUELESS.split():
            handler = functools.partial(_tripped_by_name, name)
            libraries[space].impl(own, handler, internals.SPARE_KEY)
    return libraries


@functools.cache
def wrap_dlpack() -> None:
    """Have `to_dlpack` export a fresh alias of its tensor, under every name that modules gave it.

    It reads a tensor's memory without asking the tensor's class or the dispatcher. Making the alias
    applies the pending decay, and while the alias lives, steps leave none pending.
    """

    def wrapped(export: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(export)
        def to_dlpack(data: Tensor, **options: object) -> object:
            # A table follows the first alias as one of its own, and does not know the second.
            return export(data.detach().detach() if isinstance(data, Tensor) else data, **options)

        return to_dlpack

    exports = (getattr(torch._C, name, None) for name in ("_to_dlpack", "_to_dlpack_versioned"))
    wrappers = {id(export): wrapped(export) for export in exports if export is not None}
    for module in list(sys.modules.values()):
        # Unlike `vars`, this does not set off the import of a lazy module.
        names = (
            object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}
        )
        for name, value in list(names.items()):
            if id(value) in wrappers:
                names[name] = wrappers[id(value)]


def wired(tensor: Tensor) -> Tensor:
    """Return an alias with the key, to become the tensor's `data`."""
    with internals.inference_mode(tensor.is_inference()):
        return internals.with_spare_key(tensor)


def unwired(tensor: Tensor) -> Tensor:
    with internals.inference_mode(tensor.is_inference()):
        blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return blank.set_(tensor.untyped_storage(), *place)
