"""Lists that are packed end to end: their offsets, and the checks that kernels rely on."""

import itertools

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def as_offsets(
    offsets: ArrayLike, total: int, lists: int | None = None, name: str = "offsets"
) -> np.ndarray:
    """Contiguous int64 offsets that cut `total` elements into so many `lists`, or any number."""
    offsets = np.ascontiguousarray(_whole(offsets, name), np.int64)
    is_cut = offsets.ndim == 1 and len(offsets) > 0 and lists in (None, len(offsets) - 1)
    if not is_cut or offsets[0] != 0 or offsets[-1] != total or _falls(offsets):
        count = "" if lists is None else f"{lists + 1} "
        raise ValueError(f"there must be {count}{name}, rising from 0 to {total}")
    return offsets


def as_indices(indices: ArrayLike, limit: int, name: str) -> np.ndarray:
    """A contiguous int32 list of numbers from 0 up to `limit`."""
    indices = _whole(indices, name)
    if indices.ndim != 1 or np.count_nonzero((indices < 0) | (indices >= limit)):
        raise IndexError(f"{name} must be a list of numbers from 0 to {limit - 1}")
    return np.ascontiguousarray(indices, np.int32)


def checked_offsets(offsets: Tensor, total: int, lists: int | None = None) -> Tensor:
    """`as_offsets` for a tensor. The result is on the CPU."""
    return torch.from_numpy(as_offsets(offsets.cpu().numpy(), total, lists))


def _falls(offsets: np.ndarray) -> bool:
    """Counting is several times quicker than `any` on a few numbers."""
    return bool(np.count_nonzero(offsets[1:] < offsets[:-1]))


def _whole(given: ArrayLike, name: str) -> np.ndarray:
    numbers = np.asarray(given)
    if numbers.size and numbers.dtype.kind not in "iu":
        raise TypeError(f"{name} must be whole numbers, not {numbers.dtype}")
    return numbers


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, 0, np.int64, offsets[1:])
    return offsets


def spans(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The numbers of all these ranges, one after the other."""
    offsets = offsets_of(lengths := ends - starts)
    return np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(lengths)


def batches(costs: np.ndarray, budget: int) -> list[slice]:
    """Consecutive runs that cover the costs, each of about the `budget` or of one element."""
    cuts = np.flatnonzero(np.diff(offsets_of(costs)[:-1] // budget)) + 1
    return [slice(*bounds) for bounds in itertools.pairwise([0, *cuts.tolist(), len(costs)])]
