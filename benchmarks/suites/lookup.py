"""The lookup alone, without gradients, in ms, beside torch's bags and FBGEMM."""

import torch

from benchmarks import contestants as c
from benchmarks.timing import race
from benchmarks.workloads import WORKLOADS


@torch.no_grad()
def measure(workload):
    batches, tables = workload.batches(), c.tables_for(workload)
    bags = c.TorchTables([weight.clone() for weight in c.weights_of(tables)])
    theirs, split = c.fbgemm_tables(c.weights_of(tables)), bags.split(batches)
    calls = {
        "rowmill": lambda number: tables(*batches[number]),
        "torch": lambda number: bags(*split[number]),
        "fbgemm": lambda number: theirs(*batches[number]),
    }
    c.check_outputs(calls)
    times = race(calls, rounds=9)
    ratios = {f"x_{peer}": times[peer] / times["rowmill"] for peer in ("torch", "fbgemm")}
    return {"workload": workload.name, **times, **ratios}


def run():
    return map(measure, WORKLOADS.values())
