"""The sampled softmax and its gradients, but for the matrix products. `ops.softmax` has a twin."""

import math
from typing import Any

from rowmill.kernels.dense.functions import exp, log, log1p, sigmoid
from rowmill.kernels.jit.code import (
    F32,
    I32,
    Array,
    Value,
    Variable,
    across_lanes,
    clear,
    intrinsic,
    load,
    loop,
    maximum,
    store,
)
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.retrieval.rows import VECTOR, dot, pieces, summed

LEAST_NORM = 1e-12  # as in torch's `normalize`
LEFT_OUT = -1e4  # in place of a cosine. It is finite, since a query may leave out every negative.


def _inverse_norm(row: Value, width: Value) -> Value:
    return 1 / maximum(intrinsic("sqrt", dot(row, row, width)), LEAST_NORM)


@kernel
def normalise(task: Task, rows: Value, count: Value, width: Value, units: Value) -> None:
    with loop(*task.share(count)) as number:
        row, unit = rows + number * width * 4, units + number * width * 4
        scale = _inverse_norm(row, width)
        for at, kind in pieces(width):
            store(unit + at, load(row + at, kind) * scale)


@kernel
def through_norm(task: Task, rows: Value, count: Value, width: Value, gradients: Value) -> None:
    """Turn the gradients of the rows' unit vectors into those of the rows, in place."""
    with loop(*task.share(count)) as number:
        row, gradient = rows + number * width * 4, gradients + number * width * 4
        scale = _inverse_norm(row, width)
        along = dot(row, gradient, width) * scale * scale
        for at, kind in pieces(width):
            store(gradient + at, (load(gradient + at, kind) - load(row + at, kind) * along) * scale)


@kernel
def compare(
    task: Task,
    queries: Value,
    count: Value,
    width: Value,
    cosines: Value,
    negatives: Value,
    negative_bias: Value,
    positives: Value,
    offsets: Value,
    positive_bias: Value,
    weights: Value,
    sharpness: Value,
    excluded: Value,
    excluded_bounds: Value,
    losses: Value,
    query_gradients: Value,
    positive_gradients: Value,
) -> None:
    """Each positive's weighted loss and gradient, and the positives' part of each query's gradient.

    `queries` are unit vectors. Their `cosines` [count, negatives] are replaced by the gradients of
    those. `sharpness` is the address of the temperature's reciprocal. `excluded_bounds` has a start
    and an end for each query, between which `excluded` lists the negatives that it leaves out.
    """
    factor = load(sharpness, F32)
    with loop(*task.share(count)) as number:
        query, row = queries + number * width * 4, cosines + number * negatives * 4
        bounds = Array(excluded_bounds + number * 16)
        with loop(bounds[0], bounds[1]) as entry:
            Array(row, F32)[Array(excluded, I32)[entry]] = LEFT_OUT
        peaks = {kind: Variable(-math.inf, kind) for kind in (VECTOR, F32)}
        for at, kind in pieces(negatives):
            store(row + at, logit := load(row + at, kind) * factor + load(negative_bias + at, kind))
            peaks[kind].value = maximum(logit, peaks[kind].value)
        peak = maximum(across_lanes("fmax", peaks[VECTOR].value), peaks[F32].value)

        def odds(at: Value, kind: Any) -> Value:
            # The floor keeps subnormal numbers, which are slow, out of the products.
            store(row + at, value := exp(maximum(load(row + at, kind) - peak, -50)))
            return value

        total = summed(negatives, odds)
        rivals, pull = log(total) + peak, Variable(0, F32)
        clear(query_gradient := query_gradients + number * width * 4, width * 4)
        with loop(Array(offsets)[number], Array(offsets)[number + 1]) as pair:
            item, gradient = positives + pair * width * 4, positive_gradients + pair * width * 4
            scale, weight = _inverse_norm(item, width), Array(weights, F32)[pair]
            cosine = dot(query, item, width) * scale
            gap = rivals - (cosine * factor + Array(positive_bias, F32)[pair])
            softplus = maximum(gap, 0) + log1p(exp(0 - intrinsic("fabs", gap)))
            Array(losses, F32)[pair] = weight * softplus
            slope = weight * factor * sigmoid(gap)
            pull.value += slope
            for at, kind in pieces(width):
                unit = load(item + at, kind) * scale
                store(query_gradient + at, load(query_gradient + at, kind) - unit * slope)
                store(gradient + at, (unit * cosine - load(query + at, kind)) * (slope * scale))
        share = pull.value / total
        for at, kind in pieces(negatives):
            store(row + at, load(row + at, kind) * share)
