"""Where a step of row-wise Adagrad goes, in ms.

Ids and offsets are checked inside the lookup's loop, and values inside the backward pass's.
"python" is all that is outside the kernels, autograd included. The timers add a little to it.
"""

import collections
import gc
import statistics
import sys
import time
from unittest import mock

import rowmill as rm
from benchmarks import contestants as c
from benchmarks.workloads import BATCHES, WORKLOADS
from rowmill.kernels.jit import launch

PARTS = {"forward": "lookup", "stage": "backward", "condense": "backward", "update_rows": "update"}
COLUMNS = ("lookup", "backward", "grouping", "update", "python", "total")


def breakdown(name, workload, rounds=10):
    tables = c.tables_for(workload)
    optimizer = rm.optim.RowwiseAdagrad(tables.parameters(), lr=c.LR)
    step = c.stepper(tables, optimizer, list(workload.batches()), workload.gradient())
    for number in range(BATCHES):
        step(number)
    kernels = (found for found in gc.get_objects() if type(found) is launch.Kernel)
    parts = {kernel.address: PARTS.get(kernel.name, "grouping") for kernel in kernels}
    runner, spent, steps = launch._runner(), collections.Counter(), []

    def timed(launches):
        start = time.perf_counter()
        result = runner(launches)
        spent[parts[int.from_bytes(launches[:8], sys.byteorder)]] += time.perf_counter() - start
        return result

    def timed_runner():
        return timed

    with mock.patch.object(launch, "_runner", timed_runner):
        for number in range(rounds * BATCHES):
            spent.clear()
            start = time.perf_counter()
            step(number % BATCHES)
            total = time.perf_counter() - start
            steps.append({**spent, "python": total - spent.total(), "total": total})
    medians = {part: 1e3 * statistics.median(s[part] for s in steps) for part in COLUMNS}
    return {"workload": name, **medians}


def run():
    for name, workload in WORKLOADS.items():
        yield breakdown(name, workload)
