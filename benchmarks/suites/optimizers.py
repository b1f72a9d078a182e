"""A step, in ms, under each optimizer, with a user's rule, with exact decay, and in bf16."""

import torch

import rowmill as rm
from benchmarks import contestants as c
from benchmarks.timing import race
from benchmarks.workloads import WORKLOADS


class UsersAdagrad(rm.optim.RowOptimizer):
    def __init__(self, params, lr=0.01, eps=1e-8, **shared):
        super().__init__(params, {"lr": lr, "eps": eps}, **shared)

    def declare_state(self, h):
        return {"sum": "scalar"}

    def rule(self, w, g, state, h):
        state.sum += (g * g).mean()
        return w - h.lr / (state.sum.sqrt() + h.eps) * g


class UsersSteadyAdagrad(UsersAdagrad):
    """A full copy of the built-in class, which also declares its rule steady."""

    rule = UsersAdagrad.rule

    def steady(self, h):
        return True


def ours(workload, kind=rm.optim.RowwiseAdagrad, dtype=torch.float32, **options):
    tables = c.tables_for(workload, dtype)
    optimizer = kind(tables.parameters(), **options)
    return c.stepper(tables, optimizer, workload.batches(), workload.gradient().to(dtype))


def sparse_adam(workload):
    bags = c.TorchTables([torch.randn(rows, workload.width) for rows in workload.rows])
    optimizer = torch.optim.SparseAdam(bags.parameters())
    return c.stepper(bags, optimizer, bags.split(workload.batches()), workload.gradient())


def compare(workload, steps, rounds=15):
    (first, time), (second, other) = race(steps, rounds=rounds).items()
    names = {"workload": workload.name, "first": first, "second": second}
    return names | {"first_ms": time, "second_ms": other, "first_over_second": time / other}


def run():
    torch.sparse.check_sparse_tensor_invariants.disable()
    for load in (WORKLOADS["criteo"], WORKLOADS["text"]):
        steps = {"torch SparseAdam": sparse_adam(load), "AdamW": ours(load, rm.optim.AdamW)}
        yield compare(load, steps, rounds=3)
    for load in WORKLOADS.values():
        for name, kind in (("user's copy", UsersSteadyAdagrad), ("without steady", UsersAdagrad)):
            yield compare(load, {name: ours(load, kind), "built in": ours(load)})
    for load in WORKLOADS.values():
        decays = ("exact", "touched")
        yield compare(load, {d: ours(load, weight_decay=c.WEIGHT_DECAY, decay=d) for d in decays})
    load = WORKLOADS["multihot"]
    yield compare(load, {"bf16": ours(load, dtype=torch.bfloat16), "fp32": ours(load)})
    for dtype in (torch.bfloat16, torch.float32):
        size = sum(weight.nbytes for weight in c.tables_for(load, dtype).parameters())
        yield {"workload": load.name, "dtype": str(dtype), "table_mb": size / 1e6}

    load = WORKLOADS["text"]
    rules = {name: getattr(rm.optim, name) for name in rm.optim.__all__ if name != "RowOptimizer"}
    for name, time in race({name: ours(load, rule) for name, rule in rules.items()}).items():
        yield {"workload": load.name, "optimizer": name, "ms": time}
