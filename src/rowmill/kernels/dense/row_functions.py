"""The functions of one field's row that a sum over fields may add up, with their gradients.

Each takes the distinct rows of one field to a *line* for each, which is one vector with a strip of
the function's results. Backward, a line holds the summed gradient of the samples with that row.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from rowmill.kernels.dense.tiles import Geometry
from rowmill.kernels.jit.code import (
    F32,
    I32,
    Array,
    Operand,
    Value,
    Variable,
    as_value,
    clear,
    in_groups,
    load,
    local_array,
    loop,
    store,
    vector,
    when,
)


def strip_lanes(geometry: Geometry) -> int:
    """The most results in a strip: a cache line, unless the registers are too small."""
    return min(16, geometry.samples)


class StripWeights(NamedTuple):
    """The numbers of a parameter that a strip reads for one field. Distances are in bytes."""

    address: Any
    gradient: Any  # or 0
    result_stride: Any
    column_stride: Any  # in a product, from one column of the row to the next


class FieldLines(NamedTuple):
    """What a function works on. Its `rows` begin at the first column that the strip reads."""

    height: Value  # the number of rows
    rows: Value
    lines: Value
    results: Value  # in the strip
    weights: Sequence[StripWeights]


def _add_to(address: Value, term: Value) -> None:
    store(address, load(address, term.type) + term)


class RowProduct(NamedTuple):
    """Adjacent columns of a row times a matrix, of which the strip takes some outputs."""

    geometry: Geometry
    pitch: int  # between rows, in bytes
    depth: int  # the number of columns

    @property
    def lanes(self) -> int:
        return strip_lanes(self.geometry)

    @property
    def stored(self) -> int:
        """The results that a strip has in the pooled tensor. The last is filled up with zeros."""
        return self.lanes

    @property
    def parameters(self) -> int:
        return 1

    def _matrix(self, field: FieldLines) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over the results and the columns, and give each weight's distance too."""
        (own,) = field.weights
        with loop(0, field.results) as result, loop(0, self.depth) as column:
            yield result, column, result * own.result_stride + column * own.column_stride

    def _multiply(
        self, count: Value, source: Array, matrix: Array, depth: int, target: Array, adds: bool
    ) -> None:
        """Multiply each row of the source by a matrix whose rows are one vector each."""
        has_registers = self.geometry.lanes == 16
        held = []
        if has_registers and depth <= 16:
            held = [load(matrix.at(step), matrix.kind) for step in range(depth)]
        for group in in_groups(0, count, 8 if has_registers else 6):
            starts = [source.at(row) for row in group]
            sums = [Variable(0, matrix.kind) for _ in group]

            def add(step: Operand, factors: Value, sums: Any = sums, starts: Any = starts) -> None:
                for total, start in zip(sums, starts, strict=True):
                    total.value += factors * Array(start, F32)[step]

            for step, factors in enumerate(held):
                add(step, factors)
            if not held:
                with loop(0, depth) as at:
                    add(at, load(matrix.at(at), matrix.kind))
            for row, total in zip(group, sums, strict=True):
                (_add_to if adds else store)(target.at(row), total.value)

    def forward(self, field: FieldLines) -> None:
        lanes, packed = self.lanes, local_array(F32, self.depth * self.lanes)
        clear(packed.address, 4 * self.depth * lanes)
        for result, column, at in self._matrix(field):
            packed[column * lanes + result] = load(field.weights[0].address + at, F32)
        rows, lines = Array(field.rows, stride=self.pitch), Array(field.lines, stride=4 * lanes)
        matrix = Array(packed.address, vector(F32, lanes), 4 * lanes)
        self._multiply(field.height, rows, matrix, self.depth, lines, adds=False)

    def backward(self, field: FieldLines, gradients: Value, wanted: Value) -> None:
        """Add to the rows' `gradients` if they are `wanted`, and to those of the weights."""
        lanes, depth, (weights,) = self.lanes, self.depth, field.weights
        packed, lines = local_array(F32, depth * lanes), Array(field.lines, stride=4 * lanes)
        with when(wanted):
            clear(packed.address, 4 * depth * lanes)
            for result, column, at in self._matrix(field):
                packed[result * depth + column] = load(weights.address + at, F32)
            for start in range(0, depth, lanes):
                matrix = Array(packed.at(start), vector(F32, min(lanes, depth - start)), 4 * depth)
                target = Array(gradients + 4 * start, stride=self.pitch)
                self._multiply(field.height, lines, matrix, lanes, target, adds=True)
        with when(weights.gradient != 0):
            most = 16 if self.geometry.lanes == 16 else 6
            parts = -(-depth // most)
            for part in range(parts):
                columns = range(depth * part // parts, depth * (part + 1) // parts)
                sums = {column: Variable(0, vector(F32, lanes)) for column in columns}
                with loop(0, field.height) as row:
                    line = load(lines.at(row), vector(F32, lanes))
                    for own, total in sums.items():
                        total.value += line * Array(field.rows + row * self.pitch, F32)[own]
                for own, total in sums.items():
                    store(packed.at(own * lanes), total.value)
            for result, column, at in self._matrix(field):
                _add_to(weights.gradient + at, packed[column * lanes + result])


class LaneFormula(NamedTuple):
    """Steps that each give a value, and which of the values are the results.

    The values begin with the operands. A step is a function and the numbers of earlier values, or
    None and the bits of a float.
    """

    steps: tuple[tuple[Callable[..., Value] | None, tuple[int, ...]], ...]
    results: tuple[int | None, ...]

    def evaluate(self, *operands: Value) -> list[Value | None]:
        values = list(operands)
        for function, arguments in self.steps:
            if function is None:
                values.append(as_value(arguments[0], vector(I32, values[0].lanes)).view(F32))
            else:
                values.append(function(*(values[number] for number in arguments)))
        return [None if number is None else values[number] for number in self.results]


class RowFormula(NamedTuple):
    """A formula in one number of a row and one of each parameter, for some adjacent columns.

    Attributes:
        value: takes the row's number and then the parameters'.
        slopes: takes the value's gradient besides, and gives that of each other operand, or None.
    """

    pitch: int  # between rows, in bytes
    stored: int  # the number of columns
    value: LaneFormula
    slopes: LaneFormula

    @property
    def lanes(self) -> int:
        return 1 << (self.stored - 1).bit_length()

    @property
    def parameters(self) -> int:
        return len(self.slopes.results) - 1

    def _load(self, address: Value) -> Value:
        return resized(load(address, vector(F32, self.stored)), self.lanes)

    def _factors(self, field: FieldLines) -> list[Value]:
        packed, factors = local_array(F32, self.stored), []
        for own in field.weights:
            with loop(0, self.stored) as result:
                packed[result] = load(own.address + result * own.result_stride, F32)
            factors.append(self._load(packed.address))
        return factors

    def forward(self, field: FieldLines) -> None:
        factors = self._factors(field)
        with loop(0, field.height) as row:
            (value,) = self.value.evaluate(self._load(field.rows + row * self.pitch), *factors)
            assert value is not None
            store(field.lines + row * (4 * self.lanes), value)

    def backward(self, field: FieldLines, gradients: Value, wanted: Value) -> None:
        """Add to the rows' `gradients` if they are `wanted`, and to those of the weights."""
        factors, kind = self._factors(field), vector(F32, self.lanes)
        sums, packed = [Variable(0, kind) for _ in factors], local_array(F32, self.lanes)
        with loop(0, field.height) as row:
            numbers = self._load(field.rows + row * self.pitch)
            line = load(field.lines + row * (4 * self.lanes), kind)
            slope, *others = self.slopes.evaluate(numbers, *factors, line)
            if slope is not None:
                with when(wanted):
                    _add_to(gradients + row * self.pitch, resized(slope, self.stored))
            for total, other in zip(sums, others, strict=True):
                if other is not None:
                    total.value += other
        for own, total in zip(field.weights, sums, strict=True):
            store(packed.address, total.value)
            with when(own.gradient != 0), loop(0, self.stored) as result:
                _add_to(own.gradient + result * own.result_stride, packed[result])


RowFunction = RowProduct | RowFormula


def resized(value: Value, lanes: int) -> Value:
    """The first lanes of a vector, or the vector with its last lane repeated."""
    if lanes == value.lanes:
        return value
    return value.shuffle([min(lane, value.lanes - 1) for lane in range(lanes)])
