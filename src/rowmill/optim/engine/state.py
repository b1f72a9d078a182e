"""An optimizer's state: its memory, and its form in a `state_dict`."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rowmill.kernels.jit import memory
from rowmill.ops import backend, internals

Counters = dict[str, float]  # the numbers that a whole parameter keeps, such as "iter"
ParameterState = dict[str, Any]  # those, its tensors by row, and whatever else was loaded

KINDS = ("vector", "scalar", "count")
_CLOCKS = ("iter", "step")
RESERVED = ("iter",)


def _form(param: Tensor, rows: int, kind: str) -> tuple[tuple[int, ...], torch.dtype]:
    if kind == "count":
        return (rows,), torch.int64
    return param.shape if kind == "vector" else (rows,), backend.compute_dtype(param.dtype)


def allocate(param: Tensor, rows: int, kinds: Mapping[str, str]) -> dict[str, Tensor]:
    """Return zeros for each state.

    On the CPU a row's scalars lie side by side, for one cache miss.
    """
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


def _check_shape(name: str, value: object, shape: tuple[int, ...]) -> None:
    if not isinstance(value, Tensor) or value.shape != shape:
        found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(
            f"the optimizer's state {name!r} must have shape {list(shape)}, not {found}"
        )


def bind(state: ParameterState, param: Tensor, rows: int, kinds: Mapping[str, str]) -> None:
    """Make a parameter's state if it is missing, and move it if the parameter has moved."""
    with internals.inference_mode(False):
        if missing := {name: kind for name, kind in kinds.items() if name not in state}:
            state.update(allocate(param, rows, missing))
        for name, kind in kinds.items():
            shape, dtype = _form(param, rows, kind)
            _check_shape(name, state[name], shape)
            state[name] = state[name].to(param.device, dtype)


def _as_tensor(value: object) -> object:
    if isinstance(value, int | float):
        dtype = torch.int64 if isinstance(value, int) else torch.float64
        return torch.tensor(value, dtype=dtype, device=backend.CPU)
    return value.contiguous() if isinstance(value, Tensor) else value


def share(state: ParameterState) -> None:
    """Move a parameter's state to shared memory, its clocks as tensors."""
    with internals.inference_mode(False):
        for name, value in state.items():
            if isinstance(value := _as_tensor(value), Tensor):
                state[name] = (value if value.is_shared() else value.clone()).share_memory_()


def save(state: Mapping[str, Any]) -> ParameterState:
    """Return a parameter's state as tensors."""
    return {name: _as_tensor(value) for name, value in state.items()}


def load(
    given: Mapping[str, Any], param: Tensor, rows: int, kinds: Mapping[str, str]
) -> ParameterState:
    """Return a copy of saved state in the layout and types that a step wants."""
    saved, state = dict(given), {}
    for name in saved.keys() - kinds.keys():
        value = saved[name]
        if name in _CLOCKS or (isinstance(value, Tensor) and value.dim() == 0):
            state[name] = int(saved.pop(name)) if name in _CLOCKS else saved.pop(name).item()
    # A parameter that never had a gradient has nothing but clocks.
    if any(isinstance(value, Tensor) for value in saved.values()):
        if missing := kinds.keys() - saved.keys():
            raise ValueError(f"the saved state lacks {sorted(missing)}; is it another optimizer's?")
        for name, kind in kinds.items():
            _check_shape(name, saved[name], _form(param, rows, kind)[0])
        for name, tensor in allocate(param, rows, kinds).items():
            state[name] = tensor.copy_(saved.pop(name).detach())
    return state | copy.deepcopy(saved)
