"""Clearing many tensors in one call."""

from collections.abc import Iterable

import torch
from torch import Tensor

from rowmill.ops import internals


def reset_arrays(tensors: Iterable[Tensor] | Tensor) -> None:
    """Set every tensor to zero in place, outside autograd.

    Shapes, dtypes, strides and devices may differ. A view clears only its own elements, and a
    sparse or deferred gradient is left with no rows.
    """
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if not tensors:
        return
    try:
        # Unlike `no_grad`, this skips autograd's work on each tensor. Versions still advance.
        compiling = torch.compiler.is_compiling()
        with torch.no_grad() if compiling else internals.below_autograd():
            internals.zero_all(tensors)
    except TypeError:
        for position, value in enumerate(tensors):
            if not isinstance(value, Tensor):
                kind = type(value).__name__
                raise TypeError(f"item {position} must be a tensor, not {kind}") from None
        raise


def zero_grad(module_or_params: torch.nn.Module | Iterable[Tensor] | Tensor) -> None:
    """Set the gradients of a module or of some parameters to zero, keeping their buffers."""
    params = module_or_params
    if isinstance(params, torch.nn.Module):
        params = params.parameters()
    elif isinstance(params, Tensor):
        params = [params]
    gradients = [gradient for param in params if (gradient := param.grad) is not None]
    if internals.any_requires_grad(gradients):  # left by `create_graph`
        for gradient in gradients:
            if gradient.requires_grad:
                gradient.detach_()
    reset_arrays(gradients)
