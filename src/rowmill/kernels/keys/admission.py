"""Finds the rows of raw keys, and enters new keys. `ops.keys.portable` is the readable twin."""

from collections.abc import Iterator

from rowmill.kernels.jit.code import (
    I64,
    Array,
    Value,
    Variable,
    as_value,
    atomic,
    clear,
    either,
    load,
    local_array,
    loop,
    maximum,
    minimum,
    prefetch,
    record,
    select,
    store,
    vector,
    when,
)
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.keys.index import PADDING, SLOT_SIZE, BucketIndex, HashIndex, slot_count
from rowmill.kernels.keys.jobs import (
    RECORD_SIZE,
    KeyJob,
    KeyLookup,
    NewKeys,
    field,
    job_at,
    record_columns,
)
from rowmill.kernels.tables.lookup import ABSENT

_FIRST_NEWCOMER = -3  # from `plan` to `admit`, new key n stands as -3 - n in place of a row
_PATCH = 4096  # positions, which stay in the cache from one pass to the next
_LANES = 8
_AHEAD = 16  # distinct keys
_FAR_AHEAD = 128  # positions of a batch, many of which repeat a key


def _pipelined(begin: Value, end: Value) -> Iterator[tuple[Value | None, Value | None]]:
    """Loop over positions, each with a later one to prepare. At either end, one of them is None."""
    with loop(begin, minimum(begin + _FAR_AHEAD, end)) as later:
        yield None, later
    with loop(begin, end - _FAR_AHEAD) as position:
        yield position, position + _FAR_AHEAD
    with loop(maximum(begin, end - _FAR_AHEAD), end) as position:
        yield position, None


@kernel
def build(task: Task, jobs: Value, tables: Value, salt: Value) -> None:
    """Fill empty indexes from the records. Returns 1 if a key has two records."""
    with loop(*task.share(tables)) as number:
        job = job_at(jobs, number)
        for records, count, buckets in (
            (job.records, job.rows, job.buckets),
            (job.ring, job.ring_size, job.ring_buckets),
        ):
            (keys, counts, _), index = record_columns(records), BucketIndex(buckets, count, salt)
            with loop(0, count) as row:
                with when(counts[row] > 0):
                    index.fetch(keys[minimum(row + 2 * _AHEAD, count - 1)])
                    task.fail_if(index.get(keys[row]) != ABSENT)
                    index.put(keys[row], row)


@kernel
def find(learning: bool, /, task: Task, lookup: KeyLookup, count: Value) -> None:
    """Write each key's row, ABSENT or PADDING. Only when `learning` does it write to the jobs."""
    jobs, tables, salt, spans, keys, out, _, _ = lookup
    given, rows, (low, high) = Array(keys), Array(out), task.share(count)
    with loop(0, tables) as number:
        job, span = job_at(jobs, number), record(spans, number, 2)
        begin, end = maximum(span[0], low), minimum(span[1], high)
        index, missed = BucketIndex(job.buckets, job.rows, salt), Variable(0)
        with loop(begin, end, _PATCH) as first:
            last = minimum(first + _PATCH, end)
            whole = last - (last - first) % _LANES
            for lanes, start, stop in ((_LANES, first, whole), (1, whole, last)):
                with loop(start, stop, lanes) as at:
                    store(rows.at(at), index.home(load(given.at(at), vector(I64, lanes))))
            for position, later in _pipelined(first, last):
                if later is not None:
                    prefetch(rows[later])
                if position is not None:
                    rows[position] = row = index.get(given[position], rows[position])
                    missed.value += row >> 63
        with loop(begin, select(job.has_padding != 0, end, begin)) as position:
            padding = given[position] == job.padding
            missed.value -= padding.to(I64) & (rows[position] >> 63)
            rows[position] = select(padding, PADDING, rows[position])
        if learning:
            with when(missed.value > 0):
                atomic("add", field(jobs, "missed").at(number), missed.value)


def _times(counted: bool, times: Value, position: Value) -> Value:
    return Array(times)[position] if counted else as_value(1)


@kernel
def plan(counted: bool, /, task: Task, lookup: KeyLookup) -> None:
    """After `find`, list and count the keys that have no row. No record changes."""
    jobs, tables, salt, spans, keys, out, times, work = lookup
    rows = Array(out)
    with loop(*task.share(tables)) as number:
        job, (begin, end) = job_at(jobs, number), record(spans, number, 2)
        unknown, found, due = select(job.learns != 0, job.missed, 0), Variable(0), Variable(0)
        with when(unknown > 0):
            new, listed = NewKeys(work, begin, unknown), Variable(0)
            with loop(begin, end) as position:
                new.positions[listed.value] = position
                listed.value += (rows[position] == ABSENT).to(I64)
            clear(new.slots, slot_count(unknown) * SLOT_SIZE)
            seen = HashIndex(new.slots, unknown, salt)
            waiting = BucketIndex(job.ring_buckets, job.ring_size, salt)
            with loop(0, unknown) as at:
                position = new.positions[at]
                key = Array(keys)[position]
                new.keys[found.value], new.totals[found.value] = key, 0
                new_key = seen.setdefault(key, found.value)
                new.totals[new_key] += _times(counted, times, position)
                rows[position] = _FIRST_NEWCOMER - new_key
                found.value = maximum(found.value, new_key + 1)
                waiting.fetch(key)
            ring_counts = record_columns(job.ring)[1]
            with loop(0, found.value) as at:
                new.places[at] = place = waiting.get(new.keys[at])
                prefetch(ring_counts.at(place))
            with loop(0, found.value) as at:
                with when(new.places[at] != ABSENT):
                    new.totals[at] += ring_counts[new.places[at]]
                due.value += (new.totals[at] >= job.min_count).to(I64)
        field(jobs, "missed")[number], field(jobs, "unknown")[number] = 0, unknown
        field(jobs, "new_keys")[number] = found.value
        field(jobs, "due")[number] = field(jobs, "lacking")[number] = due.value


def _touch(job: KeyJob, rows: Array, span: list[Value], times: Value | None, now: Value) -> None:
    """Count and date the keys that have a row. The others write to a spare record."""
    records, spare = Array(job.records + 8, stride=RECORD_SIZE), local_array(I64, 2)
    spare[0], (begin, end) = 0, span

    for position, later in _pipelined(begin, end):
        if later is not None:
            prefetch(records.at(rows[later]), write=True)
        if position is not None:
            own = Array(select(rows[position] >= 0, records.at(rows[position]), spare.address))
            own[0], own[1] = own[0] + (1 if times is None else Array(times)[position]), now


def _give_rows(job: KeyJob, salt: Value, new: NewKeys, targets: Array, now: Value) -> None:
    """Enter the new keys that are due. Of the others, only first arrivals stay ABSENT."""
    index = BucketIndex(job.buckets, job.rows, salt)
    waiting = BucketIndex(job.ring_buckets, job.ring_size, salt)
    (keys, counts, dates), ring_counts = record_columns(job.records), record_columns(job.ring)[1]

    def target(at: Value) -> Value:
        return targets[minimum(at, job.due - 1)] - job.base

    with loop(0, job.due) as at:
        prefetch(keys.at(target(at + 2 * _AHEAD)), RECORD_SIZE)
        index.fetch(keys[target(at + _AHEAD)])
        with when(counts[target(at)] > 0):
            index.remove(keys[target(at)])
    given = Variable(0)
    with loop(0, job.new_keys) as at:
        key, total, place = new.keys[at], new.totals[at], new.places[at]
        index.fetch(new.keys[minimum(at + _AHEAD, job.new_keys - 1)])
        with either(total >= job.min_count) as (due, not_yet):
            with due:
                index.put(key, row := target(given.value))
                keys[row], counts[row], dates[row], new.places[at] = key, total, now, row
                given.value += 1
                with when(place != ABSENT):
                    waiting.remove(key)
                    ring_counts[place] = 0
            with not_yet:
                with when(place != ABSENT):
                    ring_counts[place], new.places[at] = total, ABSENT - 1


def _enqueue(job: KeyJob, salt: Value, new: NewKeys) -> tuple[Value, Value]:
    """Put first-time arrivals in the ring, over the oldest. Returns its cursor and arrivals."""
    waiting = BucketIndex(job.ring_buckets, job.ring_size, salt)
    keys, counts, numbers = record_columns(job.ring)
    cursor, arrivals = Variable(job.cursor), Variable(job.arrivals)
    with loop(0, select(job.due < job.new_keys, job.new_keys, 0)) as at:
        waiting.fetch(new.keys[minimum(at + _AHEAD, job.new_keys - 1)])
        with when(new.places[at] == ABSENT):
            place = cursor.value
            waiting.fetch(keys[minimum(place + _AHEAD, job.ring_size - 1)])
            with when(counts[place] > 0):
                waiting.remove(keys[place])
            waiting.put(new.keys[at], place)
            arrivals.value += 1
            keys[place], counts[place], numbers[place] = (
                new.keys[at],
                new.totals[at],
                arrivals.value,
            )
            cursor.value = select(place + 1 == job.ring_size, 0, place + 1)
    return cursor.value, arrivals.value


@kernel
def admit(counted: bool, /, task: Task, lookup: KeyLookup, targets: Value, now: Value) -> None:
    """Carry out `plan`: count keys, give them the rows `targets`, and note those that wait."""
    jobs, tables, salt, spans, _, out, times, work = lookup
    rows = Array(out)
    with loop(*task.share(tables)) as number:
        job, span = job_at(jobs, number), record(spans, number, 2)
        with when(job.learns != 0):
            _touch(job, rows, span, times if counted else None, now)
        with when(job.unknown > 0):
            new = NewKeys(work, span[0], job.unknown)
            _give_rows(job, salt, new, Array(targets + 8 * job.first), now)
            cursor, arrivals = _enqueue(job, salt, new)
            field(jobs, "cursor")[number], field(jobs, "arrivals")[number] = cursor, arrivals
            with loop(0, job.unknown) as at:
                position = new.positions[at]
                rows[position] = maximum(new.places[_FIRST_NEWCOMER - rows[position]], ABSENT)
