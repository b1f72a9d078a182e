"""A linear layer on looked-up rows, which multiplies each distinct row only once.

The layer's result for a sample is the sum, over the fields, of the field's row times the field's
columns of the weight. Samples with the same id in a field share that product. Backward, their
gradients are added up first, and the row's whole gradient goes to the first of them.

Rows are told apart within *blocks* of samples, so that a block's gradients stay in the cache.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rowmill.kernels.dense.products import DOWN, RegisterBlock
from rowmill.kernels.dense.tiles import Geometry
from rowmill.kernels.jit.code import (
    F32,
    I32,
    I64,
    Array,
    Value,
    Variable,
    atomic,
    clear,
    in_groups,
    load,
    local_array,
    loop,
    minimum,
    prefetch,
    record,
    repeat,
    store,
    vector,
    when,
)
from rowmill.kernels.jit.launch import Task, kernel

_BLOCK_BITS = 12
BLOCK = 1 << _BLOCK_BITS
NUMBERING_SIZE = 8 * BLOCK + 64  # bytes, for one field of one block
_ROWS_AT_ONCE = 48  # distinct rows whose gradients stay in the cache while both products read them
_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)


class _DistinctIds:
    """The distinct ids of one field in one block, numbered in the order in which they appear."""

    def __init__(self, memory: Value, block: Value, field: Value, fields: Value) -> None:
        start = memory + (block * fields + field) * NUMBERING_SIZE
        self.count = Array(start)
        self.numbers = Array(start + 64, I32)  # that of each sample's id
        self.firsts = Array(start + (64 + 4 * BLOCK), I32)  # the first sample with each id


def _blocks(batch: Value) -> Value:
    return (batch + (BLOCK - 1)) // BLOCK


def _samples_in(block: Value, batch: Value) -> Value:
    return minimum(batch - block * BLOCK, BLOCK)


class IdColumn(NamedTuple):
    """Where a field's ids lie. They are compared by their bits, so they may be floats."""

    address: Any
    stride: Any
    size: Any  # of an id: 4 or 8 bytes


@kernel
def number_ids(
    task: Task, columns: Value, fields: Value, batch: Value, numberings: Value, total: Value
) -> None:
    """Number the ids of each `IdColumn`, and add the counts to the int64 at `total`."""
    slots, seen = local_array(I32, 2 * BLOCK), local_array(I64, BLOCK + 1)
    with loop(*task.share(_blocks(batch) * fields)) as job:
        block, field = job // fields, job % fields
        column, count = IdColumn(*record(columns, field, len(IdColumn._fields))), Variable(0)
        ids = Array(column.address + block * BLOCK * column.stride, I32, column.stride)
        numbering = _DistinctIds(numberings, block, field, fields)
        clear(slots.address, 8 * BLOCK)  # a slot holds an id's number, counted from 1
        seen[0] = 0
        with loop(0, _samples_in(block, batch)) as sample:
            # An id of four bytes is read twice.
            own = ids[sample] << 32 | load(ids.at(sample) + column.size - 4, I32).to(I64, False)
            slot = Variable(((own + (own >> 32)) * _GOLDEN) >> (63 - _BLOCK_BITS))

            def holds_another() -> Value:
                return (slots[slot.value] != 0) & (seen[slots[slot.value]] != own)

            with repeat(holds_another):
                slot.value = (slot.value + 1) & (2 * BLOCK - 1)
            with when(slots[slot.value] == 0):
                numbering.firsts[count.value] = sample
                count.value += 1
                slots[slot.value], seen[count.value] = count.value, own
            numbering.numbers[sample] = slots[slot.value] - 1
        numbering.count[0] = count.value
        atomic("add", total, count.value)


class RowLayer(NamedTuple):
    """The start of a layer's description. Each field's `FieldColumns` follow it."""

    fields: Any
    outputs: Any
    rows_pitch: Any  # between samples in the tensor of looked-up rows, in bytes
    weight_pitch: Any  # between outputs in the weight


class FieldColumns(NamedTuple):
    """Where a field begins in a sample's rows, and in a row of the weight, in bytes."""

    rows: Any
    weight: Any


def _described(layer: Value) -> RowLayer:
    return RowLayer(*record(layer, 0, len(RowLayer._fields)))


def _columns_of(layer: Value, field: Value) -> FieldColumns:
    return FieldColumns(*record(layer + 8 * len(RowLayer._fields), field, 2))


def products_size(geometry: Geometry, fields: int) -> int:
    """The bytes of memory that each thread needs in `multiply_distinct`."""
    return fields * (BLOCK + DOWN) * geometry.row_bytes


@kernel
def multiply_distinct(
    geometry: Geometry,
    width: int,
    /,
    task: Task,
    layer: Value,
    batch: Value,
    numberings: Value,
    rows: Value,
    weight: Value,
    out: Value,
    memory: Value,
) -> None:
    """Write the layer's results, in strips of two vectors. It has at least so many outputs."""
    (fields, outputs, rows_pitch, weight_pitch), strip = _described(layer), geometry.samples
    size, strips = geometry.row_bytes, (outputs + (strip - 1)) // strip
    field_size = (BLOCK + DOWN) * size
    products, packed = memory + task.worker * fields * field_size, local_array(F32, width * strip)
    with loop(*task.share(_blocks(batch) * strips)) as job:
        block, first_output = job // strips, minimum(job % strips * strip, outputs - strip)
        with loop(0, fields) as field:
            columns, numbering = (
                _columns_of(layer, field),
                _DistinctIds(numberings, block, field, fields),
            )
            with loop(0, strip) as output, loop(0, width) as column:
                weights = weight + (first_output + output) * weight_pitch + columns.weight
                packed[column * strip + output] = Array(weights, F32)[column]
            samples = Array(rows + block * BLOCK * rows_pitch + columns.rows, stride=rows_pitch)
            last, targets = (
                numbering.count[0] - 1,
                Array(products + field * field_size, stride=size),
            )
            with loop(0, last + 1, DOWN) as first:
                own = [
                    samples.at(numbering.firsts[minimum(first + down, last)])
                    for down in range(3 * DOWN)
                ]
                for later in own[2 * DOWN :]:
                    prefetch(later, 4 * width)
                sums = RegisterBlock(geometry.row, 1)
                with loop(0, width) as column:
                    sums.add([at + column * 4 for at in own[:DOWN]], [packed.at(column * strip)])
                for down, (total,) in enumerate(sums.sums):
                    store(targets.at(first + down), total.value)

        results = Array(out + (block * BLOCK * outputs + first_output) * 4, stride=outputs * 4)
        for group in in_groups(0, _samples_in(block, batch), 4):
            totals = [Variable(0, geometry.row) for _ in group]
            with loop(0, fields) as field:
                numbers = _DistinctIds(numberings, block, field, fields).numbers
                for total, sample in zip(totals, group, strict=True):
                    address = products + field * field_size + numbers[sample] * size
                    total.value += load(address, geometry.row)
            for total, sample in zip(totals, group, strict=True):
                store(results.at(sample), total.value)


def _pieces(geometry: Geometry, width: int) -> Iterator[tuple[int, Any]]:
    """Cut a row into pieces that fit a block of registers: each one's distance and type."""
    for start in range(0, width, geometry.samples):
        yield 4 * start, vector(F32, min(geometry.samples, width - start))


def _add_to(address: Value, term: Value) -> None:
    store(address, load(address, term.type) + term)


@kernel
def add_distinct_gradients(
    geometry: Geometry,
    width: int,
    /,
    task: Task,
    layer: Value,
    batch: Value,
    numberings: Value,
    rows: Value,
    weight: Value,
    gradient: Value,
    rows_gradient: Value,
    weight_gradient: Value,
    memory: Value,
    pitch: Value,
) -> None:
    """Add to the gradients whose addresses are not 0. A field's columns have one writer.

    Each thread has `BLOCK * pitch` bytes of the memory.
    """
    fields, outputs, rows_pitch, weight_pitch = _described(layer)
    sums, whole = (
        Array(memory + task.worker * BLOCK * pitch, stride=pitch),
        outputs & -geometry.samples,
    )
    with loop(0, _blocks(batch)) as block, loop(*task.share(fields)) as field:
        columns, numbering = (
            _columns_of(layer, field),
            _DistinctIds(numberings, block, field, fields),
        )
        count = numbering.count[0]
        clear(sums.address, count * pitch)
        with loop(0, _samples_in(block, batch)) as sample:
            source = gradient + (block * BLOCK + sample) * outputs * 4
            target = sums.at(numbering.numbers[sample])
            with loop(0, whole * 4, geometry.row_bytes) as at:
                _add_to(target + at, load(source + at, geometry.row))
            with loop(whole * 4, outputs * 4, 4) as at:
                _add_to(target + at, load(source + at, F32))

        places = local_array(I64, _ROWS_AT_ONCE)  # of each distinct row, in the rows' tensor
        with loop(0, count, _ROWS_AT_ONCE) as done:
            present = minimum(count - done, _ROWS_AT_ONCE)
            with loop(0, present) as row:
                sample = block * BLOCK + numbering.firsts[done + row]
                places[row] = place = sample * rows_pitch + columns.rows
                prefetch(rows + place, 4 * width)
                prefetch(rows_gradient + place, 4 * width, write=True)
            for start, kind in _pieces(geometry, width):
                with when(rows_gradient != 0), loop(0, present, DOWN) as first:
                    own = [minimum(first + down, present - 1) for down in range(DOWN)]
                    lines, block_sums = [sums.at(done + row) for row in own], RegisterBlock(kind, 1)
                    with loop(0, outputs) as output:
                        weights = weight + output * weight_pitch + columns.weight + start
                        block_sums.add([line + output * 4 for line in lines], [weights])
                    for down, (total,) in enumerate(block_sums.sums):
                        with when(first + down < present):
                            _add_to(rows_gradient + places[own[down]] + start, total.value)
                # The last block starts earlier, so that it reads nothing past the last output.
                with when(weight_gradient != 0), loop(0, outputs, DOWN) as first:
                    lowest, block_sums = minimum(first, outputs - DOWN), RegisterBlock(kind, 1)
                    with loop(0, present) as row:
                        line = sums.at(done + row) + lowest * 4
                        numbers = [line + 4 * down for down in range(DOWN)]
                        block_sums.add(numbers, [rows + places[row] + start])
                    for down, (total,) in enumerate(block_sums.sums):
                        with when(lowest + down >= first):
                            target = weight_gradient + (lowest + down) * weight_pitch
                            _add_to(target + columns.weight + start, total.value)
