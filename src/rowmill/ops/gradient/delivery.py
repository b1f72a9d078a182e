"""The form in which a table's gradient reaches autograd."""

import weakref

import torch
from torch import Tensor

from rowmill.ops import internals
from rowmill.ops.gradient import coo
from rowmill.ops.gradient.deferred import DeferredGradient
from rowmill.ops.gradient.grouping import Staged
from rowmill.ops.gradient.rows import Dating, RowGradient, RowValues, TableSpec
from rowmill.ops.layout import StackLayout
from rowmill.ops.state.table import find_state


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
        state, parts = self._state, () if part is None else ((part, 1.0),)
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
