"""The memory of an optimizer's state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rowmill.kernels import memory
from rowmill.ops import backend

KINDS = ("vector", "scalar", "count")


def _form(param: Tensor, rows: int, kind: str) -> tuple[Any, torch.dtype]:
    if kind == "count":
        return (rows,), torch.int64
    return param.shape if kind == "vector" else (rows,), backend.compute_dtype(param.dtype)


def allocate(param: Tensor, rows: int, kinds: Mapping[str, str]) -> dict[str, Tensor]:
    """Zeros for each state. On the CPU a row's scalars lie side by side, for one cache miss."""
    forms = {name: _form(param, rows, kind) for name, kind in kinds.items()}
    if not backend.in_memory(param) or param.dtype not in backend.DTYPE_NAMES:
        return {name: param.new_zeros(shape, dtype=dtype) for name, (shape, dtype) in forms.items()}
    fields = [(name, "i8") for name, kind in kinds.items() if kind == "count"]
    fields += [(name, "f4") for name, kind in kinds.items() if kind == "scalar"]
    result = {}
    if fields:
        record = np.dtype(fields, align=True)
        records = memory.zeros(rows * record.itemsize).view(record)
        result = {name: torch.from_numpy(records[name]) for name, _ in fields}
    for name in kinds.keys() - result.keys():
        zeros = memory.zeros(4 * param.numel()).view(np.float32)
        result[name] = torch.from_numpy(zeros.reshape(param.shape))
    return {name: result[name] for name in kinds}


def _check_shape(name: str, value: Any, shape: Any) -> None:
    if not isinstance(value, Tensor) or value.shape != shape:
        found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(
            f"the optimizer's state {name!r} must have shape {list(shape)}, not {found}"
        )


def bind(state: dict[str, Any], param: Tensor, rows: int, kinds: Mapping[str, str]) -> list[Tensor]:
    """A parameter's state, made if it is missing, and following the parameter if that has moved."""
    if missing := {name: kind for name, kind in kinds.items() if name not in state}:
        with torch.inference_mode(False):
            state.update(allocate(param, rows, missing))
    tensors = []
    for name, kind in kinds.items():
        (shape, dtype), value = _form(param, rows, kind), state[name]
        _check_shape(name, value, shape)
        if value.dtype != dtype or value.device != param.device:
            value = state[name] = value.to(param.device, dtype)
        tensors.append(value)
    return tensors


def as_tally(value: Any) -> Tensor:
    """A number that belongs to a whole parameter, such as its clock, as a tensor."""
    number = value.item() if isinstance(value, Tensor) else value
    dtype = torch.int64 if isinstance(number, int) else torch.float64
    with torch.inference_mode(False):
        return torch.tensor(number, dtype=dtype, device="cpu")


def load(
    saved: Mapping[str, Any], param: Tensor, rows: int, kinds: Mapping[str, str]
) -> dict[str, Any]:
    """A copy of saved state in the layout and types that a step wants."""
    present = {name: kind for name, kind in kinds.items() if name in saved}
    for name, kind in present.items():
        _check_shape(name, saved[name], _form(param, rows, kind)[0])
    state: dict[str, Any] = allocate(param, rows, present)
    for name, value in saved.items():
        if name in present:
            state[name].copy_(value.detach())
        else:
            state[name] = value.detach().clone() if isinstance(value, Tensor) else value
    return state
