"""The form in which a table's gradient reaches autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from rowmill.ops import backend
from rowmill.ops.gradient import coo
from rowmill.ops.gradient.deferred import DeferredGradient
from rowmill.ops.gradient.rows import RowGradient, TableSpec
from rowmill.ops.layout import StackLayout
from rowmill.ops.state import decay, ledger


class Destination:
    """A weight whose gradient a lookup will owe. It is made in the forward pass."""

    __slots__ = ("_ledger", "_replicated", "_sparse", "_weight", "table")

    def __init__(
        self, weight: Tensor, table: TableSpec, stack: StackLayout | None, sparse: bool
    ) -> None:
        self.table, self._sparse = table, sparse
        self._ledger = found = ledger.find(weight)
        # DistributedDataParallel can only reduce torch's own sparse tensors.
        self._replicated = DistributedDataParallel._active_ddp_module is not None
        if found is not None:
            found.stack = stack or found.stack
        self._weight = weight

    def deliver(self, gradient: RowGradient) -> Tensor:
        found = self._ledger
        if found is not None and found.optimizers:
            if self._sparse and not self._replicated:
                return DeferredGradient.wrap(gradient)
        elif found is not None and found.decay is not None:
            decay.settle_unnoticed(self._weight)  # whatever trains it next will not know of it
        if not self._sparse:
            return gradient.to_dense()
        coo.allow_clipping()
        return gradient.to_sparse()

    def deliver_rows(self, numbers: Tensor, values: Tensor) -> Tensor:
        """Under `create_graph`, the result is made of ordinary differentiable operations."""
        if not values.requires_grad:
            return self.deliver(RowGradient.of_rows(self.table, numbers, values))
        values = values.to(self.table.dtype)
        if not self._sparse:
            return values.new_zeros(self.table.shape).index_add(0, numbers, values)
        return torch.sparse_coo_tensor(
            numbers[None], values, self.table.shape, check_invariants=False
        )


class TableView(torch.autograd.Function):
    """One table of a stack, sharing its memory. Its gradient touches that table's rows alone."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, first: int, end: int) -> Tensor:
        ctx.weight, ctx.rows = weight, (first, end)
        return weight[first:end].detach()

    @staticmethod
    @backend.never_compiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        numbers = torch.arange(*ctx.rows, device=gradient.device)
        destination = Destination(ctx.weight, TableSpec.of(ctx.weight), None, sparse=True)
        return destination.deliver_rows(numbers, gradient.to_dense().clone()), None, None
