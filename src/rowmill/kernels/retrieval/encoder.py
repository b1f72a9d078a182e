"""The history encoder's prediction after a few events. `HistoryEncoder.forward` is its twin."""

from typing import NamedTuple

from rowmill.kernels.dense.functions import sigmoid
from rowmill.kernels.jit.code import (
    F32,
    Array,
    Value,
    clear,
    intrinsic,
    load,
    loop,
    maximum,
    record,
    store,
)
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.retrieval.rows import dot, pieces

SCRATCH_ROWS = 5  # of the vectors' width: the last item, two means, and a layer's outputs


class EncoderWeights(NamedTuple):
    """The addresses of the module's parameters, in their order there."""

    mix: Value
    rate_weights: Value
    rate_biases: Value
    hidden_weights: Value
    hidden_biases: Value
    output_weights: Value
    output_biases: Value


def _linear(
    inputs: Value, width: Value, weights: Value, biases: Value, count: Value, out: Value
) -> None:
    with loop(0, count) as row:
        Array(out, F32)[row] = (
            dot(weights + row * width * 4, inputs, width) + Array(biases, F32)[row]
        )


@kernel
def predict(
    task: Task,
    weights: EncoderWeights,
    dim: Value,
    items: Value,
    offsets: Value,
    histories: Value,
    scratch: Value,
    out: Value,
) -> None:
    """Write a row of `out` for each history. There is one task."""
    size = dim * 4
    state, means, layer = scratch, scratch + size, scratch + 3 * size
    with loop(0, histories) as history:
        clear(state, 3 * size)
        with loop(*record(offsets + history * 8, 0, 2)) as event:
            for at, kind in pieces(dim):
                store(
                    state + at,
                    load(items + event * size + at, kind) * intrinsic("sqrt", dim.to(F32)),
                )
            _linear(state, dim, weights.rate_weights, weights.rate_biases, 2 * dim, layer)
            with loop(0, 2 * size, size) as half:
                for at, kind in pieces(dim):
                    mean, rate = (
                        load(means + half + at, kind),
                        sigmoid(load(layer + half + at, kind)),
                    )
                    store(means + half + at, mean + rate * (load(state + at, kind) - mean))
        _linear(state, 3 * dim, weights.hidden_weights, weights.hidden_biases, 2 * dim, layer)
        for at, kind in pieces(2 * dim):
            store(layer + at, maximum(load(layer + at, kind), 0))
        _linear(
            layer,
            2 * dim,
            weights.output_weights,
            weights.output_biases,
            dim,
            row := out + history * size,
        )
        for at, kind in pieces(dim):
            total = load(row + at, kind)
            for part in range(3):
                total += load(state + part * size + at, kind) * load(
                    weights.mix + part * size + at, kind
                )
            store(row + at, total)
