"""The one lookup behind every module."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rowmill.ops.layout import Layout
from rowmill.ops.lookup import eager


def lookup(
    layout: Layout,
    weights: Sequence[Tensor],
    ids: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
    training: bool,
) -> Tensor:
    """Look up as `eager.run` does, also under `torch.compile` and `torch.export`."""
    if training and layout.options.bits and torch.is_grad_enabled():
        raise RuntimeError(
            f"table {layout.features[0].table!r} is quantised and cannot be trained; "
            "call eval() to serve it, or train the model that it was made from"
        )
    if torch.compiler.is_compiling():
        from rowmill.ops.lookup import tracing  # loads torch's compiler

        return tracing.lookup(layout, weights, ids, offsets, sample_weights, training)
    return eager.run(layout, weights, ids, offsets, sample_weights)
