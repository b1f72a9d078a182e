"""The way back: gradients are collected during a backward pass, then sent.

That of a large table's row goes to its owner; that of a small one's, or of a bag that the owners
pooled, to every rank. Each rank then has an ordinary sparse gradient for what it holds, averaged
over ranks as DDP averages the dense ones.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.distributed.bags import Bags, stage
from rowmill.distributed.buffers import empty_rows
from rowmill.distributed.peers import Doing, Peers, Received, as_array
from rowmill.distributed.placement import stable_order
from rowmill.distributed.stepping import Ranks
from rowmill.ops import backend
from rowmill.ops.gradient.deferred import Cell, DeferredGradient
from rowmill.ops.gradient.grouping import Staged
from rowmill.ops.gradient.rows import RowGradient, RowValues, TableSpec
from rowmill.ops.state import decay, ledger

if TYPE_CHECKING:
    from rowmill.distributed.fetching import Request
    from rowmill.distributed.remote import Remote

_UNUSED = -1  # in place of a count of rows


class _Parcel(NamedTuple):
    """The summed gradients of one lookup's rows in one stack."""

    targets: np.ndarray  # a rank; the number of ranks for all of them; one more for nobody
    rows: np.ndarray
    values: Tensor


class _Fetched(torch.autograd.Function):
    """Makes rows or sums depend on the weight, whose gradient `Collector.deliver` then sets."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: list[Tensor], collect: Any) -> Tensor:
        ctx.collect = collect
        return rows[0]

    @staticmethod
    @backend.never_compiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("a distributed table's gradient cannot be made with create_graph")
        ctx.collect(gradient)
        return None, None, None


class Collector:
    """Of one module."""

    def __init__(self, remote: "Remote") -> None:
        self._remote, self._placement = remote, remote.placement
        self._parcels: list[list[_Parcel]] = []
        self._pooled: list[tuple[Sequence[Bags], Tensor]] = []  # each owner's bags; their gradient
        self.clear()

    def clear(self) -> None:
        self._parcels = [[] for _ in self._placement.widths]
        self._pooled = []

    def attach(
        self, stack: int, weight: Tensor, rows: Tensor, request: "Request", places: np.ndarray
    ) -> Tensor:
        if not (weight.requires_grad and torch.is_grad_enabled()):
            return rows
        collect = functools.partial(self._collect, stack, request, places)
        return _Fetched.apply(weight, [rows], collect)

    def attach_sums(self, weight: Tensor, sums: Tensor, bags: Sequence[Bags]) -> Tensor:
        if not (weight.requires_grad and torch.is_grad_enabled()):
            return sums
        return _Fetched.apply(weight, [sums], functools.partial(self._collect_sums, bags))

    def _collect_sums(self, bags: Sequence[Bags], gradient: Tensor) -> None:
        self._remote.rounds.expect_gradients()
        self._pooled.append((bags, gradient.to_dense().resolve_neg().contiguous()))

    def _collect(
        self, stack: int, request: "Request", places: np.ndarray, gradient: Tensor
    ) -> None:
        self._remote.rounds.expect_gradients()
        placement = self._placement
        gradient = gradient.coalesce()
        sizes, touched = request.distinct.sizes, gradient._indices()[0].numpy()
        targets = np.where(placement.small.repeat(sizes), placement.size, request.owners)
        rows = request.rows
        if len(touched) < len(rows):  # otherwise every entry has a gradient, and they are in order
            own = np.flatnonzero((placement.stacks == stack).repeat(sizes))
            entries = own[places[own].searchsorted(touched)]
            targets, rows = targets[entries], rows[entries]
        targets[rows < 0] = placement.size + 1
        self._parcels[stack].append(_Parcel(targets, rows, gradient._values()))

    def messages(self) -> list[list[np.ndarray]]:
        """For each rank: a count, and that many `Bags` with their gradients.

        Then for each stack: a count, that many rows, and their gradients; twice.
        """
        size = self._placement.size
        messages = [[np.array([len(self._pooled)])] for _ in range(size)]
        for bags, gradient in self._pooled:
            for message, share in zip(messages, bags, strict=True):
                message += [*share.parts(), as_array(gradient)]
        for parcels in self._parcels:
            groups = _group(parcels, size) if parcels else [[np.array([_UNUSED])]] * (size + 1)
            for message, own in zip(messages, groups[:size], strict=True):
                message += own + groups[size]
        self.clear()
        return messages

    def deliver(self, received: Sequence[Received]) -> None:
        """Add what all ranks sent to the weights' gradients. If nobody used one, it gets none."""
        pooled = [self._read_pooled(message) for message in received]
        for stack, weight in enumerate(self._remote.weights()):
            rows, values, dtype = [], [], backend.compute_dtype(weight.dtype)
            for message in received:
                for _ in range(2):
                    if (count := int(message.integers(1)[0])) != _UNUSED:
                        rows.append(message.integers(count))
                        values.append(message.rows(count, weight.shape[1], dtype))
            table = TableSpec.of(weight)
            parts: list[tuple[Staged | RowValues, float]] = []
            if rows:
                numbers = torch.from_numpy(np.concatenate(rows))
                joined = torch.cat(values, out=empty_rows(len(numbers), weight.shape[1], dtype))
                parts += RowGradient.of_rows(table, numbers, joined).parts
            lookups = list(itertools.zip_longest(*(own[stack] for own in pooled)))
            for by_rank in lookups:
                if sent := [own for own in by_rank if own is not None and len(own[0].rows)]:
                    parts.append((stage(self._placement, sent), 1.0))
            if rows or lookups:
                self._accumulate(stack, weight, RowGradient(table, tuple(parts), 1 / len(received)))

    def _read_pooled(self, message: Received) -> list[list[tuple[Bags, Tensor]]]:
        """One rank's bags and their gradients, by stack."""
        found: list[list[tuple[Bags, Tensor]]] = [[] for _ in self._placement.widths]
        for _ in range(message.integers(1)[0]):
            bags = Bags.read(message)
            width = bags.features * self._placement.widths[bags.stack]
            found[bags.stack].append((bags, message.rows(bags.batch, width, torch.float32)))
        return found

    def _accumulate(self, stack: int, weight: Tensor, gradient: RowGradient) -> None:
        found, peers = ledger.of(weight), self._remote.rounds.peers
        for optimizer in found.optimizers:
            optimizer._ranks = Ranks(peers)
        if not found.optimizers:
            decay.settle(weight)  # whatever trains it will not know of pending decay
        new: Tensor
        if not getattr(self._remote.module, "sparse", True):
            cell = Cell(RowGradient(gradient.table), gradient.to_dense(), everywhere=True)
            new = DeferredGradient.wrap(cell)
        else:
            new = DeferredGradient.wrap(gradient) if found.optimizers else gradient.to_sparse()
        old = weight.grad
        weight.grad = new if old is None else old.add_(new) if type(old) is type(new) else old + new
        small_rows = self._placement.small_rows[stack]
        if isinstance(weight.grad, DeferredGradient) and small_rows < len(weight):
            weight.grad._cell.whole_norm = functools.partial(_whole_norm, peers, small_rows)


def _group(parcels: Sequence[_Parcel], size: int) -> list[list[np.ndarray]]:
    """The count, rows and gradients for each target."""
    targets, rows, values = parcels[0]
    if len(parcels) > 1:
        targets, rows = (np.concatenate([parcel[field] for parcel in parcels]) for field in (0, 1))
        values = torch.cat([parcel.values for parcel in parcels])
    order = stable_order(targets, size + 1)
    ends = np.bincount(targets, minlength=size + 1)[: size + 1].cumsum()
    room = empty_rows(len(values), values.shape[1], values.dtype)
    values, rows = torch.index_select(values, 0, torch.from_numpy(order), out=room), rows[order]
    return [
        [np.array([end - first]), rows[first:end], as_array(values[first:end])]
        for first, end in itertools.pairwise([0, *ends.tolist()])
    ]


def _whole_norm(peers: Peers, small_rows: int, own: RowGradient | Tensor, order: float) -> Tensor:
    """The norm over all ranks, in which the first rank alone counts the small tables."""
    skipped = small_rows if peers.rank else 0
    if isinstance(own, RowGradient) and not skipped:
        norm = float(own.norm(order))
    else:
        if isinstance(own, RowGradient):
            numbers, own = own.coalesce()
            skipped = int(torch.searchsorted(numbers, skipped))
        norm = float(torch.linalg.vector_norm(own[skipped:], order)) if skipped < len(own) else 0.0
    norms = torch.tensor(peers.gather(Doing.TAKING_A_NORM, norm), dtype=torch.float64, device="cpu")
    return torch.linalg.vector_norm(norms, order)


def refuse_direct_use(gradient: Tensor | None) -> None:
    """A hook for a distributed weight, which gets a gradient from autograd only by this route."""
    if gradient is not None:
        raise RuntimeError(
            "the loss uses a distributed table's weight directly, but each rank has only its own "
            "rows; look rows up instead, or use the optimizer's weight decay"
        )
