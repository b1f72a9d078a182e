"""An owner's part of another rank's bags: their partial sums, and later their gradient.

Sums and gradients have a row for each bag, feature by feature. The bags are sent again with their
gradient, so an owner keeps nothing between the two passes.
"""

import functools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.distributed.buffers import empty_bytes
from rowmill.distributed.communicator import Received, as_array
from rowmill.distributed.placement import Placement
from rowmill.kernels.jit.memory import Scratch, array_address
from rowmill.kernels.tables import bags as kernels
from rowmill.ops import backend
from rowmill.ops.gradient.grouping import StagedGradient
from rowmill.ops.gradient.rows import RowValues, magnitude
from rowmill.ops.layout import Feature, Layout, Options, table_record
from rowmill.ops.lookup.dispatch import lookup


class BagShare(NamedTuple):
    """These are one rank's rows of one lookup's bags in one stack, feature by feature."""

    stack: int
    batch: int
    bounds: np.ndarray  # where each table's features begin; a table that is not pooled has none
    offsets: np.ndarray  # int32
    rows: np.ndarray  # int32, in the owner's stack
    weights: np.ndarray | None

    @property
    def size(self) -> int:
        """Return the number of bags."""
        return len(self.offsets) - 1

    def addresses(self) -> dict[str, int]:
        """Return the arrays' addresses, as the kernels take them."""
        weights = 0 if self.weights is None else array_address(self.weights)
        return {
            "ids": array_address(self.rows),
            "offsets": array_address(self.offsets),
            "weights": weights,
        }

    def parts(self) -> list[np.ndarray]:
        weights = [] if self.weights is None else [self.weights]
        head = np.array([self.stack, self.batch, len(self.bounds), len(self.rows), len(weights)])
        return [head, self.bounds, self.offsets, self.rows, *weights]

    @classmethod
    def read(cls, message: Received) -> "BagShare":
        stack, batch, ends, count, weighted = message.integers(5).tolist()
        bounds = message.integers(ends)
        offsets = message.array(int(bounds[-1]) * batch + 1, np.int32)
        rows = message.array(count, np.int32)
        weights = message.array(count, np.float32) if weighted else None
        return cls(stack, batch, bounds, offsets, rows, weights)


class BagGradient(NamedTuple):
    """This is a share of bags, with the gradient of their sums."""

    bags: BagShare
    values: np.ndarray  # the bytes of float32
    peak: int  # the bits of their largest magnitude

    def parts(self) -> list[np.ndarray]:
        return [*self.bags.parts(), np.array([self.peak]), self.values]

    @classmethod
    def read(cls, message: Received, widths: Sequence[int]) -> "BagGradient":
        bags, (peak,) = BagShare.read(message), message.integers(1).tolist()
        return cls(bags, message.array(4 * bags.size * widths[bags.stack], np.uint8), peak)


@functools.lru_cache(maxsize=256)
def whole_stack(rows: int, width: int, allows_absent: bool = False) -> Layout:
    """Return the layout in which an owner's stack is one table."""
    return Layout(
        (Feature("stack", "stack", 0, 0, rows, width, "sum", None, allows_absent),), Options()
    )


@torch.no_grad()
def partial_sums(bags: BagShare, weight: Tensor) -> np.ndarray:
    """Return the bytes of the sums, with any pending decay applied."""
    if not len(bags.rows):
        return np.zeros(bags.size * weight.shape[1], np.float32)
    rows, offsets = torch.from_numpy(bags.rows), torch.from_numpy(bags.offsets)
    weights = None if bags.weights is None else torch.from_numpy(bags.weights)
    return as_array(lookup(whole_stack(*weight.shape), [weight], rows, offsets, weights, False))


@functools.lru_cache(maxsize=256)
def _table_records(placement: Placement, stack: int) -> array:
    """Describe the tables to the sort: the replicated ones as one, and each other alone."""
    records = array("q", table_record(0, 1, 0, placement.replicated_rows[stack]))
    for number, table in enumerate(placement.local):
        if table.stack == stack and table.rows and not placement.replicated[number]:
            records.extend(table_record(number + 1, number + 2, table.base, table.rows))
    return records


def stage(
    placement: Placement, sent: Sequence[BagGradient], sums: Sequence[RowValues]
) -> StagedGradient:
    """Join several ranks' bags in one stack, and their gradients, as if from one lookup.

    `sums` are gradients of rows of replicated tables.
    """
    stack, weighted = sent[0].bags.stack, any(own.bags.weights is not None for own in sent)
    first_bags = [own.bags.bounds * own.bags.batch for own in sent]
    # How many entries come before each table: those of each sender, and then those of all.
    before = np.array([own.bags.offsets[at] for own, at in zip(sent, first_bags, strict=True)])
    source = sum(len(own.numbers) for own in sums)
    bounds = np.concatenate([[0], source + before.sum(0, dtype=np.int64)])
    count, places = int(bounds[-1]), bounds[1:-1].copy()
    entries, peaks = Scratch(8 * count), [backend.from_float32_bits(max(own.peak for own in sent))]
    if source:
        rows = np.concatenate([own.numbers.numpy() for own in sums])
        entries.block[: 8 * source].view(np.int64)[:] = rows << 32 | np.arange(source)
        peaks += [magnitude(own.values) for own in sums]
    factors = torch.ones(count, dtype=torch.float32, device=backend.CPU) if weighted else None
    factors_at = 0 if factors is None else factors.data_ptr()
    for (bags, _, _), firsts, own in zip(sent, first_bags, before, strict=True):
        kernels.list_entries(bags.weights is not None)(
            1,
            tables=len(places),
            first_bags=array_address(firsts),
            places=array_address(places),
            first_source=source,
            entries=entries.address,
            factors=factors_at,
            **bags.addresses(),
        )
        places += own[1:] - own[:-1]
        source += bags.size
    parts = [*(as_array(own.values) for own in sums), *(own.values for own in sent)]
    values = parts[0]
    if len(parts) > 1:
        values = np.concatenate(parts, out=empty_bytes(sum(map(len, parts))))
    bound = sum(peaks) * count
    return StagedGradient(
        tables=_table_records(placement, stack),
        bounds=array_address(bounds),
        entries=entries.address,
        most=count,
        gradients=array_address(values),
        bound=bound if factors is None else bound * magnitude(factors),
        owners=(bounds, entries, values, factors),
        weights=factors_at,
    )
