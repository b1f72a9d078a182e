"""Stochastic rounding in torch operations: the twin of `kernels.jit.floats.dither`."""

import torch
from torch import Tensor

from rowmill.kernels.jit.floats import SMALLEST_NORMAL_HALF, column_noise, row_noise

HALF_DTYPES = (torch.bfloat16, torch.float16)


def narrow(values: Tensor, dtype: torch.dtype, rows: Tensor, seed: int | None) -> Tensor:
    """Return rows of float32 as `dtype`: to nearest, or for 16 bits and a seed, stochastically."""
    if seed is None or dtype not in HALF_DTYPES:
        return values.to(dtype)
    columns = torch.arange(values.shape[1], device=values.device)
    noise = column_noise(row_noise(seed, rows)[:, None], columns).int()
    if dtype == torch.bfloat16:
        moved = ((values.view(torch.int32) + noise) & -0x10000).view(torch.float32)
    else:
        lift = (values.abs() < SMALLEST_NORMAL_HALF).float() * SMALLEST_NORMAL_HALF
        bits = ((values.abs() + lift).view(torch.int32) + (noise >> 3)) & -0x2000
        moved = (bits.view(torch.float32) - lift).copysign(values)
    return torch.where(values.isnan(), values, moved).to(dtype)
