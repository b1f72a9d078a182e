"""Tensors as rows of raw bits, a chunk at a time.

Bits, because NaN must equal itself and 0.0 must differ from -0.0. NumPy, because torch's parallel
copies hang in a forked child, which is where a checkpoint is often written.
"""

from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np
import torch

from rowmill.io.tensorfile import Spec

CHUNK_BYTES = 1 << 20


def chunks(spec: Spec, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Cut rows `start` to `stop` into ranges that fit in the cache. Lengths are multiples of 8."""
    step = max(8, CHUNK_BYTES // max(1, spec.row_bytes) // 8 * 8)
    return ((first, min(first + step, stop)) for first in range(start, stop, step))


def rows_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view that has a first dimension, also of a scalar."""
    tensor = tensor.detach()
    return tensor if tensor.dim() else tensor[None]


def bits(tensor: torch.Tensor) -> np.ndarray:
    """Return a CPU tensor's memory as unsigned integers.

    `.numpy()` would forbid resizing it for good.
    """
    tensor = rows_of(tensor)
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "typestr": f"<u{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor))


def empty_bits(spec: Spec, rows: int) -> np.ndarray:
    return np.empty((rows, *spec.shape[1:]), f"<u{spec.dtype.itemsize}")


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Return a flat view of a contiguous array."""
    return array.reshape(-1).view(np.uint8)
