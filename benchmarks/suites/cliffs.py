"""A step of row-wise Adagrad, in ms, on awkward shapes beside FBGEMM and torch.

FBGEMM needs widths that divide by 4, so it gets the next such width. Torch has no row-wise
Adagrad and runs plain SGD, which is its quickest sparse step.
"""

import dataclasses

import numpy as np
import torch

import rowmill as rm
from benchmarks import contestants as c
from benchmarks.timing import race
from benchmarks.workloads import BATCHES, WORKLOADS, Workload, skewed_ids

BASE = Workload("", (200_000,) * 8, 32, 1024, 10)


def half_one_id(rng, rows, count):
    return np.where(rng.random(count) < 0.5, 7, skewed_ids(rng, rows, count))


def uneven_batches(workload):
    """The same ids in bags whose lengths follow a power law: a few are huge, many are empty."""
    rng, bags = np.random.default_rng(0), len(workload.rows) * workload.batch
    for ids, _ in workload.batches():
        shares = rng.pareto(1.0, (len(workload.rows), workload.batch))
        lengths = rng.multinomial(workload.batch * workload.bag, shares / shares.sum(1)[:, None])
        yield ids, torch.from_numpy(np.append(0, lengths.reshape(bags).cumsum()))


def pooled(workload, batches=None, widths=None):
    batches = list(batches or workload.batches())
    widths = widths or [workload.width] * len(workload.rows)
    tables, padded = c.rowmill_tables(workload.rows, widths), [-(-w // 4) * 4 for w in widths]
    theirs = c.fbgemm_tables([torch.randn(*s) for s in zip(workload.rows, padded, strict=True)])
    bags = c.TorchTables([weight.clone() for weight in c.weights_of(tables)])
    gradient = torch.randn(workload.batch, sum(widths))
    return {
        "rowmill": c.stepper(tables, adagrad(tables), batches, gradient),
        "fbgemm": c.stepper(theirs, None, batches, torch.randn(workload.batch, sum(padded))),
        "torch": c.stepper(bags, sgd(bags), bags.split(batches), gradient),
    }


def unpooled():
    workload = Workload("", (100_000,), 128, 64, 256)
    batches, gradient = workload.batches(), torch.randn(64, 256, 128)
    sequences = [(ids.view(64, 256),) for ids, _ in batches]
    ours, plain = (nn.Embedding(100_000, 128, sparse=True) for nn in (rm, torch.nn))
    theirs = c.fbgemm_tables([plain.weight.detach()], pooling_mode=c.tbe.PoolingMode.NONE)
    return {
        "rowmill": c.stepper(ours, adagrad(ours), sequences, gradient),
        "fbgemm": c.stepper(theirs, None, batches, gradient.view(-1, 128)),
        "torch": c.stepper(plain, sgd(plain), sequences, gradient),
    }


def adagrad(module):
    return rm.optim.RowwiseAdagrad(module.parameters(), lr=c.LR)


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=c.LR)


def like(**changes):
    return dataclasses.replace(BASE, **changes)


CASES = {
    "width 1": lambda: pooled(like(width=1)),
    "width 10": lambda: pooled(like(width=10)),
    "width 50": lambda: pooled(like(width=50)),
    "width 1024": lambda: pooled(like(width=1024, rows=(50_000,) * 4, batch=256)),
    "one table of 50 million rows": lambda: pooled(like(rows=(50_000_000,), width=16, batch=8192)),
    "500 tables of 20 rows": lambda: pooled(like(rows=(20,) * 500, width=16, batch=256, bag=1)),
    "mixed widths": lambda: pooled(BASE, widths=[4, 8, 16, 24, 32, 64, 96, 128]),
    "mixed widths, batch 64": lambda: pooled(like(batch=64), widths=[8, 16, 32, 64] * 2),
    "very uneven bags": lambda: pooled(BASE, uneven_batches(BASE)),
    "one id is half the batch": lambda: pooled(like(draw=half_one_id)),
    "unpooled sequences": unpooled,
    "int32 ids": lambda: pooled(BASE, [(i.int(), o.int()) for i, o in BASE.batches()]),
}


def measure(name, steps):
    times = race(steps, seldom=["torch"])
    ratio = min(times["fbgemm"], times["torch"]) / times["rowmill"]
    return {"case": name, **times, "x_faster_peer": ratio}


def scaling(workload):
    tables, steps = c.tables_for(workload), {}
    optimizer = adagrad(tables)
    for factor in (1, 10):
        scaled = dataclasses.replace(workload, batch=factor * workload.batch)
        steps[factor] = c.stepper(tables, optimizer, scaled.batches(), scaled.gradient())
    times = race(steps, calls=BATCHES, rounds=3)
    return {"workload": workload.name, "ms": times[1], "ten_times_the_batch": times[10] / times[1]}


def run():
    torch.sparse.check_sparse_tensor_invariants.disable()
    for name, make in CASES.items():
        yield measure(name, make())
    yield from map(scaling, WORKLOADS.values())
