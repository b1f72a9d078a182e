"""Forward, backward and update on the five workloads, in ms, beside FBGEMM, torch and the floor.

The kernels in FBGEMM's 1.8.0 wheel are built without OpenMP, and torch's second thread can slow it.
So it is also timed with torch on one thread, and the quicker counts. "x_core_for_core" has both
rowmill and FBGEMM on one thread.
"""

import torch

import rowmill as rm
from benchmarks import contestants as c
from benchmarks.floor import floor_stepper
from benchmarks.timing import geometric_mean, race
from benchmarks.workloads import BATCHES, WORKLOADS

RULES = ("RowwiseAdagrad", "AdagradW")


def check_agreement(tables, theirs, steps):
    """Both must have done the same work before their times can be compared."""
    for number in range(5):
        for step in steps:
            step(number)
    for ours, other in zip(c.weights_of(tables), theirs.split_embedding_weights(), strict=True):
        if not (difference := (ours - other).abs_().max()) < 1e-5:
            raise AssertionError(f"rowmill and FBGEMM differ by {difference}")


def on_one_thread(step):
    """Switches only at the ends of a turn, so that the median does not pay for it."""
    threads = torch.get_num_threads()

    def call(number):
        if number == 0:
            torch.set_num_threads(1)
        step(number)
        if number == BATCHES - 1:
            torch.set_num_threads(threads)

    return call


def measure(workload):
    batches, gradient, tables = workload.batches(), workload.gradient(), c.tables_for(workload)
    for rule in RULES:
        theirs = c.fbgemm_tables(c.weights_of(tables), rule)
        optimizer = getattr(rm.optim, rule)(tables.parameters(), lr=c.LR)
        steps = {
            "rowmill": c.stepper(tables, optimizer, batches, gradient),
            "fbgemm": c.stepper(theirs, None, batches, gradient),
        }
        check_agreement(tables, theirs, steps.values())
        steps["fbgemm, one thread"] = on_one_thread(steps["fbgemm"])
        if rule == "RowwiseAdagrad":  # torch's nearest rule is element-wise Adagrad
            steps["rowmill, one thread"] = on_one_thread(steps["rowmill"])
            bags = c.TorchTables([weight.clone() for weight in c.weights_of(tables)])
            adagrad = torch.optim.Adagrad(bags.parameters(), lr=c.LR)
            slow = {"torch": c.stepper(bags, adagrad, bags.split(batches), gradient)}
            steps["floor"] = floor_stepper(workload, next(tables.parameters()), batches, gradient)
        times = race(steps | slow, calls=BATCHES, rounds=7, seldom=slow)
        slow, best = {}, min(times["fbgemm"], times["fbgemm, one thread"])
        record = {"workload": workload.name, "rule": rule, "rowmill": times["rowmill"]}
        record |= {"fbgemm": best, "x_fbgemm": best / times["rowmill"]}
        if rule == "RowwiseAdagrad":
            record["x_core_for_core"] = times["fbgemm, one thread"] / times["rowmill, one thread"]
            record |= {"torch": times["torch"], "floor": times["floor"]}
        yield record


def run():
    torch.sparse.check_sparse_tensor_invariants.disable()
    records = [record for workload in WORKLOADS.values() for record in measure(workload)]
    yield from sorted(records, key=lambda record: RULES.index(record["rule"]))
    for rule in RULES:
        own = [record for record in records if record["rule"] == rule]
        ratios = [name for name in own[0] if name.startswith("x_")]
        means = {f"geometric_mean_{n}": geometric_mean(r[n] for r in own) for n in ratios}
        yield {"rule": rule, **means}
