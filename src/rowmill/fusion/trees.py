"""Walking through the containers that hold a call's arguments and results."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any


def replace(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of `tree` with `change(leaf)` for each leaf that is an instance of `kind`."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, tuple | list):
        items = [replace(item, kind, change) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, slice):
        return slice(*replace((tree.start, tree.stop, tree.step), kind, change))
    if isinstance(tree, dict):
        result = copy.copy(tree)
        for key, item in tree.items():
            result[key] = replace(item, kind, change)
        return result
    if is_record(tree):
        result = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(result, field.name, replace(getattr(tree, field.name), kind, change))
        return result
    return tree


def is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def items_of(tree: Any) -> Any:
    """What a container holds, in the order in which `replace` visits it. None for anything else."""
    if isinstance(tree, tuple | list):
        return tree
    if isinstance(tree, dict):
        return tree.values()
    if is_record(tree):
        return [getattr(tree, field.name) for field in dataclasses.fields(tree)]
    return None


def ends(tree: Any) -> list[Any]:
    """All that is in `tree` and is not a container."""
    items = items_of(tree)
    return [tree] if items is None else [end for item in items for end in ends(item)]


def outline(tree: Any) -> Any:
    """Equal to a later outline as long as the containers hold the same objects."""
    if (items := items_of(tree)) is None:
        return id(tree)
    return [*map(outline, items), *(tree if isinstance(tree, dict) else ())]


def leaves(tree: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    replace(tree, kind, lambda leaf: (found.append(leaf), leaf)[1])  # type: ignore[func-returns-value]
    return found
