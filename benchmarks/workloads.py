"""The five workloads, and seeded batches for them."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch

CRITEO_ROWS = (
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194, 27),
    *(14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
)
BATCHES = 24


def skewed_ids(rng, rows, count):
    """Zipf(1.05) ranks, scattered over a table of `rows` rows."""
    cumulative = np.cumsum(np.arange(1, rows + 1, dtype=np.float64) ** -1.05)
    ranks = np.searchsorted(cumulative, rng.random(count) * cumulative[-1])
    return rng.permutation(rows)[ranks]


def uniform_ids(rng, rows, count):
    return rng.integers(rows, size=count)


@dataclass(frozen=True)
class Workload:
    name: str
    rows: tuple[int, ...]
    width: int
    batch: int
    bag: int
    draw: object = skewed_ids

    def batches(self, count=BATCHES, seed=0):
        """(ids, offsets) pairs in FBGEMM's layout: feature by feature, F * B + 1 offsets."""
        rng = np.random.default_rng(seed)
        size = self.batch * self.bag
        columns = [self.draw(rng, rows, count * size).reshape(count, size) for rows in self.rows]
        ids = torch.from_numpy(np.concatenate(columns, axis=1))
        offsets = torch.arange(len(self.rows) * self.batch + 1) * self.bag
        return [(row.clone(), offsets.clone()) for row in ids]

    def gradient(self, seed=0):
        generator = torch.Generator().manual_seed(seed)
        return torch.randn(self.batch, len(self.rows) * self.width, generator=generator)


def by_feature(ids, offsets, features):
    """Split a batch into one (ids, offsets) pair a feature, as torch's bags take it."""
    batch = (len(offsets) - 1) // features
    return [
        (ids[offsets[first] : offsets[last]], offsets[first:last] - offsets[first])
        for first, last in itertools.pairwise(range(0, len(offsets), batch))
    ]


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("criteo", CRITEO_ROWS, 16, 4096, 1),
        Workload("multihot", (500_000,) * 8, 128, 2048, 20),
        Workload("uniform", (1_000_000,) * 4, 64, 2048, 20, uniform_ids),
        Workload("text", (400_000,), 300, 256, 40),
        Workload("small", (100_000,) * 26, 32, 64, 1),
    )
}
