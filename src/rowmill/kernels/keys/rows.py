"""The work on scattered rows when keys come and go, or rows arrive from another rank."""

from rowmill.kernels.jit.code import (
    F32,
    I8,
    I32,
    Array,
    Value,
    Variable,
    load,
    loop,
    minimum,
    prefetch,
    repeat,
    select,
    store,
    vector,
)
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.keys.index import RECORD_SIZE, record_columns
from rowmill.kernels.tables.lookup import NO_ENTRY
from rowmill.kernels.tables.sort import table_at

MIX_START = 0x9E3779B97F4A7C15
MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
DATE_BITS = 40
MOST_COUNTED = 2 ** (63 - DATE_BITS) - 1
_AHEAD = 24


def _mix(number: Value) -> Value:
    mixed = number + (MIX_START - 2**64)
    for shift, factor in MIX_ROUNDS:
        mixed = (mixed ^ (mixed >> shift)) * (factor - 2**64)
    return mixed ^ (mixed >> 31)


@kernel
def draw(
    task: Task, keys: Value, seeds: Value, count: Value, words: Value, quantiles: Value, out: Value
) -> None:
    """`4 * words` numbers for each key: the quantiles that the quarters of its words pick."""
    with loop(*task.share(count)) as at:
        start = _mix(Array(keys)[at]) ^ _mix(Array(seeds)[at])
        with loop(0, words) as word:
            bits, first = _mix(start + word), 4 * (at * words + word)
            for part in range(4):
                Array(out, F32)[first + part] = Array(quantiles, F32)[(bits >> 16 * part) & 0xFFFF]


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
def find_ready(
    by_count: bool,
    /,
    task: Task,
    records: Value,
    queue: Value,
    queued: Value,
    length: Value,
    floor: Value,
    marks: Value,
    attempt: Value,
    wanted: Value,
    out: Value,
) -> None:
    """List places in the queue whose rows rank as they did, predate `floor` and are unmarked.

    It stops at `wanted` of them, and returns how many it found.
    """
    (keys, counts, dates), rows = record_columns(records), Array(queue)
    place, found = Variable(0), Variable(0)
    with repeat(lambda: (place.value < length) & (found.value < wanted)):
        later = rows[minimum(place.value + _AHEAD, length - 1)]
        prefetch(keys.at(later), RECORD_SIZE)
        prefetch(Array(marks, I32).at(later))
        row = rows[place.value]
        rank = date = dates[row]
        if by_count:
            rank = minimum(counts[row], MOST_COUNTED) << DATE_BITS | date
        Array(out)[found.value] = place.value
        ready = (rank == Array(queued)[place.value]) & (date < floor)
        ready &= Array(marks, I32)[row] != attempt
        found.value = select(ready, found.value + 1, found.value)
        place.value += 1
    task.report(found.value)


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
