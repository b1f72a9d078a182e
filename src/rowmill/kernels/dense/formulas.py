"""The routine that evaluates a formula on rows, and stores or adds up its values.

An instruction has a table with a line for each *term*, which says where each operand is.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from rowmill.kernels.dense.tiles import Geometry, Group, in_stretches, routine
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
    load,
    loop,
    maximum,
    minimum,
    store,
    when,
)


class Origin(enum.Enum):
    """Where an operand comes from, with what its setting and its column of the table hold."""

    ROW = enum.auto()  # no setting; a row
    SHARED = enum.auto()  # a slot; a distance in bytes within that tensor
    NUMBER = enum.auto()  # the bits of a float; no column
    NOISE = enum.auto()  # no setting; a number that, with the sample, picks a value in [0, 1)


class Gathering(enum.Enum):
    EACH = enum.auto()  # a row for each term
    SUM = enum.auto()  # a row for each run of terms; `places` has where each run ends
    MAXIMUM = enum.auto()  # likewise
    BATCH_SUM = (
        enum.auto()
    )  # each term is summed over the samples, and added to its place in `sums`


class Formula(NamedTuple):
    """Each step applies a function to earlier values, of which the operands are the first."""

    operands: tuple[Origin, ...]
    steps: tuple[tuple[Callable[..., Value], tuple[int, ...]], ...]


class Terms(NamedTuple):
    count: Any  # of rows to write, or of terms for BATCH_SUM
    table: Any
    stretches: Any  # of the table; see `in_stretches`
    settings: Any  # an int64 for each operand
    places: Any  # int32
    target: Any  # the first row, or the start among the sums


class _Evaluator:
    def __init__(self, geometry: Geometry, formula: Formula, group: Group, fields: Terms) -> None:
        self._geometry, self._formula, self._group = geometry, formula, group
        columns = sum(origin is not Origin.NUMBER for origin in formula.operands)
        self._table = Array(fields.table, stride=4 * columns)
        self._settings = []
        for number, origin in enumerate(formula.operands):
            setting = Array(fields.settings)[number]
            self._settings.append(group.tensor(setting) if origin is Origin.SHARED else setting)

    def on(self, tile: Value) -> Callable[..., Value]:
        """A function from a term's number to its values in this tile.

        In a tile of one sample, it can be given a vector's type, for as many adjacent terms.
        """
        geometry, group, start = self._geometry, self._group, self._group.tile(tile)
        samples = constants(I32, range(geometry.samples))
        samples += (group.first + tile * geometry.samples).to(I32)
        keys = floats.row_noise(group.seed.to(I32), samples)

        def evaluate(term: Value, kind: Any = geometry.row) -> Value:
            line, column, values = Array(self._table.at(term), I32), 0, []
            for origin, setting in zip(self._formula.operands, self._settings, strict=True):
                if origin is Origin.NUMBER:
                    values.append(setting.to(I32).view(F32))
                    continue
                entry, column = line[column], column + 1
                if origin is Origin.ROW:
                    values.append(load(start + entry, kind))
                elif origin is Origin.SHARED:
                    values.append(load(setting + entry, F32 if kind == geometry.row else kind))
                else:
                    bits = floats.row_noise(keys, (entry + (group.seed >> 32)).to(I32))
                    values.append((bits >> 8).to(F32) * 2.0**-24)
            for function, arguments in self._formula.steps:
                values.append(function(*(values[argument] for argument in arguments)))
            return as_value(values[-1], kind)

        return evaluate


def _evaluate_one(
    geometry: Geometry, gathering: Gathering, value_of: Any, group: Group, fields: Terms
) -> None:
    """For a tile of one sample, with the vectors along the terms."""
    rows = Array(group.work + fields.target, F32)
    if gathering is Gathering.EACH:
        for row, kind in in_stretches(geometry, fields.stretches, fields.count):
            store(rows.at(row), value_of(row, kind))
        return
    begin = Variable(0)
    with loop(0, fields.count) as row:
        first, end = begin.value, Array(fields.places, I32)[row]
        total, whole = Variable(0, geometry.row), Variable(first)
        with when(end - first >= geometry.lanes):
            length = minimum(Array(fields.stretches, I32)[first], end - first)
            wide, whole.value = Variable(0, geometry.vector), first + (length & -geometry.lanes)
            with loop(first, whole.value, geometry.lanes) as term:
                wide.value += value_of(term, geometry.vector)
            total.value = across_lanes("fadd", wide.value)
        with loop(whole.value, end) as term:
            total.value += value_of(term)
        store(rows.at(row), total.value)
        begin.value = end


@routine
def evaluate(
    geometry: Geometry, formula: Formula, gathering: Gathering, /, group: Group, fields: Terms
) -> None:
    evaluator, places = _Evaluator(geometry, formula, group, fields), Array(fields.places, I32)
    if gathering is Gathering.BATCH_SUM:
        with loop(0, fields.count) as term:
            total = Variable(0, geometry.row)
            with loop(0, group.tiles) as tile:
                total.value += evaluator.on(tile)(term)
            target = group.sums + fields.target + places[term]
            store(target, load(target, F32) + across_lanes("fadd", total.value))
        return

    is_plain = Origin.NOISE not in formula.operands and gathering is not Gathering.MAXIMUM
    if geometry.samples == 1 and is_plain:
        _evaluate_one(geometry, gathering, evaluator.on(as_value(0)), group, fields)
        return

    with loop(0, group.tiles) as tile:
        value_of, begin = evaluator.on(tile), Variable(0)
        rows = Array(group.tile(tile) + fields.target, stride=geometry.row_bytes)
        with loop(0, fields.count) as row:
            if gathering is Gathering.EACH:
                store(rows.at(row), value_of(row))
            else:
                adds, end = gathering is Gathering.SUM, places[row]
                total = Variable(0 if adds else -float("inf"), geometry.row)
                with loop(begin.value, end) as term:
                    value = value_of(term)
                    total.value = total.value + value if adds else maximum(total.value, value)
                store(rows.at(row), total.value)
                begin.value = end
