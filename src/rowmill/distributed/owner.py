"""The answering side of a lookup: this rank's rows of one module, and their gradient."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from rowmill.distributed.bags import BagShare, partial_sums, whole_stack
from rowmill.distributed.communicator import Communicator, Message, Purpose, Received, as_array
from rowmill.distributed.gradients import GradientCollector
from rowmill.distributed.placement import LocalStack, Placement, stable_order
from rowmill.kernels.tables.lookup import ABSENT
from rowmill.nn.access import TableAccess
from rowmill.ops.keys import index as key_index
from rowmill.ops.keys.pins import PinnedLookup
from rowmill.ops.lookup.dispatch import lookup
from rowmill.ops.state.table import state_of


class _ReceivedRequest:
    """This is one rank's request for rows, as an owner reads it."""

    def __init__(self, source: int, learns: bool, message: Received, tables: int) -> None:
        self.source, self.learns = source, learns
        self.tables = np.arange(tables).repeat(message.integers(tables))
        self.rows = message.integers(len(self.tables))
        self.times = message.integers(len(self.tables)) if learns else None


class ShardOwner:
    """This answers all ranks' lookups from the rows that this rank holds of one module.

    `on_backward` is called whenever a backward pass reaches one of the module's lookups.
    """

    def __init__(
        self,
        communicator: Communicator,
        tables: TableAccess,
        placement: Placement,
        on_backward: Callable[[], None],
    ) -> None:
        self.communicator, self.tables, self.placement = communicator, tables, placement
        self.key_maps = tables.key_maps
        self.stacks = [LocalStack(placement, n) for n in range(len(placement.widths))]
        self.collector = GradientCollector(communicator, tables, placement, on_backward)
        for weight, stack in zip(self.tables.weights, self.stacks, strict=True):
            state_of(weight).stack = stack

    def answer(
        self, requests: Mapping[int, Received]
    ) -> tuple[Mapping[int, Message], list[PinnedLookup]]:
        """Return the reply to each rank that asks, and the lookups in which keys were learned.

        A reply has the partial sums of the rank's bags, then the row of each id if the module has
        raw keys, and then the values of the rows, stack by stack.
        """
        weights, placement = self.tables.weights, self.placement
        replies: dict[int, list[np.ndarray]] = {}
        row_requests, pins = [], []
        for source, message in requests.items():
            count, wants_rows, learns = message.integers(3).tolist()
            pooled = [BagShare.read(message) for _ in range(count)]
            replies[source] = [partial_sums(bags, weights[bags.stack]) for bags in pooled]
            if wants_rows:
                row_requests.append(
                    _ReceivedRequest(source, bool(learns), message, len(placement.tables))
                )
        if self.key_maps is not None:
            for learns in (True, False):
                if group := [asked for asked in row_requests if asked.learns == learns]:
                    pins += self._translate(group, weights)
        for asked in row_requests:
            rows, tables = asked.rows, asked.tables
            if asked.learns and asked.source != placement.rank:
                wanted = ~placement.replicated[tables]
                rows, tables = rows[wanted], tables[wanted]
            values = map(_read, weights, placement.by_stack(rows, tables))
            if self.key_maps is not None:
                replies[asked.source].append(rows)
            replies[asked.source] += values
        return replies, pins

    def _translate(
        self, row_requests: Sequence[_ReceivedRequest], weights: Sequence[Tensor]
    ) -> list[PinnedLookup]:
        """Put rows in place of raw keys. All ranks' keys count as one batch, as in one process."""
        assert self.key_maps is not None
        placement, learns = self.placement, row_requests[0].learns
        tables = np.concatenate([asked.tables for asked in row_requests])
        order = stable_order(tables, len(placement.tables))
        keys = np.concatenate([asked.rows for asked in row_requests])[order]
        sizes = np.bincount(tables, minlength=len(placement.tables))
        spans = np.stack([sizes.cumsum() - sizes, sizes.cumsum()], 1)[placement.keyed]
        times = np.concatenate([q.times for q in row_requests])[order] if learns else None
        batch, pins = key_index.KeyBatch(keys, spans, keys.copy(), times), []
        if learns:
            # If one rank has no room, the others' replicas must not change either.
            agree = functools.partial(self.communicator.exchange, Purpose.ADMITTING_KEYS)
            pins.append(self.key_maps.map().learn(batch, weights, agree))
        else:
            self.key_maps.map().find(batch)
        bases = np.array([table.base if table.allows_absent else 0 for table in placement.local])
        rows = np.empty_like(keys)
        rows[order] = np.where(batch.rows >= 0, batch.rows + bases.repeat(sizes), batch.rows)
        ends = np.cumsum([len(asked.rows) for asked in row_requests])
        for asked, own in zip(row_requests, np.split(rows, ends[:-1]), strict=True):
            asked.rows = own
        return pins


@torch.no_grad()
def _read(weight: Tensor, rows: np.ndarray) -> np.ndarray:
    """Return the bytes of these rows, with any pending decay applied. A row below 0 is zeros."""
    if not len(rows):
        return np.empty(0, np.uint8)
    ids = torch.from_numpy(np.maximum(rows, ABSENT))[:, None]
    return as_array(
        lookup(whole_stack(*weight.shape, allows_absent=True), [weight], ids, None, None, False)
    )
