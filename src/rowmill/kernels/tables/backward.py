"""Kernels on the gradient of a lookup's output."""

import contextlib

from rowmill.kernels.jit import floats
from rowmill.kernels.jit.code import (
    F32,
    F64,
    I32,
    I64,
    LINE,
    Array,
    Value,
    Variable,
    clear,
    local_array,
    loop,
    minimum,
    prefetch,
    record,
    select,
    when,
)
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.tables.lookup import NO_ENTRY, SOURCE_MASK, feature_at
from rowmill.kernels.tables.rows import Reduction, RowFormat
from rowmill.kernels.tables.sort import TableRecord, table_at


@kernel
def stage(
    rows: RowFormat,
    /,
    task: Task,
    features: Value,
    feature_count: Value,
    width: Value,
    batch: Value,
    gradient: Value,
    gradient_stride: Value,
    factors: Value,
    staged: Value,
) -> None:
    """Copy a stack's part of the output gradient to one float32 row for each source.

    The copy is private, has the mean's factor applied, and keeps each table's rows together.
    Returns the bits of the largest magnitude, so that nothing need read it again to check it.
    """
    peak = Reduction("smax", 0, I32)
    low, high = task.share(batch)
    samples = 16
    with loop(low, high, samples) as first:
        with loop(0, feature_count) as slot:
            feature = feature_at(features, slot)
            own_factors = Array(factors + feature.position * batch * 4, F32)
            with loop(first, minimum(first + samples, high)) as sample:
                factor = select(feature.mean != 0, own_factors[sample], 1)
                source = gradient + sample * gradient_stride + feature.column * (rows.bits // 8)
                target = staged + (slot * batch + sample) * rows.width(width) * 4
                for tile in rows.tiles(width):
                    value = rows.load(source, tile) * factor
                    tile.store(target, value)
                    peak.add(floats.magnitude_bits(value))
    task.report(peak.result().to(I64))


def largest_magnitude(dtype: str, values: Value, low: Value, high: Value) -> Value:
    """Emit the float32 bits of the largest magnitude in a range of contiguous values."""
    rows, largest = RowFormat(dtype, 0), Reduction("smax", 0, I32)
    for tile in rows.tiles(high - low):
        largest.add(floats.magnitude_bits(rows.load(values + low * (rows.bits // 8), tile)))
    return largest.result().to(I64)


@kernel
def peak(dtype: str, /, task: Task, values: Value, count: Value) -> None:
    """Return the float32 bits of the largest magnitude among contiguous values."""
    task.report(largest_magnitude(dtype, values, *task.share(count)))


@kernel
def sample_weight_gradient(
    rows: RowFormat,
    maximum: bool,
    /,
    task: Task,
    features: Value,
    feature_count: Value,
    weight: Value,
    row_stride: Value,
    width: Value,
    stamps: Value,
    product: Value,
    entries: Value,
    bounds: Value,
    staged: Value,
    winners: Value,
    out: Value,
) -> None:
    """Write for each id of a stack the dot product of its row and its bag's gradient."""
    with loop(0, feature_count) as slot:
        feature = feature_at(features, slot)
        begin, end = record(bounds + feature.position * 8, 0, 2)
        low, high = task.share(end - begin)
        with loop(begin + low, begin + high) as position:
            entry = Array(entries)[position]
            with when(entry != NO_ENTRY):
                source = (entry & SOURCE_MASK) * rows.width(width) * 4
                dot = Reduction()
                for tile in rows.tiles(width):
                    term = rows.load(weight + (entry >> 32) * row_stride, tile)
                    term *= tile.load(staged + source)
                    if maximum:
                        term = select(tile.load(winners + source, I32) == position.to(I32), term, 0)
                    dot.add(term)
                result = Variable(dot.result())
                with when(stamps != 0):
                    result.value *= (product.view(F64) / Array(stamps, F64)[entry >> 32]).to(F32)
                Array(out, F32)[position] = result.value


class _RecentRows:
    """This gives each row of a table a slot for its sum, through a small direct-mapped cache.

    A row that was pushed out gets another slot, and the sort joins the two later. So there is no
    probing, and no branch to mispredict.
    """

    BITS = 12

    def __init__(self, table: TableRecord, memory: Array) -> None:
        self._cache = memory
        self._multiplier = select(table.bits <= self.BITS, 1 << (32 - self.BITS), 0x9E3779B1)

    def slot(self, row: Value, free: Value) -> tuple[Value, Value]:
        """Return the row's slot, and whether it is the `free` one."""
        home = ((row * self._multiplier) & SOURCE_MASK) >> (32 - self.BITS)
        held = self._cache[home]
        new = (held >> 32) != row + 1
        slot = select(new, free, held & SOURCE_MASK)
        self._cache[home] = ((row + 1) << 32) | slot
        return slot, new


@kernel
def condense(
    rows: RowFormat,
    weighted: bool,
    skips: bool,
    /,
    task: Task,
    features: Value,
    tables: Value,
    table_count: Value,
    width: Value,
    batch: Value,
    gradient: Value,
    gradient_stride: Value,
    entries: Value,
    bounds: Value,
    factors: Value,
    sample_weights: Value,
    sums: Value,
    new_entries: Value,
    new_bounds: Value,
) -> None:
    """Stage the ids' gradients as sums by row, and write an entry for each sum.

    Table t's new entries run from `new_bounds[2 * t]` to `new_bounds[2 * t + 1]`.
    """
    largest, free = Reduction("smax", 0, I32), Variable(-1)
    cache = local_array(I64, 1 << _RecentRows.BITS)
    clear(cache.address, 8 << _RecentRows.BITS)
    low, high = task.share(table_count)
    ahead = max(4, min(128, 128 * LINE // rows.leading_bytes))  # bags
    slot = Variable(0)  # of the next feature
    with loop(0, high) as index:
        table, begin, _ = table_at(tables, bounds, index)
        with when(index >= low):
            # A task's tables have no more ids than lie from its first to the next task's.
            free.value = select(free.value < 0, begin, free.value)
            Array(new_bounds)[2 * index] = free.value
            recent = _RecentRows(table, cache)
            with loop(slot.value, slot.value + table.end - table.first) as own:
                feature = feature_at(features, own)
                column = gradient + feature.column * (rows.bits // 8)
                bags = Array(column - own * batch * gradient_stride, stride=gradient_stride)
                means = Array(factors + (feature.position - own) * batch * 4, F32)
                with loop(*record(bounds + feature.position * 8, 0, 2)) as position:
                    entry = Array(entries)[position]
                    with when(entry != NO_ENTRY) if skips else contextlib.nullcontext():
                        source, row = entry & SOURCE_MASK, entry >> 32
                        factor = select(feature.mean != 0, means[source], 1)
                        if weighted:
                            factor *= Array(sample_weights, F32)[position]
                        place, new = recent.slot(row, free.value)
                        Array(new_entries)[free.value] = (row << 32) | free.value
                        free.value += new.to(I64)
                        target = sums + place * rows.width(width) * 4
                        for block in rows.blocks(width):
                            prefetch(*rows.span(bags.at(source + ahead), block))
                            for tile in block:
                                term = rows.load(bags.at(source), tile) * factor
                                largest.add(floats.magnitude_bits(term))
                                tile.store(target, select(new, 0, tile.load(target)) + term)
            Array(new_bounds)[2 * index + 1] = free.value
        slot.value += table.end - table.first
    task.report(largest.result().to(I64))
