"""`tables.user`: the module that a table's names in a `state_dict` lead to.

Loaders walk those names, and assign to what they find. A handle is no child of its `Tables`, so
that `parameters()` has only the stacks, and walking a model costs nothing for each table.
"""

import sys
from collections.abc import Callable
from typing import Any, NoReturn, SupportsIndex

import torch
from torch import Tensor

from rowmill.nn.key_maps import KeyMaps
from rowmill.nn.stacks import StackedTables, refuse_rewiring
from rowmill.nn.table_weight import TableWeight, table_weight
from rowmill.ops import internals

_KEY_ENTRIES = ("keys", "waiting", "seed")


class _Entries(dict[str, Tensor]):
    """This stands for a module's `_parameters` or `_buffers`, to which Accelerate assigns."""

    def __init__(self, entries: dict[str, Tensor], write: Callable[[str, Tensor], None]) -> None:
        super().__init__(entries)
        self._write = write

    def __setitem__(self, name: str, values: Tensor) -> None:
        # `functional_call` swaps tensors in and out here, and would leave its own values behind.
        if sys._getframe(1).f_globals["__name__"].startswith("torch."):
            raise TypeError(
                "one table of rm.Tables cannot be swapped for another tensor; pass its stack, by "
                "the name that named_parameters() gives"
            )
        self._write(name, values)


class TableHandle(torch.nn.Module):
    """This has one table's `weight`, and for raw keys its `keys`, `seed` and `waiting`."""

    _name: str
    _stack: StackedTables
    _key_maps: KeyMaps | None
    _weight: TableWeight | None

    def __init__(self, name: str, stack: StackedTables) -> None:
        super().__init__()
        vars(self).update(_name=name, _stack=stack, _key_maps=None, _weight=None)

    def attach(self, key_maps: KeyMaps | None) -> None:
        """Follow a change of the stack or the keys, and let go of their old memory."""
        vars(self)["_key_maps"] = key_maps
        if self._weight is not None:
            self._weight.refresh()

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling() or internals.is_transformed():
            return self._stack.weight[self._stack.span(self._name)]
        if self._weight is None:
            weight = vars(self)["_weight"] = table_weight(self._stack, self._name, lasting=True)
            return weight
        self._weight.refresh()
        return self._weight

    @property
    def _parameters(self) -> dict[str, Any]:
        return _Entries({"weight": self.weight}, self._load)

    @_parameters.setter
    def _parameters(self, _: object) -> None:
        pass  # as `Module.__init__` does

    @property
    def _buffers(self) -> dict[str, Any]:
        return _Entries(self._key_maps.entries_of(self._name) if self._key_maps else {}, self._load)

    @_buffers.setter
    def _buffers(self, _: object) -> None:
        pass

    def _load(self, name: str, values: Tensor) -> None:
        if name == "weight":
            self._stack.write(self._name, values)
            # transformers marks what it has loaded, and initialises the rest.
            if getattr(values, "_is_hf_initialized", False):
                vars(self._stack.weight)["_is_hf_initialized"] = True
        elif self._key_maps is not None:
            self._key_maps.load_entries({f"{self._name}.{name}": values})

    def __getattr__(self, name: str) -> Any:
        if name in _KEY_ENTRIES and name in (entries := self._buffers):
            return entries[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            if value is self._weight and value is not None:  # as after `+=`
                return
            if not (self._stack.weight.is_meta or self._name in self._stack.awaited):
                raise TypeError(
                    f"table {self._name!r} is part of a stacked parameter, so another tensor "
                    "cannot take its place or be tied to it; copy values with `.weight.data = ...`"
                )
            self._load(name, value)
        elif name in _KEY_ENTRIES and name in self._buffers:
            self._load(name, value)
        else:
            super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> NoReturn:
        raise TypeError(f"table {self._name!r} is copied and pickled only with its rm.Tables")

    def forward(self, *_: object) -> NoReturn:
        names = f"[{self._name!r}]"
        raise TypeError(
            f"a table is looked up through its rm.Tables: tables(ids, features={names})"
        )

    def extra_repr(self) -> str:
        place = self._stack.places[self._name]
        return f"{self._name!r}, {place.rows} x {place.width}"

    # All of these would be lost on the lookup.
    register_parameter = register_buffer = add_module = _apply = __delattr__ = refuse_rewiring
    register_forward_hook = register_forward_pre_hook = refuse_rewiring
    register_backward_hook = register_full_backward_hook = refuse_rewiring
    register_full_backward_pre_hook = refuse_rewiring
