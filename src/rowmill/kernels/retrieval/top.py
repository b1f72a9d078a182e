"""Each query's best items by inner product. Scores never leave the registers unless they qualify.

Items lie in *panels* of [width, items of the panel], so a few queries' scores for a whole panel are
a block of registers. Each query keeps a heap of its best items, whose least is the threshold.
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
from rowmill.kernels.retrieval import heap

DOWN = 6  # queries in a block of registers
QUERIES_PER_TASK = 16 * DOWN  # They stay in the cache while the panels pass by.


def panel_items(geometry: Geometry) -> int:
    return geometry.lanes * geometry.across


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
    biases: Value,
    panel_count: Value,
    places: Value,
    catalogue: Value,
    adjusted: Value,
    amounts: Value,
    starts: Value,
    ends: Value,
    keys: Value,
    top: Value,
) -> None:
    """Fill `keys` [count, top], which start as `NO_KEY`, in no order.

    `biases` are 0 for the items that may be found, and minus infinity for the others. Between its
    start and its end, a query has ascending int32 items in `adjusted`, whose scores gain `amounts`.
    Those count in the `catalogue`, for which `places` has each one's place in the panels, or -1.
    There is a task for each `QUERIES_PER_TASK` queries.
    """
    kind, across, items = geometry.vector, geometry.across, panel_items(geometry)
    size, start = 4 * geometry.lanes, task.index * QUERIES_PER_TASK
    own = minimum(count - start, QUERIES_PER_TASK)
    thresholds, scores = local_array(F32, QUERIES_PER_TASK), local_array(F32, down * items)
    # Each query's place in `adjusted`, and the place of that item in the panels.
    cursors, upcoming = local_array(I64, QUERIES_PER_TASK), local_array(I64, QUERIES_PER_TASK)

    def move(query: Value, cursor: Value) -> None:
        cursors[query], upcoming[query] = cursor, heap.LAST_ITEM * 2
        with when(cursor < Array(ends)[start + query]):
            item, upcoming[query] = Array(adjusted, I32)[cursor], -1
            with when(~item.outside(catalogue)):
                upcoming[query] = Array(places, I32)[item]

    def offer(query: Value, row: Array, first_item: Value) -> None:
        with repeat(lambda: upcoming[query] < first_item + items):
            with when(upcoming[query] >= first_item):  # unless it is not searched for
                lane = upcoming[query] - first_item
                row[lane] = row[lane] + Array(amounts, F32)[cursors[query]]
            move(query, cursors[query] + 1)
        left = Variable(_bits(load(row.address, vector(F32, items)) > thresholds[query]))
        with repeat(lambda: left.value != 0):
            lane = intrinsic("cttz", left.value, as_value(1, I1))
            left.value &= left.value - 1
            with when((score := row[lane] + 0.0) > thresholds[query]):  # never -0
                kept = Array(keys + (start + query) * top * 8)
                heap.replace_least(kept, top, heap.key_of(score, first_item + lane))
                thresholds[query] = select(
                    kept[0] == heap.NO_KEY, -math.inf, heap.score_of(kept[0])
                )

    with loop(0, own) as query:
        thresholds[query] = -math.inf
        move(query, Array(starts)[start + query])
    with loop(0, panel_count) as number:
        panel = Array(panels + number * width * (4 * items), stride=4 * items)
        open_items = [load(biases + number * (4 * items) + n * size, kind) for n in range(across)]
        is_open = _bits(functools.reduce(maximum, open_items) > -math.inf) != 0
        with when(is_open), loop(0, own, down) as first:
            members = [minimum(first + row, own - 1) for row in range(down)]
            rows = [Array(queries + (start + member) * width * 4, F32) for member in members]
            sums = [[Variable(bias) for bias in open_items] for _ in rows]
            with loop(0, width) as step:
                vectors = [load(panel.at(step) + n * size, kind) for n in range(across)]
                for totals, row in zip(sums, rows, strict=True):
                    factor = as_value(row[step], kind)
                    for total, other in zip(totals, vectors, strict=True):
                        total.value += factor * other
            above = [
                functools.reduce(maximum, (total.value for total in totals)) > thresholds[member]
                for totals, member in zip(sums, members, strict=True)
            ]
            nearest = functools.reduce(minimum, (upcoming[member] for member in members))
            is_adjusted = nearest < (number + 1) * items
            with when((_bits(functools.reduce(operator.or_, above)) != 0) | is_adjusted):
                for line, totals in enumerate(sums):
                    for n, total in enumerate(totals):
                        store(scores.at(line * items) + n * size, total.value)
                with loop(first, minimum(first + down, own)) as query:
                    offer(query, Array(scores.at((query - first) * items), F32), number * items)
