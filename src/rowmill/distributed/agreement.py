"""Decisions that need all ranks, since each sees only its own rows' gradients.

These are a gradient's norm, `GradScaler`'s search for an overflow, and whether to take a step.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rowmill.distributed.peers import Doing, Peers
from rowmill.ops.gradient.deferred import DeferredGradient
from rowmill.ops.gradient.rows import RowGradient
from rowmill.optim.engine.stepping import Stepper


class ShardPeers(NamedTuple):
    """The ranks that share a stack. Its first `small_rows` rows are the same on all of them."""

    peers: Peers
    small_rows: int

    def attend(self, weight: Tensor) -> None:
        """Make the weight's gradient consult the other ranks where a result needs them."""
        if isinstance(gradient := weight.grad, DeferredGradient):
            gradient._cell.ranks = self
        elif gradient is not None and gradient.is_sparse:
            weight.grad = ShardGradient.of(gradient, self)

    def norm(self, own: RowGradient | Tensor, order: float) -> Tensor:
        """The norm over all ranks, in which the first rank alone counts the small tables."""
        peers, skipped = self.peers, self.small_rows if self.peers.rank else 0
        if isinstance(own, RowGradient) and not skipped:
            norm = float(own.norm(order))
        else:
            if isinstance(own, RowGradient):
                numbers, own = own.coalesce()
                skipped = int(torch.searchsorted(numbers, skipped))
            norm = (
                float(torch.linalg.vector_norm(own[skipped:], order)) if skipped < len(own) else 0.0
            )
        norms = torch.tensor(
            peers.gather(Doing.TAKING_A_NORM, norm), dtype=torch.float64, device="cpu"
        )
        return torch.linalg.vector_norm(norms, order)

    def share_overflow(self, found: Tensor) -> None:
        """Set `GradScaler`'s flag on every rank if it is set on any."""
        if any(self.peers.gather(Doing.UNSCALING_GRADIENTS, bool(found))):
            found.fill_(1)


class ShardGradient(Tensor):
    """A shard's COO gradient, for torch's optimizers. It is an ordinary one but for its values.

    `GradScaler` looks for an overflow in `_values()`, and gives an optimizer no say in the matter.
    """

    _ranks: ShardPeers
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, gradient: Tensor, ranks: ShardPeers) -> "ShardGradient":
        result = Tensor._make_subclass(cls, gradient)
        result._ranks = ranks
        return result

    def _values(self) -> Tensor:
        values = super()._values().as_subclass(_ShardValues)
        values._ranks = self._ranks
        return values

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


class _ShardValues(Tensor):
    """The values of a `ShardGradient`. Whatever is computed from them is a plain tensor."""

    _ranks: ShardPeers

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        if func is torch._amp_foreach_non_finite_check_and_unscale_:
            gradients, found = args[:2]
            next(own for own in gradients if isinstance(own, cls))._ranks.share_overflow(found)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


class StepAgreement:
    """What a rowmill optimizer asks the other ranks during a step. It keeps this as `_ranks`."""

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
