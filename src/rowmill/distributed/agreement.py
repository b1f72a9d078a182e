"""Decisions that need all ranks, since each sees only its own rows' gradients.

These are a gradient's norm, `GradScaler`'s search for an overflow, and whether to take a step.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, SupportsIndex, TypeVar

import torch
from torch import Tensor

from rowmill.distributed.communicator import Communicator, Purpose
from rowmill.ops import internals
from rowmill.ops.gradient.deferred import DeferredGradient
from rowmill.ops.gradient.rows import RowGradient
from rowmill.ops.state.table import find_state

Read = TypeVar("Read")


class ShardRanks(NamedTuple):
    """These are the ranks that share a stack.

    Its first `replicated_rows` rows are the same on all of them.
    """

    communicator: Communicator
    replicated_rows: int

    def attach_to(self, weight: Tensor) -> None:
        """Make the weight's gradient consult the other ranks where a result needs them."""
        if isinstance(gradient := weight.grad, DeferredGradient):
            gradient._contents.ranks = self
        elif gradient is not None and gradient.is_sparse:
            weight.grad = ShardGradient.of(gradient, self)

    def norm(self, own: RowGradient | Tensor, order: float) -> Tensor:
        """Return the norm over all ranks. Only the first counts the replicated tables."""
        communicator, skipped = (
            self.communicator,
            self.replicated_rows if self.communicator.rank else 0,
        )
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
            communicator.gather(Purpose.TAKING_A_NORM, norm), dtype=torch.float64, device="cpu"
        )
        return torch.linalg.vector_norm(norms, order)

    def share_overflow(self, found: Tensor) -> None:
        """Set `GradScaler`'s flag on every rank if it is set on any."""
        if any(self.communicator.gather(Purpose.UNSCALING_GRADIENTS, bool(found))):
            found.fill_(1)


class _ShardTensor(Tensor):
    """This tensor knows the other ranks. A copy or a pickle of it is a plain tensor."""

    _ranks: ShardRanks

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.detach().__reduce_ex__(protocol)


class ShardGradient(_ShardTensor):
    """This is a shard's COO gradient, for torch's optimizers.

    It is an ordinary one but for its values.

    `GradScaler` looks for an overflow in `_values()`, and gives an optimizer no say in the matter.
    """

    __torch_function__ = internals.no_torch_function

    @classmethod
    def of(cls, gradient: Tensor, ranks: ShardRanks) -> "ShardGradient":
        result = internals.make_subclass(cls, gradient)
        result._ranks = ranks
        return result

    def _values(self) -> Tensor:
        values = super()._values().as_subclass(_ShardValues)
        values._ranks = self._ranks
        return values


class _ShardValues(_ShardTensor):
    """These are the values of a `ShardGradient`.

    Whatever is computed from them is a plain tensor.
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> object:
        with internals.ignoring_subclasses():
            result = func(*args, **kwargs or {})
        if func is internals.unscale_gradients:
            gradients, found = args[:2]
            next(own for own in gradients if isinstance(own, cls))._ranks.share_overflow(found)
        return result


def agree_on_decay(communicator: Communicator, purpose: Purpose, weights: Iterable[Tensor]) -> None:
    """Settle the weights whose pending decay differs by rank, as when only one has read them."""
    states = list(map(find_state, weights))
    products = [state and state.decay and state.decay.product for state in states]
    for state, *found in zip(states, *communicator.gather(purpose, products), strict=False):
        if state is not None and len(set(found)) > 1:
            state.settle()


class StepAgreement:
    """This says what a rowmill optimizer asks the other ranks during a step.

    It keeps this as `_ranks`.
    """

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator

    def agree(self, read: Callable[[], Read | None]) -> Read | None:
        """Return what `read` gives, or None if it gives that on any rank. If one raises, all do."""
        with self._communicator.failing_together():
            own = read()
            return (
                own if all(self._communicator.gather(Purpose.STEPPING, own is not None)) else None
            )

    def max(self, value: float) -> float:
        return max(self._communicator.gather(Purpose.STEPPING, value))
