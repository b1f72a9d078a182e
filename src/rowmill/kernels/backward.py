"""Kernels on the gradient of a lookup's output."""

from rowmill.kernels import floats
from rowmill.kernels.code import (
    F32,
    F64,
    I32,
    I64,
    Array,
    Value,
    Variable,
    loop,
    minimum,
    record,
    select,
    when,
)
from rowmill.kernels.launch import Task, kernel
from rowmill.kernels.lookup import NO_ENTRY, SOURCE_MASK, TUNE, FeatureRecord
from rowmill.kernels.rows import Reduction, RowFormat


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
    samples = TUNE("STAGE", 16)
    with loop(low, high, samples) as first:
        with loop(0, feature_count) as slot:
            feature = FeatureRecord(*record(features, slot, len(FeatureRecord._fields)))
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


@kernel
def peak(dtype: str, /, task: Task, values: Value, count: Value) -> None:
    """Returns the float32 bits of the largest magnitude among contiguous values."""
    rows, largest = RowFormat(dtype, 0), Reduction("smax", 0, I32)
    low, high = task.share(count)
    for tile in rows.tiles(high - low):
        largest.add(floats.magnitude_bits(rows.load(values + low * (rows.bits // 8), tile)))
    task.report(largest.result().to(I64))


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
    """For each id of a stack, the dot product of its row and its bag's gradient."""
    with loop(0, feature_count) as slot:
        feature = FeatureRecord(*record(features, slot, len(FeatureRecord._fields)))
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
