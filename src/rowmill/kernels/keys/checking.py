"""Checks a lookup's input beforehand, for the layers that act on it before any row is read."""

from collections.abc import Iterator

from rowmill.kernels.jit.code import (
    I8,
    I64,
    INDEX_TYPES,
    Array,
    Value,
    as_value,
    load,
    loop,
    record,
    vector,
    when,
)
from rowmill.kernels.jit.launch import Task, kernel

_LANES = 8


def runs(begin: Value, end: Value) -> Iterator[tuple[Value, int]]:
    """Loop over a range in vectors, and over its rest singly: the first index, and the lanes."""
    whole = end - (end - begin) % _LANES
    for lanes, first, last in ((_LANES, begin, whole), (1, whole, end)):
        with loop(first, last, lanes) as index:
            yield index, lanes


def _any(flags: Value) -> Value:
    return flags.cast(I8) != 0 if flags.lanes == _LANES else flags.lane(0)


@kernel
def check_input(
    offset_size: int,
    /,
    task: Task,
    offsets: Value,
    offset_count: Value,
    ids: Value,
    count: Value,
    bounds: Value,
    largest: Value,
    tables: Value,
) -> None:
    """Returns 1 unless the offsets rise from 0 to at most `count`, and all ids are in range.

    `bounds` says where each table's int64 ids lie, and `largest` has its largest id, or -1 for any.
    """
    starts = Array(offsets, INDEX_TYPES[offset_size])
    with when(offset_count > 0):
        task.fail_if((starts[0] != 0) | (starts[offset_count - 1] > count))
        for at, lanes in runs(*task.share(offset_count - 1)):
            own, later = (load(starts.at(at + n), vector(starts.kind, lanes)) for n in range(2))
            task.fail_if(_any(later < own))
    with loop(0, tables) as table:
        (begin, end), last = record(bounds + 8 * table, 0, 2), Array(largest)[table]
        with when(last >= 0):
            for at, lanes in runs(*task.share(end - begin)):
                kind = vector(I64, lanes)
                task.fail_if(
                    _any(load(ids + 8 * (begin + at), kind).outside(as_value(last + 1, kind)))
                )
