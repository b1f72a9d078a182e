"""A running mean along sequences that are packed end to end, without padding."""

from typing import Any

import torch
from torch import Tensor

from rowmill.kernels.jit.launch import task_count
from rowmill.kernels.retrieval import recurrence as kernels
from rowmill.ops import backend
from rowmill.ops.ragged import checked_offsets


def running_mean(values: Tensor, rates: Tensor, offsets: Tensor) -> Tensor:
    """The recurrence `mean += rate * (value - mean)`, which starts from 0 in each sequence.

    Args:
        values: [steps, width].
        rates: [steps, width], each from 0 to 1.
        offsets: Sequence `i` has the steps from `offsets[i]` up to `offsets[i + 1]`.
    """
    if values.dim() != 2 or values.shape != rates.shape:
        shapes = list(values.shape), list(rates.shape)
        raise ValueError(f"values and rates must be matrices of one shape, not {shapes}")
    offsets = checked_offsets(offsets, len(values))
    if all(own.dtype == torch.float32 and backend.suits_kernels(own) for own in (values, rates)):
        return _RunningMean.apply(values.contiguous(), rates.contiguous(), offsets)
    return _portable(values, rates, offsets.to(values.device))


def _portable(values: Tensor, rates: Tensor, offsets: Tensor) -> Tensor:
    """A scan by doubling: after each round, a step has taken in twice as many earlier ones."""
    starts = offsets[:-1].repeat_interleave(offsets.diff())
    places = (torch.arange(len(values), device=values.device) - starts)[:, None]
    means, kept, reach = rates * values, 1 - rates, 1
    while (has_earlier := places >= reach).any():
        means = torch.where(has_earlier, means + kept * means.roll(reach, 0), means)
        kept, reach = torch.where(has_earlier, kept * kept.roll(reach, 0), kept), 2 * reach
    return means


class _RunningMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, rates: Tensor, offsets: Tensor) -> Tensor:
        means = torch.empty_like(values)
        kernels.forward()(*_arguments(values, rates, offsets, means))
        ctx.save_for_backward(values, rates, offsets, means)
        return means

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        upstream = upstream.contiguous()
        for_values, for_rates = torch.empty_like(upstream), torch.empty_like(upstream)
        addresses = (own.data_ptr() for own in (upstream, for_values, for_rates))
        kernels.backward()(*_arguments(*ctx.saved_tensors), *addresses)
        return for_values, for_rates, None


def _arguments(values: Tensor, rates: Tensor, offsets: Tensor, means: Tensor) -> tuple[int, ...]:
    inputs = values.data_ptr(), rates.data_ptr(), values.shape[1]
    cut = offsets.data_ptr(), len(offsets) - 1
    return task_count(values.numel() // 8), *inputs, *cut, means.data_ptr()
