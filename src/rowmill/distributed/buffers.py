"""Pooled memory for the rows of a step. Fresh pages would cost more than sending them does."""

import numpy as np
import torch
from torch import Tensor

from rowmill.kernels.jit.memory import pooled_bytes

_POOLED_FROM = 1 << 16


def empty_bytes(size: int) -> np.ndarray:
    return np.empty(size, np.uint8) if size < _POOLED_FROM else pooled_bytes(size)


def empty_rows(count: int, width: int, dtype: torch.dtype) -> Tensor:
    if (size := count * width * dtype.itemsize) < _POOLED_FROM:
        return torch.empty(count, width, dtype=dtype, device="cpu")
    # Detached, it is no view, which autograd would not let a caller change in place.
    return torch.from_numpy(empty_bytes(size)).view(dtype).view(count, width).detach()
