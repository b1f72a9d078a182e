"""Chooses rows for new keys: free ones, then those of the lowest priority.

An *entry* is a row's priority, key and number. Every row whose priority is at most the table's
`limit` has one, under a priority that may have risen since: in the sorted *queue*, or, if it came
later, in the *heap*. So the lowest row is at the head of one of them, and no step scans the table.
"""

from collections.abc import Sequence

from rowmill.kernels.jit.code import (
    I8,
    I32,
    I64,
    Array,
    Value,
    Variable,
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
from rowmill.kernels.keys.jobs import (
    RECORD_SIZE,
    KeyJob,
    KeyLookup,
    NewKeys,
    field,
    job_at,
    record_columns,
)

DATE_BITS = 40
MOST_COUNTED = 2 ** (63 - DATE_BITS) - 1
ENTRY_SIZE = 24
_AHEAD = 24
Entry = Sequence[Value]


def _priority(job: KeyJob, count: Value, date: Value) -> Value:
    return minimum(count, MOST_COUNTED) * job.by_count << DATE_BITS | date


def _before(first: Entry, second: Entry) -> Value:
    return (first[0] < second[0]) | ((first[0] == second[0]) & (first[1] < second[1]))


class _Heap:
    """This is a binary heap.

    Entries that are held back from it for now lie at the far end of its room.
    """

    def __init__(self, job: KeyJob) -> None:
        self._address, self._room = job.heap, job.heap_room
        self.count, self._held = Variable(job.heap_count), Variable(0)

    def _read(self, place: Value) -> Entry:
        return record(self._address, place, 3)

    def _write(self, place: Value, entry: Entry) -> None:
        for column, value in zip(record_columns(self._address), entry, strict=True):
            column[place] = value

    def _rise(self, place: Value, entry: Entry) -> None:
        gap = Variable(place)

        def parent() -> Value:
            return maximum(gap.value - 1, 0) >> 1

        with repeat(lambda: (gap.value > 0) & _before(entry, self._read(parent()))):
            self._write(gap.value, self._read(parent()))
            gap.value = parent()
        self._write(gap.value, entry)

    def push(self, entry: Entry) -> None:
        self._rise(self.count.value, entry)
        self.count.value += 1

    def drop_first(self) -> None:
        """The gap sinks to a leaf without a branch, and the last entry rises from there."""
        self.count.value, gap = self.count.value - 1, Variable(0)
        with repeat(lambda: 2 * gap.value + 2 <= self.count.value):
            left = 2 * gap.value + 1
            child = left + _before(self._read(left + 1), self._read(left)).to(I64)
            self._write(gap.value, self._read(child))
            gap.value = child
        self._rise(gap.value, self._read(self.count.value))

    def hold(self, entry: Entry) -> None:
        self._held.value += 1
        self._write(self._room - self._held.value, entry)

    def release(self) -> None:
        with loop(self._room - self._held.value, self._room) as place:
            self.push(self._read(place))


def _pick(job: KeyJob, heap: _Heap, queue: Variable, targets: Array, found: Variable) -> None:
    """Take victims until `due` rows are found, or no entry is left."""
    (keys, counts, dates), marks = record_columns(job.records), Array(job.marks, I8)

    def any_left() -> Value:
        return (queue.value < job.queue_end) | (heap.count.value > 0)

    with repeat(lambda: (found.value < job.due) & any_left()):
        source = Variable(queue.value)
        with when(heap.count.value > 0):
            source.value = job.heap
            with when(queue.value < job.queue_end):
                queued = _before(record(queue.value, 0, 3), record(job.heap, 0, 3))
                source.value = select(queued, queue.value, job.heap)
        noted, key, row = record(source.value, 0, 3)
        with either(source.value == job.heap) as (from_heap, from_queue):
            with from_heap:
                heap.drop_first()
            with from_queue:
                later = Array(
                    minimum(queue.value + _AHEAD * ENTRY_SIZE, job.queue_end - ENTRY_SIZE)
                )
                prefetch(keys.at(later[2]), RECORD_SIZE)
                prefetch(marks.at(later[2] >> 3))
                queue.value += ENTRY_SIZE
        priority = _priority(job, counts[row], dates[row])
        same = priority == noted
        goes = same & (dates[row] < job.cutoff) & ((marks[row >> 3] >> (row & 7)) & 1 == 0)
        targets[found.value] = job.base + row
        found.value += goes.to(I64)
        with when(select(goes, 2**63 - 1, priority) <= job.limit, likely=False):
            with either(same) as (spared, risen):
                with spared:
                    heap.hold([priority, key, row])
                with risen:
                    heap.push([priority, key, row])


@kernel
def choose(task: Task, lookup: KeyLookup, admitted: Value, total: Value, now: Value) -> None:
    """List the due keys' rows in their stacks, the keys and their tables, as [3, total].

    No row of the batch is taken. Returns 1 if a table still lacks rows, and needs a new queue.
    """
    jobs, tables, _, spans, _, out, _, work = lookup
    rows = Array(out)
    with loop(*task.share(tables)) as number:
        job, (begin, end) = job_at(jobs, number), record(spans, number, 2)
        with when(job.lacking > 0):
            targets, keys, numbers = (
                Array(admitted + 8 * (job.first + n * total)) for n in range(3)
            )
            unused, marks = minimum(job.free_count, job.due), Array(job.marks, I8)
            heap, queue, found = _Heap(job), Variable(job.queue), Variable(unused)
            with loop(0, unused) as at:
                targets[at] = job.base + Array(job.free, I32)[at]
            with when(unused < job.due):
                with loop(begin, end) as position:
                    prefetch(marks.at(maximum(rows[minimum(position + 64, end - 1)], 0) >> 3))
                    row = maximum(rows[position], 0)
                    marks[row >> 3] |= (1 - (rows[position] >> 63)) << (row & 7)
                _pick(job, heap, queue, targets, found)
                heap.release()
                with loop(begin, end) as position:
                    marks[maximum(rows[position], 0) >> 3] = 0
            with either(found.value == job.due) as (served, lacking):
                with served:
                    new, given = NewKeys(work, begin, job.unknown), Variable(0)
                    with loop(0, job.new_keys) as at:
                        with when(new.totals[at] >= job.min_count):
                            keys[given.value], numbers[given.value] = new.keys[at], number
                            with when(
                                (priority := _priority(job, new.totals[at], now)) <= job.limit
                            ):
                                heap.push([priority, new.keys[at], targets[given.value] - job.base])
                            given.value += 1
                    for name, value in {
                        "free": job.free + 4 * unused,
                        "free_count": job.free_count - unused,
                        "queue": queue.value,
                        "heap_count": heap.count.value,
                        "lacking": 0,
                    }.items():
                        field(jobs, name)[number] = value
                with lacking:
                    task.report(1)
