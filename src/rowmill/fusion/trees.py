"""Walking through the tuples, lists, dicts and slices that hold a call's arguments and results."""

import copy
from collections.abc import Callable
from typing import Any

import torch


def replace(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of `tree` with `change(leaf)` for each leaf that is an instance of `kind`."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, tuple | list):
        items = [replace(item, kind, change) for item in tree]
        if type(tree) is torch.Size and any(type(item) is not int for item in items):
            return tuple(items)
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, slice):
        return slice(*replace((tree.start, tree.stop, tree.step), kind, change))
    if isinstance(tree, dict):
        result = copy.copy(tree)
        for key, item in tree.items():
            dict.__setitem__(result, key, replace(item, kind, change))  # torch.fx's are read-only
        return result
    return tree


def leaves(tree: Any, kind: Any = object) -> list[Any]:
    """Return the leaves that are instances of `kind`, in the order in which `replace` goes."""
    if isinstance(tree, slice):
        tree = tree.start, tree.stop, tree.step
    elif isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, tuple | list):
        return [leaf for item in tree for leaf in leaves(item, kind)]
    return [tree] if isinstance(tree, kind) else []
