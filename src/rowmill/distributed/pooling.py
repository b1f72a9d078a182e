"""A lookup by bags: each owner is sent its ids with their bags, and returns partial sums."""

import functools
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.distributed.bags import BagGradient, BagShare
from rowmill.distributed.buffers import empty_bytes, empty_rows
from rowmill.distributed.communicator import Received
from rowmill.distributed.gradients import GradientCollector, attach
from rowmill.distributed.placement import Placement
from rowmill.distributed.routes import CheckedBatch
from rowmill.kernels.jit.launch import Kernel, address_of, task_count
from rowmill.kernels.jit.memory import Scratch, array_address
from rowmill.kernels.tables import bags as kernels
from rowmill.kernels.tables.rows import RowFormat
from rowmill.ops import backend, internals
from rowmill.ops.gradient.rows import RowValues
from rowmill.ops.layout import Layout
from rowmill.ops.lookup import inputs
from rowmill.ops.lookup.flat import FlatIds, tables_of
from rowmill.ops.state.table import pending_decay, retry_if_settled
from rowmill.ops.unused import skipped_if_unused


class _HeldFeatures(NamedTuple):
    """These are the pooled features of one stack of which one rank has rows."""

    stack: int
    owner: int | None  # None for replicated tables, which the rank that asks pools itself
    positions: list[int]
    bounds: np.ndarray  # as in `BagShare`
    records: array  # a `ShareRecord` of each feature


@functools.lru_cache(maxsize=256)
def _holdings(placement: Placement, layout: Layout, tables: tuple[int, ...]) -> list[_HeldFeatures]:
    """List what each owner holds, stack by stack. Each has an entry, if only an empty one."""
    sizes, found = np.diff(tables_of(layout).bounds), []
    table_of = np.arange(len(sizes)).repeat(sizes)
    columns = np.cumsum([0, *(feature.width for feature in layout.features)])
    pooled, written = np.isin(np.arange(len(sizes)), tables), set()
    for stack in np.unique(placement.stacks[pooled]).tolist():
        for owner in (*range(placement.size), None):
            chosen = (
                pooled & (placement.stacks == stack) & (placement.replicated == (owner is None))
            )
            if not chosen.any():
                continue
            rank = placement.rank if owner is None else owner
            chosen &= (placement.whole_on < 0) | (placement.whole_on == rank)
            positions, records = np.flatnonzero(chosen[table_of]).tolist(), array("q")
            for position in positions:
                table, feature = table_of[position], layout.features[position]
                shard = placement.shard(table, rank)
                record = kernels.ShareRecord(
                    position=position,
                    first=shard.first,
                    rows=shard.rows,
                    base=shard.first + placement.shifts[rank, table],
                    padding=-1 if feature.padding is None else feature.padding,
                    column=columns[position],
                    mean=feature.pooling == "mean",
                    adds=position in written,
                )
                records.extend(record)
            written.update(positions)
            bounds = np.cumsum([0, *np.where(chosen, sizes, 0)])
            found.append(_HeldFeatures(stack, owner, positions, bounds, records))
    return found


@skipped_if_unused
class _PooledOutput(torch.autograd.Function):
    """This joins parts that each stand for some columns, and gives each the whole gradient."""

    @staticmethod
    def forward(ctx: internals.Context, out: list[Tensor], *parts: Tensor) -> Tensor:
        ctx.parts = len(parts)
        return out[0]

    @staticmethod
    def backward(ctx: internals.Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[gradient] * ctx.parts


class Pooling:
    """These are the tables of one lookup that their owners pool."""

    def __init__(self, placement: Placement, batch: CheckedBatch, tables: tuple[int, ...]) -> None:
        self._placement, self._layout, self._batch = placement, batch.layout, batch.size
        holdings, flat = _holdings(placement, batch.layout, tables), batch.flat
        offsets, weights = flat.closed_offsets(), None
        if batch.sample_weights is not None:
            given = inputs.by_feature(batch.layout, batch.sample_weights.detach())
            weights = given.float().resolve_neg().contiguous().numpy()
        self._shares = [(own, self._pick(own, flat.values, offsets, weights)) for own in holdings]
        self._factors = self._mean_factors() if flat.tables.has_means else np.empty(0, np.float32)
        # The input with the pooled tables' bags emptied, unless that leaves no table.
        self.rest = None
        if len(tables) < len(placement.tables):
            self.rest = self._rest(flat, offsets, weights, tables)

    def _pick(
        self, holding: _HeldFeatures, ids: np.ndarray, given: np.ndarray, factors: np.ndarray | None
    ) -> BagShare:
        offsets = np.empty(len(holding.positions) * self._batch + 1, np.int32)
        rows = empty_bytes(4 * len(ids)).view(np.int32)
        weights = None if factors is None else empty_bytes(4 * len(ids)).view(np.float32)
        if kernels.pick(factors is not None)(
            1,
            shares=address_of(holding.records),
            features=len(holding.positions),
            batch=self._batch,
            ids=array_address(ids),
            count=len(ids),
            offsets=array_address(given),
            weights=0 if factors is None else array_address(factors),
            own_rows=array_address(rows),
            own_offsets=array_address(offsets),
            own_weights=0 if weights is None else array_address(weights),
        ):
            raise ValueError("the ids or offsets changed while they were being looked up")
        own = slice(offsets[-1])
        return BagShare(
            stack=holding.stack,
            batch=self._batch,
            bounds=holding.bounds,
            offsets=offsets,
            rows=rows[own],
            weights=None if weights is None else weights[own],
        )

    def _mean_factors(self) -> np.ndarray:
        """Return 1 / length of every bag, feature by feature. Padding does not count."""
        lengths = np.zeros((len(self._layout.features), self._batch), np.int32)
        for holding, bags in self._shares:
            lengths[holding.positions] += np.diff(bags.offsets).reshape(-1, self._batch)
        return 1 / lengths.clip(min=1).astype(np.float32)

    def _rest(
        self, flat: FlatIds, given: np.ndarray, weights: np.ndarray | None, pooled: Sequence[int]
    ) -> CheckedBatch:
        lengths = np.diff(given).reshape(-1, self._batch)
        for holding, _ in self._shares:
            lengths[holding.positions] = 0
        spans = [slice(*span) for span in np.delete(flat.spans, pooled, 0).tolist()]

        def kept(values: np.ndarray) -> Tensor:
            return torch.from_numpy(np.concatenate([values[span] for span in spans]))

        offsets = torch.from_numpy(np.concatenate([[0], lengths.cumsum()]))
        rest = FlatIds(self._layout, kept(flat.values), offsets, self._batch)
        return CheckedBatch(
            self._layout, rest, self._batch, offsets, None if weights is None else kept(weights)
        )

    def bags_for(self, owner: int) -> list[BagShare]:
        return [bags for holding, bags in self._shares if holding.owner == owner]

    def _run(
        self,
        kernel: Callable[..., Kernel],
        holding: _HeldFeatures,
        share: BagShare,
        samples: Tensor,
        **others: int,
    ) -> int:
        """Run a kernel on the held features' columns of [batch, width]."""
        width, features = self._placement.widths[holding.stack], len(holding.positions)
        if not features:
            return 0
        lines = features * self._batch * (1 + width // 16) // 2
        return kernel(RowFormat.of("float32", width))(
            1 if kernel is kernels.sum_by_row else task_count(lines),
            shares=address_of(holding.records),
            features=features,
            batch=self._batch,
            width=width,
            factors=array_address(self._factors),
            samples=samples.data_ptr(),
            sample_stride=4 * self._layout.width,
            id_count=len(share.rows),
            **share.addresses(),
            **others,
        )

    def _pool_replicated(
        self, holding: _HeldFeatures, bags: BagShare, weight: Tensor, out: Tensor
    ) -> None:
        stored = weight if (decay := pending_decay(weight)) is None else decay.stored
        self._run(
            kernels.pool_replicated,
            holding,
            bags,
            out,
            table=stored.data_ptr(),
            row_stride=4 * stored.stride(0),
            stamps=0 if decay is None else decay.stamps.data_ptr(),
            product=0 if decay is None else backend.float64_bits(decay.product),
        )

    def _sum_by_row(self, holding: _HeldFeatures, bags: BagShare, gradient: Tensor) -> RowValues:
        height, width = (
            self._placement.replicated_rows[bags.stack],
            self._placement.widths[bags.stack],
        )
        most, places = min(height, len(bags.rows)), Scratch(4 * height)
        numbers, sums = np.empty(most + 1, np.int64), empty_rows(most, width, torch.float32)
        count = self._run(
            kernels.sum_by_row,
            holding,
            bags,
            gradient,
            places=places.address,
            numbers=array_address(numbers),
            sums=sums.data_ptr(),
        )
        return RowValues(torch.from_numpy(numbers[:count]), sums[:count])

    def join(
        self,
        replies: Sequence[np.ndarray | None],
        rest: Tensor | None,
        weights: Sequence[Tensor],
        collector: GradientCollector,
    ) -> Tensor:
        """Return the lookup's output. The sums from `read` fill the gaps in that for the `rest`."""
        if rest is None:
            out = empty_rows(self._batch, self._layout.width, torch.float32)
        else:
            out = rest.detach().contiguous()
        for (holding, bags), sums in zip(self._shares, replies, strict=True):
            if sums is None:
                retry_if_settled(self._pool_replicated, holding, bags, weights[bags.stack], out)
            else:
                self._run(kernels.place_sums, holding, bags, out, bags=array_address(sums))
        parts = [] if rest is None else [rest]
        for stack in {bags.stack: None for _, bags in self._shares}:
            collect = functools.partial(self._collect, collector, stack)
            parts.append(attach(weights[stack], out.detach(), collect))
        return parts[0] if len(parts) == 1 else _PooledOutput.apply([out], *parts)

    def read(self, replies: Sequence[Received]) -> list[np.ndarray | None]:
        """Return the sums that the owners sent; None for the replicated tables."""
        widths = self._placement.widths
        return [
            None
            if holding.owner is None
            else replies[holding.owner].array(bags.size * widths[bags.stack], np.float32)
            for holding, bags in self._shares
        ]

    def _collect(self, collector: GradientCollector, stack: int, gradient: Tensor) -> None:
        """Hand over a private copy of one stack's part of the output's gradient."""
        gradient, by_owner, replicated = gradient.to_dense().resolve_neg().contiguous(), [], None
        for holding, bags in self._shares:
            if holding.stack == stack and holding.owner is None:
                replicated = self._sum_by_row(holding, bags, gradient)
            elif holding.stack == stack:
                values = empty_bytes(4 * bags.size * self._placement.widths[stack])
                peak = self._run(
                    kernels.take_gradients, holding, bags, gradient, bags=array_address(values)
                )
                by_owner.append(BagGradient(bags, values, peak))
        collector.collect_sums(stack, by_owner, replicated)
