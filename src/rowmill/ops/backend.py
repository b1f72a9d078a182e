"""Which tensors the compiled kernels may touch. Everything else takes the portable path."""

import os
import struct
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad

from rowmill.kernels.jit import memory

DTYPE_NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
CPU = torch.device("cpu")
_ORDINARY = (Tensor, torch.nn.Parameter)

Function = TypeVar("Function", bound=Callable[..., Any])

forced_portable = os.environ.get("ROWMILL_PORTABLE", "") not in ("", "0")


def kernels_allowed() -> bool:
    """False under ROWMILL_PORTABLE, and under a dispatch mode, which could not see a kernel."""
    return not (forced_portable or torch._C._len_torch_dispatch_stack())


def is_transformed() -> bool:
    """Whether `torch.func`, forward-mode AD or `jit.trace` needs ordinary torch operations."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def never_compiled(function: Function) -> Function:
    """Keep `torch.compile` out of a function that torch calls back, and out of all that it calls.

    Unlike `torch.compiler.disable`, this costs a call nothing and does not load the compiler.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def in_memory(tensor: Tensor) -> bool:
    """Whether the values stand in this process's memory where the strides say, and are any."""
    return (
        type(tensor) in _ORDINARY
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.data_ptr() != 0
        and not tensor.is_neg()
    )


def suits_kernels(values: Tensor) -> bool:
    return values.dtype in DTYPE_NAMES and in_memory(values) and kernels_allowed()


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Arithmetic and optimizer state are never narrower than float32."""
    return torch.promote_types(dtype, torch.float32)


def is_table(weight: Tensor, packed: bool = False) -> bool:
    """Whether the kernels can read the rows of this matrix."""
    readable = in_memory(weight) and (packed or weight.dtype in DTYPE_NAMES)
    return readable and (weight.stride(1) == 1 or weight.shape[1] == 1)


def is_large(size: int) -> bool:
    """Whether malloc maps this many bytes afresh each time, so that every page faults."""
    return size >= 32 << 20


def use_huge_pages(weight: Tensor, populated: bool = True) -> None:
    if in_memory(weight) and weight.is_contiguous():
        memory.use_huge_pages(weight.data_ptr(), weight.nbytes, populated)


_FLOAT64, _INT64, _FLOAT32, _INT32 = (struct.Struct(code) for code in "dqfi")


def float64_bits(number: float) -> int:
    """A float as a kernel's integer argument."""
    return _INT64.unpack(_FLOAT64.pack(number))[0]


def from_float32_bits(bits: int) -> float:
    return _FLOAT32.unpack(_INT32.pack(bits))[0]
