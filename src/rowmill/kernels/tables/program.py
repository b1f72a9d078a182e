"""An optimizer's rule as data, and the code that carries it out on one row."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from rowmill.kernels.jit import floats
from rowmill.kernels.jit.code import F32, F64, Value, as_value, intrinsic, select, vector
from rowmill.kernels.tables.rows import Reduction, RowFormat, Tile

INPUTS = ("weight", "gradient", "vector", "scalar", "count", "constant")
REDUCTIONS = ("sum", "mean", "amax")

# Operations that mean the same on emitted values and on tensors.
OPERATORS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name)
    for name in "add sub mul truediv lt le gt ge eq ne and_ or_ invert".split()  # noqa: SIM905
}


class Program(NamedTuple):
    """This lists steps, each a name followed by the numbers of the earlier steps that it reads.

    The steps in `INPUTS` read nothing; theirs is the number of a state or a constant. A step's
    value is a row of float32 if any operand is one, unless it is a reduction; otherwise it is one
    float64. Constants are given at run time, so a new learning rate needs no new kernel.
    """

    steps: tuple[tuple[Any, ...], ...]
    kinds: tuple[str, ...]  # of each state: "vector", "scalar" or "count"
    results: tuple[int, ...]  # the steps that give the new weight, then each new state


@functools.cache
def vector_steps(program: Program) -> tuple[bool, ...]:
    """Return for each step whether its value is a whole row."""
    wide: list[bool] = []
    for name, *operands in program.steps:
        if name in INPUTS or name in REDUCTIONS:
            wide.append(name in ("weight", "gradient", "vector"))
        else:
            wide.append(any(wide[operand] for operand in operands))
    return tuple(wide)


_EMITTERS: dict[str, Callable[..., Value]] = {
    **OPERATORS,
    "neg": lambda x: x * -1,
    "where": select,
    "minimum": lambda x, y: select((x < y) | (x != x), x, y),
    "maximum": lambda x, y: select((x > y) | (x != x), x, y),
    "abs": functools.partial(intrinsic, "fabs"),
    "exp2": lambda x: intrinsic("exp2", x) if x.lanes else floats.exp2(x),
    **{name: functools.partial(intrinsic, name) for name in ("sqrt", "log", "pow")},
}


class RowCode:
    """This emits a program for one row. `read(name, number, tile)` emits the load of an input."""

    def __init__(
        self, program: Program, rows: RowFormat, width: Value, read: Callable[..., Value]
    ) -> None:
        self._steps, self._wide = program.steps, vector_steps(program)
        self._rows, self._width, self._read = rows, width, read
        self._scalars: dict[int, Value] = {}
        self._tiles: dict[tuple[int, int], Value] = {}
        for index in range(len(self._steps)):
            if not self._wide[index]:
                self._scalars[index] = self._scalar_step(index)

    def scalar(self, index: int) -> Value:
        return self._scalars[index]

    def tiles(self) -> Any:
        """Make one pass over the row. An unrolled row keeps its values from pass to pass."""
        for block in self._rows.blocks(self._width):
            if not self._rows.unrolled:
                self._tiles.clear()
            yield from block

    def on_tile(self, index: int, tile: Tile) -> Value:
        if not self._wide[index]:
            value = self._scalars[index]
            return as_value(value.to(F32) if value.is_float else value, vector(F32, tile.lanes))
        if (index, tile.number) not in self._tiles:
            name, *operands = self._steps[index]
            if name in INPUTS:
                value = self._read(name, operands[0], tile)
            else:
                value = _EMITTERS[name](*(self.on_tile(operand, tile) for operand in operands))
            self._tiles[index, tile.number] = value
        return self._tiles[index, tile.number]

    def _scalar_step(self, index: int) -> Value:
        name, *operands = self._steps[index]
        if name in INPUTS:
            return self._read(name, operands[0], None).to(F64)
        if name not in REDUCTIONS:
            return _EMITTERS[name](*(self._scalars[operand] for operand in operands))
        total = Reduction("fmax", float("-inf")) if name == "amax" else Reduction()
        nans = Reduction() if name == "amax" else None  # which the processor's maximum drops
        for tile in self.tiles():
            total.add(value := self.on_tile(operands[0], tile))
            if nans:
                nans.add(select(value != value, value, -0.0))
        result = (total.result() + nans.result() if nans else total.result()).to(F64)
        return result * (1 / self._rows.width(self._width).to(F64)) if name == "mean" else result
