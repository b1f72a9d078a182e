"""A step on raw keys beside the same step on fixed tables, on the criteo workload.

Every id is scrambled into an arbitrary int64, and the tables are filled with keys first, so that
the maps are as crowded as they get. In "known keys" each key has a row. In "turnover" no batch
comes twice and the large tables have a tenth of the rows, so every step evicts. The ratio of
means also counts the occasional step that refills a table's queue of victims.
"""

import statistics
import time

import numpy as np
import torch

import rowmill as rm
from benchmarks import contestants
from benchmarks.timing import race
from benchmarks.workloads import BATCHES, WORKLOADS

WORKLOAD = WORKLOADS["criteo"]
ROUNDS = 5


def as_keys(ids):
    return ids * 0x2545F4914F6CDD1D + 12345


def trainer(tables, batches, seconds):
    optimizer = rm.optim.AdagradW(tables.parameters(), lr=contestants.LR)
    step = contestants.stepper(tables, optimizer, batches, WORKLOAD.gradient())

    def call(_):
        start = time.perf_counter()
        step(len(seconds) % len(batches))
        seconds.append(time.perf_counter() - start)

    return call


def full_tables(rows, **options):
    specs = {f"t{n}": rm.Table(size, 16, keys=rm.Keys(**options)) for n, size in enumerate(rows)}
    tables = rm.Tables(specs)
    state = tables.state_dict()
    for name, size in zip(specs, rows, strict=True):
        ids = torch.randperm(size)
        state[f"{name}.keys"].copy_(torch.stack([as_keys(ids), ids * 0 + 1, ids // 4096 + 1], 1))
    return tables


def missing(tables, batch):
    """How many distinct keys of a batch have no row."""
    state, columns = tables.state_dict(), batch[0].view(len(WORKLOAD.rows), -1).numpy()
    return sum(
        len(np.setdiff1d(keys, state[f"{name}.keys"][:, 0].numpy()))
        for name, keys in zip(tables.features, columns, strict=True)
    )


def run():
    batches = WORKLOAD.batches(BATCHES * (ROUNDS + 1) + 1)
    raw = [(as_keys(ids), offsets) for ids, offsets in batches]
    fixed = contestants.tables_for(WORKLOAD)
    tenth = [max(size // 10, min(size, 16384)) for size in WORKLOAD.rows]
    for case, rows, count, options in (
        ("known keys", WORKLOAD.rows, BATCHES, {}),
        ("turnover, lru", tenth, len(raw) - 1, {}),
        ("turnover, lru, min_count 2", tenth, len(raw) - 1, {"min_count": 2}),
        ("turnover, lfu", tenth, len(raw) - 1, {"evict": "lfu"}),
    ):
        tables = full_tables(rows, **options)
        seconds = {"fixed": [], "keys": []}
        steps = {
            "fixed": trainer(fixed, batches[:count], seconds["fixed"]),
            "keys": trainer(tables, raw[:count], seconds["keys"]),
        }
        times = race(steps, rounds=ROUNDS)
        means = {name: statistics.mean(own[BATCHES:]) for name, own in seconds.items()}
        yield {
            "case": case,
            "unknown keys a step": missing(tables, raw[-1]),
            "fixed ms": times["fixed"],
            "raw keys ms": times["keys"],
            "ratio": times["keys"] / times["fixed"],
            "ratio of means": means["keys"] / means["fixed"],
        }
        del tables, steps
