"""The routines that evaluate a formula on rows, and store or add up its values.

An instruction has a table with a line for each *term*, which says where each operand is. In a tile
of one sample, the vectors lie along the terms instead, and a line stands for a vector of them.
"""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from rowmill.kernels.dense.tiles import Geometry, Group, routine
from rowmill.kernels.jit import floats
from rowmill.kernels.jit.code import (
    F32,
    I32,
    Array,
    Value,
    Variable,
    across_lanes,
    as_value,
    constants,
    either,
    from_lanes,
    load,
    loop,
    maximum,
    select,
    store,
)

# In a tile of one sample, an entry's two lowest bits say how the lanes find their numbers.
ADJACENT = 0  # they follow one another from the entry's place
REPEATED = 1  # all have the number at the entry's place
SCATTERED = 2  # the entry is the distance, from the table's start, of a list of their places


class Origin(enum.Enum):
    """Where an operand comes from, with what its setting and its column of the table hold."""

    ROW = enum.auto()  # no setting; a row
    SHARED = enum.auto()  # a slot; a distance in bytes within that tensor
    NUMBER = enum.auto()  # the bits of a float; no column
    BATCH_SIZE = enum.auto()  # no setting; no column
    NOISE = enum.auto()  # no setting; a number that, with the sample, picks a value in [0, 1)


class TermUse(enum.Enum):
    """What becomes of the terms. A *run* of terms gives one result."""

    STORE = enum.auto()  # a row for each term
    SUM = enum.auto()  # a row for each run
    MAXIMUM = enum.auto()  # likewise
    BATCH_SUM = enum.auto()  # a run is summed over the samples too, and added to the task's sums

    @property
    def identity(self) -> float:
        return -math.inf if self is TermUse.MAXIMUM else 0

    def combine(self, total: Value, term: Value) -> Value:
        return maximum(total, term) if self is TermUse.MAXIMUM else total + term


class Formula(NamedTuple):
    """Each step applies a function to earlier values, of which the operands are the first."""

    operands: tuple[Origin, ...]
    steps: tuple[tuple[Callable[..., Value], tuple[int, ...]], ...]


class _Evaluator:
    def __init__(
        self, geometry: Geometry, formula: Formula, group: Group, table: Value, settings: Value
    ) -> None:
        self._geometry, self._formula, self._group = geometry, formula, group
        self._kind = geometry.vector if geometry.samples == 1 else geometry.row
        self._settings = []
        columns = 0
        for number, origin in enumerate(formula.operands):
            setting = Array(settings)[number]
            if origin is Origin.NUMBER:
                self._settings.append(setting.to(I32).view(F32))
            elif origin is Origin.BATCH_SIZE:
                self._settings.append(group.batch.to(F32))
            else:
                self._settings.append(group.tensor(setting) if origin is Origin.SHARED else setting)
                columns += 1
        self._table = Array(table, stride=4 * columns)

    def _load_lanes(self, start: Value, entry: Value) -> Value:
        lanes = Variable(0, self._kind)
        with either(entry & 3 == ADJACENT) as (adjacent, apart):
            with adjacent:
                lanes.value = load(start + entry, self._kind)
            with apart, either(entry & 3 == REPEATED) as (repeated, scattered):
                with repeated:
                    lanes.value = load(start + (entry - REPEATED), F32)
                with scattered:
                    places = Array(self._table.address + (entry - SCATTERED), I32)
                    numbers = [load(start + places[n], F32) for n in range(self._geometry.lanes)]
                    lanes.value = from_lanes(numbers)
        return lanes.value

    def on(self, tile: Value) -> Callable[[Value], Value]:
        """A function from the number of a line of the table to its values in this tile."""
        geometry, group, start = self._geometry, self._group, self._group.tile(tile)
        samples = constants(I32, range(geometry.samples))
        samples += (group.first + tile * geometry.samples).to(I32)
        keys = floats.row_noise(group.seed.to(I32), samples)

        def operand(origin: Origin, setting: Value, entry: Value) -> Value:
            if origin is Origin.NOISE:
                bits = floats.row_noise(keys, (entry + (group.seed >> 32)).to(I32))
                return (bits >> 8).to(F32) * 2.0**-24
            if geometry.samples == 1:
                return self._load_lanes(start if origin is Origin.ROW else setting, entry)
            if origin is Origin.ROW:
                return load(start + entry, self._kind)
            return load(setting + entry, F32)

        def evaluate(term: Value) -> Value:
            line, column, values = Array(self._table.at(term), I32), 0, []
            for origin, setting in zip(self._formula.operands, self._settings, strict=True):
                if origin in (Origin.NUMBER, Origin.BATCH_SIZE):
                    values.append(setting)
                else:
                    values.append(operand(origin, setting, line[column]))
                    column += 1
            for function, arguments in self._formula.steps:
                values.append(function(*(values[argument] for argument in arguments)))
            return as_value(values[-1], self._kind)

        return evaluate


class RowTerms(NamedTuple):
    table: Any
    settings: Any  # an int64 for each operand
    count: Any  # of results
    ends: Any  # an int32 for each run: the line after its last
    places: Any  # for BATCH_SUM, an int32 for each run: its distance from the target
    target: Any  # the first row, or the start among the sums


@routine
def evaluate(
    geometry: Geometry, formula: Formula, use: TermUse, /, group: Group, fields: RowTerms
) -> None:
    evaluator = _Evaluator(geometry, formula, group, fields.table, fields.settings)
    ends, begin = Array(fields.ends, I32), Variable(0)

    def reduced(value_of: Callable[[Value], Value], end: Value) -> Value:
        total = Variable(use.identity, geometry.row)
        with loop(begin.value, end) as term:
            total.value = use.combine(total.value, value_of(term))
        return total.value

    if use is TermUse.BATCH_SUM:
        with loop(0, fields.count) as run:
            total, end = Variable(0, geometry.row), ends[run]
            with loop(0, group.tiles) as tile:
                present = (group.samples - tile * geometry.samples).to(I32)
                is_sample = constants(I32, range(geometry.samples)) < present
                total.value += select(is_sample, reduced(evaluator.on(tile), end), 0)
            target = group.sums + fields.target + Array(fields.places, I32)[run]
            store(target, load(target, F32) + across_lanes("fadd", total.value))
            begin.value = end
        return

    with loop(0, group.tiles) as tile:
        value_of, begin.value = evaluator.on(tile), 0
        rows = Array(group.tile(tile) + fields.target, stride=geometry.row_bytes)
        with loop(0, fields.count) as row:
            if use is TermUse.STORE:
                store(rows.at(row), value_of(row))
            else:
                end = ends[row]
                store(rows.at(row), reduced(value_of, end))
                begin.value = end


class VectorTerms(NamedTuple):
    """Runs of `lines` lines give a vector of results each, or one result if `length` is not 0."""

    table: Any
    settings: Any
    count: Any  # of runs
    lines: Any
    length: Any  # the number of terms in a run whose lanes are reduced to one
    target: Any


@routine
def evaluate_one(
    geometry: Geometry, formula: Formula, use: TermUse, /, group: Group, fields: VectorTerms
) -> None:
    """`evaluate` for a tile of one sample. The last vector may pass the end of the results."""
    value_of = _Evaluator(geometry, formula, group, fields.table, fields.settings).on(as_value(0))
    results, lanes = Array(group.work + fields.target, F32), geometry.lanes
    with loop(0, fields.count) as run:
        if use is TermUse.STORE:
            store(results.at(run * lanes), value_of(run))
            return
        total = Variable(use.identity, geometry.vector)
        length = select(fields.length == 0, fields.lines * lanes, fields.length)
        with loop(0, fields.lines) as line:
            is_term = constants(I32, range(lanes)) < (length - line * lanes).to(I32)
            term = select(is_term, value_of(run * fields.lines + line), use.identity)
            total.value = use.combine(total.value, term)
        with either(fields.length == 0) as (several, one):
            with several:
                store(results.at(run * lanes), total.value)
            with one:
                how = "fadd" if use is TermUse.SUM else "fmax"
                results[run] = across_lanes(how, total.value)
