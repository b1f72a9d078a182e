"""The work on scattered rows when keys come and go."""

import contextlib
from typing import Any, NamedTuple

from rowmill.kernels.jit.code import (
    F32,
    I32,
    LINE,
    Array,
    Value,
    as_value,
    loop,
    minimum,
    prefetch,
    record,
    select,
    store,
    vector,
    when,
)
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.tables.lookup import NO_ENTRY
from rowmill.kernels.tables.rows import RowFormat, Tile
from rowmill.kernels.tables.sort import table_at

MIX_START = 0x9E3779B97F4A7C15
MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_AHEAD = 24


def _mix(number: Value) -> Value:
    mixed = number + (MIX_START - 2**64)
    for shift, factor in MIX_ROUNDS:
        mixed = (mixed ^ (mixed >> shift)) * (factor - 2**64)
    return mixed ^ (mixed >> 31)


class FillRecord(NamedTuple):
    """This is a tensor whose rows are to hold one value, as int64 fields in memory."""

    address: Any
    stride: Any
    size: Any  # of a row in bytes, a multiple of 4
    pattern: Any  # 8 bytes, to be repeated


def _draw(
    dtype: str, row: Value, width: Value, start: Value, deviation: Value, quantiles: Value
) -> None:
    """Write a row's first values: the quantiles that the quarters of 64-bit words pick."""

    def write(word: Value, tail: bool) -> None:
        bits = _mix(start + word)
        for part in range(4):
            column = 4 * word + part
            with when(column < width) if tail else contextlib.nullcontext():
                value = Array(quantiles, F32)[(bits >> 16 * part) & 0xFFFF] * deviation
                RowFormat(dtype, 0).store(row, Tile(column, 1, 0), as_value(value, vector(F32, 1)))

    with loop(0, width >> 2) as word:
        write(word, tail=False)
    with when(width & 3 != 0):
        write(width >> 2, tail=True)


@kernel
def renew_rows(
    dtype: str,
    /,
    task: Task,
    admitted: Value,
    count: Value,
    fills: Value,
    fill_count: Value,
    weight: Value,
    row_stride: Value,
    width: Value,
    seeds: Value,
    deviations: Value,
    quantiles: Value,
) -> None:
    """Fill rows of some tensors, and unless `width` is 0, draw those of a weight.

    `admitted` has the rows, and for drawing their keys and tables too, as [3, count].
    """
    rows, keys, tables = (Array(admitted + 8 * n * count) for n in range(3))
    with loop(*task.share(count)) as at:
        row, later = rows[at], rows[minimum(at + _AHEAD, count - 1)]
        with loop(0, fill_count) as number:
            fill = FillRecord(*record(fills, number, len(FillRecord._fields)))
            own = fill.address + row * fill.stride
            with loop(0, fill.size, LINE) as byte:
                prefetch(fill.address + later * fill.stride + byte, write=True)
            with loop(0, fill.size >> 3) as word:
                Array(own)[word] = fill.pattern
            with when(fill.size & 4 != 0):
                store(own + fill.size - 4, fill.pattern.to(I32))
        with when(width > 0):
            with loop(0, width * (RowFormat(dtype, 0).bits // 8), LINE) as byte:
                prefetch(weight + later * row_stride + byte, write=True)
            start = _mix(keys[at]) ^ _mix(Array(seeds)[tables[at]])
            deviation = Array(deviations, F32)[tables[at]]
            _draw(dtype, weight + row * row_stride, width, start, deviation, quantiles)


@kernel
def find_admitted_since(
    task: Task,
    tables: Value,
    table_count: Value,
    bounds: Value,
    entries: Value,
    admitted: Value,
    clock: Value,
) -> None:
    """Return 1 if a gradient has an entry for a row that got its key after `clock`."""
    with loop(*task.share(table_count)) as table:
        _, begin, count = table_at(tables, bounds, table)
        with loop(begin, begin + count) as position:
            entry = Array(entries)[position]
            row = select(entry == NO_ENTRY, 0, entry >> 32)
            task.fail_if((Array(admitted)[row] > clock) & (entry != NO_ENTRY))
