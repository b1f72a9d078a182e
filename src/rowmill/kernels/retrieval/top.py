"""Each query's best items by inner product. Scores never leave the registers unless they qualify.

Items lie in *panels* of [width, items of the panel], so a few queries' scores for a whole panel are
a block of registers. Each query keeps a heap of its best *keys*, whose least is the threshold. A
key has the score's bits above the item's number, and orders as (score, -item) does.
"""

import functools
import math
import operator

from rowmill.kernels.dense.tiles import Geometry
from rowmill.kernels.jit.code import (
    F32,
    I1,
    I32,
    I64,
    Array,
    Value,
    Variable,
    as_value,
    intrinsic,
    load,
    local_array,
    loop,
    maximum,
    minimum,
    repeat,
    select,
    store,
    vector,
    when,
)
from rowmill.kernels.jit.launch import Task, kernel

NO_KEY = -(1 << 63)
LAST_ITEM = (1 << 31) - 1
DOWN = 6  # queries in a block of registers
QUERIES_PER_TASK = 16 * DOWN  # They stay in the cache while the panels pass by.


def panel_items(geometry: Geometry) -> int:
    return geometry.lanes * geometry.across


def _ordered(bits: Value) -> Value:
    """From a float's bits to an integer that orders as the float does, and back."""
    return select(bits < 0, bits ^ LAST_ITEM, bits)


def _is_among(item: Value, items: Array, start: Value, end: Value) -> Value:
    low, high = Variable(start), Variable(end)
    found = Variable(0)
    with repeat(lambda: low.value < high.value):
        middle = (low.value + high.value) >> 1
        found.value |= (items[middle] == item).to(I64)
        is_before = items[middle] < item
        low.value, high.value = (
            select(is_before, middle + 1, low.value),
            select(is_before, high.value, middle),
        )
    return found.value != 0


def _replace_least(heap: Array, size: Value, key: Value) -> None:
    place, child = Variable(0), Variable(0)

    def sinks() -> Value:
        left = place.value * 2 + 1
        first, second = minimum(left, size - 1), minimum(left + 1, size - 1)
        child.value = select(heap[second] < heap[first], second, first)
        return (left < size) & (heap[child.value] < key)

    with repeat(sinks):
        heap[place.value] = heap[child.value]
        place.value = child.value
    heap[place.value] = key


def _bits(mask: Value) -> Value:
    """An int64 with a bit for each lane of a comparison's result."""
    padded = mask.shuffle([min(lane, mask.lanes) for lane in range(64)], as_value(0, mask.type))
    return padded.cast(I64)


@kernel
def best(
    geometry: Geometry,
    down: int,
    /,
    task: Task,
    queries: Value,
    count: Value,
    width: Value,
    panels: Value,
    panel_count: Value,
    excluded: Value,
    offsets: Value,
    keys: Value,
    top: Value,
) -> None:
    """Fill `keys` [count, top], which start as `NO_KEY`, in no order.

    A panel's first row has its items' biases. `offsets` cut `excluded` into each query's items, as
    ascending int32. There is a task for each `QUERIES_PER_TASK` queries.
    """
    kind, across, items = geometry.vector, geometry.across, panel_items(geometry)
    size, start = 4 * geometry.lanes, task.index * QUERIES_PER_TASK
    own = minimum(count - start, QUERIES_PER_TASK)
    thresholds, scores = local_array(F32, QUERIES_PER_TASK), local_array(F32, down * items)
    with loop(0, own) as query:
        thresholds[query] = -math.inf
    with loop(0, panel_count) as number, loop(0, own, down) as first:
        panel = Array(panels + number * (width + 1) * (4 * items), stride=4 * items)
        members = [minimum(first + row, own - 1) for row in range(down)]
        rows = [Array(queries + (start + member) * width * 4, F32) for member in members]
        sums = [[Variable(load(panel.at(0) + n * size, kind)) for n in range(across)] for _ in rows]
        with loop(0, width) as step:
            vectors = [load(panel.at(step + 1) + n * size, kind) for n in range(across)]
            for totals, row in zip(sums, rows, strict=True):
                factor = as_value(row[step], kind)
                for total, other in zip(totals, vectors, strict=True):
                    total.value += factor * other
        above = [
            functools.reduce(maximum, (total.value for total in totals)) > thresholds[member]
            for totals, member in zip(sums, members, strict=True)
        ]
        with when(_bits(functools.reduce(operator.or_, above)) != 0, likely=False):
            for line, totals in enumerate(sums):
                for n, total in enumerate(totals):
                    store(scores.at(line * items) + n * size, total.value)
            with loop(first, minimum(first + down, own)) as query:
                row_scores = Array(scores.at((query - first) * items), F32)
                whole = load(row_scores.address, vector(F32, items))
                left = Variable(_bits(whole > thresholds[query]))
                with repeat(lambda: left.value != 0):
                    lane = intrinsic("cttz", left.value, as_value(1, I1))
                    left.value &= left.value - 1
                    score, item = row_scores[lane] + 0.0, number * items + lane  # never -0
                    bounds = Array(offsets + (start + query) * 8)
                    with when(score > thresholds[query]):
                        with when(~_is_among(item, Array(excluded, I32), bounds[0], bounds[1])):
                            heap = Array(keys + (start + query) * top * 8)
                            high = _ordered(score.view(I32)).to(I64) << 32
                            _replace_least(heap, top, high | (LAST_ITEM - item))
                            least = _ordered((heap[0] >> 32).to(I32)).view(F32)
                            thresholds[query] = select(heap[0] == NO_KEY, -math.inf, least)
