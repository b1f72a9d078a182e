"""The tests of an update's rows that all tasks share. Each returns its evidence, or None.

A test needs a difference that is both large and too sure to be chance. So a mild drift passes
however many rows show it, and so does a handful of odd rows.
"""

import numpy as np

from rowmill.recipes.data.features.schema import RowWeight
from rowmill.recipes.data.names import shown

ENOUGH_ROWS = 30  # Fewer are no evidence of a bad day, and can do little harm.
SURE = 4.0  # standard errors

_MANY_ROWS = 300


def lost_signal(observed: float, expected: float, error: float) -> str | None:
    """Judge how strongly the truth goes with the model's scores.

    Args:
        observed: The covariance of the two.
        expected: What it would be on an honest day.
        error: Its standard error.
    """
    if observed < -SURE * error:
        return "go against the model's predictions; are they flipped?"
    if observed < 0.3 * expected and expected - observed > SURE * error:
        return (
            f"follow the model's predictions only {max(observed / expected, 0):.0%} as strongly "
            "as they should; are they shuffled, or joined to the wrong rows?"
        )
    return None


def weights_objection(weight: RowWeight | None, scaled: np.ndarray) -> str | None:
    """Refuse weights in another unit. `scaled` has them over training's mean."""
    if weight is None:
        return None
    mean, count = float(scaled.mean()), len(scaled)
    if count < ENOUGH_ROWS:
        is_off = mean > 50
    else:
        # A few heavy rows may be honest, so the heaviest twentieth is no evidence.
        trimmed = float(np.sort(scaled)[: count - count // 20].mean())
        factor = 5 if count >= _MANY_ROWS else 20
        is_off = trimmed > 5 or not 1 / factor < mean < 10 * factor
    if not is_off:
        return None
    return (
        f"the weights in {shown(weight.name)} average {mean * weight.mean:.6g}, and training's "
        f"averaged {weight.mean:.6g}; are they in another unit?"
    )
