"""What every module that holds a table's weight does when it is saved, loaded, copied or moved."""

import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from rowmill.migrations.engine import upgrade_table
from rowmill.nn import packed_rows
from rowmill.ops import backend
from rowmill.ops.state.table import find_state, state_of, stored_rows


def as_matrix(values: Tensor | np.ndarray, name: str) -> Tensor:
    """Return a 2-D tensor.

    It shares an array's memory where torch can, and where it may be written.
    """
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


def _note_replication(parent: torch.nn.Module, _: str, child: torch.nn.Module | None) -> None:
    """Tables must give DDP a gradient that it can reduce, also from outside its forward."""
    if isinstance(parent, DistributedDataParallel) and child is not None:
        ignored = getattr(parent, "parameters_to_ignore", ())
        for name, param in child.named_parameters():
            if name not in ignored and (state := find_state(param)) is not None:
                state.replicas.add(parent)


@functools.cache
def _watch_for_replication() -> None:
    register_module_module_registration_hook(_note_replication)


class TableHolder(torch.nn.Module):
    """This keeps `weight` on huge pages, and makes it known as a table's."""

    weight: Tensor

    def _own_weight(self) -> Tensor | None:
        return self._parameters.get("weight")  # a parametrization takes it away

    def _adopt_weight(self) -> None:
        _watch_for_replication()
        if (weight := self._own_weight()) is not None:
            state_of(weight).is_table = True

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        super().register_parameter(name, None if param is None else packed_rows.parameter_of(param))
        self._adopt_weight()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self._address()
        super()._apply(fn, recurse)
        self._adopt_weight()
        if (weight := self._own_weight()) is not None and self._address() != before:
            backend.use_huge_pages(weight)
        return self

    def _address(self) -> int:
        if (weight := self._own_weight()) is None or not backend.in_memory(stored_rows(weight)):
            return 0
        return stored_rows(weight).data_ptr()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._adopt_weight()
        if (weight := self._own_weight()) is not None:
            backend.use_huge_pages(weight)
        upgrade_table(self)


def output_dtype_after(
    fn: Callable[[Tensor], Tensor], dtype: torch.dtype | None
) -> torch.dtype | None:
    """Return what a quantised table's lookups give once a module's `to` has applied `fn`."""
    result = fn(torch.empty(0, dtype=dtype or torch.float32, device="cpu")).dtype
    return result if result.is_floating_point and result is not torch.float32 else None
