"""The values that a raw key's row starts with, and writing to scattered rows."""

import functools
import math
import struct
from array import array

import numpy as np
import torch
from torch import Tensor

from rowmill.kernels.jit.launch import address_of, task_count
from rowmill.kernels.jit.memory import array_address
from rowmill.kernels.keys import rows as kernels
from rowmill.ops import backend
from rowmill.ops.state.commit import Commit

_PATTERNS = {torch.float32: "ff", torch.float64: "d", torch.int64: "q"}  # formats of 8 bytes


def mix(numbers: np.ndarray) -> np.ndarray:
    """Return SplitMix64's one-to-one scrambling of int64, as uint64. Checkpoints depend on it."""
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


class RowReset:
    """This has a commit write the same rows of several tensors, in one launch where it can.

    No row is above `last`. The tensors must be unguarded. `finish` comes after the other calls.
    """

    def __init__(self, commit: Commit, rows: np.ndarray, last: int) -> None:
        self.commit, self.rows, self._last = commit, rows, last
        self._fills, self._kept = array("q"), list[object]()
        self._dtype = "float32"
        self._drawing: tuple[int, ...] = (0,) * 6  # the kernel's last arguments

    def _suits_kernels(self, target: Tensor) -> bool:
        fits = target.shape[0] > self._last
        return fits and not backend.forced_portable and backend.in_memory(target)

    def _put(self, target: Tensor, values: Tensor) -> None:
        rows = torch.from_numpy(self.rows).to(target.device)
        if len(rows) and (last := int(self.rows.max())) >= len(target):
            raise IndexError(f"cannot write row {last} of a tensor that has {len(target)} rows")
        self.commit.call(target.data.index_copy_, 0, rows, values.to(target.device, target.dtype))

    def fill(self, target: Tensor, value: float) -> None:
        size, kind = _row_bytes(target), _PATTERNS.get(target.dtype)
        if not (size and kind and self._suits_kernels(target)):
            self._put(target, target.new_full((len(self.rows), *target.shape[1:]), value))
            return
        (pattern,) = struct.unpack("q", struct.pack(kind, *[value] * len(kind)))
        stride = target.stride(0) * target.element_size()
        self._fills.extend(kernels.FillRecord(target.data_ptr(), stride, size, pattern))
        self._kept.append(target)

    def draw(
        self, target: Tensor, admitted: np.ndarray, seeds: np.ndarray, deviations: np.ndarray
    ) -> None:
        """Draw a weight's rows from N(0, deviation²), by nothing but their keys and seeds.

        `admitted` has the rows, keys and tables, as [3, count], and begins with `rows` itself.
        Each table has a seed and a float32 deviation.
        """
        width, quantiles = target.shape[1], _normal_quantiles()
        if (
            self._suits_kernels(target)
            and target.dtype in backend.DTYPE_NAMES
            and _row_bytes(target)
        ):
            stride = target.stride(0) * target.element_size()
            arrays = map(array_address, (seeds, deviations, quantiles))
            self._dtype = backend.DTYPE_NAMES[target.dtype]
            self._drawing = (target.data_ptr(), stride, width, *arrays)
            self._kept.append(target)
            return
        _, keys, tables = admitted
        starts = (mix(keys) ^ mix(seeds[tables]))[:, None]
        words = mix(starts + np.arange(-(-width // 4), dtype=np.uint64))
        values = quantiles.take(words.view(np.uint16)[:, :width]) * deviations[tables, None]
        self._put(target, torch.from_numpy(values))

    def finish(self) -> None:
        if self._kept:
            count, fills = len(self.rows), len(self._fills) // len(kernels.FillRecord._fields)
            launch = kernels.renew_rows(self._dtype).prepare(
                task_count(count * (len(self._kept) + self._drawing[2] // 4)),
                array_address(self.rows),
                count,
                address_of(self._fills),
                fills,
                *self._drawing,
            )
            self.commit.launch(launch, (self.rows, self._fills, self._kept))


def _row_bytes(tensor: Tensor) -> int:
    """Return the size of a row, or 0 if its elements do not lie side by side."""
    shape, strides = tensor.shape, tensor.stride()
    if len(shape) > 2 or (len(shape) == 2 and shape[1] > 1 and strides[1] != 1):
        return 0
    return math.prod(shape[1:]) * tensor.element_size()
