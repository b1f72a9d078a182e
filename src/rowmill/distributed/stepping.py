"""What an optimizer asks the other ranks, since each sees only its own rows' gradients."""

from typing import Any

from rowmill.distributed.peers import Doing, Peers
from rowmill.optim.engine.stepping import Stepper


class Ranks:
    """An optimizer's `_ranks`."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers

    def may_step(self, optimizer: Any) -> bool:
        """Whether the gradients are finite on every rank. All raise, skip or step together."""
        with self._peers.failing_together():
            return all(self._peers.gather(Doing.STEPPING, _is_finite(optimizer)))

    def max(self, value: float) -> float:
        return max(self._peers.gather(Doing.STEPPING, value))


def _is_finite(optimizer: Any) -> bool:
    for number, group in enumerate(optimizer.param_groups):
        for param in () if group["nonfinite"] == "ignore" else group["params"]:
            stepper = Stepper(param, optimizer._vector_is_one_row)
            gradient = stepper.read()
            if gradient is not None and (found := stepper.first_nonfinite(gradient)):
                if group["nonfinite"] == "raise":
                    raise FloatingPointError(optimizer._describe_nonfinite(param, number, *found))
                return False
    return True
