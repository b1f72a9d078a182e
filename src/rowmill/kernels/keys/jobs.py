"""What the kernels know of a table with raw keys.

Its *records* say which key has each row. Its *index* leads from key to row, and can be rebuilt from
them. The keys that wait for a row have records and an index too.
"""

from typing import Any, NamedTuple

from rowmill.kernels.jit.code import Array, Value, record

RECORD_SIZE = 24  # the key; how often it was seen, 0 in a free record; when
# The room for each key of a batch: a new key's record, a position, and three slots of an index.
WORK_SIZE = 72


class KeyJob(NamedTuple):
    """This is one table, as int64 fields in memory."""

    # What never changes.
    has_padding: Any
    padding: Any
    min_count: Any
    by_count: Any  # the least often used keys are evicted, not the least recently used
    base: Any  # its first row in the stack
    records: Any
    rows: Any
    buckets: Any
    ring: Any  # the records of waiting keys, whose third field numbers their arrivals
    ring_size: Any
    ring_buckets: Any
    # What learning carries from batch to batch.
    cursor: Any = 0  # the place in the ring that is overwritten next
    arrivals: Any = 0
    marks: Any = 0  # a bit for each row, all clear between calls
    free: Any = 0  # the address of the next of the free rows, which are int32
    free_count: Any = 0
    queue: Any = 0  # as `kernels.keys.eviction` describes them
    queue_end: Any = 0
    heap: Any = 0
    heap_count: Any = 0
    heap_room: Any = 0
    limit: Any = 0
    # One batch.
    learns: Any = 0
    missed: Any = 0  # positions without a row; from `find`, until `plan`
    unknown: Any = 0  # the same, from `plan` on
    new_keys: Any = 0  # the distinct keys among them
    due: Any = 0  # those that have been seen often enough
    lacking: Any = 0  # as many, until they have been given rows
    cutoff: Any = 0  # rows that were used on or after this date stay
    first: Any = 0  # where its part of the list of admitted keys begins


class KeyLookup(NamedTuple):
    """These are the first arguments of every kernel that works on a batch of keys."""

    jobs: Any
    tables: Any
    salt: Any
    spans: Any  # each table's first position in the batch, and its end
    keys: Any
    rows: Any  # the result
    times: Any  # how many occurrences each key stands for
    work: Any  # `WORK_SIZE` bytes for each key


def job_at(jobs: Value, number: Value) -> KeyJob:
    return KeyJob(*record(jobs, number, len(KeyJob._fields)))


def field(jobs: Value, name: str) -> Array:
    """Return one field of all tables."""
    return Array(jobs + 8 * KeyJob._fields.index(name), stride=8 * len(KeyJob._fields))


def record_columns(address: Value) -> list[Array]:
    return [Array(address + 8 * column, stride=RECORD_SIZE) for column in range(3)]


class NewKeys:
    """These are a batch's keys that have no row in a table, in order of first appearance."""

    def __init__(self, work: Value, begin: Value, unknown: Value) -> None:
        start = work + begin * WORK_SIZE
        # How often each was seen; and its place in the waiting ring, later its row.
        self.keys, self.totals, self.places = record_columns(start)
        self.positions = Array(start + unknown * RECORD_SIZE)  # of all their occurrences
        self.slots = self.positions.at(unknown + 1)
