"""What every module that holds a table's weight does when it is saved, loaded, copied or moved."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rowmill.ops import backend
from rowmill.ops.state import decay, ledger


def as_matrix(values: Any, name: str) -> Tensor:
    """A 2-D tensor. It shares an array's memory where torch can, and where it may be written."""
    if isinstance(values, np.ndarray):
        shareable = (
            values.flags.writeable and values.dtype.isnative and min(values.strides, default=0) >= 0
        )
        values = torch.from_numpy(
            values if shareable else values.astype(values.dtype.newbyteorder("="))
        )
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor or a NumPy array, not {type(values).__name__}")
    if values.dim() != 2:
        raise ValueError(f"{name} must be [rows, dim], not {list(values.shape)}")
    return values


class _SettlesCopy:
    """Stands in a module's state, to settle the decay of a deep copy that has no optimizer.

    Such a copy, an average of the weights for one, is written to directly and has no `settle()`.
    Whether an optimizer is copied too is known only at the end, when the memo is dropped.
    """

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # an unpickled weight may share its memory with the original

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        if (copied := copy.deepcopy(self._weight, memo)) is not self._weight:
            weakref.finalize(self, _settle_unowned, copied)  # the memo alone keeps `self`


def _settle_unowned(weight: Tensor) -> None:
    if not ledger.of(weight).optimizers:
        decay.settle(weight)


class HoldsTable(torch.nn.Module):
    """Keeps `weight` on huge pages, and its pending decay with it."""

    weight: Tensor
    _bits = 0  # of quantised rows

    def _own_weight(self) -> Tensor | None:
        return self._parameters.get("weight")  # a parametrization takes it away

    def _adopt_weight(self) -> None:
        if (weight := self._own_weight()) is not None:
            ledger.of(weight).is_table = True

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._adopt_weight()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        weight = self._own_weight()
        if weight is not None and (values := decay.for_state_dict(weight)) is not weight:
            destination[prefix + "weight"] = values

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        weight = self._own_weight()
        if weight is None or prefix + "weight" not in state_dict:
            return super()._load_from_state_dict(state_dict, prefix, *others)
        decay.settle(weight)
        super()._load_from_state_dict(state_dict, prefix, *others)
        return decay.restore_saved(weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = self._own_weight()
        pending = None if before is None else decay.pending(before)
        address = before.data_ptr() if before is not None and backend.in_memory(before) else 0
        super()._apply(fn, recurse)
        self._adopt_weight()
        after = self._own_weight()
        if after is not None and backend.in_memory(after) and after.data_ptr() != address:
            backend.use_huge_pages(after)
        if after is not None and pending is not None:
            ledger.of(after).decay = None if after.is_meta else pending
        return self

    def __getstate__(self) -> dict[str, Any]:
        state, weight = super().__getstate__(), self._own_weight()
        if weight is not None and (pending := decay.pending(weight)) is not None:
            state["_pending_decay"] = (pending.stamps, pending.product)
            state["_settles_copy"] = _SettlesCopy(weight)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        pending = state.pop("_pending_decay", None)
        state.pop("_settles_copy", None)
        super().__setstate__(state)
        self._adopt_weight()
        if (weight := self._own_weight()) is not None:
            backend.use_huge_pages(weight)
            if pending is not None:
                ledger.of(weight).decay = decay.PendingDecay(*pending)
