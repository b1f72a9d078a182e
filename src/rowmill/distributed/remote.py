"""The asking side of a lookup across ranks.

A request has the module's number, how many `BagShare`s follow, whether a request for rows follows
them, and whether that learns raw keys. Both routes share it, so a lookup is always one round.
"""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np
from torch import Tensor

from rowmill.distributed import routes
from rowmill.distributed.communicator import Message
from rowmill.distributed.fetching import RowRequest
from rowmill.distributed.lockstep import Lockstep
from rowmill.distributed.owner import ShardOwner
from rowmill.distributed.placement import Placement
from rowmill.distributed.pooling import Pooling
from rowmill.distributed.routes import CheckedBatch
from rowmill.nn.access import TableAccess
from rowmill.ops import internals
from rowmill.ops.layout import Layout
from rowmill.ops.lookup.dispatch import lookup


class ShardedLookup:
    """This stands in for a module's lookup, and asks the ranks that own the rows."""

    def __init__(self, lockstep: Lockstep, module: TableAccess, placement: Placement) -> None:
        self.lockstep, self.placement, self.number = lockstep, placement, len(lockstep.owners)
        self.owner = ShardOwner(lockstep.communicator, module, placement, lockstep.expect_gradients)
        self._room = np.ones(len(placement.tables), np.int64)  # for each table's distinct rows
        lockstep.owners.append(self.owner)

    def __reduce__(self) -> NoReturn:
        self.lockstep.communicator.__reduce__()

    @internals.outside_graphs
    def lookup(
        self,
        layout: Layout,
        weights: Sequence[Tensor],
        ids: Tensor,
        offsets: Tensor | None,
        sample_weights: Tensor | None,
        training: bool,
    ) -> Tensor:
        """Act as `ops.lookup.dispatch.lookup`, where `layout` is that of the whole tables."""
        if internals.is_transformed() or internals.is_exporting():
            raise RuntimeError("a distributed model cannot be exported, traced or transformed")
        with self.lockstep.forward_pass() as outputs:
            batch = CheckedBatch.of(layout, ids, offsets, sample_weights)
            outputs.append(out := self._lookup(batch, weights, training))
        return out

    def _lookup(self, batch: CheckedBatch, weights: Sequence[Tensor], training: bool) -> Tensor:
        placement, key_maps, collector = self.placement, self.owner.key_maps, self.owner.collector
        dtype, pooling = weights[0].dtype, None
        rest: CheckedBatch | None = batch  # the part whose rows are fetched
        if tables := routes.pooled_tables(placement, batch, weights):
            pooling = Pooling(placement, batch, tables)
            rest = pooling.rest
        learns = training and key_maps is not None and key_maps.learns(weights)
        request = None if rest is None else RowRequest(placement, rest.flat, learns)
        replies = self.lockstep.ask(self._messages(pooling, request, learns))

        sums = [] if pooling is None else pooling.read(replies)
        out: Tensor | None = None
        if request is not None and rest is not None:
            fetched = request.receive(batch.layout, weights, replies, self._room, collector)
            out = lookup(
                fetched.layout,
                fetched.weights,
                fetched.ids,
                rest.offsets,
                rest.sample_weights,
                training,
            ).to(dtype)
        if pooling is not None:
            return pooling.join(sums, out, weights, collector)
        assert out is not None
        return out

    def _messages(
        self, pooling: Pooling | None, request: RowRequest | None, learns: bool
    ) -> list[Message]:
        messages: list[Message] = []
        for owner, rows in enumerate(request.messages() if request else [()] * self.placement.size):
            bags = pooling.bags_for(owner) if pooling else []
            head = np.array([self.number, len(bags), request is not None, learns])
            messages.append([head, *(part for own in bags for part in own.parts()), *rows])
        return messages
