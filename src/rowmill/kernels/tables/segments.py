"""Walks sorted entries row by row, summing each row's gradient; and what is made of the sums.

A task takes the rows whose first entry lies in its share, so each row has exactly one writer.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from rowmill.kernels.jit.code import (
    F32,
    F64,
    I32,
    I64,
    LINE,
    Array,
    Value,
    Variable,
    as_value,
    in_groups,
    load,
    local_array,
    loop,
    maximum,
    minimum,
    prefetch,
    repeat,
    select,
    when,
)
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.tables.lookup import SOURCE_MASK
from rowmill.kernels.tables.merge import Link
from rowmill.kernels.tables.rows import Reduction, RowFormat, Tile
from rowmill.kernels.tables.sort import table_at

_CHUNK = 4096  # entries whose rows are listed at a time


class Sources(NamedTuple):
    """This says how an entry leads to its gradient. It is fixed at compile time."""

    linked: bool  # through a link (see `merge`), or directly to a staged row
    masked: bool  # some links come from max pooling


class SortedEntries(NamedTuple):
    """These are the first arguments of every kernel that walks the entries row by row."""

    entries: Any
    entry_count: Any
    gradients: Any
    scale: Any
    width: Any
    spill: Any  # room for a float32 row for each task, if rows are too wide for the registers
    tables: Any  # with `bounds`, these say how many entries each table has
    table_count: Any  # 1 takes all the entries for one table's, as those of a stack are
    bounds: Any


class Segments:
    """These are one task's rows of one table. `share` is the task's range of the entries."""

    def __init__(
        self,
        rows: RowFormat,
        sources: Sources,
        task: Task,
        given: SortedEntries,
        share: tuple[Value, Value],
    ) -> None:
        self._rows, self._sources = RowFormat("float32", rows.unrolled), sources
        self._entries, self._gradients = Array(given.entries), given.gradients
        self._scale, self._width = given.scale.view(F64).to(F32), rows.width(given.width)
        self._share, self._count = share, given.entry_count
        self._starts = local_array(I32, _CHUNK + 1)
        self._spill = given.spill + task.index * given.width * 4

    def _row_at(self, position: Value) -> Value:
        return self._entries[position] >> 32

    def _find_starts(self, low: Value, high: Value) -> Value:
        """List where each row begins, without branches, and where the last one ends."""
        previous, found, count = Variable(-1), Variable(0), self._count
        with when(low > 0):
            previous.value = self._row_at(low - 1)
        for group in in_groups(low, high, 4):
            for position, row in [(position, self._row_at(position)) for position in group]:
                self._starts[found.value] = position
                found.value += (row != previous.value).to(I64)
                previous.value = row
        end = Variable(high)
        with when(found.value > 0):
            last = count - 1
            with repeat(
                lambda: (
                    (end.value < count) & (self._row_at(minimum(end.value, last)) == previous.value)
                )
            ):
                end.value += 1
        self._starts[found.value] = end.value
        self._last = end.value - 1
        return found.value

    def _row(self, index: Value) -> Value:
        return self._row_at(self._starts[index])

    def _link(self, position: Value) -> Link:
        return Link(self._gradients, self._entries[position] & SOURCE_MASK, self._sources.masked)

    def _gradient(self, position: Value) -> Value:
        if self._sources.linked:
            return load(self._link(position).gradient, I64)
        return self._gradients + (self._entries[position] & SOURCE_MASK) * self._width * 4

    def _add(self, position: Value, block: list[Tile], totals: list[Variable]) -> None:
        _, size = self._rows.span(self._gradients, block)
        ahead = max(2, min(16, 32 * LINE // size))
        if self._sources.linked:
            prefetch(self._link(minimum(position + 2 * ahead, self._last)).gradient)
        later, _ = self._rows.span(self._gradient(minimum(position + ahead, self._last)), block)
        prefetch(later, min(size, 8 * LINE))

        gradient, link = self._gradient(position), self._link(position)
        terms = [Variable(tile.load(gradient)) for tile in block]
        if self._sources.masked:
            winners = load(link.winners, I64)
            with when(winners != 0):
                for tile, term in zip(block, terms, strict=True):
                    won = tile.load(winners, I32) == load(link.position, I32)
                    term.value = select(won, term.value, 0)
        factor = load(link.factor, F32) if self._sources.linked else as_value(1, F32)
        for total, term in zip(totals, terms, strict=True):
            total.value += term.value * factor

    def _sum(self, index: Value) -> Callable[[Tile], Value]:
        for block in self._rows.blocks(self._width):
            totals = [Variable(tile.zeros()) for tile in block]
            with loop(self._starts[index], self._starts[index + 1]) as position:
                self._add(position, block, totals)
            sums = [total.value * self._scale for total in totals]
            if self._rows.unrolled:
                return lambda tile, sums=sums: sums[tile.number]  # type: ignore[misc]
            for tile, value in zip(block, sums, strict=True):
                tile.store(self._spill, value)
        return lambda tile: tile.load(self._spill)

    @contextmanager
    def each(
        self, prepare: Callable[[Value], None] | None = None, lines: int = 1
    ) -> Iterator[tuple[Value, Callable[[Tile], Value]]]:
        """Loop over the rows, giving each one's number and its summed gradient.

        `prepare` prefetches the `lines` cache lines that a row will need, some rows before.
        """
        ahead = max(2, min(96, 128 // lines))
        with loop(*self._share, _CHUNK) as low:
            rows = self._find_starts(low, minimum(low + _CHUNK, self._share[1]))
            if prepare:
                with loop(0, minimum(rows, ahead)) as index:
                    prepare(self._row(index))
            with loop(0, rows) as index:
                if prepare:
                    prepare(self._row(minimum(index + ahead, rows - 1)))
                yield self._row(index), self._sum(index)


def segments_by_table(
    rows: RowFormat, sources: Sources, task: Task, given: SortedEntries
) -> Iterator[tuple[Value, Segments]]:
    """Loop over the tables in the task's share of the entries, giving their numbers and rows."""
    (low, high), passed = task.share(given.entry_count), Variable(0)
    with loop(0, given.table_count) as table:
        _, _, size = table_at(given.tables, given.bounds, table)
        size = select(given.table_count == 1, given.entry_count, size)
        begin, end = maximum(low - passed.value, 0), minimum(high - passed.value, size)
        with when(begin < end):
            own = given._replace(entries=Array(given.entries).at(passed.value), entry_count=size)
            yield table, Segments(rows, sources, task, own, (begin, end))
        passed.value += size


@kernel
def count_rows(task: Task, entries: Value, count: Value, counts: Value) -> None:
    """Write the number of rows that each task would take."""
    low, high = task.share(count)
    found = Variable(((low == 0) & (high > 0)).to(I64))
    with loop(select(low == 0, 1, low), high) as position:
        row, before = (Array(entries)[at] >> 32 for at in (position, position - 1))
        found.value += (row != before).to(I64)
    Array(counts)[task.index] = found.value


@kernel
def write_sums(
    rows: RowFormat,
    sources: Sources,
    compact: bool,
    /,
    task: Task,
    given: SortedEntries,
    values: Value,
    counts: Value,
    row_numbers: Value,
) -> None:
    """Write each row's gradient: at its place in a whole table, or `compact` with its number."""
    segments = Segments(rows, sources, task, given, task.share(given.entry_count))
    written, width = Variable(0), given.width
    if compact:
        with loop(0, task.index) as earlier:
            written.value += Array(counts)[earlier]
    with segments.each() as (row, gradient):
        place = written.value if compact else row
        if compact:
            Array(row_numbers)[place] = row
            written.value += 1
        for tile in rows.tiles(width):
            rows.store(values + place * rows.width(width) * (rows.bits // 8), tile, gradient(tile))


@kernel
def sum_squares(
    rows: RowFormat, sources: Sources, /, task: Task, given: SortedEntries, totals: Value
) -> None:
    """Write each task's part of each table's squared norm, into float64 zeros [tasks, tables]."""
    for table, segments in segments_by_table(rows, sources, task, given):
        total = Variable(0, F64)
        with segments.each() as (_, gradient):
            squares = Reduction()
            for tile in rows.tiles(given.width):
                squares.add(gradient(tile) * gradient(tile))
            total.value += squares.result().to(F64)
        Array(totals, F64)[task.index * given.table_count + table] = total.value
