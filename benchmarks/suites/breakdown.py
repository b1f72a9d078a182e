"""Where a step of row-wise Adagrad goes, in ms, and how evenly it would split over 64 threads.

Ids and offsets are checked inside the lookup's loop, and values inside the backward pass's, so
"checks" is the rest: the form of the call and the verdict on the gradient. "python" is all else
outside the kernels, autograd included. The timers themselves add a little to it.
"""

import collections
import contextlib
import dataclasses
import heapq
import statistics
import time
from array import array
from unittest import mock

import rowmill as rm
from benchmarks import contestants as c
from benchmarks.suites.cliffs import BASE, half_one_id, uneven_batches
from benchmarks.workloads import BATCHES, WORKLOADS
from rowmill.kernels.jit import launch
from rowmill.ops.lookup import forward
from rowmill.optim.engine.stepping import Stepper

PARTS = {"forward": "lookup", "update_rows": "update"}
PARTS |= dict.fromkeys(("stage", "condense"), "backward")
COLUMNS = ("checks", "lookup", "backward", "grouping", "update")
THREADS = 64


def warm_stepper(workload, batches=None):
    tables = c.tables_for(workload)
    optimizer = rm.optim.RowwiseAdagrad(tables.parameters(), lr=c.LR)
    step = c.stepper(tables, optimizer, list(batches or workload.batches()), workload.gradient())
    for number in range(BATCHES):
        step(number)
    return step


def breakdown(name, step, rounds=10):
    spent, steps = collections.Counter(), []

    def timed(owner, attribute):
        original = getattr(owner, attribute)

        def call(first, *others):
            start = time.perf_counter()
            result = original(first, *others)
            part = PARTS.get(first.name, "grouping") if owner is launch.Kernel else "checks"
            spent[part] += time.perf_counter() - start
            return result

        return mock.patch.object(owner, attribute, call)

    with timed(launch.Kernel, "__call__"), timed(forward, "form_of"):
        with timed(Stepper, "first_nonfinite"):
            for number in range(rounds * BATCHES):
                spent.clear()
                start = time.perf_counter()
                step(number % BATCHES)
                total = time.perf_counter() - start
                steps.append({**spent, "python": total - spent.total(), "total": total})
    columns = (*COLUMNS, "python", "total")
    medians = {part: 1e3 * statistics.median(s[part] for s in steps) for part in columns}
    return {"workload": name, **medians}


def time_each_task(kernel, tasks, arguments):
    """Run a launch's tasks one by one, each as the only task left to its own worker."""
    context = array("q", (0, tasks, tasks, *arguments) + (1,) * tasks)
    times = []
    for task in range(tasks):
        context[task - tasks] = 0
        start = time.perf_counter()
        kernel._serial(task, task + 1, launch.address_of(context))
        times.append(time.perf_counter() - start)
    return context[0], times


def balance(name, step):
    """The kernels' speed-up if each task took as long as here and went to the first free thread."""
    work, span = collections.Counter(), collections.Counter()

    def call(kernel, tasks, *arguments):
        result, times = time_each_task(kernel, tasks, arguments)
        busy = [0.0] * THREADS
        for seconds in times:
            heapq.heapreplace(busy, busy[0] + seconds)
        for part in (PARTS.get(kernel.name, "grouping"), "all"):
            work[part] += sum(times)
            span[part] += max(busy)
        return result

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch("torch.get_num_threads", return_value=THREADS))
        step(0)  # compiles what only many threads need
        patches.enter_context(mock.patch.object(launch.Kernel, "__call__", call))
        for number in range(BATCHES):
            step(number)
    return {"modelled_on_64": name} | {p: work[p] / span[p] for p in (*COLUMNS[1:], "all")}


def run():
    balances = []
    for name, workload in WORKLOADS.items():
        step = warm_stepper(workload)
        yield breakdown(name, step)
        balances.append(balance(name, step))
    yield from balances
    large = dataclasses.replace(BASE, batch=8192)
    yield balance("very uneven bags", warm_stepper(large, uneven_batches(large)))
    one_id = dataclasses.replace(large, draw=half_one_id)
    yield balance("one id is half the batch", warm_stepper(one_id))
    one_table = dataclasses.replace(large, rows=(10_000_000,))
    yield balance("one huge table", warm_stepper(one_table))
