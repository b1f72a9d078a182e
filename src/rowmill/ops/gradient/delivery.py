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
from rowmill.ops.gradient.grouping import StagedGradient
from rowmill.ops.gradient.joined import JoinedGradient, JoinedPart, JoinedTables
from rowmill.ops.gradient.rows import KeyVersion, RowGradient, RowValues, TableSpec
from rowmill.ops.layout import StackLayout
from rowmill.ops.state.table import find_state, state_of

_gradient_of = operator.attrgetter("grad")
_requires_grad = operator.attrgetter("requires_grad")


class GradientTarget:
    """This is a weight that will get a gradient from a lookup. It is made in the forward pass."""

    __slots__ = ("_key_version", "_sparse", "_state", "table")

    def __init__(
        self, weight: Tensor, table: TableSpec, stack: StackLayout | None, sparse: bool
    ) -> None:
        self.table, self._sparse, self._key_version = table, sparse, None
        self._state = state = find_state(weight)
        if state is None:
            return
        if stack is not None and stack.is_whole:
            state.stack = stack
        if state.admissions is not None:
            self._key_version = KeyVersion.now(state.admissions)
        if (ddp := internals.running_ddp()) is not None:  # it may be older than any table
            state.replicas.add(ddp)

    def deliver(self, part: StagedGradient | RowValues | None) -> Tensor:
        return self.deliver_all(() if part is None else ((part, 1.0),))

    def deliver_all(self, parts: tuple[tuple[StagedGradient | RowValues, float], ...]) -> Tensor:
        """Return the sum of some parts, each times its factor, as the weight takes it."""
        state = self._state
        gradient = RowGradient(self.table, parts, 1.0, self._key_version)
        # DistributedDataParallel can only reduce torch's own tensors.
        is_ours = state is not None and state.optimizers and not state.replicas
        if is_ours and self._sparse and internals.CAN_WRAP:
            return DeferredGradient.wrap(gradient)
        if not self._sparse:
            return gradient.for_current_keys().to_dense()
        coo.allow_clipping()
        result = gradient.for_current_keys().to_sparse()
        if self._key_version is not None:
            self._key_version.admissions.handed_out.append(weakref.ref(result))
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


class JoinedTarget:
    """These are weights that get their gradients from one joined lookup.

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
        self._unhooked_at = (
            -1
        )  # the count of all hooks when the weights were last found to have none

    def note_replication(self, ddp: torch.nn.Module) -> None:
        for state in self._states:
            state.replicas.add(ddp)

    def deliver(self, part: JoinedPart) -> Sequence[Tensor | None]:
        """Return what autograd is to be given for each weight."""
        left: Sequence[int] = range(len(self._weights))
        # Nothing here reads a weight's values, so pending decay can stay so.
        with internals.ignoring_subclasses(), internals.ignoring_spare_key():
            if self._may_assign():
                with self._lock:  # as autograd has, for threads that run backward passes together
                    left = self._assign(part)
        results: list[Tensor | None] = [None] * len(self._weights)
        for number in left:
            spec, record = self._tables.specs[number], self._tables.records[number]
            gradient_target = GradientTarget(self._weights[number], spec, None, self._sparse)
            results[number] = gradient_target.deliver(part.within(record))
        return results

    def _may_assign(self) -> bool:
        is_owned = all(self._optimizers) and not any(self._replicas)
        if not (is_owned and self._sparse and internals.CAN_WRAP):
            return False
        if not internals.accumulates_everywhere() or torch.is_anomaly_enabled():
            return False
        if not all(map(_requires_grad, self._weights)):  # one was frozen after the forward pass
            return False
        if self._unhooked_at != (hook_count := internals.hooks_ever_registered()):
            if any(map(internals.has_gradient_hooks, self._weights)):
                return False
            self._unhooked_at = hook_count
        return True

    def _assign(self, part: JoinedPart) -> list[int]:
        """Give the gradient to the weights that can take it, and return the others' numbers.

        Those can that have none yet, or that all have an earlier one which nothing has used.
        """
        earlier, numbers = list(map(_gradient_of, self._weights)), range(len(self._weights))
        if set(map(type, earlier)) == {DeferredGradient}:
            joined, _ = membership(earlier[0])
            expected = list(zip(itertools.repeat(joined), numbers))
            if (
                joined
                and joined.tables is self._tables
                and list(map(membership, earlier)) == expected
            ):
                return [] if joined.accumulate(part) else list(numbers)
        is_new = list(map(operator.is_, earlier, itertools.repeat(None)))
        if any(is_new):
            members = DeferredGradient.members_of(JoinedGradient(self._tables, part))
            assignments = zip(self._weights, itertools.repeat("grad"), members)
            list(itertools.starmap(setattr, itertools.compress(assignments, is_new)))
        return list(itertools.compress(numbers, map(operator.not_, is_new)))
