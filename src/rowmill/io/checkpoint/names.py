"""The names of a model's entries, which must not depend on how it is wrapped.

`torch.compile` and `DistributedDataParallel` each put a level of their own into the names of the
module that they wrap. A checkpoint leaves those levels out.
"""

import itertools

from torch import nn
from torch.nn.parallel import DistributedDataParallel

_COMPILED = "_orig_mod"


def _wrapped_child(module: nn.Module) -> str | None:
    if isinstance(module, DistributedDataParallel):
        return "module"
    return _COMPILED if _COMPILED in dict(module.named_children()) else None


def unwrapped(model: nn.Module) -> nn.Module:
    while child := _wrapped_child(model):
        model = getattr(model, child)
    return model


def plain_names(model: nn.Module, names: list[str]) -> dict[str, str]:
    """Map each of the model's names to the one that it would have without any wrappers."""
    levels = {
        f"{path}.{child}"
        for path, module in model.named_modules(remove_duplicate=False)
        if (child := _wrapped_child(module))
    }

    def plain(name: str) -> str:
        parts = name.split(".")
        paths = itertools.accumulate(parts, "{}.{}".format)
        return ".".join(part for part, path in zip(parts, paths, strict=True) if path not in levels)

    found = {name: plain(name) for name in names}
    # A subclass of a wrapper may have an entry of its own with the name of one that it wraps.
    return found if len(set(found.values())) == len(found) else {name: name for name in names}
