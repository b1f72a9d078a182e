"""p50 and p99 of whole models with 26 tables, beside the same models in plain torch.

All contestants have the same dense layers and weights, and each is shown at the thread count that
gives it the lowest p50. "torch" has an nn.Embedding for each feature. "torch, stacked" has all rows
in one nn.Embedding, which is faster, but lets an id that is too large read the next table's rows.

They take short turns, because a shared machine's speed can halve from one second to the next.
Times are medians over the rounds, and speed-ups are medians of each round's ratio.
"""

import copy
import itertools

import numpy as np
import torch
from torch import nn

import rowmill as rm
from benchmarks.workloads import WORKLOADS
from rowmill.recipes.models import DLRM, DeepFM, Field

WORKLOAD = WORKLOADS["small"]
NUMBERS = 13
BATCH_SIZES = (1, 4, 64)
ROUNDS, ITERATIONS = 15, 200


class SeparateTables(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.tables = nn.ModuleList(map(nn.Embedding.from_pretrained, weights))

    def forward(self, ids):
        columns = zip(self.tables, ids.unbind(1), strict=True)
        return torch.cat([table(column) for table, column in columns], 1)


class StackedTables(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.cat(weights))
        self.starts = torch.tensor([0, *itertools.accumulate(map(len, weights[:-1]))])

    def forward(self, ids):
        return self.table(ids + self.starts).flatten(1)


def contestants(kind):
    fields = [Field(f"f{n}", rows, WORKLOAD.width) for n, rows in enumerate(WORKLOAD.rows)]
    model = kind(fields, NUMBERS, 1).eval()
    weights = [model.tables.weight(field.name).detach().clone() for field in fields]

    def with_tables(tables):
        return copy.deepcopy(model, {id(model.tables): tables.eval()})

    return {
        "torch": with_tables(SeparateTables(weights)),
        "torch, stacked": with_tables(StackedTables(weights)),
        "rowmill": model,
        "rowmill, 8 bits": rm.quantize(model, 8),
        "rowmill, fused": rm.fuse(with_tables(model.tables)),
    }


def requests(samples=200_000):
    rng = np.random.default_rng(0)
    ids = torch.from_numpy(np.stack([WORKLOAD.draw(rng, n, samples) for n in WORKLOAD.rows], 1))

    def draw(size):
        first = rng.integers(samples - size)
        return torch.rand(size, NUMBERS), ids[first : first + size].clone()

    return draw


def measure(models, draw, size):
    """Each model's best thread count, and its [rounds, 2] p50 and p99 there."""
    rounds = {}
    counts = sorted({1, torch.get_num_threads()})
    for _, count, name in itertools.product(range(ROUNDS), counts, models):
        options = {"batch_sizes": [size], "threads": [count], "iterations": ITERATIONS}
        (result,) = rm.latency(models[name], draw, warmup=20, **options).results
        rounds.setdefault((name, count), []).append((result["p50_ms"], result["p99_ms"]))
    best = {name: min(counts, key=lambda n: np.mean(rounds[name, n], 0)[0]) for name in models}
    return {name: (count, np.array(rounds[name, count])) for name, count in best.items()}


def run():
    draw = requests()
    for kind in (DeepFM, DLRM):
        models = contestants(kind)
        with torch.no_grad():
            request = draw(64)
            for name in ("torch", "torch, stacked"):
                torch.testing.assert_close(models[name](*request), models["rowmill"](*request))
        for size in BATCH_SIZES:
            figures = measure(models, draw, size)
            for name, (threads, rounds) in figures.items():
                p50, p99 = np.median(rounds, 0).tolist()
                speedups = np.median(figures["torch"][1] / rounds, 0).tolist()
                yield {
                    "model": kind.__name__,
                    "batch": size,
                    "tables": name,
                    "threads": threads,
                    "p50_ms": p50,
                    "p99_ms": p99,
                    "p50_speedup": speedups[0],
                    "p99_speedup": speedups[1],
                }
