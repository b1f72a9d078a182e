"""The values that a raw key's row starts with, and writing to scattered rows."""

import functools
import math
import struct
import sys

import numpy as np
import torch
from torch import Tensor

from rowmill.kernels.jit.launch import task_count
from rowmill.kernels.keys import rows as kernels
from rowmill.ops import backend
from rowmill.ops.state.commit import Commit

_PATTERNS = {torch.float32: "ff", torch.float64: "d", torch.int64: "q"}  # formats of 8 bytes


def mix(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's one-to-one scrambling of int64, as uint64. Checkpoints depend on it."""
    mixed = numbers.view(np.uint64) + np.uint64(kernels.MIX_START)
    for shift, factor in kernels.MIX_ROUNDS:
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


@functools.cache
def _normal_quantiles() -> np.ndarray:
    levels = (torch.arange(2**16, dtype=torch.float64, device="cpu") + 0.5) / 2**16
    return torch.special.ndtri(levels).float().numpy()


class RowList:
    """Distinct int64 rows that are about to be written, in any number of tensors."""

    __slots__ = ("address", "last", "numbers", "tasks")

    def __init__(self, numbers: np.ndarray) -> None:
        self.numbers = numbers = np.ascontiguousarray(numbers)
        self.address, self.tasks = numbers.ctypes.data, task_count(2 * len(numbers))
        self.last = int(numbers.view(np.uint64).max()) if len(numbers) else -1

    def check(self, rows: int) -> None:
        if self.last >= rows:
            raise IndexError(f"cannot write row {self.last} of a tensor that has {rows} rows")


def plan_first_values(
    commit: Commit,
    target: Tensor,
    rows: RowList,
    admitted: np.ndarray,
    seeds: np.ndarray,
    deviations: np.ndarray,
) -> None:
    """Have `commit` draw rows from N(0, deviation²), by nothing but their keys and seeds.

    `admitted` has the rows, keys and tables. Each table has a seed and a float32 deviation.
    """
    (height, width), quantiles = target.shape, _normal_quantiles()
    if backend.forced_portable or not backend.is_table(target):
        _, keys, tables = admitted
        starts = (mix(keys) ^ mix(seeds[tables]))[:, None]
        words = mix(starts + np.arange(-(-width // 4), dtype=np.uint64))
        values = quantiles.take(words.view(np.uint16)[:, :width]) * deviations[tables, None]
        return plan_rows(commit, target, rows, torch.from_numpy(values))
    rows.check(height)
    launch = kernels.draw_rows(backend.DTYPE_NAMES[target.dtype]).prepare(
        task_count(len(rows.numbers) * (2 + width // 4)),
        target=target.data_ptr(),
        target_stride=target.stride(0) * target.element_size(),
        width=width,
        admitted=admitted.ctypes.data,
        count=len(rows.numbers),
        seeds=seeds.ctypes.data,
        deviations=deviations.ctypes.data,
        quantiles=quantiles.ctypes.data,
    )
    return commit.launch(launch, (target, admitted))


def _row_bytes(tensor: Tensor) -> int:
    """The size of a row, or 0 if its elements do not lie side by side."""
    shape, strides = tensor.shape, tensor.stride()
    if len(shape) > 2 or (len(shape) == 2 and shape[1] > 1 and strides[1] != 1):
        return 0
    return math.prod(shape[1:]) * tensor.element_size()


def plan_fill(commit: Commit, target: Tensor, rows: RowList, value: float) -> None:
    """Have `commit` do `target[rows] = value`, for an unguarded target."""
    size, kind = _row_bytes(target), _PATTERNS.get(target.dtype)
    if backend.forced_portable or not (size and kind and backend.in_memory(target)):
        return plan_rows(commit, target, rows, target.new_full((1, *target.shape[1:]), value))
    rows.check(target.shape[0])
    pattern = int.from_bytes(struct.pack(kind, *[value] * len(kind)), sys.byteorder, signed=True)
    stride = target.stride(0) * target.element_size()
    launch = kernels.fill_rows().prepare(
        rows.tasks, target.data_ptr(), stride, rows.address, len(rows.numbers), pattern, size
    )
    return commit.launch(launch, (target, rows))


def plan_rows(commit: Commit, target: Tensor, listed: RowList, values: Tensor) -> None:
    """Have `commit` do `target[rows] = values`, for an unguarded target."""
    if not len(rows := listed.numbers):
        return
    listed.check(target.shape[0])
    values = values.to(target.device, target.dtype)
    size = _row_bytes(target)
    if backend.forced_portable or not (
        backend.in_memory(target) and _row_bytes(values) == size > 0
    ):
        numbers = torch.from_numpy(rows).to(target.device)
        commit.call(
            target.data.index_copy_, 0, numbers, values.expand(len(rows), *target.shape[1:])
        )
        return
    item = target.element_size()
    launch = kernels.put_rows(math.gcd(size, 64)).prepare(
        task_count(len(rows) * (2 + size // 64)),
        target=target.data_ptr(),
        target_stride=target.stride(0) * item,
        rows=listed.address,
        count=len(rows),
        source=values.data_ptr(),
        source_stride=values.stride(0) * item if values.shape[0] > 1 else 0,
        size=size,
    )
    commit.launch(launch, (target, rows, values))


def put_rows(target: Tensor, rows: np.ndarray, values: Tensor) -> None:
    plan_rows(commit := Commit(), target, RowList(rows), values)
    commit.run()
