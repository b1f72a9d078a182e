"""Routines that bring values into tiles and out of them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rowmill.kernels.dense.tiles import Geometry, Group, routine, row_table
from rowmill.kernels.jit.code import (
    F32,
    LINE,
    Array,
    Value,
    across_lanes,
    either,
    load,
    loop,
    minimum,
    prefetch,
    select,
    store,
    when,
)

SPARE = -1  # as a slot: the group's spare memory


def _transposed(rows: list[Value]) -> list[Value]:
    """Transpose a square by swapping ever larger blocks across its diagonal."""
    rows, size, step = list(rows), len(rows), 1
    while step < size:
        low = [size + lane - step if lane & step else lane for lane in range(size)]
        high = [size + lane if lane & step else lane + step for lane in range(size)]
        for upper in (row for row in range(size) if not row & step):
            first, second = rows[upper], rows[upper + step]
            rows[upper], rows[upper + step] = (
                first.shuffle(low, second),
                first.shuffle(high, second),
            )
        step *= 2
    return rows


def _place(geometry: Geometry, group: Group, sample: Value) -> Value:
    """The address of a sample's lane in the first row of its tile."""
    return group.tile(sample // geometry.samples) + sample % geometry.samples * 4


def _squares(geometry: Geometry, width: Value) -> Iterator[Value]:
    """Loop over the first columns of squares. The last square overlaps the one before it."""
    with loop(0, width, geometry.lanes) as column:
        yield minimum(column, width - geometry.lanes)


class Reading(NamedTuple):
    slot: Any  # of a contiguous [batch, width] tensor
    width: Any
    target: Any  # the first of `width` rows


@routine
def read_samples(geometry: Geometry, /, group: Group, fields: Reading) -> None:
    """Fill rows from a tensor. Lanes past the batch's end repeat its last sample."""
    lanes, width, last = geometry.lanes, fields.width, group.samples - 1
    samples = Array(group.tensor(fields.slot) + group.first * width * 4, stride=width * 4)
    end = group.tiles * geometry.samples

    def singly() -> None:
        with loop(0, end) as sample:
            source = Array(samples.at(minimum(sample, last)), F32)
            target = Array(_place(geometry, group, sample) + fields.target, F32, geometry.row_bytes)
            with loop(0, width) as column:
                target[column] = source[column]

    with either(width < lanes) as (narrow, wide):
        with narrow:
            singly()
        with wide:
            if geometry.samples == 1:
                for column in _squares(geometry, width):
                    value = load(samples.address + column * 4, geometry.vector)
                    store(group.work + fields.target + column * 4, value)
                return
            with loop(0, end, lanes) as first:
                sources = [samples.at(minimum(first + lane, last)) for lane in range(lanes)]
                target = _place(geometry, group, first) + fields.target
                for column in _squares(geometry, width):
                    prefetch(samples.at(first + lanes) + column * (4 * lanes), 4 * lanes * lanes)
                    square = [load(source + column * 4, geometry.vector) for source in sources]
                    for lane, row in enumerate(_transposed(square)):
                        store(target + (column + lane) * geometry.row_bytes, row)


class Writing(NamedTuple):
    slot: Any  # of a [batch, width] tensor, or SPARE
    width: Any
    pitch: Any  # between samples, in bytes
    rows: Any  # a table


@routine
def write_samples(geometry: Geometry, /, group: Group, fields: Writing) -> None:
    """Write rows out, sample by sample."""
    lanes, width, last = geometry.lanes, fields.width, group.samples - 1
    spare = fields.slot == SPARE
    tensor = group.tensor(select(spare, 0, fields.slot)) + group.first * fields.pitch
    samples = Array(select(spare, group.spare, tensor), stride=fields.pitch)
    rows = row_table(fields.rows)

    def singly() -> None:
        with loop(0, group.samples) as sample:
            source, target = _place(geometry, group, sample), Array(samples.at(sample), F32)
            with loop(0, width) as column:
                target[column] = load(source + rows[column], F32)

    if geometry.samples == 1:
        return singly()
    with either(width < lanes) as (narrow, wide):
        with narrow:
            singly()
        with wide:
            with loop(0, group.samples, lanes) as first:
                targets = [samples.at(minimum(first + lane, last)) for lane in range(lanes)]
                source = _place(geometry, group, first)
                for column in _squares(geometry, width):
                    ahead = samples.at(first + lanes) + column * (4 * lanes)
                    prefetch(ahead, max(LINE, 4 * lanes * lanes), write=True)
                    square = [
                        load(source + rows[column + n], geometry.vector) for n in range(lanes)
                    ]
                    # Lanes past the end share the last sample's place, so that one is written last.
                    for target, sample in list(zip(targets, _transposed(square), strict=True))[
                        ::-1
                    ]:
                        store(target + column * 4, sample)
    return None


class SharedWriting(NamedTuple):
    slot: Any
    offset: Any  # within that tensor, in bytes
    width: Any
    rows: Any  # a table


@routine
def write_shared(geometry: Geometry, /, group: Group, fields: SharedWriting) -> None:
    """Write out rows that are the same for all samples, once in a call."""
    target = Array(group.tensor(fields.slot) + fields.offset, F32)
    with when(group.first == 0), loop(0, fields.width) as column:
        target[column] = load(group.work + row_table(fields.rows)[column], F32)


class Keeping(NamedTuple):
    """The memory in `slot` has room for some rows of every tile of the batch."""

    row: Any  # the first, in the tile
    size: Any  # of the rows, in bytes
    slot: Any
    offset: Any  # of the first tile's rows
    pitch: Any  # between tiles


@routine
def keep_rows(geometry: Geometry, restore: bool, /, group: Group, fields: Keeping) -> None:
    """Copy rows to where a later launch will find them, or `restore` them from there."""
    tiles = Array(group.tensor(fields.slot) + fields.offset, stride=fields.pitch)
    with loop(0, group.tiles) as tile:
        own, kept = group.tile(tile) + fields.row, tiles.at(group.first // geometry.samples + tile)
        source, target = (kept, own) if restore else (own, kept)
        with loop(0, fields.size, geometry.row_bytes) as at:
            prefetch(kept + at + 2048, geometry.row_bytes, write=not restore)
            store(target + at, load(source + at, geometry.row))


class IndexCheck(NamedTuple):
    rows: Any  # a table
    count: Any
    limit: Any


@routine
def check_indices(geometry: Geometry, /, group: Group, fields: IndexCheck) -> None:
    """Make the launch fail unless the rows hold numbers from 0 to below the limit."""
    with loop(0, group.tiles) as tile, loop(0, fields.count) as number:
        index = load(group.tile(tile) + row_table(fields.rows)[number], geometry.row)
        is_outside = ~((index >= 0) & (index < fields.limit.to(F32)))
        with when(across_lanes("fmax", is_outside.to(F32)) > 0, likely=False):
            Array(group.failed)[0] = 1
