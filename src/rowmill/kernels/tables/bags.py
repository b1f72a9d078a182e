"""Kernels for bags that are pooled by the ranks that own their rows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rowmill.kernels.jit import floats
from rowmill.kernels.jit.code import (
    F32,
    F64,
    I32,
    I64,
    Array,
    Value,
    Variable,
    bit_length,
    clear,
    loop,
    minimum,
    prefetch,
    record,
    repeat,
    select,
    when,
)
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.tables.rows import Reduction, RowFormat

_SAMPLES = 16  # that are moved together, feature by feature


class ShareRecord(NamedTuple):
    """This says what one rank holds of a feature's table, as int64 fields in memory."""

    position: Any  # the feature's, among all of the input
    first: Any  # id
    rows: Any
    base: Any  # that id's row in the rank's stack
    padding: Any  # or -1
    column: Any  # where its output starts
    mean: Any
    adds: Any  # another rank's sums are in the output already


def marks_size(count: int) -> int:
    return 2 * count + 16


@kernel
def reach_distinct(
    task: Task, ids: Value, bounds: Value, tables: Value, wanted: Value, marks: Value, out: Value
) -> None:
    """Write whether each table has its `wanted` number of distinct ids, which is at least 1.

    Ids are hashed to marks, of which there are 8 to 16 for each that is wanted. So the count may
    fall short by a few in a hundred, but is never too high.
    """
    words = Array(marks)
    with loop(0, tables) as table:
        position, end = Variable(Array(bounds)[table]), Array(bounds)[table + 1]
        goal, found = Array(wanted)[table], Variable(0)
        bits = bit_length(goal | 4) + 3
        clear(marks, (goal <= end - position.value).to(I64) << (bits - 3))
        with repeat(lambda: (found.value < goal) & (goal - found.value <= end - position.value)):
            mixed = Array(ids)[position.value] * 0x2545F4914F6CDD1D
            mark = (mixed ^ (mixed >> 32)) * 0x61C8864680B583EB >> (64 - bits)
            word = words[mark >> 6]
            found.value += (~word >> (mark & 63)) & 1
            words[mark >> 6] = word | (1 << (mark & 63))
            position.value += 1
        Array(out)[table] = (found.value >= goal).to(I64)


@kernel
def pick(
    weighted: bool,
    /,
    task: Task,
    shares: Value,
    features: Value,
    batch: Value,
    ids: Value,
    count: Value,
    offsets: Value,
    weights: Value,
    own_rows: Value,
    own_offsets: Value,
    own_weights: Value,
) -> None:
    """Write one rank's part of each bag, as int32 rows of its stack. Returns 1 for bad offsets.

    `own_rows` and `own_weights` have room for `count` values.
    """
    kept, starts = Variable(0), Array(own_offsets, I32)
    starts[0] = 0
    with loop(0, features) as slot:
        share = ShareRecord(*record(shares, slot, len(ShareRecord._fields)))
        given = Array(offsets + 8 * share.position * batch)
        with loop(0, batch) as sample:
            begin, end = given[sample], given[sample + 1]
            task.fail_if(end.outside(count + 1) | begin.outside(end + 1) | (begin < kept.value))
            with loop(begin, end) as position:
                # Every id is written, and some are kept: a branch would be unpredictable.
                row = Array(ids)[position]
                Array(own_rows, I32)[kept.value] = row - share.first + share.base
                if weighted:
                    Array(own_weights, F32)[kept.value] = Array(weights, F32)[position]
                owned = ~(row - share.first).outside(share.rows) & (row != share.padding)
                kept.value += owned.to(I64)
            starts[slot * batch + sample + 1] = kept.value


class PoolingJob(NamedTuple):
    """This is what the kernels below know of a lookup."""

    shares: Any
    features: Any
    batch: Any
    width: Any
    factors: Any  # of each bag's mean
    samples: Any  # the output or its gradient
    sample_stride: Any
    # These are what `pick` picked.
    id_count: Any
    ids: Any
    offsets: Any
    weights: Any


def _each_bag(
    rows: RowFormat, task: Task, job: PoolingJob
) -> Iterator[tuple[ShareRecord, Value, Value, Value]]:
    """Loop over the bags: the number of each, its address in `samples`, and its mean's factor."""
    low, high = task.share(job.batch)
    with loop(low, high, _SAMPLES) as first:
        with loop(0, job.features) as slot:
            share = ShareRecord(*record(job.shares, slot, len(ShareRecord._fields)))
            samples = Array(job.samples + 4 * share.column, stride=job.sample_stride)
            with loop(first, minimum(first + _SAMPLES, high)) as sample:
                factor = Variable(1, F32)
                with when(share.mean != 0):
                    factor.value = Array(job.factors, F32)[share.position * job.batch + sample]
                prefetch(samples.at(sample + _SAMPLES), rows.leading_bytes)
                yield share, slot * job.batch + sample, samples.at(sample), factor.value


def _row_of_bag(rows: RowFormat, bags: Value, width: Value, bag: Value) -> Value:
    by_bag = Array(bags, stride=4 * rows.width(width))
    prefetch(by_bag.at(bag + _SAMPLES), rows.leading_bytes)
    return by_bag.at(bag)


def _each_id(job: PoolingJob, bag: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over what `pick` picked for a bag: each row, its weight, and a row that comes soon."""
    ids, offsets, weights = Array(job.ids, I32), Array(job.offsets, I32), job.weights
    with loop(offsets[bag], offsets[bag + 1]) as at:
        weight = Variable(1, F32)
        with when(weights != 0):
            weight.value = Array(weights, F32)[at]
        yield ids[at], weight.value, ids[minimum(at + _SAMPLES, job.id_count - 1)]


@kernel
def place_sums(rows: RowFormat, /, task: Task, job: PoolingJob, bags: Value) -> None:
    """Write or add one rank's sums, which lie feature by feature, to their columns of `samples`."""
    for share, bag, target, factor in _each_bag(rows, task, job):
        source = _row_of_bag(rows, bags, job.width, bag)
        for tile in rows.tiles(job.width):
            earlier = select(share.adds != 0, tile.load(target), 0)
            tile.store(target, earlier + tile.load(source) * factor)


@kernel
def take_gradients(rows: RowFormat, /, task: Task, job: PoolingJob, bags: Value) -> None:
    """Run the backward pass of `place_sums`. Returns the bits of the largest magnitude."""
    peak = Reduction("smax", 0, I32)
    for _, bag, source, factor in _each_bag(rows, task, job):
        target = _row_of_bag(rows, bags, job.width, bag)
        for tile in rows.tiles(job.width):
            tile.store(target, value := tile.load(source) * factor)
            peak.add(floats.magnitude_bits(value))
    task.report(peak.result().to(I64))


@kernel
def pool_replicated(
    rows: RowFormat,
    /,
    task: Task,
    job: PoolingJob,
    table: Value,
    row_stride: Value,
    stamps: Value,
    product: Value,
) -> None:
    """Pool bags straight into their columns, from tables so small that they stay in the cache."""
    for _, bag, target, factor in _each_bag(rows, task, job):
        for block in rows.blocks(job.width):
            totals = [Variable(tile.zeros()) for tile in block]
            for row, weight, soon in _each_id(job, bag):
                prefetch(*rows.span(table + soon * row_stride, block))
                scale = Variable(weight)
                with when(stamps != 0):
                    scale.value *= (product.view(F64) / Array(stamps, F64)[row]).to(F32)
                for total, tile in zip(totals, block, strict=True):
                    total.value += tile.load(table + row * row_stride) * scale.value
            for total, tile in zip(totals, block, strict=True):
                tile.store(target, total.value * factor)


@kernel
def sum_by_row(
    rows: RowFormat, /, task: Task, job: PoolingJob, places: Value, numbers: Value, sums: Value
) -> None:
    """Run the backward pass of `pool_replicated`, for one task, and count the touched rows.

    They are listed in `numbers`, which needs one spare. `places` is room for an int32 a row.
    """
    found, size = Variable(0), 4 * rows.width(job.width)
    place_of, listed, all_ids = Array(places, I32), Array(numbers), Array(job.ids, I32)
    # Only the batch's rows are written, so that a small one costs little in a large table.
    with loop(0, job.id_count) as at:
        place_of[all_ids[at]] = at
    with loop(0, job.id_count) as at:
        listed[found.value] = all_ids[at]
        found.value += (place_of[all_ids[at]] == at).to(I64)
    with loop(0, found.value) as place:
        place_of[listed[place]] = place
    clear(sums, found.value * size)
    for _, bag, source, factor in _each_bag(rows, task, job):
        for row, weight, soon in _each_id(job, bag):
            prefetch(sums + place_of[soon] * size, rows.leading_bytes)
            target = sums + place_of[row] * size
            for tile in rows.tiles(job.width):
                tile.store(target, tile.load(target) + tile.load(source) * (factor * weight))
    task.report(found.value)


@kernel
def list_entries(
    weighted: bool,
    /,
    task: Task,
    tables: Value,
    first_bags: Value,
    places: Value,
    ids: Value,
    offsets: Value,
    weights: Value,
    first_source: Value,
    entries: Value,
    factors: Value,
) -> None:
    """Write what `pick` picked as a lookup's entries, those of table t from `places[t]` on."""
    starts = Array(offsets, I32)
    with loop(0, tables) as table:
        first, end = record(first_bags + 8 * table, 0, 2)
        shift = Array(places)[table] - starts[first]
        with loop(first, end) as bag:
            with loop(starts[bag], starts[bag + 1]) as at:
                Array(entries)[at + shift] = (Array(ids, I32)[at] << 32) | (first_source + bag)
                if weighted:
                    Array(factors, F32)[at + shift] = Array(weights, F32)[at]
