"""Finds the rows of raw keys, and enters new keys. `ops.keys.portable` is the readable twin.

A table's *records* say which key has each row. An *index* is an open-addressing hash table from key
to row, which can be rebuilt from them. The keys that wait for a row have records and an index too.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rowmill.kernels.jit.code import (
    I32,
    I64,
    Array,
    Value,
    Variable,
    as_value,
    atomic,
    clear,
    either,
    loop,
    maximum,
    minimum,
    prefetch,
    record,
    repeat,
    select,
    when,
)
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.tables.lookup import ABSENT

PADDING = -2  # in place of a row, for the padding key
MAX_ROWS = 2**31 - 2
SLOT_SIZE = 12  # the key, and its row plus one; 0 marks a free slot
RECORD_SIZE = 24  # the key; how often it was seen, 0 in a free record; when
NEWCOMER_SIZE = 24  # the key; how often it was seen; its place in the waiting ring, later its row
_FIRST_NEWCOMER = -3  # from `plan` to `admit`, newcomer n stands as -3 - n in place of a row
_AHEAD, _PATCH = 32, 2048
_NEAR = 3  # slots


class KeyJob(NamedTuple):
    """One table's part in a call, as int64 fields in memory."""

    begin: Any  # its keys' positions
    end: Any
    learns: Any
    has_padding: Any
    padding: Any
    min_count: Any
    records: Any
    rows: Any
    slots: Any
    marks: Any  # an int32 for each row: the last attempt whose batch had its key
    ring: Any  # the records of waiting keys, whose third field numbers their arrivals
    ring_size: Any
    ring_slots: Any
    cursor: Any  # the place in the ring that is overwritten next
    arrivals: Any
    missed: Any  # positions without a row; from `find`
    newcomers: Any  # the distinct keys among them; from `plan`
    due: Any  # those that have been seen often enough; from `plan`
    targets: Any  # a row for each of those; for `admit`


def slot_count(entries: Any) -> Any:
    return 2 * entries + 1


def _job(jobs: Value, number: Value) -> KeyJob:
    return KeyJob(*record(jobs, number, len(KeyJob._fields)))


def _field(jobs: Value, name: str) -> Array:
    return Array(jobs + 8 * KeyJob._fields.index(name), stride=8 * len(KeyJob._fields))


def _patches(begin: Value, end: Value) -> Iterator[tuple[Value, Value]]:
    """Loop over ranges so short that a first pass can bring all their lines into the cache."""
    with loop(begin, end, _PATCH) as first:
        yield first, minimum(first + _PATCH, end)


def record_columns(address: Value) -> list[Array]:
    return [Array(address + 8 * column, stride=RECORD_SIZE) for column in range(3)]


class HashIndex:
    def __init__(self, address: Value, entries: Value, salt: Value) -> None:
        self._keys = Array(address, stride=SLOT_SIZE)
        self._numbers = Array(address + 8, I32, SLOT_SIZE)
        self._size, self._salt = slot_count(entries), salt

    def home(self, key: Value) -> Value:
        mixed = (key ^ self._salt) * 0x2545F4914F6CDD1D
        return ((mixed ^ (mixed >> 32)) * 0x61C8864680B583EB >> 32) * self._size >> 32

    def _next(self, slot: Value) -> Value:
        return select(slot + 1 == self._size, 0, slot + 1)

    def _slot(self, key: Value) -> Value:
        """The slot that holds `key`, or the free one where it belongs."""
        slot = Variable(self.home(key))
        with repeat(lambda: (self._numbers[slot.value] != 0) & (self._keys[slot.value] != key)):
            slot.value = self._next(slot.value)
        return slot.value

    def fetch(self, key: Value) -> None:
        self.fetch_slot(self.home(key))

    def fetch_slot(self, slot: Value) -> None:
        prefetch(self._keys.at(slot), _NEAR * SLOT_SIZE)

    def get_near(self, key: Value, home: Value) -> Value:
        """As `get`. Most keys lie near their home, and are found without a branch to mispredict."""
        near = as_value(0)
        for step in range(_NEAR):
            slot = minimum(home + step, self._size - 1)
            near = near | (self._numbers[slot] & 0 - (self._keys[slot] == key).to(I64))
        number = Variable(near - 1)
        with when(near == 0, likely=False):
            number.value = self.get(key)
        return number.value

    def get(self, key: Value) -> Value:
        """The key's number, or ABSENT."""
        return self._numbers[self._slot(key)] - 1

    def put(self, key: Value, number: Value) -> None:
        slot = self._slot(key)
        self._keys[slot], self._numbers[slot] = key, number + 1

    def setdefault(self, key: Value, number: Value) -> Value:
        slot = self._slot(key)
        stored = select(self._numbers[slot] == 0, number + 1, self._numbers[slot])
        self._keys[slot], self._numbers[slot] = key, stored
        return stored - 1

    def remove(self, key: Value) -> None:
        """Later keys move back into the gap, so that no tombstones build up."""
        gap = Variable(self._slot(key))
        slot = Variable(self._next(gap.value))

        def distance(start: Value) -> Value:
            return slot.value - start + select(slot.value < start, self._size, 0)

        with repeat(lambda: self._numbers[slot.value] != 0):
            other = self._keys[slot.value]
            with when(distance(self.home(other)) >= distance(gap.value)):
                self._keys[gap.value] = other
                self._numbers[gap.value] = self._numbers[slot.value]
                gap.value = slot.value
            slot.value = self._next(slot.value)
        self._numbers[gap.value] = 0


@kernel
def build(task: Task, jobs: Value, tables: Value, salt: Value) -> None:
    """Fill empty indexes from the records. Returns 1 if a key has two records."""
    with loop(*task.share(tables)) as number:
        job = _job(jobs, number)
        for records, count, slots in (
            (job.records, job.rows, job.slots),
            (job.ring, job.ring_size, job.ring_slots),
        ):
            (keys, counts, _), index = record_columns(records), HashIndex(slots, count, salt)
            with loop(0, count) as row:
                with when(counts[row] > 0):
                    index.fetch(keys[minimum(row + _AHEAD, count - 1)])
                    task.fail_if(index.get(keys[row]) != ABSENT)
                    index.put(keys[row], row)


@kernel
def find(
    task: Task, jobs: Value, tables: Value, salt: Value, keys: Value, count: Value, out: Value
) -> None:
    """Write each key's row, ABSENT or PADDING. Returns 1 if any is ABSENT."""
    given, (low, high) = Array(keys), task.share(count)
    with loop(0, tables) as number:
        job = _job(jobs, number)
        index, missed = HashIndex(job.slots, job.rows, salt), Variable(0)
        for patch in _patches(maximum(job.begin, low), minimum(job.end, high)):
            with loop(*patch) as position:
                Array(out)[position] = home = index.home(given[position])
                index.fetch_slot(home)
            with loop(*patch) as position:
                key = given[position]
                row = index.get_near(key, Array(out)[position])
                row = select((key == job.padding) & (job.has_padding != 0), PADDING, row)
                Array(out)[position] = row
                missed.value = select(row == ABSENT, missed.value + 1, missed.value)
        with when(missed.value > 0):
            atomic("add", _field(jobs, "missed").at(number), missed.value)
            task.report(1)


def _times(counted: bool, times: Value, position: Value) -> Value:
    return Array(times)[position] if counted else as_value(1)


@kernel
def plan(
    counted: bool,
    /,
    task: Task,
    jobs: Value,
    tables: Value,
    salt: Value,
    keys: Value,
    times: Value,
    out: Value,
    newcomers: Value,
    due_keys: Value,
    scratch: Value,
    attempt: Value,
) -> None:
    """List and count the keys that have no row, and mark the rows of the others. No record changes.

    A table's lists start at its first position. `scratch` has three slots for each position.
    """
    rows = Array(out)
    with loop(*task.share(tables)) as number:
        job = _job(jobs, number)
        with when((job.missed > 0) & (job.learns != 0)):
            slots = scratch + job.begin * (3 * SLOT_SIZE)
            clear(slots, slot_count(job.missed) * SLOT_SIZE)
            seen, waiting = (
                HashIndex(slots, job.missed, salt),
                HashIndex(job.ring_slots, job.ring_size, salt),
            )
            new_keys, totals, places = record_columns(newcomers + job.begin * NEWCOMER_SIZE)
            found, due = Variable(0), Variable(0)
            with loop(job.begin, job.end) as position:
                # Keys without a row mark the spare place before the first row's.
                Array(job.marks, I32)[maximum(rows[position], -1)] = attempt
            with loop(job.begin, job.end) as position:
                with when(rows[position] == ABSENT):
                    key = Array(keys)[position]
                    newcomer = Variable(seen.get(key))
                    with when(newcomer.value == ABSENT):
                        newcomer.value = found.value
                        seen.put(key, found.value)
                        new_keys[found.value], totals[found.value] = key, 0
                        waiting.fetch(key)
                        found.value += 1
                    totals[newcomer.value] += _times(counted, times, position)
                    rows[position] = _FIRST_NEWCOMER - newcomer.value
            with loop(0, found.value) as at:
                places[at] = place = waiting.get(new_keys[at])
                with when(place != ABSENT):
                    totals[at] += record_columns(job.ring)[1][place]
                Array(due_keys)[job.begin + due.value] = new_keys[at]
                due.value = select(totals[at] >= job.min_count, due.value + 1, due.value)
            _field(jobs, "newcomers")[number] = found.value
            _field(jobs, "due")[number] = due.value


@kernel
def touch(
    counted: bool, /, task: Task, jobs: Value, tables: Value, times: Value, out: Value, now: Value
) -> None:
    """Count and date the keys that have a row."""
    rows = Array(out)
    with loop(*task.share(tables)) as number:
        job = _job(jobs, number)
        _, counts, dates = record_columns(job.records)
        for patch in _patches(job.begin, select(job.learns != 0, job.end, job.begin)):
            with loop(*patch) as position:
                for column in (counts, dates):  # a record may lie across two lines
                    prefetch(column.at(rows[position]), write=True)
            with loop(*patch) as position:
                row = rows[position]
                with when(row >= 0):
                    counts[row] += _times(counted, times, position)
                    dates[row] = now


def _give_rows(job: KeyJob, salt: Value, listed: Value, now: Value) -> None:
    """Enter the newcomers that are due. Of the others, only first arrivals stay ABSENT."""
    index, waiting = (
        HashIndex(job.slots, job.rows, salt),
        HashIndex(job.ring_slots, job.ring_size, salt),
    )
    (keys, counts, dates), ring_counts = record_columns(job.records), record_columns(job.ring)[1]
    new_keys, totals, places = record_columns(listed)
    targets, given = Array(job.targets), Variable(0)
    with loop(0, job.newcomers) as at:
        key, total, place = new_keys[at], totals[at], places[at]
        with either(total >= job.min_count) as (due, not_yet):
            with due:
                prefetch(keys.at(targets[minimum(given.value + 24, job.due - 1)]), RECORD_SIZE)
                index.fetch(keys[targets[minimum(given.value + 12, job.due - 1)]])
                index.fetch(new_keys[minimum(at + 12, job.newcomers - 1)])
                row = targets[given.value]
                with when(counts[row] > 0):
                    index.remove(keys[row])
                index.put(key, row)
                keys[row], counts[row], dates[row], places[at] = key, total, now, row
                given.value += 1
                with when(place != ABSENT):
                    waiting.remove(key)
                    ring_counts[place] = 0
            with not_yet:
                with when(place != ABSENT):
                    ring_counts[place], places[at] = total, ABSENT - 1


def _enqueue(job: KeyJob, salt: Value, listed: Value) -> tuple[Value, Value]:
    """Put first-time arrivals in the ring, over the oldest. Returns its cursor and arrivals."""
    waiting, (keys, counts, numbers) = (
        HashIndex(job.ring_slots, job.ring_size, salt),
        record_columns(job.ring),
    )
    new_keys, totals, places = record_columns(listed)
    cursor, arrivals = Variable(job.cursor), Variable(job.arrivals)
    with loop(0, job.newcomers) as at:
        with when(places[at] == ABSENT):
            place = cursor.value
            waiting.fetch(keys[minimum(place + 8, job.ring_size - 1)])
            with when(counts[place] > 0):
                waiting.remove(keys[place])
            waiting.put(new_keys[at], place)
            arrivals.value += 1
            keys[place], counts[place], numbers[place] = new_keys[at], totals[at], arrivals.value
            cursor.value = select(place + 1 == job.ring_size, 0, place + 1)
    return cursor.value, arrivals.value


@kernel
def admit(
    task: Task, jobs: Value, tables: Value, salt: Value, out: Value, newcomers: Value, now: Value
) -> None:
    """Carry out `plan`: give rows, note who waits, and finish `out`."""
    rows = Array(out)
    with loop(*task.share(tables)) as number:
        job = _job(jobs, number)
        with when(job.newcomers > 0):
            listed = newcomers + job.begin * NEWCOMER_SIZE
            _give_rows(job, salt, listed, now)
            cursor, arrivals = _enqueue(job, salt, listed)
            _field(jobs, "cursor")[number], _field(jobs, "arrivals")[number] = cursor, arrivals
            with loop(job.begin, job.end) as position:
                with when(rows[position] <= _FIRST_NEWCOMER):
                    row = record_columns(listed)[2][_FIRST_NEWCOMER - rows[position]]
                    rows[position] = maximum(row, ABSENT)
