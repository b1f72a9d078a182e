"""The update kernels: a rule applied to the rows that have a gradient, or to every row."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from rowmill.kernels.jit import floats
from rowmill.kernels.jit.code import (
    F32,
    F64,
    I32,
    I64,
    LINE,
    Array,
    Operand,
    Value,
    Variable,
    as_value,
    loop,
    maximum,
    minimum,
    prefetch,
    record,
    when,
)
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.tables.backward import largest_magnitude
from rowmill.kernels.tables.program import Program, RowCode
from rowmill.kernels.tables.rows import RowFormat, Tile
from rowmill.kernels.tables.segments import SortedEntries, Sources, segments_by_table

_STATE_TYPES = {"vector": F32, "scalar": F32, "count": I64}
_INFINITY_BITS = 0x7F800000


class UpdateVariant(NamedTuple):
    rows: RowFormat
    program: Program
    rounds_randomly: bool  # rounds stochastically
    decays: bool  # rows have decay pending


class _UpdatedTable:
    """This is a weight and its state.

    `places` holds int64s: an address and a row stride for the weight and for each state.
    `constants` holds the program's, as float64s. `before` and `after` are the bits of the product
    of decay before and after this step.
    """

    def __init__(
        self,
        variant: UpdateVariant,
        width: Value,
        places: Value,
        constants: Value,
        seed: Value,
        stamps: Operand = 0,
        before: Operand = 0,
        after: Operand = 0,
    ) -> None:
        self._variant, self._width, self._seed = variant, width, seed
        weight, stride, *states = record(places, 0, 2 + 2 * len(variant.program.kinds))
        self._weight, self._stamps = Array(weight, stride=stride), Array(as_value(stamps), F64)
        self._states = [
            Array(address, _STATE_TYPES[kind], stride)
            for kind, address, stride in zip(
                variant.program.kinds, states[::2], states[1::2], strict=True
            )
        ]
        self._before, self._after = as_value(before).view(F64), as_value(after).view(F64)
        count = sum(step[0] == "constant" for step in variant.program.steps)
        self._constants = [Array(constants, F64)[index] for index in range(count)]
        columns = variant.rows.unrolled or 128  # the processor's own prefetcher follows wide rows
        self._wanted = [(self._weight, columns * variant.rows.bits // 8)]
        if variant.decays:
            self._wanted.append((self._stamps, 8))
        self._wanted += [
            (state, 4 * columns if kind == "vector" else 4)
            for kind, state in zip(variant.program.kinds, self._states, strict=True)
        ]
        self.lines = sum(-(-size // LINE) for _, size in self._wanted)

    def prefetch(self, row: Value) -> None:
        for memory, size in self._wanted:
            prefetch(memory.at(row), size, write=True)

    def update(self, row: Value, gradient: Callable[[Tile], Value]) -> None:
        rows, program, rounds_randomly, decays = self._variant
        pending = (self._before / self._stamps[row]).to(F32) if decays else 1

        def read(name: str, number: int, tile: Tile) -> Value:
            if name == "weight":
                return rows.load(self._weight.at(row), tile) * pending
            if name == "gradient":
                return gradient(tile)
            if name == "constant":
                return self._constants[number]
            state = self._states[number]
            return tile.load(state.at(row)) if name == "vector" else state[row]

        code = RowCode(program, rows, self._width, read)
        new_weight, *new_states = program.results
        states = list(zip(program.kinds, self._states, new_states, strict=True))
        noise = floats.row_noise(self._seed, row).to(I32) if rounds_randomly else None
        for tile in code.tiles():
            weight = code.on_tile(new_weight, tile)
            vectors = [(s, code.on_tile(new, tile)) for kind, s, new in states if kind == "vector"]
            rows.store(self._weight.at(row), tile, weight, noise)
            for state, value in vectors:
                tile.store(state.at(row), value)
        for kind, state, new in states:
            if kind != "vector":
                state[row] = code.scalar(new)
        if decays:
            self._stamps[row] = self._after


@kernel
def update_rows(
    variant: UpdateVariant,
    sources: Sources,
    /,
    task: Task,
    given: SortedEntries,
    places: Value,
    constants: Value,
    seed: Value,
    stamps: Value,
    before: Value,
    after: Value,
) -> None:
    """Update each row among the sorted entries, once, with the sum of its gradients.

    `places` lists the address of each table's own places, or 0 for a table that is to be skipped.
    """
    task = task.backwards()  # the rows that were looked up last may still be in the cache
    for number, segments in segments_by_table(variant.rows, sources, task, given):
        with when((own := Array(places)[number]) != 0):
            table = _UpdatedTable(variant, given.width, own, constants, seed, stamps, before, after)
            with segments.each(table.prefetch, table.lines) as (row, gradient):
                table.update(row, gradient)


class DenseRecord(NamedTuple):
    """This is a parameter with a contiguous gradient of its own type, as int64s in memory."""

    gradient: Any  # the position of its address in the list that a launch is given
    row_count: Any
    width: Any
    places: Any


@contextmanager
def _dense_shares(
    task: Task, records: Value, record_count: Value, total: Value
) -> Iterator[tuple[DenseRecord, Value, Value]]:
    """Loop over the parameters, giving the rows of each that start in the task's share of all
    `total` numbers.
    """
    (low, high), passed = task.share(total), Variable(0)
    with loop(0, record_count) as index:
        dense = DenseRecord(*record(records, index, len(DenseRecord._fields)))
        size = dense.row_count * dense.width
        begin, end = maximum(low - passed.value, 0), minimum(high - passed.value, size)
        with when(begin < end):
            first_row, end_row = (
                (bound + dense.width - 1) // dense.width for bound in (begin, end)
            )
            yield dense, first_row, end_row
        passed.value += size


@kernel
def update_dense(
    variant: UpdateVariant,
    /,
    task: Task,
    records: Value,
    record_count: Value,
    total: Value,
    gradients: Value,
    constants: Value,
    seed: Value,
) -> None:
    """Update every row of some parameters. `gradients` is a list of addresses."""
    rows = variant.rows
    with _dense_shares(task, records, record_count, total) as (dense, first, end):
        table = _UpdatedTable(variant, dense.width, dense.places, constants, seed)
        stride = rows.width(dense.width) * (rows.bits // 8)
        gradient = Array(Array(gradients)[dense.gradient], stride=stride)
        with loop(first, end) as row:
            table.update(row, lambda tile: rows.load(gradient.at(row), tile))


@kernel
def check_finite(
    task: Task, records: Value, record_count: Value, total: Value, gradients: Value
) -> None:
    """Return 1 if any of the parameters' float32 gradients holds an infinity or NaN."""
    with _dense_shares(task, records, record_count, total) as (dense, first, end):
        values = Array(gradients)[dense.gradient]
        largest = largest_magnitude("float32", values, first * dense.width, end * dense.width)
        task.fail_if(largest >= _INFINITY_BITS)
