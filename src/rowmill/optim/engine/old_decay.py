"""Pending decay in the optimizer `state_dict`s of release 0.1.

That release gave a model's `state_dict` decayed copies and left the decay pending, so its optimizer
saved the stored rows and their stamps. A run goes on to the same bits only if it gets those back.
"""

from typing import Any

import torch
from torch import Tensor

from rowmill.ops.state.decay import PendingDecay

NAMES = ("stored_weight", "decay_stamps", "decay_product")


def take(saved: dict[str, Any], param: Tensor) -> PendingDecay | None:
    """Remove the decay from a parameter's saved state, if it has any."""
    if not saved.keys() >= set(NAMES):
        return None
    stored, stamps, product = (saved.pop(name) for name in NAMES)
    if not isinstance(stamps, Tensor) or stamps.shape != param.shape[:1]:
        raise ValueError(f"the optimizer's state 'decay_stamps' must have {len(param)} rows")
    stamps = stamps.to(param.device, torch.float64, copy=True)
    return PendingDecay(stored.to(param.device, copy=True), stamps, float(product))
