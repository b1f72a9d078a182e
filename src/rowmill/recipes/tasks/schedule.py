"""How long the trainer trains, at which learning rates, and when it validates."""

import enum
import math
from dataclasses import dataclass

_MIN_PATIENCE_STEPS = 40  # An epoch of fewer steps says too little about the next.


class Decay(enum.Enum):
    """At a steady rate the weights end wherever the last batches threw them."""

    NONE = enum.auto()
    EACH_EPOCH = enum.auto()  # The rates fall to 0 in the second half of every epoch.
    LINEAR = enum.auto()  # The rates fall to 0 from the first step to the last.


@dataclass(frozen=True)
class TrainingSchedule:
    """A task chooses its schedules, and the trainer follows them.

    Args:
        epochs: The most passes over the data, which need not be a whole number.
        decay: How the learning rates fall.
        rate: A factor on all the learning rates.
        snapshots: How often in an epoch the weights join a running average. That average is then
            what is validated and kept. It needs no decay, so the run can end at any snapshot.
        checks: How often in an epoch the model is validated. It must divide `snapshots`.
        patience: Training stops after this many epochs without an improvement.
        min_gain: The share by which the task's cost must fall to count as an improvement.
        slowdown: If given, a check that is not the best returns to the best weights, and one
            without an improvement multiplies the learning rates by this factor.
    """

    epochs: float
    decay: Decay = Decay.NONE
    rate: float = 1.0
    snapshots: int = 0
    checks: int = 1
    patience: float = math.inf
    min_gain: float = 0.0
    slowdown: float | None = None

    def rate_at(self, epochs_done: float) -> float:
        """Return the factor on the learning rates for the step that begins here."""
        if self.decay is Decay.EACH_EPOCH:
            return self.rate * min(2 * (1 - epochs_done % 1), 1.0)
        if self.decay is Decay.LINEAR:
            return self.rate * (1 - epochs_done / self.epochs)
        return self.rate


def patience_for(epochs: int | None, steps: int) -> float:
    """Lengthen a patience of so many `epochs` if an epoch has only a few `steps`."""
    assert epochs is not None
    return epochs * max(_MIN_PATIENCE_STEPS / steps, 1)


def batch_size_for(rows: int, steps: int) -> int:
    """Return a power of two that leaves an epoch at least `steps` steps, and under twice that."""
    return min(max(2 ** int(math.log2(max(rows / steps, 1))), 16), 4096)
