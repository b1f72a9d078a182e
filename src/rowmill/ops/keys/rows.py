"""The values that a raw key's row starts with, and writing to scattered rows."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from rowmill.kernels.jit.launch import task_count
from rowmill.kernels.keys import rows as kernels
from rowmill.ops import backend
from rowmill.ops.state.commit import Commit


def mix(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's one-to-one scrambling of int64, as uint64. Checkpoints depend on it."""
    mixed = numbers.view(np.uint64) + np.uint64(kernels.MIX_START)
    for shift, factor in kernels.MIX_ROUNDS:
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


@functools.cache
def _normal_quantiles() -> Tensor:
    levels = (torch.arange(2**16, dtype=torch.float64, device="cpu") + 0.5) / 2**16
    return torch.special.ndtri(levels).float()


def initial_values(keys: np.ndarray, seeds: np.ndarray, width: int) -> np.ndarray:
    """N(0, 1) in float32, from nothing but each key and its seed."""
    count, quantiles = -(-width // 4), _normal_quantiles().numpy()
    if backend.forced_portable:
        words = mix((mix(keys) ^ mix(seeds))[:, None] + np.arange(count, dtype=np.uint64))
        return quantiles.take(words.view(np.uint16)[:, :width])
    keys, seeds = (np.ascontiguousarray(numbers, np.int64) for numbers in (keys, seeds))
    values = np.empty((len(keys), 4 * count), np.float32)
    kernels.draw()(
        task_count(values.size // 16),
        keys=keys.ctypes.data,
        seeds=seeds.ctypes.data,
        count=len(keys),
        words=count,
        quantiles=quantiles.ctypes.data,
        out=values.ctypes.data,
    )
    return values[:, :width]


def _row_bytes(tensor: Tensor) -> int:
    """The size of a row, or 0 if its elements do not lie side by side."""
    shape, strides = tensor.shape, tensor.stride()
    if len(shape) > 2 or (len(shape) == 2 and shape[1] > 1 and strides[1] != 1):
        return 0
    return math.prod(shape[1:]) * tensor.element_size()


def plan_rows(commit: Commit, target: Tensor, rows: np.ndarray, values: Tensor | float) -> None:
    """Have `commit` do `target[rows] = values`, for distinct int64 rows and an unguarded target."""
    if not len(rows):
        return
    if (last := int(rows.view(np.uint64).max())) >= target.shape[0]:
        raise IndexError(f"cannot write row {last} of a tensor that has {len(target)} rows")
    if isinstance(values, Tensor):
        values = values.to(target.device, target.dtype)
    else:
        values = target.new_full((1, *target.shape[1:]), values)
    size = _row_bytes(target)
    if backend.forced_portable or not (
        backend.in_memory(target) and _row_bytes(values) == size > 0
    ):
        numbers = torch.from_numpy(rows).to(target.device)
        commit.call(
            target.data.index_copy_, 0, numbers, values.expand(len(rows), *target.shape[1:])
        )
        return
    rows, item = np.ascontiguousarray(rows), target.element_size()
    launch = kernels.put_rows(math.gcd(size, 64)).prepare(
        task_count(len(rows) * (2 + size // 64)),
        target=target.data_ptr(),
        target_stride=target.stride(0) * item,
        rows=rows.ctypes.data,
        count=len(rows),
        source=values.data_ptr(),
        source_stride=values.stride(0) * item if values.shape[0] > 1 else 0,
        size=size,
    )
    commit.launch(launch, (target, rows, values))


def put_rows(target: Tensor, rows: np.ndarray, values: Tensor) -> None:
    plan_rows(commit := Commit(), target, rows, values)
    commit.run()
