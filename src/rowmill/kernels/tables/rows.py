"""A row as a kernel sees it: vectors of float32, whatever its width and however it is stored."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from rowmill.kernels.jit import floats
from rowmill.kernels.jit.code import (
    F32,
    I8,
    I16,
    I32,
    Operand,
    Value,
    Variable,
    across_lanes,
    as_value,
    constants,
    load,
    loop,
    maximum,
    store,
    vector,
)

# Up to this width a row is unrolled and held in registers. Wider rows share one general kernel.
MAX_UNROLLED = 512
_LANES = (16, 8, 4, 2, 1)
_CHAINS = 3
_BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "uint8": 8, "uint4": 4, "uint2": 2}


class Tile(NamedTuple):
    """These are the columns of a row that one vector holds."""

    column: Value
    lanes: int
    number: int  # within its block

    def zeros(self) -> Value:
        return as_value(0, vector(F32, self.lanes))

    def load(self, row: Value, element: object = F32) -> Value:
        """Load from a row of four-byte numbers."""
        return load(row + self.column * 4, vector(element, self.lanes))

    def store(self, row: Value, value: Value) -> None:
        store(row + self.column * 4, value)


def _cover(start: Value, columns: int) -> list[Tile]:
    tiles: list[Tile] = []
    done = 0
    for lanes in _LANES:
        while columns - done >= lanes:
            tiles.append(Tile(start + done, lanes, len(tiles)))
            done += lanes
    return tiles


class RowFormat(NamedTuple):
    """This says how rows are stored. `unrolled` is their width, or 0 if that comes at run time.

    The quantised types are torch's packed rows: codes, then a scale and a bias, which are float32
    for 8 bits and float16 for fewer.
    """

    dtype: str
    unrolled: int

    @classmethod
    def of(cls, dtype: str, width: int) -> "RowFormat":
        return cls(dtype, width if width <= MAX_UNROLLED else 0)

    @property
    def bits(self) -> int:
        return _BITS[self.dtype]

    @property
    def quantised(self) -> bool:
        return self.bits <= 8

    @property
    def leading_bytes(self) -> int:
        """Return how much of a row to prefetch.

        The processor's own prefetcher follows wide rows.
        """
        trailer = (8 if self.bits == 8 else 4) if self.quantised else 0
        return -(-self.unrolled * self.bits // 8) + trailer if self.unrolled else 16 * self.bits

    def width(self, at_run_time: Value) -> Value:
        return as_value(self.unrolled or at_run_time)

    def blocks(self, width: Value) -> Iterator[list[Tile]]:
        """Cover a row with blocks of tiles. The caller's loop body is emitted once for each.

        An unrolled row is one block. Otherwise each block stands inside a loop over the columns.
        """
        if self.unrolled:
            yield _cover(as_value(0), self.unrolled)
            return
        done = as_value(0)
        for columns in (128, 16, 1):
            end = width // columns * columns
            with loop(done, end, columns) as start:
                yield _cover(start, columns)
            done = end

    def tiles(self, width: Value) -> Iterator[Tile]:
        for block in self.blocks(width):
            yield from block

    def span(self, row: Value, block: list[Tile]) -> tuple[Value, int]:
        """Return the address and size of the bytes behind a block."""
        size = -(-sum(tile.lanes for tile in block) * self.bits // 8)
        if self.quantised and self.unrolled:
            size += 8 if self.bits == 8 else 4
        return row + block[0].column * self.bits // 8, size

    def load(self, row: Value, tile: Tile) -> Value:
        """Return a tile's values; for a quantised row, its codes."""
        address = row + tile.column * self.bits // 8
        if self.dtype == "float32":
            return tile.load(row)
        if self.bits == 16:
            return floats.widen(load(address, vector(I16, tile.lanes)), self.dtype)
        if self.bits == 8:
            return load(address, vector(I8, tile.lanes)).to(I32, signed=False).to(F32)
        return self._packed_codes(address, tile).to(F32)

    def _packed_codes(self, address: Value, tile: Tile) -> Value:
        """Spread whole words over the lanes, and shift each lane's code to the bottom.

        A word may reach past the codes, but not past the scale and bias that follow them.
        """
        per_word = 32 // self.bits
        words = load(address, vector(I32, -(-tile.lanes // per_word)))
        lanes = range(tile.lanes)
        shifts = constants(I32, [lane % per_word * self.bits for lane in lanes])
        shifts += (tile.column * self.bits % 8).to(I32)
        spread = words.shuffle([lane // per_word for lane in lanes])
        return (spread >> shifts) & ((1 << self.bits) - 1)

    def scale_and_bias(self, row: Value, width: Value) -> tuple[Value, Value]:
        address = row + (self.width(width) * self.bits + 7) // 8
        if self.bits == 8:
            return load(address, F32), load(address + 4, F32)
        pair = floats.widen(load(address, vector(I16, 2)), "float16")
        return pair.lane(0), pair.lane(1)

    def store(self, row: Value, tile: Tile, value: Value, noise: Value | None = None) -> None:
        """Write a tile, rounding to nearest, or stochastically if given the row's `noise`."""
        if self.bits == 16:
            if noise is not None:
                columns = constants(I32, range(tile.lanes)) + tile.column.to(I32)
                value = floats.dither(value, self.dtype, floats.column_noise(noise, columns))
            value = floats.narrow(value, self.dtype)
        store(row + tile.column * (self.bits // 8), value)


class Reduction:
    """This is a sum or maximum over tiles of any number of lanes.

    Full vectors take turns on a few partial results, so that none waits for the one before.
    """

    def __init__(self, how: str = "fadd", initial: Operand = -0.0, element: object = F32) -> None:
        self._how, self._turns = how, itertools.cycle(range(_CHAINS))
        self._partial = {
            (lanes, turn): Variable(initial, vector(element, lanes))
            for lanes in _LANES
            for turn in range(_CHAINS if lanes == _LANES[0] else 1)
        }
        self._used: set[tuple[int, int]] = set()

    def _combine(self, left: Value, right: Value) -> Value:
        return left + right if self._how == "fadd" else maximum(left, right)

    def add(self, value: Value) -> None:
        key = value.lanes, next(self._turns) if value.lanes == _LANES[0] else 0
        self._partial[key].value = self._combine(self._partial[key].value, value)
        self._used.add(key)

    def result(self) -> Value:
        totals = []
        for _, keys in itertools.groupby(sorted(self._used), lambda key: key[0]):
            joined = functools.reduce(self._combine, (self._partial[key].value for key in keys))
            totals.append(across_lanes(self._how, joined))
        return functools.reduce(self._combine, totals)
