"""The memory floor of a step: the traffic that no implementation can avoid, and nothing else."""

import itertools

import torch

from rowmill.kernels.jit.code import Array, Variable, loop, minimum, prefetch
from rowmill.kernels.jit.launch import kernel, task_count
from rowmill.kernels.tables.rows import RowFormat


@kernel
def _visit(rows, rewrite, /, task, weight, numbers, count, sink):
    size, total = 4 * rows.unrolled, Variable(next(rows.tiles(count)).zeros())
    with loop(*task.share(count)) as index:
        ahead = Array(numbers)[minimum(index + max(4, min(48, 8192 // size)), count - 1)]
        prefetch(weight + ahead * size, size, write=rewrite)
        row = weight + Array(numbers)[index] * size
        for tile in rows.tiles(count):
            if rewrite:
                tile.store(row, tile.load(row) * -1)
            elif tile.lanes == total.value.lanes:
                total.value += tile.load(row)
    next(rows.tiles(count)).store(sink, total.value)


def floor_stepper(workload, weight, batches, gradient):
    """Reads each distinct row, writes the output, reads its gradient, and rewrites each row."""
    bases = torch.tensor([0, *itertools.accumulate(workload.rows)][:-1])
    distinct = [(ids.view(len(bases), -1) + bases[:, None]).unique() for ids, _ in batches]
    rows, sink, out = RowFormat.of("float32", workload.width), torch.empty(16), gradient.clone()

    def step(number):
        numbers = distinct[number]
        tasks = task_count(len(numbers) * (1 + workload.width // 16))
        arguments = (tasks, weight.data_ptr(), numbers.data_ptr(), len(numbers), sink.data_ptr())
        _visit(rows, False)(*arguments)
        out.zero_()
        gradient.sum()
        _visit(rows, True)(*arguments)

    return step
