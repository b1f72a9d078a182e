"""An owner's part of another rank's bags: their partial sums, and later their gradient.

The bags are sent again with their gradient, so an owner keeps nothing between the two passes.
"""

import functools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.distributed.peers import Received, as_array
from rowmill.distributed.placement import Placement
from rowmill.kernels.jit.launch import address_of, task_count
from rowmill.kernels.jit.memory import Scratch
from rowmill.kernels.tables import backward
from rowmill.kernels.tables import bags as kernels
from rowmill.kernels.tables.rows import RowFormat
from rowmill.ops import backend
from rowmill.ops.gradient.grouping import Staged
from rowmill.ops.gradient.rows import magnitude
from rowmill.ops.layout import Feature, Layout, Options, table_record
from rowmill.ops.lookup.dispatch import lookup


class BagShare(NamedTuple):
    """The rows that one rank holds of one lookup's bags in one stack, feature by feature."""

    stack: int
    batch: int
    bounds: np.ndarray  # where each table's features begin; a table that is not pooled has none
    offsets: np.ndarray  # int32
    rows: np.ndarray  # int32, in the owner's stack
    weights: np.ndarray | None

    @property
    def features(self) -> int:
        return int(self.bounds[-1])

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
    """A share of bags, with the gradient of their sums."""

    bags: BagShare
    values: Tensor  # [batch, features * width]


@functools.lru_cache(maxsize=256)
def _layout(features: int, rows: int, width: int) -> Layout:
    return Layout((Feature("bags", "bags", 0, 0, rows, width, "sum"),) * features, Options())


@torch.no_grad()
def partial_sums(bags: BagShare, weight: Tensor) -> np.ndarray:
    """The bytes of [batch, features * width], with any pending decay applied."""
    if not len(bags.rows):
        return np.zeros(bags.batch * bags.features * weight.shape[1], np.float32)
    rows, offsets = torch.from_numpy(bags.rows), torch.from_numpy(bags.offsets)
    weights = None if bags.weights is None else torch.from_numpy(bags.weights)
    layout = _layout(bags.features, *weight.shape)
    return as_array(lookup(layout, [weight], rows, offsets, weights, False))


@functools.lru_cache(maxsize=256)
def _table_records(placement: Placement, stack: int) -> array:
    records = array("q")
    for number, table in enumerate(placement.local):
        if table.stack == stack and not placement.small[number]:
            records.extend(table_record(number, number + 1, table.base, table.rows))
    return records


def stage(placement: Placement, sent: Sequence[BagGradient]) -> Staged:
    """Several ranks' bags in one stack, with their gradients, as if they had been one lookup."""
    stack, weighted = sent[0].bags.stack, any(bags.weights is not None for bags, _ in sent)
    width = placement.widths[stack]
    first_bags = [bags.bounds * bags.batch for bags, _ in sent]
    # How many entries come before each table: those of each sender, and then those of all.
    before = np.array([own.bags.offsets[at] for own, at in zip(sent, first_bags, strict=True)])
    bounds = before.sum(0, dtype=np.int64)
    count, places, source, peak = int(bounds[-1]), bounds[:-1].copy(), 0, 0
    entries, copy = Scratch(8 * count), Scratch(sum(gradient.nbytes for _, gradient in sent))
    factors = torch.ones(count, dtype=torch.float32, device=backend.CPU) if weighted else None
    factors_at = 0 if factors is None else factors.data_ptr()
    for (bags, gradient), firsts, own in zip(sent, first_bags, before, strict=True):
        kernels.list_entries(bags.weights is not None)(
            1,
            tables=len(places),
            first_bags=firsts.ctypes.data,
            places=places.ctypes.data,
            rows=bags.rows.ctypes.data,
            offsets=bags.offsets.ctypes.data,
            weights=0 if bags.weights is None else bags.weights.ctypes.data,
            first_source=source,
            entries=entries.address,
            factors=factors_at,
        )
        peak = max(peak, _copy_by_feature(gradient, width, copy.address + 4 * source * width))
        places += own[1:] - own[:-1]
        source += bags.features * bags.batch
    bound = backend.from_float32_bits(peak) * count
    return Staged(
        tables=_table_records(placement, stack),
        bounds=bounds.ctypes.data,
        entries=entries.address,
        most=count,
        gradients=copy.address,
        bound=bound if factors is None else bound * magnitude(factors),
        owners=(bounds, entries, copy, factors),
        weights=factors_at,
    )


def _copy_by_feature(gradient: Tensor, width: int, target: int) -> int:
    """Copy a gradient to the address `target`, and return the bits of its largest magnitude."""
    batch, features = len(gradient), gradient.shape[1] // width
    (stack,) = _layout(features, 1, width).stacks
    return backward.stage(RowFormat.of("float32", width))(
        task_count(features * batch * stack.lines // 2),
        features=address_of(stack.feature_records),
        feature_count=features,
        width=width,
        batch=batch,
        gradient=gradient.data_ptr(),
        gradient_stride=4 * features * width,
        factors=gradient.data_ptr(),  # No feature is a mean, so these are read but not used.
        staged=target,
    )
