"""Choosing on the validation rows which trials' models to blend, and in which shares."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from rowmill.recipes.data.features.rows import Targets
from rowmill.recipes.tasks.supervised.label import RowLabel

_MOST_MEMBERS = 3
_SHARES = (0.15, 0.3, 0.4, 0.5)  # that a new member may take from those before it
# Each member slows the model down, so it must lower the loss by this share of it, and by this many
# standard errors.
_MIN_GAIN, _MARGIN = 0.001, 0.5


def shares_of(label: RowLabel, outputs: Sequence[Tensor], targets: Targets) -> list[float]:
    """Start from the first model's `outputs`, and add the most helpful other while one helps."""
    weights = targets.weights_or_ones()

    def losses_of(mixed: Tensor) -> np.ndarray:
        return label.row_losses(label.as_logged(mixed), targets).numpy() * weights

    shares, mixed = [1.0] + [0.0] * (len(outputs) - 1), outputs[0]
    losses = losses_of(mixed)
    for _ in range(min(len(outputs), _MOST_MEMBERS) - 1):
        _, number, share = min(
            (losses_of(mixed.lerp(outputs[number], share)).sum(), number, share)
            for number in range(len(outputs))
            if not shares[number]
            for share in _SHARES
        )
        mixed = mixed.lerp(outputs[number], share)
        gains = losses - losses_of(mixed)
        error = gains.std() / math.sqrt(len(gains))
        if gains.mean() <= max(_MIN_GAIN * losses.mean(), _MARGIN * error):
            break
        shares = [round(own * (1 - share), 4) for own in shares]
        shares[number], losses = share, losses - gains
    return shares
