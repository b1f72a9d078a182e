"""The rows of one record's pairs of columns, as `recipes.data.features.pairs` defines them."""

from typing import Any, NamedTuple

from rowmill.kernels.jit.code import I32, Array, Value, as_value, loop, record
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.keys.index import BucketIndex


class PairPlan(NamedTuple):
    """int64 fields in memory."""

    first: Any  # a position among the record's ids
    second: Any
    buckets: Any  # of a `BucketIndex` from the two rows to the pair's row, less one
    room: Any


@kernel
def find_pairs(task: Task, plans: Value, count: Value, ids: Value, out: Value) -> None:
    """From the int32 `ids`, write an int32 row for each plan."""
    rows = Array(ids, I32)
    with loop(0, count) as position:
        plan = PairPlan(*record(plans, position, len(PairPlan._fields)))
        key = (rows[plan.first] << 32) | rows[plan.second]
        Array(out, I32)[position] = BucketIndex(plan.buckets, plan.room, as_value(0)).get(key) + 1
