"""Lets torch's clipping functions take the COO gradients that torch's own optimizers need.

Autograd stores a COO gradient as a plain tensor, so the operations that torch lacks for those are
registered with its dispatcher. Only calls that would have raised are affected.
"""

import functools
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rowmill.ops import internals

_registering = threading.RLock()


def _norm(
    sparse: Tensor,
    ord: float = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    values = sparse.coalesce()._values()
    if ord <= 0 or dim or keepdim:
        raise NotImplementedError("a sparse tensor has norms of positive order, over all of it")
    return torch.linalg.vector_norm(
        values if values.numel() else values.new_zeros(1), ord, dtype=dtype
    )


def _clamp(sparse: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    if (min is not None and min > 0) or (max is not None and max < 0):
        raise NotImplementedError("a sparse tensor can only be clamped to a range that holds zero")
    if not sparse.is_coalesced():
        sparse.copy_(sparse.coalesce())
    sparse._values().clamp_(min, max)
    return sparse


_KERNELS: dict[str, Callable[..., Tensor]] = {
    "linalg_vector_norm": _norm,
    "clamp_": _clamp,
    "clamp_min_": _clamp,
    "clamp_max_": lambda sparse, max: _clamp(sparse, None, max),
}


@functools.cache
def allow_clipping() -> None:
    with _registering:
        for name, kernel in _KERNELS.items():
            for key in ("SparseCPU", "SparseCUDA"):
                if not internals.has_kernel(f"aten::{name}", key):
                    torch.library.impl(f"aten::{name}", key, internals.never_compiled(kernel))
