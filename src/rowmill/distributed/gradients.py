"""The way back: gradients are collected during a backward pass, then sent.

The gradient of a sharded row goes to its owner. Those of a replicated table's rows, and of bags
that the owners pooled, go to every rank. Each rank then has an ordinary sparse gradient for what it
holds, averaged over ranks as DDP averages the dense ones.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.distributed.agreement import ShardGradient, ShardRanks, StepAgreement
from rowmill.distributed.bags import BagGradient, stage
from rowmill.distributed.buffers import empty_rows
from rowmill.distributed.communicator import Communicator, Received, as_array
from rowmill.distributed.placement import Placement, stable_order
from rowmill.nn.access import TableAccess
from rowmill.ops import backend, internals
from rowmill.ops.gradient.deferred import DeferredGradient, GradientContents
from rowmill.ops.gradient.grouping import StagedGradient
from rowmill.ops.gradient.rows import KeyVersion, RowGradient, RowValues, TableSpec
from rowmill.ops.state.table import state_of
from rowmill.ops.unused import skipped_if_unused

_UNUSED = -1  # in place of a count of rows


class FetchedRows(NamedTuple):
    """This says where the distinct ids of a lookup came from. They are listed table by table."""

    sizes: np.ndarray  # how many each table has
    owners: np.ndarray
    rows: np.ndarray  # in the owner's stack; below 0 for an id that gets no gradient
    places: np.ndarray  # in the buffer that the lookup read


class _RowGradients(NamedTuple):
    """These are the summed gradients of one lookup's rows in one stack."""

    targets: np.ndarray  # a rank; the number of ranks for all of them; one more for nobody
    rows: np.ndarray
    values: Tensor


@skipped_if_unused
class _Fetched(torch.autograd.Function):
    """This makes rows or sums depend on the weight, whose gradient the collector then sets."""

    @staticmethod
    def forward(
        ctx: internals.Context,
        weight: Tensor,
        rows: list[Tensor],
        collect: Callable[[Tensor], None],
    ) -> Tensor:
        ctx.collect = collect
        return rows[0]

    @staticmethod
    def backward(ctx: internals.Context, gradient: Tensor) -> tuple[None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("a distributed table's gradient cannot be made with create_graph")
        ctx.collect(gradient)
        return None, None, None


def attach(weight: Tensor, values: Tensor, collect: Callable[[Tensor], None]) -> Tensor:
    """Return rows or sums from the owners, which pass their gradient to `collect`."""
    trains = weight.requires_grad and torch.is_grad_enabled()
    return _Fetched.apply(weight, [values], collect) if trains else values


class GradientCollector:
    """This collects a module's gradients in a backward pass, and delivers those sent to it."""

    def __init__(
        self,
        communicator: Communicator,
        module: TableAccess,
        placement: Placement,
        on_backward: Callable[[], None],
    ) -> None:
        self._communicator, self._module, self._placement = communicator, module, placement
        self._on_backward = on_backward
        self._collected: list[list[_RowGradients]] = []
        self._pooled: list[list[BagGradient]] = []  # by owner
        self.clear()

    def clear(self) -> None:
        self._collected = [[] for _ in self._placement.widths]
        self._pooled = [[] for _ in range(self._placement.size)]

    def collect_sums(
        self, stack: int, by_owner: list[BagGradient], replicated: RowValues | None
    ) -> None:
        """Take the gradient of the bags that owners pooled, and of the replicated tables."""
        self._on_backward()
        for pooled, own in zip(self._pooled, by_owner, strict=False):
            pooled.append(own)
        if replicated is not None:
            rows, values = replicated
            everyone = np.full(len(rows), self._placement.size)
            self._collected[stack].append(_RowGradients(everyone, rows.numpy(), values))

    def collect_rows(self, stack: int, origin: FetchedRows, gradient: Tensor) -> None:
        self._on_backward()
        placement = self._placement
        gradient = gradient.coalesce()
        sizes, touched = origin.sizes, gradient._indices()[0].numpy()
        targets = np.where(placement.replicated.repeat(sizes), placement.size, origin.owners)
        rows = origin.rows
        if len(touched) < len(rows):  # otherwise every entry has a gradient, and they are in order
            own = np.flatnonzero((placement.stacks == stack).repeat(sizes))
            entries = own[origin.places[own].searchsorted(touched)]
            targets, rows = targets[entries], rows[entries]
        targets[rows < 0] = placement.size + 1
        self._collected[stack].append(_RowGradients(targets, rows, gradient._values()))

    def messages(self) -> list[list[np.ndarray]]:
        """Return the message for each rank, which begins with a count and so many `BagGradient`s.

        Each stack then has two lists, for the rank's own rows and for the replicated tables' rows.
        A list is a count, so many row numbers, and their gradients.
        """
        size = self._placement.size
        messages = [
            [np.array([len(pooled)]), *(part for own in pooled for part in own.parts())]
            for pooled in self._pooled
        ]
        for collected in self._collected:
            groups = _group(collected, size) if collected else [[np.array([_UNUSED])]] * (size + 1)
            for message, own in zip(messages, groups[:size], strict=True):
                message += own + groups[size]
        self.clear()
        return messages

    def deliver(self, received: Sequence[Received]) -> None:
        """Add what all ranks sent to the weights' gradients. If nobody used one, it gets none."""
        pooled = [self._read_pooled(message) for message in received]
        for stack, weight in enumerate(self._module.weights):
            lists = [self._read_rows(message, weight) for message in received for _ in range(2)]
            lookups = list(itertools.zip_longest(*(own[stack] for own in pooled)))
            if lookups or any(lists):
                table = TableSpec.of(weight)
                parts = tuple((part, 1.0) for part in self._parts(table, lists, lookups))
                self._accumulate(stack, weight, RowGradient(table, parts, 1 / len(received)))

    def _parts(
        self,
        table: TableSpec,
        lists: Sequence[RowValues | None],
        lookups: Sequence[Sequence[BagGradient | None]],
    ) -> Iterator[StagedGradient | RowValues]:
        """Yield the gradient in as few parts as possible, since a step has to merge them."""
        sums = [own for own in lists if own and len(own.numbers)]
        all_replicated = not any(own and len(own.numbers) for own in lists[::2])
        for by_rank in lookups:
            if sent := [own for own in by_rank if own and len(own.bags.rows)]:
                yield stage(self._placement, sent, sums if all_replicated else ())
                sums = [] if all_replicated else sums
        if sums:
            numbers = torch.cat([own.numbers for own in sums])
            room = empty_rows(len(numbers), table.shape[1], sums[0].values.dtype)
            yield RowValues(numbers, torch.cat([own.values for own in sums], out=room))

    def _read_rows(self, message: Received, weight: Tensor) -> RowValues | None:
        if (count := int(message.integers(1)[0])) == _UNUSED:
            return None
        numbers, dtype = (
            torch.from_numpy(message.integers(count)),
            backend.compute_dtype(weight.dtype),
        )
        return RowValues(numbers, message.rows(count, weight.shape[1], dtype))

    def _read_pooled(self, message: Received) -> list[list[BagGradient]]:
        """Return one rank's bags and their gradients, by stack."""
        found: list[list[BagGradient]] = [[] for _ in self._placement.widths]
        for _ in range(message.integers(1)[0]):
            own = BagGradient.read(message, self._placement.widths)
            found[own.bags.stack].append(own)
        return found

    def _accumulate(self, stack: int, weight: Tensor, gradient: RowGradient) -> None:
        found, communicator = state_of(weight), self._communicator
        for optimizer in found.optimizers:
            vars(optimizer).update(_ranks=StepAgreement(communicator))
        gradient.key_version = KeyVersion.now(found.admissions)
        new: Tensor
        if not self._module.layout.options.sparse:
            contents = GradientContents(
                RowGradient(gradient.table), gradient.to_dense(), everywhere=True
            )
            new = DeferredGradient.wrap(contents)
        else:
            new = DeferredGradient.wrap(gradient) if found.optimizers else gradient.to_sparse()
        old = weight.grad
        if isinstance(old, ShardGradient):
            old = old.detach()
        weight.grad = new if old is None else old.add_(new) if type(old) is type(new) else old + new
        if (replicated_rows := self._placement.replicated_rows[stack]) < len(weight):
            ShardRanks(communicator, replicated_rows).attach_to(weight)


def _group(collected: Sequence[_RowGradients], size: int) -> list[list[np.ndarray]]:
    """Return the count, rows and gradients for each target."""
    targets, rows, values = collected[0]
    if len(collected) > 1:
        targets = np.concatenate([part.targets for part in collected])
        rows = np.concatenate([part.rows for part in collected])
        values = torch.cat([part.values for part in collected])
    ends = np.bincount(targets, minlength=size + 1)[: size + 1].cumsum()
    if (targets[1:] < targets[:-1]).any():
        order = stable_order(targets, size + 1)
        room = empty_rows(len(values), values.shape[1], values.dtype)
        values, rows = torch.index_select(values, 0, torch.from_numpy(order), out=room), rows[order]
    return [
        [np.array([end - first]), rows[first:end], as_array(values[first:end])]
        for first, end in itertools.pairwise([0, *ends.tolist()])
    ]


def refuse_direct_use(gradient: Tensor | None) -> None:
    """Refuse a gradient from autograd, which means that the loss used the weight itself."""
    if gradient is not None:
        raise RuntimeError(
            "the loss uses a distributed table's weight directly, but each rank has only its own "
            "rows; look rows up instead, or use the optimizer's weight decay"
        )
