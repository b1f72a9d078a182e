"""Products in bfloat16: rounding the factors into pairs, and multiplying pairs.

A pair is 32 bits, with the earlier number in the lower half. Kernels carry pairs as floats.
"""

from typing import Any, NamedTuple

from rowmill.kernels.dense.tiles import Geometry, Group, routine, row_table
from rowmill.kernels.jit import floats, host
from rowmill.kernels.jit.code import (
    BF16,
    F32,
    I32,
    Array,
    Value,
    as_value,
    external,
    load,
    loop,
    minimum,
    record,
    select,
    store,
    vector,
    when,
)
from rowmill.kernels.jit.launch import Task, kernel


def available() -> bool:
    return "avx512bf16" in host.target().features


def dot(total: Value, left: Value, right: Value) -> Value:
    """In each lane, `total` plus the products of the two pairs' halves."""
    factors = [pairs.cast(vector(BF16, 2 * pairs.lanes)) for pairs in (left, right)]
    return external("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *factors)


def pair(earlier: Value, later: Value) -> Value:
    low, high = (floats.narrow(half, "bfloat16").to(I32, signed=False) for half in (earlier, later))
    return (low | (high << 16)).view(F32)


class PairedWeight(NamedTuple):
    """A matrix [rows, columns] whose pairs go `down` its columns, or else along its rows."""

    source: Any  # slot
    offset: Any  # of the matrix within that tensor, in bytes
    target: Any  # slot
    rows: Any
    columns: Any
    down: Any


@kernel
def pair_weights(
    geometry: Geometry, /, task: Task, records: Value, count: Value, tensors: Value
) -> None:
    """Round weights into pairs. The partner of an odd last number is zero."""
    lanes = geometry.lanes
    with loop(0, count) as number:
        weight = PairedWeight(*record(records, number, len(PairedWeight._fields)))
        rows, columns = weight.rows, weight.columns
        source = Array(Array(tensors)[weight.source] + weight.offset, F32)
        target = Array(Array(tensors)[weight.target], F32)
        with when(weight.down != 0), loop(*task.share((rows + 1) // 2)) as row:
            earlier, later = 2 * row * columns, minimum(2 * row + 1, rows - 1) * columns
            whole = columns & -lanes
            for begin, end, step in ((0, whole, lanes), (whole, columns, 1)):
                with loop(begin, end, step) as at:
                    one, other = (
                        load(source.at(n + at), vector(F32, step)) for n in (earlier, later)
                    )
                    both = pair(one, select(earlier == later, 0, other))
                    store(target.at(row * columns + at), both)
        with when(weight.down == 0), loop(*task.share(rows)) as row:
            width, whole = (columns + 1) // 2, columns // 2 & -lanes
            with loop(0, whole, lanes) as at:
                numbers = load(source.at(row * columns + 2 * at), vector(F32, 2 * lanes))
                store(target.at(row * width + at), floats.narrow(numbers, "bfloat16"))
            with loop(whole, width) as at:
                later = source[row * columns + minimum(2 * at + 1, columns - 1)]
                later = select(2 * at + 1 < columns, later, as_value(0, F32))
                target[row * width + at] = pair(source[row * columns + 2 * at], later)


class PairedSamples(NamedTuple):
    rows: Any  # a table
    count: Any
    target: Any  # the first of `count` rows
    pitch: Any  # between samples in the spare memory


@routine
def pair_samples(geometry: Geometry, /, group: Group, fields: PairedSamples) -> None:
    """Pair neighbouring samples in both factors of `add_outer`.

    Rows go to the first halves of new rows. In the spare memory, pairs replace the even samples.
    """
    with loop(0, group.tiles) as tile, loop(0, fields.count) as number:
        row = load(group.tile(tile) + row_table(fields.rows)[number], geometry.row)
        target = group.tile(tile) + fields.target + number * geometry.row_bytes
        store(target, floats.narrow(row, "bfloat16"))
    stride = fields.pitch
    with loop(0, group.samples, 2) as sample, loop(0, stride, 4 * geometry.lanes) as at:
        earlier, alone = group.spare + sample * stride + at, sample + 1 == group.samples
        later = select(alone, 0, load(earlier + stride, geometry.vector))
        store(earlier, pair(load(earlier, geometry.vector), later))
