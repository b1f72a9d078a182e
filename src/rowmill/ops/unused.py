"""Autograd functions whose results the loss may not use.

A fused stretch with several outputs is one node for autograd, so the backward pass reaches all that
feeds it. What the loss does not depend on is handed None. Torch would turn that into zeros for a
Python function, and an optimizer would then decay the weights behind it and apply their momentum.
"""

from typing import Any, TypeVar

from torch import Tensor

from rowmill.ops import internals

Function = TypeVar("Function", bound=type[Any])


def skipped_if_unused(function: Function) -> Function:
    """Make an autograd function give no gradients when it gets none, as torch's operations do."""
    forward, backward = function.forward, function.backward

    def forward_without_zeros(ctx: internals.Context, *arguments: Any) -> Any:
        ctx.set_materialize_grads(False)
        return forward(ctx, *arguments)

    @internals.never_compiled
    def backward_if_used(ctx: internals.Context, *gradients: Tensor | None) -> Any:
        for gradient in gradients:
            if gradient is not None:
                return backward(ctx, *gradients)
        return (None,) * len(ctx.needs_input_grad)

    function.forward = staticmethod(forward_without_zeros)
    function.backward = staticmethod(backward_if_used)
    return function
