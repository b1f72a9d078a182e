"""The update kernels: a rule applied to the rows that have a gradient, or to every row."""

from collections.abc import Callable
from typing import NamedTuple

from rowmill.kernels.jit import floats
from rowmill.kernels.jit.code import F32, F64, I32, I64, LINE, Array, Value, loop, prefetch, record
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.tables.program import Program, RowCode
from rowmill.kernels.tables.rows import RowFormat, Tile
from rowmill.kernels.tables.segments import Segments, Sources

_STATE_TYPES = {"vector": F32, "scalar": F32, "count": I64}


class UpdateVariant(NamedTuple):
    rows: RowFormat
    program: Program
    dithers: bool  # rounds stochastically
    decays: bool  # rows have decay pending


class _UpdatedTable:
    """A weight and its state.

    `places` holds int64s: an address and a row stride for the weight and for each state.
    `constants` holds the program's, as float64s. `before` and `after` are the bits of the product
    of decay before and after this step.
    """

    def __init__(self, variant: UpdateVariant, arguments: dict[str, Value]) -> None:
        self._variant, self._width, self._seed = variant, arguments["width"], arguments["seed"]
        weight, stride, *places = record(arguments["places"], 0, 2 + 2 * len(variant.program.kinds))
        self._weight, self._stamps = Array(weight, stride=stride), Array(arguments["stamps"], F64)
        self._states = [
            Array(address, _STATE_TYPES[kind], stride)
            for kind, address, stride in zip(
                variant.program.kinds, places[::2], places[1::2], strict=True
            )
        ]
        self._before, self._after = arguments["before"].view(F64), arguments["after"].view(F64)
        constants = sum(step[0] == "constant" for step in variant.program.steps)
        self._constants = [Array(arguments["constants"], F64)[index] for index in range(constants)]
        columns = variant.rows.unrolled or 128  # the processor's own prefetcher follows wide rows
        self._wanted = [(self._weight, columns * variant.rows.bits // 8)]
        self._wanted += [(self._stamps, 8)] * variant.decays
        self._wanted += [
            (state, 4 * columns if kind == "vector" else 4)
            for kind, state in zip(variant.program.kinds, self._states, strict=True)
        ]
        self.lines = sum(-(-size // LINE) for _, size in self._wanted)

    def prefetch(self, row: Value) -> None:
        for memory, size in self._wanted:
            prefetch(memory.at(row), size, write=True)

    def update(self, row: Value, gradient: Callable[[Tile], Value]) -> None:
        rows, program, dithers, decays = self._variant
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
        noise = floats.row_noise(self._seed, row).to(I32) if dithers else None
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
    entries: Value,
    count: Value,
    gradients: Value,
    scale: Value,
    width: Value,
    spill: Value,
    places: Value,
    constants: Value,
    seed: Value,
    stamps: Value,
    before: Value,
    after: Value,
) -> None:
    """Update each row among the sorted entries, once, with the sum of its gradients."""
    table = _UpdatedTable(variant, dict(locals()))
    task = task.backwards()  # the rows that were looked up last may still be in the cache
    segments = Segments(variant.rows, sources, task, entries, count, gradients, scale, width, spill)
    with segments.each(table.prefetch, table.lines) as (row, gradient):
        table.update(row, gradient)


@kernel
def update_all(
    variant: UpdateVariant,
    /,
    task: Task,
    gradients: Value,
    row_count: Value,
    width: Value,
    places: Value,
    constants: Value,
    seed: Value,
    stamps: Value,
    before: Value,
    after: Value,
) -> None:
    """Update every row from a contiguous gradient of the weight's own type."""
    table, rows = _UpdatedTable(variant, dict(locals())), variant.rows
    with loop(*task.share(row_count)) as row:
        address = gradients + row * rows.width(width) * (rows.bits // 8)
        table.update(row, lambda tile: rows.load(address, tile))
