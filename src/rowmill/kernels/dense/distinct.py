"""Telling a batch's distinct ids apart, and moving one row for each of them.

Ids are numbered within *blocks* of samples, so that the work on a block stays in the cache.
"""

from typing import Any, NamedTuple

from rowmill.kernels.jit.code import (
    F32,
    I16,
    I64,
    INDEX_TYPES,
    Array,
    Value,
    Variable,
    load,
    local_array,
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
from rowmill.kernels.tables.lookup import ABSENT, feature_at, padding_and_absent

BLOCK = 4096
NUMBERING_SIZE = 4 * BLOCK + 64  # bytes, for one column of ids in one block
NUMBER_STEP = 8  # between the numbers of two ids, so that an address needs no shift
SAMPLES_AT_ONCE = 8  # a block's numbers are filled up with zeros to a multiple of this
_SLOT_BITS = 14
_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)


class FieldBlock(NamedTuple):
    """The distinct rows of one field in one block. A call has a table [blocks, fields] of these."""

    numbering: Any
    count: Any
    rows: Any  # the address of the first, which the others follow without gaps

    @classmethod
    def at(cls, table: Value, index: Value) -> "FieldBlock":
        return cls(*record(table, index, len(cls._fields)))


def numbers_in(numbering: Value) -> Array:
    """The number of each sample's id. Ids are numbered in the order in which they appear."""
    return Array(numbering, I16)


def _firsts_in(numbering: Value) -> Array:
    """The first sample with each id."""
    return Array(numbering + 2 * BLOCK, I16)


def blocks_in(batch: Value) -> Value:
    return (batch + (BLOCK - 1)) // BLOCK


def samples_in(block: Value, batch: Value) -> Value:
    return minimum(batch - block * BLOCK, BLOCK)


class IdColumn(NamedTuple):
    """Where a field's ids lie. They are compared by their bits, so they may be floats."""

    address: Any
    stride: Any
    size: Any  # of an id: 4 or 8 bytes


@kernel
def number_ids(
    task: Task, columns: Value, count: Value, batch: Value, numberings: Value, counts: Value
) -> None:
    """Number the ids of each `IdColumn`, and write how many there are, as [blocks, columns].

    A slot of the hash table belongs to the first id that comes to it. Another id of that slot
    counts as new each time, which costs a few more rows and saves all probing and branching.
    """
    slots, homes = local_array(I16, 1 << _SLOT_BITS), local_array(I16, BLOCK)
    ids, ranks = local_array(I64, BLOCK), local_array(I16, BLOCK)
    with loop(*task.share(blocks_in(batch) * count)) as job:
        block, column = job // count, IdColumn(*record(columns, job % count, len(IdColumn._fields)))
        given = Array(column.address + block * BLOCK * column.stride, stride=column.stride)
        samples, numbering = samples_in(block, batch), numberings + job * NUMBERING_SIZE
        for size, kind in INDEX_TYPES.items():
            with when(column.size == size), loop(0, samples) as done:
                sample = samples - 1 - done
                ids[sample] = own = load(given.at(sample), kind).to(I64)
                mixed = own + (own >> 32) if size == 8 else own
                homes[sample] = home = (mixed * _GOLDEN) >> (64 - _SLOT_BITS)
                slots[home] = sample
        numbers, firsts, found = numbers_in(numbering), _firsts_in(numbering), Variable(0)
        with loop(0, samples) as sample:
            first = slots[homes[sample]]
            # Arithmetic, since a choice would become a branch that cannot be predicted.
            first += (sample - first) * (ids[first] != ids[sample]).to(I64)
            homes[sample], ranks[sample], firsts[found.value] = first, found.value, sample
            found.value += (first == sample).to(I64)
        with loop(0, samples) as sample:
            numbers[sample] = ranks[homes[sample]] * NUMBER_STEP
        with loop(samples, (samples + (SAMPLES_AT_ONCE - 1)) & -SAMPLES_AT_ONCE) as sample:
            numbers[sample] = 0
        Array(counts)[job] = found.value


class RowSpan(NamedTuple):
    """Which of a call's fields have their distinct rows in one tensor, block after block."""

    table: Any  # of `FieldBlock`
    fields: Any  # in each block of the table
    first: Any
    count: Any
    batch: Any

    def jobs(self, task: Task) -> Any:
        return loop(*task.share(blocks_in(self.batch) * self.count))

    def job(self, job: Value) -> tuple[Value, Value, FieldBlock]:
        """A job's first sample, its field among these, and its rows."""
        block, own = job // self.count, job % self.count
        return block * BLOCK, own, FieldBlock.at(self.table, block * self.fields + self.first + own)


@kernel
def list_rows(
    id_size: int, /, task: Task, span: RowSpan, features: Value, ids: Value, stride: Value
) -> None:
    """Write each distinct id's row in its stack as an int64, or ABSENT. Return 1 for a bad id.

    `features` has a `FeatureRecord` for each field, and `ids` is a matrix with rows `stride` apart.
    """
    with span.jobs(task) as job:
        sample, own, (numbering, count, rows) = span.job(job)
        feature, firsts = feature_at(features, own), _firsts_in(numbering)
        column = ids + sample * stride + feature.position * id_size
        with loop(0, count) as number:
            given = Array(column, INDEX_TYPES[id_size], stride)[firsts[number]]
            padding, absent = padding_and_absent(feature, given)
            task.fail_if(given.outside(feature.rows) & ~(padding | absent))
            Array(rows)[number] = select(padding | absent, ABSENT, given + feature.base)


@kernel
def move_rows(
    width: int, back: bool, /, task: Task, span: RowSpan, starts: Value, whole: Value, pitch: Value
) -> None:
    """Copy each distinct row from the first sample that has it, or add it `back` to that sample.

    `starts` has each field's first column in the `whole` tensor, whose rows are `pitch` apart.
    """
    with span.jobs(task) as job:
        sample, own, (numbering, count, rows) = span.job(job)
        samples = Array(whole + sample * pitch + Array(starts)[own] * 4, stride=pitch)
        firsts = _firsts_in(numbering)
        with loop(0, count) as number:
            prefetch(samples.at(firsts[minimum(number + 16, count - 1)]), 4 * width, write=back)
            for start in range(0, width, 16):
                kind = vector(F32, min(16, width - start))
                first = samples.at(firsts[number]) + 4 * start
                row = rows + number * (4 * width) + 4 * start
                if back:
                    store(first, load(first, kind) + load(row, kind))
                else:
                    store(row, load(first, kind))
