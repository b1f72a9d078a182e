"""A lookup of long bags: each owner is sent its ids with their bags, and returns partial sums."""

import functools
import itertools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.distributed.bags import BagShare
from rowmill.distributed.buffers import empty_bytes
from rowmill.distributed.gradients import Collector
from rowmill.distributed.peers import Received
from rowmill.distributed.placement import Placement
from rowmill.distributed.routes import CheckedBatch
from rowmill.kernels.jit.launch import address_of
from rowmill.kernels.tables import bags as kernels
from rowmill.ops.layout import Layout
from rowmill.ops.lookup import inputs
from rowmill.ops.lookup.flat import FlatIds, tables_of


class _PooledStack(NamedTuple):
    """The pooled features of one stack."""

    stack: int
    positions: list[int]
    bounds: np.ndarray  # as in `BagShare`
    shares: list[array]  # for each owner, a `ShareRecord` of each feature
    means: np.ndarray | None  # marks the features that take a mean, if there are any


@functools.lru_cache(maxsize=256)
def _groups(placement: Placement, layout: Layout, tables: tuple[int, ...]) -> list[_PooledStack]:
    sizes, groups = np.diff(tables_of(layout).bounds), []
    table_of = np.arange(len(sizes)).repeat(sizes)
    for stack in np.unique(placement.stacks[list(tables)]).tolist():
        chosen = np.isin(np.arange(len(sizes)), tables) & (placement.stacks == stack)
        positions = np.flatnonzero(chosen[table_of]).tolist()
        shares = [array("q") for _ in range(placement.size)]
        for (owner, records), position in itertools.product(enumerate(shares), positions):
            table, padding = table_of[position], layout.features[position].padding
            shard = placement.shard(table, owner)
            base = shard.first + placement.shifts[owner, table]
            records.extend(
                kernels.ShareRecord(
                    position, shard.first, shard.rows, base, -1 if padding is None else padding
                )
            )
        means = np.array([layout.features[position].pooling == "mean" for position in positions])
        bounds = np.cumsum([0, *sizes * chosen])
        groups.append(
            _PooledStack(stack, positions, bounds, shares, means if means.any() else None)
        )
    return groups


class Pooling:
    """The tables of one lookup that their owners pool."""

    def __init__(self, placement: Placement, batch: CheckedBatch, tables: tuple[int, ...]) -> None:
        layout, flat, sample_weights = batch.layout, batch.flat, batch.sample_weights
        self._layout, self._flat, self._batch = layout, flat, batch.size
        self._groups, self._offsets = _groups(placement, layout, tables), flat.closed_offsets()
        self._others = sorted(set(range(len(placement.tables))).difference(tables))
        self._weights = None
        if sample_weights is not None:
            weights = inputs.by_feature(layout, sample_weights.detach())
            self._weights = weights.float().resolve_neg().contiguous().numpy()
        self._bags = [[self._pick(group, own) for own in group.shares] for group in self._groups]

    def _pick(self, group: _PooledStack, shares: array) -> BagShare:
        ids, given, features = self._flat.values, self._weights, len(group.positions)
        offsets = np.empty(features * self._batch + 1, np.int32)
        rows = empty_bytes(4 * len(ids)).view(np.int32)
        weights = empty_bytes(0 if given is None else 4 * len(ids)).view(np.float32)
        if kernels.pick(given is not None)(
            1,
            shares=address_of(shares),
            features=features,
            batch=self._batch,
            ids=ids.ctypes.data,
            count=len(ids),
            offsets=self._offsets.ctypes.data,
            weights=0 if given is None else given.ctypes.data,
            own_rows=rows.ctypes.data,
            own_offsets=offsets.ctypes.data,
            own_weights=weights.ctypes.data,
        ):
            raise ValueError("the ids or offsets changed while they were being looked up")
        own = slice(offsets[-1])
        return BagShare(
            stack=group.stack,
            batch=self._batch,
            bounds=group.bounds,
            offsets=offsets,
            rows=rows[own],
            weights=None if given is None else weights[own],
        )

    def bags_for(self, owner: int) -> list[BagShare]:
        return [own[owner] for own in self._bags]

    def rest(self) -> CheckedBatch | None:
        """The input with the pooled tables' bags emptied, unless that leaves no table."""
        if not self._others:
            return None
        lengths = np.diff(self._offsets).reshape(-1, self._batch)
        for group in self._groups:
            lengths[group.positions] = 0
        spans = [slice(*self._flat.spans[table]) for table in self._others]

        def kept(values: np.ndarray) -> Tensor:
            return torch.from_numpy(np.concatenate([values[span] for span in spans]))

        offsets = torch.from_numpy(np.concatenate([[0], lengths.cumsum()]))
        weights = None if self._weights is None else kept(self._weights)
        flat = FlatIds(self._layout, kept(self._flat.values), offsets, self._batch)
        return CheckedBatch(self._layout, flat, self._batch, offsets, sample_weights=weights)

    def add_up(
        self, replies: Sequence[Received], weights: Sequence[Tensor], collector: Collector
    ) -> list[Tensor]:
        """Sum the owners' replies. Returns the pooled features of each stack."""
        results = []
        for group, bags in zip(self._groups, self._bags, strict=True):
            weight = weights[group.stack]
            shape = (self._batch, len(group.positions) * weight.shape[1])
            first, second, *others = (reply.rows(*shape, torch.float32) for reply in replies)
            sums = functools.reduce(Tensor.add_, others, first + second)
            sums = collector.attach_sums(weight, sums, bags)
            if group.means is not None:
                lengths = np.diff(np.sum([own.offsets for own in bags], 0)).reshape(-1, self._batch)
                divisors = np.where(group.means, lengths.T.clip(min=1), 1).astype(np.float32)
                by_feature = sums.view(self._batch, -1, weight.shape[1])
                sums = (by_feature * torch.from_numpy(1 / divisors)[:, :, None]).reshape(shape)
            results.append(sums)
        return results

    def join(self, sums: list[Tensor], rest: Tensor | None) -> Tensor:
        """The lookup's output, from the sums of `add_up` and the output for the `rest`."""
        if rest is None and len(sums) == 1:
            return sums[0]
        widths = [feature.width for feature in self._layout.features]
        columns = {} if rest is None else dict(enumerate(rest.split(widths, 1)))
        for group, own in zip(self._groups, sums, strict=True):
            columns.update(zip(group.positions, own.chunk(len(group.positions), 1), strict=True))
        return torch.cat([columns[position] for position in range(len(widths))], 1)
