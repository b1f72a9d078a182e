"""Which tensors the compiled kernels may touch. Everything else takes the portable path."""

import operator
import struct

import torch
from torch import Tensor

from rowmill.kernels.jit import availability, launch, memory
from rowmill.kernels.jit.checks import Probe
from rowmill.ops import internals

DTYPE_NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
CPU = torch.device("cpu")
_ORDINARY = (Tensor, torch.nn.Parameter)

forced_portable = availability.is_portable
launch.connect_torch()

# MKL picks its vector functions at their first use. If two threads come first together, one of them
# can get a square root that is good to only four digits. So this thread comes first, alone.
torch.ones(1, dtype=torch.float32, device=CPU).sqrt()


def kernels_allowed() -> bool:
    """Return False under ROWMILL_PORTABLE, or a dispatch mode, which could not see a kernel."""
    return not (forced_portable or internals.dispatch_modes())


# What that reads, for native checks; and the same for `internals.is_transformed` and the grad mode.
KERNEL_PROBES: list[tuple[Probe, object, object]] = [
    (Probe.ITEM, globals(), "forced_portable"),
    (Probe.RESULT, operator.call, internals.dispatch_modes),
]
AUTOGRAD_PROBES: list[tuple[Probe, object, object]] = [
    (Probe.RESULT, operator.call, ask)
    for ask in (torch.is_grad_enabled, *internals.TRANSFORM_QUESTIONS)
]


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, internals.FakeTensor))


def in_memory(tensor: Tensor) -> bool:
    """Return whether there are values, and in this process's memory where the strides say."""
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
    """Return whether the kernels can read the rows of this matrix."""
    readable = in_memory(weight) and (packed or weight.dtype in DTYPE_NAMES)
    return readable and (weight.stride(1) == 1 or weight.shape[1] == 1)


def is_large(size: int) -> bool:
    """Return whether malloc maps this many bytes afresh each time, so that every page faults."""
    return size >= 32 << 20


def use_huge_pages(weight: Tensor, populated: bool = True) -> None:
    if in_memory(weight) and weight.is_contiguous():
        memory.use_huge_pages(weight.data_ptr(), weight.nbytes, populated)


_FLOAT64, _INT64, _FLOAT32, _INT32 = (struct.Struct(code) for code in "dqfi")


def float64_bits(number: float) -> int:
    """Return a float as a kernel's integer argument."""
    return _INT64.unpack(_FLOAT64.pack(number))[0]


def from_float32_bits(bits: int) -> float:
    return _FLOAT32.unpack(_INT32.pack(bits))[0]
