"""The work on scattered rows when keys come and go, or rows arrive from another rank."""

from rowmill.kernels.jit.code import (
    F32,
    I8,
    I32,
    Array,
    Value,
    as_value,
    load,
    loop,
    minimum,
    prefetch,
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


@kernel
def draw_rows(
    dtype: str,
    /,
    task: Task,
    target: Value,
    target_stride: Value,
    width: Value,
    admitted: Value,
    count: Value,
    seeds: Value,
    deviations: Value,
    quantiles: Value,
) -> None:
    """Give rows their keys' first values: the quantiles that the quarters of 64-bit words pick.

    `admitted` has the rows, keys and tables, as [3, count].
    """
    rows, keys, tables = (Array(admitted + 8 * n * count) for n in range(3))
    targets, stored = Array(target, stride=target_stride), RowFormat(dtype, 0)

    def write(word: Value, tail: bool) -> None:
        bits = _mix(start + word)
        for part in range(4):
            column = 4 * word + part
            with when(column < width if tail else as_value(1) != 0):
                value = Array(quantiles, F32)[(bits >> 16 * part) & 0xFFFF] * deviation
                stored.store(row, Tile(column, 1, 0), as_value(value, vector(F32, 1)))

    with loop(*task.share(count)) as at:
        later = targets.at(rows[minimum(at + _AHEAD, count - 1)])
        with loop(0, width * (stored.bits // 8), 64) as byte:
            prefetch(later + byte, write=True)
        row, deviation = targets.at(rows[at]), Array(deviations, F32)[tables[at]]
        start = _mix(keys[at]) ^ _mix(Array(seeds)[tables[at]])
        with loop(0, width >> 2) as word:
            write(word, tail=False)
        with when(width & 3 != 0):
            write(width >> 2, tail=True)


@kernel
def fill_rows(
    task: Task,
    target: Value,
    target_stride: Value,
    rows: Value,
    count: Value,
    pattern: Value,
    size: Value,
) -> None:
    """Repeat the 8 bytes `pattern` over `size` bytes, a multiple of 4, of each of the `rows`."""
    targets, numbers = Array(target, stride=target_stride), Array(rows)
    with loop(*task.share(count)) as at:
        later, own = (
            targets.at(numbers[minimum(at + 2 * _AHEAD, count - 1)]),
            targets.at(numbers[at]),
        )
        with loop(0, size, 64) as byte:
            prefetch(later + byte, write=True)
        with loop(0, size >> 3) as word:
            Array(own)[word] = pattern
        with when(size & 4 != 0):
            store(own + size - 4, pattern.to(I32))


@kernel
def put_rows(
    unit: int,
    /,
    task: Task,
    target: Value,
    target_stride: Value,
    rows: Value,
    count: Value,
    source: Value,
    source_stride: Value,
    size: Value,
) -> None:
    """Copy `size` bytes, a multiple of `unit`, to each of the distinct `rows`."""
    targets, numbers = Array(target, stride=target_stride), Array(rows)
    with loop(*task.share(count)) as at:
        later, own = targets.at(numbers[minimum(at + _AHEAD, count - 1)]), targets.at(numbers[at])
        with loop(0, size, unit) as byte:
            prefetch(later + byte, write=True)
            store(own + byte, load(source + at * source_stride + byte, vector(I8, unit)))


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
    """Returns 1 if a gradient has an entry for a row that got its key after `clock`."""
    with loop(*task.share(table_count)) as table:
        _, begin, count = table_at(tables, bounds, table)
        with loop(begin, begin + count) as position:
            entry = Array(entries)[position]
            row = select(entry == NO_ENTRY, 0, entry >> 32)
            task.fail_if((Array(admitted)[row] > clock) & (entry != NO_ENTRY))
