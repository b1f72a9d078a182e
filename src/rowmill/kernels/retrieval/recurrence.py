"""A running mean along packed sequences, and its gradients. `ops.recurrence` has a twin."""

from rowmill.kernels.jit.code import Array, Value, Variable, load, loop, select, store
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.retrieval.rows import pieces


@kernel
def forward(
    task: Task,
    values: Value,
    rates: Value,
    width: Value,
    offsets: Value,
    sequences: Value,
    means: Value,
) -> None:
    with loop(*task.share(sequences)) as sequence:
        bounds = Array(offsets + sequence * 8)
        for at, kind in pieces(width):
            mean = Variable(0, kind)
            with loop(bounds[0], bounds[1]) as step:
                place = step * width * 4 + at
                mean.value += load(rates + place, kind) * (load(values + place, kind) - mean.value)
                store(means + place, mean.value)


@kernel
def backward(
    task: Task,
    values: Value,
    rates: Value,
    width: Value,
    offsets: Value,
    sequences: Value,
    means: Value,
    upstream: Value,
    value_gradients: Value,
    rate_gradients: Value,
) -> None:
    with loop(*task.share(sequences)) as sequence:
        bounds = Array(offsets + sequence * 8)
        first, last = bounds[0], bounds[1] - 1
        for at, kind in pieces(width):
            carried = Variable(0, kind)  # the gradient that later steps give this step's mean
            with loop(0, last + 1 - first) as back:
                place, is_first = (last - back) * width * 4 + at, last - back == first
                before = load(means + select(is_first, place, place - width * 4), kind)
                gradient, rate = (
                    carried.value + load(upstream + place, kind),
                    load(rates + place, kind),
                )
                change = load(values + place, kind) - select(is_first, 0, before)
                store(value_gradients + place, gradient * rate)
                store(rate_gradients + place, gradient * change)
                carried.value = gradient - gradient * rate
