"""The form in which a table's gradient reaches autograd."""

import itertools
import operator
import threading
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from rowmill.ops import internals
from rowmill.ops.gradient import coo
from rowmill.ops.gradient.deferred import DeferredGradient, membership
from rowmill.ops.gradient.grouping import Staged
from rowmill.ops.gradient.joined import JoinedGradient, JoinedPart, JoinedTables
from rowmill.ops.gradient.rows import Dating, RowGradient, RowValues, TableSpec
from rowmill.ops.layout import StackLayout
from rowmill.ops.state.table import find_state, state_of

_gradient_of = operator.attrgetter("grad")
_requires_grad = operator.attrgetter("requires_grad")


class Destination:
    """A weight that will get a gradient from a lookup. It is made in the forward pass."""

    __slots__ = ("_dating", "_sparse", "_state", "table")

    def __init__(
        self, weight: Tensor, table: TableSpec, stack: StackLayout | None, sparse: bool
    ) -> None:
        self.table, self._sparse, self._dating = table, sparse, None
        self._state = state = find_state(weight)
        if state is None:
            return
        if stack is not None and stack.is_whole:
            state.stack = stack
        if state.admissions is not None:
            self._dating = Dating.now(state.admissions)
        if (ddp := internals.running_ddp()) is not None:  # it may be older than any table
            state.replicas.add(ddp)

    def deliver(self, part: Staged | RowValues | None) -> Tensor:
        return self.deliver_all(() if part is None else ((part, 1.0),))

    def deliver_all(self, parts: tuple[tuple[Staged | RowValues, float], ...]) -> Tensor:
        """Return the sum of some parts, each times its factor, in the form that the weight takes."""
        state = self._state
        gradient = RowGradient(self.table, parts, 1.0, self._dating)
        # DistributedDataParallel can only reduce torch's own tensors.
        if state is not None and state.optimizers and self._sparse and not state.replicas:
            return DeferredGradient.wrap(gradient)
        if not self._sparse:
            return gradient.for_current_keys().to_dense()
        coo.allow_clipping()
        result = gradient.for_current_keys().to_sparse()
        if self._dating is not None:
            self._dating.admissions.handed_out.append(weakref.ref(result))
        return result

    def deliver_rows(self, numbers: Tensor, values: Tensor) -> Tensor:
        """Under `create_graph`, the result is made of ordinary differentiable operations."""
        if not values.requires_grad:
            parts = RowGradient.of_rows(self.table, numbers, values).parts
            return self.deliver(parts[0][0] if parts else None)
        values = values.to(self.table.dtype)
        if not self._sparse:
            return values.new_zeros(self.table.shape).index_add(0, numbers, values)
        return torch.sparse_coo_tensor(
            numbers[None], values, self.table.shape, check_invariants=False
        )


class JoinedDestination:
    """Weights that get their gradients from one joined lookup.

    Handing each a deferred gradient through autograd costs more than the kernels spend on a small
    batch. So where nothing could tell the difference, the weights' `grad` is assigned directly.
    """

    def __init__(self, weights: Sequence[Tensor], tables: JoinedTables, sparse: bool) -> None:
        self._weights, self._tables, self._sparse = weights, tables, sparse
        self._states = list(map(state_of, weights))
        # These are the sets inside the weak sets, whose lengths take no Python to read.
        self._optimizers = [vars(state.optimizers)["data"] for state in self._states]
        self._replicas = [vars(state.replicas)["data"] for state in self._states]
        self._lock = threading.Lock()
        self._nothing: list[Tensor | None] = [None] * len(weights)
        self._unhooked_at = -1  # the count of all hooks when the weights were last found to have none

    def note_replication(self, ddp: torch.nn.Module) -> None:
        for state in self._states:
            state.replicas.add(ddp)

    def deliver(self, part: JoinedPart) -> Sequence[Tensor | None]:
        """Return what autograd is to be given for each weight."""
        if self._may_assign():
            with self._lock:  # as autograd has, for threads that run backward passes together
                if self._assign(part):
                    return self._nothing
        tables = zip(self._weights, self._tables.specs, self._tables.records, strict=True)
        return [
            Destination(weight, spec, None, self._sparse).deliver(part.within(record))
            for weight, spec, record in tables
        ]

    def _may_assign(self) -> bool:
        if not (self._sparse and all(self._optimizers)) or any(self._replicas):
            return False
        if not internals.accumulates_everywhere() or torch.is_anomaly_enabled():
            return False
        if not all(map(_requires_grad, self._weights)):  # one was frozen after the forward pass
            return False
        if self._unhooked_at != internals.hooks_ever_registered():
            if any(map(internals.has_gradient_hooks, self._weights)):
                return False
            self._unhooked_at = internals.hooks_ever_registered()
        return True

    def _assign(self, part: JoinedPart) -> bool:
        """Give the weights their gradient, or add to an earlier one that nothing has used yet."""
        earlier = list(map(_gradient_of, self._weights))
        kinds = set(map(type, earlier))
        if kinds == {type(None)}:
            members = DeferredGradient.members_of(JoinedGradient(self._tables, part))
            list(map(setattr, self._weights, itertools.repeat("grad"), members))
            return True
        if kinds != {DeferredGradient}:
            return False
        joined, _ = membership(earlier[0])
        expected = zip(itertools.repeat(joined), range(len(earlier)))
        if joined is None or joined.tables is not self._tables:
            return False
        if list(map(membership, earlier)) != list(expected):
            return False
        joined.parts.append(part)
        return True
