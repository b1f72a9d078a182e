"""Columns of ids to the rows of a matrix. `recipes.data.features.rows` has the plain twin."""

from typing import Any, NamedTuple

from rowmill.kernels.jit.code import (
    I8,
    I16,
    I32,
    I64,
    Array,
    Value,
    in_groups,
    load,
    loop,
    minimum,
    prefetch,
    record,
    when,
)
from rowmill.kernels.jit.launch import Task, kernel

_TILE = 64  # rows that stay in the cache while each column is added


class IdSource(NamedTuple):
    """int64 fields in memory."""

    ids: Any
    size: Any  # of an id: 1, 2 or 4 bytes
    rows: Any  # an int32 to write in place of each id, or 0 to write int32 ids as they are
    count: Any  # of those


@kernel
def interleave(
    task: Task, sources: Value, count: Value, rows: Value, out: Value, pitch: Value
) -> None:
    """Fill an int32 column from each `IdSource`. Returns 1 if an id has no row."""
    with loop(0, rows, _TILE) as first, loop(0, count) as column:
        source = IdSource(*record(sources, column, len(IdSource._fields)))
        target, end = Array(out + 4 * column, I32, pitch), minimum(first + _TILE, rows)
        prefetch(source.ids + (first + _TILE) * source.size, 4 * _TILE)
        with when(source.rows == 0):
            for group in in_groups(first, end, 4):
                for row in group:
                    target[row] = Array(source.ids, I32)[row]
        for kind in (I8, I16, I32):
            with when((source.rows != 0) & (source.size * 8 == kind.width)):
                for group in in_groups(first, end, 4):
                    for row in group:
                        own = load(Array(source.ids, kind).at(row), kind).to(I64, signed=False)
                        task.fail_if(own >= source.count)
                        target[row] = Array(source.rows, I32)[own]
