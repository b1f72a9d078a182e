"""Routines for matrix products: with weights, for the weights' gradient, and within a sample.

With `halves`, each 32-bit number of both factors is a pair of bfloat16 that are neighbours along
the sum, and the processor multiplies and adds both pairs at once.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rowmill.kernels.dense import halves as pairs
from rowmill.kernels.dense.tiles import Geometry, Group, routine, row_table
from rowmill.kernels.jit.code import (
    F32,
    I32,
    Array,
    Value,
    Variable,
    as_value,
    constants,
    load,
    loop,
    minimum,
    prefetch,
    select,
    store,
    when,
)

DOWN = 6  # rows of a block of registers
PADDING = 7  # rows after a product's results, which its last block may overwrite
OWN_TILE = -1  # as a slot: the weights are a single sample's own values


def depth_at_once(depth_stride: int) -> int:
    """Weights that lie far apart fall in few cache sets and on many pages, so fewer are taken."""
    return 512 if depth_stride < 2048 else 48


class RegisterBlock:
    """Sums of outer products of DOWN numbers and a few vectors, held in registers."""

    def __init__(self, kind: Any, across: int, halves: bool = False) -> None:
        self._kind, self._halves = kind, halves
        self.sums = [[Variable(0, self._kind) for _ in range(across)] for _ in range(DOWN)]

    def add(self, numbers: Sequence[Value], vectors: Sequence[Value]) -> None:
        """Both are given by their addresses."""
        loaded = [load(address, self._kind) for address in vectors]
        for sums, address in zip(self.sums, numbers, strict=True):
            number = as_value(load(address, F32), self._kind)
            for total, other in zip(sums, loaded, strict=True):
                if self._halves:
                    total.value = pairs.dot(total.value, number, other)
                else:
                    total.value += number * other


def _runs(count: Value, sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
    """Cover `range(count)` with runs of these sizes. The caller's body is emitted for each size."""
    done = as_value(0)
    for size in sizes:
        end = count - count % size
        with loop(done, end, size) as start:
            yield start, size
        done = end


class Product(NamedTuple):
    """At each position p, target[p, n] = the sum over k of weight[n, k] * rows[p, k].

    A row is two vectors long. In a tile of one sample, it holds as many of that sample's values.
    """

    slot: Any  # of the weight, or OWN_TILE
    starts: Any  # a table with the distance of each position's weight within that memory
    positions: Any
    outputs: Any
    depth: Any
    depth_at_once: Any  # so many k go through all outputs, while their rows stay in the cache
    output_stride: Any  # of the weight, in bytes
    steps: Any  # a table with a line for each p and k: its row, and k's distance in the weight
    target: Any

    def step(self, number: Value) -> tuple[Value, Value]:
        """Given a product to compute, LLVM would advance each row of the weight on its own."""
        line = Array(self.steps + number * 8, I32)
        return line[0], line[1]


@routine
def multiply(geometry: Geometry, halves: bool, /, group: Group, fields: Product) -> None:
    size, is_own = 4 * geometry.lanes, fields.slot == OWN_TILE
    memory = select(is_own, group.work, group.tensor(select(is_own, 0, fields.slot)))
    with (
        loop(0, fields.positions) as position,
        loop(0, fields.depth, fields.depth_at_once) as done,
        loop(0, fields.outputs, DOWN) as first,
    ):
        weight = memory + row_table(fields.starts)[position]
        outputs = [minimum(first + down, fields.outputs - 1) for down in range(DOWN)]
        weights = [weight + output * fields.output_stride for output in outputs]
        begin = position * fields.depth + done
        end = begin + minimum(fields.depth - done, fields.depth_at_once)
        corner = fields.target + (position * fields.outputs + first) * (2 * size)
        for tile, tiles in _runs(group.tiles, (2, 1) if geometry.across == 4 else (1,)):
            starts = [group.tile(tile + n) + half for n in range(tiles) for half in (0, size)]
            block = RegisterBlock(geometry.vector, len(starts), halves)
            targets = {
                total: start + corner + down * 2 * size
                for down, sums in enumerate(block.sums)
                for start, total in zip(starts, sums, strict=True)
            }
            with when(done != 0):
                for total, target in targets.items():
                    total.value = load(target, geometry.vector)
            with loop(begin, end) as step:
                row, along = fields.step(step)
                block.add([at + along for at in weights], [start + row for start in starts])
            for total, target in targets.items():
                store(target, total.value)


class Contraction(NamedTuple):
    """For each matrix g, target[g, m, n] = the sum over k of left[g, m, k] * right[g, n, k]."""

    matrices: Any
    downs: Any  # the number of m
    acrosses: Any  # the number of n
    depth: Any
    left: Any  # a table with the row of each [g, m, 0]
    left_stride: Any  # from one k to the next, in bytes
    right: Any
    right_stride: Any
    target: Any


@routine
def multiply_rows(geometry: Geometry, /, group: Group, fields: Contraction) -> None:
    """Multiply each sample's own matrices, in blocks of 4 by 3 results.

    A block that passes the edge of a matrix computes the last results again.
    """
    with (
        loop(0, group.tiles) as tile,
        loop(0, fields.matrices) as matrix,
        loop(0, fields.downs, 4) as down,
        loop(0, fields.acrosses, 3) as across,
        loop(0, geometry.row_bytes, 4 * geometry.lanes) as half,
    ):
        start = group.tile(tile) + half
        downs = [matrix * fields.downs + minimum(down + n, fields.downs - 1) for n in range(4)]
        acrosses = [minimum(across + n, fields.acrosses - 1) for n in range(3)]
        lefts = [start + row_table(fields.left)[m] for m in downs]
        rights = [start + row_table(fields.right)[matrix * fields.acrosses + n] for n in acrosses]
        block = [[Variable(0, geometry.vector) for _ in rights] for _ in lefts]
        with loop(0, fields.depth) as step:
            others = [load(at + step * fields.right_stride, geometry.vector) for at in rights]
            for sums, at in zip(block, lefts, strict=True):
                own = load(at + step * fields.left_stride, geometry.vector)
                for total, other in zip(sums, others, strict=True):
                    total.value += own * other
        targets = Array(start + fields.target, stride=geometry.row_bytes)
        for m, sums in zip(downs, block, strict=True):
            for n, total in zip(acrosses, sums, strict=True):
                store(targets.at(m * fields.acrosses + n), total.value)


def _lane_sums(vectors: list[Value]) -> Value:
    """A vector with the sum of each one's lanes, by adding neighbours until one lane is left."""
    count = len(vectors)
    while len(vectors) > 1 or vectors[0].lanes > count:
        pairs = [vectors[first : first + 2] for first in range(0, len(vectors), 2)]
        end = vectors[0].lanes * len(pairs[0])
        vectors = [
            one.shuffle(range(0, end, 2), *other) + one.shuffle(range(1, end, 2), *other)
            for one, *other in pairs
        ]
    return vectors[0]


class VectorProduct(NamedTuple):
    """target[n] = the sum over k of weight[n, k] * given[k], where both are adjacent numbers."""

    slot: Any  # of the weight
    offset: Any  # within that tensor, in bytes
    outputs: Any
    depth: Any
    output_stride: Any  # of the weight, in bytes
    depth_stride: Any
    given: Any
    target: Any


@routine
def multiply_one(geometry: Geometry, /, group: Group, fields: VectorProduct) -> None:
    """Multiply in a tile of one sample, with the vectors along the weight's rows."""
    weight, lanes = group.tensor(fields.slot) + fields.offset, geometry.lanes
    given, target = Array(group.work + fields.given, F32), Array(group.work + fields.target, F32)
    along_depth = (fields.depth_stride == 4) & (fields.depth >= lanes)
    along_outputs = ~along_depth & (fields.output_stride == 4) & (fields.outputs >= lanes)

    count = min(lanes, PADDING + 1)
    with when(along_depth), loop(0, fields.outputs, count) as first:
        outputs = [minimum(first + down, fields.outputs - 1) for down in range(count)]
        weights = [Array(weight + output * fields.output_stride, F32) for output in outputs]
        # The last vector overlaps the one before it, so only its new lanes count.
        last, whole = fields.depth - lanes, (fields.depth - 1) & -lanes
        new = constants(I32, range(lanes)) >= (whole - last).to(I32)
        tail = load(given.at(last), geometry.vector)
        sums = [Variable(select(new, load(w.at(last), tail.type) * tail, 0)) for w in weights]
        with loop(0, whole, lanes) as step:
            numbers = load(given.at(step), geometry.vector)
            for total, row in zip(sums, weights, strict=True):
                total.value += load(row.at(step), geometry.vector) * numbers
        store(target.at(first), _lane_sums([total.value for total in sums]))

    with when(along_outputs), loop(0, fields.outputs, 4 * lanes) as first:
        outputs = [minimum(first + n * lanes, fields.outputs - lanes) for n in range(4)]
        sums = [Variable(0, geometry.vector) for _ in outputs]
        with loop(0, fields.depth) as step:
            row = Array(weight + step * fields.depth_stride, F32)
            for total, output in zip(sums, outputs, strict=True):
                total.value += load(row.at(output), geometry.vector) * given[step]
        for output, total in zip(outputs, sums, strict=True):
            store(target.at(output), total.value)

    with when(~along_depth & ~along_outputs), loop(0, fields.outputs) as output:
        row = Array(weight + output * fields.output_stride, F32, fields.depth_stride)
        total = Variable(0, F32)
        with loop(0, fields.depth) as step:
            total.value += row[step] * given[step]
        target[output] = total.value


class Outer(NamedTuple):
    """sums[n, k] += the sum over positions p and samples s of rows[p, n] at s * spare[s, p, k]."""

    rows: Any  # a table, in which each position is padded to whole blocks
    positions: Any
    count: Any  # of n, with that padding
    vectors: Any  # in a row of the sums, and for each position in the spare memory
    pitch: Any  # between samples in the spare memory, in bytes
    start: Any  # among the sums
    overwrites: Any  # in a task's first group, since those sums are not cleared


@routine
def add_outer(geometry: Geometry, halves: bool, /, group: Group, fields: Outer) -> None:
    size, per_step = 4 * geometry.lanes, 2 if halves else 1
    stride = fields.vectors * size
    for column, across in _runs(fields.vectors, (4, 2, 1) if geometry.across == 4 else (2, 1)):
        with loop(0, fields.count, DOWN) as first:
            block = RegisterBlock(geometry.vector, across, halves)
            corner = group.sums + fields.start + first * stride + column * size
            for down in range(DOWN):
                prefetch(corner + down * stride, across * size, write=True)
            with loop(0, fields.positions) as position, loop(0, group.tiles) as tile:
                rows = row_table(fields.rows + (position * fields.count + first) * 4)
                numbers = [group.tile(tile) + rows[down] for down in range(DOWN)]
                before = tile * geometry.samples
                samples = minimum(group.samples - before, geometry.samples)
                spare = Array(
                    group.spare + before * fields.pitch + position * stride + column * size,
                    stride=fields.pitch * per_step,
                )
                with loop(0, (samples + (per_step - 1)) // per_step) as step:
                    vectors = [spare.at(step) + n * size for n in range(across)]
                    block.add([at + step * 4 for at in numbers], vectors)
            targets = {
                total: corner + down * stride + n * size
                for down, sums in enumerate(block.sums)
                for n, total in enumerate(sums)
            }
            with when(fields.overwrites & group.is_first == 0):
                for total, target in targets.items():
                    total.value += load(target, geometry.vector)
            for total, target in targets.items():
                store(target, total.value)
