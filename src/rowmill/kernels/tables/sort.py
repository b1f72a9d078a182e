"""Stable radix sorts that bring each row's entries together.

Stability fixes the order in which a row's gradient is summed, whatever the number of threads.
"""

import ctypes
from array import array
from typing import Any, NamedTuple

from rowmill.kernels.jit.code import (
    I32,
    Array,
    Value,
    Variable,
    bit_length,
    clear,
    either,
    in_groups,
    load,
    local_array,
    loop,
    maximum,
    minimum,
    prefetch,
    record,
    select,
    store,
    vector,
    when,
)
from rowmill.kernels.jit.launch import Task, address_of, kernel, run, task_count, threads
from rowmill.kernels.jit.memory import Scratch

_DIGIT_BITS = 11
_GROUP = 4
_FEW_BITS = 7  # up to 128 entries are quicker to rank than to sort by digits
_SHARED_FROM = 1 << 15  # fewer entries are never worth the launches of a shared sort


class TableRecord(NamedTuple):
    """This is one table of a stack, as int64 fields in memory."""

    first: Any  # its entries run from bounds[first] to bounds[end]
    end: Any
    base: Any
    bits: Any  # that its row numbers need; at least 1


_FIELDS = len(TableRecord._fields)


def table_at(tables: Value, bounds: Value, index: Value) -> tuple[TableRecord, Value, Value]:
    """Return a table's record, and the position and number of its entries."""
    table = TableRecord(*record(tables, index, _FIELDS))
    begin = Array(bounds)[table.first]
    return table, begin, Array(bounds)[table.end] - begin


def _digit(entry: Value, base: Value, shift: Value, bits: Value) -> Value:
    return (((entry >> 32) - base) >> shift) & ((1 << bits) - 1)


def _move(
    entries: list[Value], base: Value, shift: Value, bits: Value, places: Array, target: Value
) -> None:
    found = []
    for entry in entries:
        digit = _digit(entry, base, shift, bits)
        found.append(places[digit])
        places[digit] = found[-1] + 1
    for entry, place in zip(entries, found, strict=True):
        Array(target)[place] = entry


def _sort_few(source: Value, count: Value, table: TableRecord, out: Value) -> None:
    """An entry's place is the number of smaller ones, with its position to break ties."""
    keys, ranks = (local_array(I32, 1 << _FEW_BITS) for _ in range(2))
    clear(keys.address, 4 << _FEW_BITS)
    with loop(0, count) as index:
        keys[index] = (((Array(source)[index] >> 32) - table.base) << _FEW_BITS) | index
    lanes = vector(I32, 64)
    with loop(0, count, 64) as first:
        own, smaller = load(keys.at(first), lanes), Variable(0, lanes)
        with loop(0, count) as other:
            smaller.value += (own > load(keys.at(other), I32)).to(I32)
        store(ranks.at(first), smaller.value)
    with loop(0, count) as index:
        Array(out)[ranks[index]] = Array(source)[index]


def _sort_many(source: Value, count: Value, table: TableRecord, out: Value, spare: Value) -> None:
    widest = minimum(maximum(bit_length(count), 4), _DIGIT_BITS)  # few entries get few buckets
    passes = (table.bits + widest - 1) // widest
    bits = (table.bits + passes - 1) // passes
    counts, places = (local_array(I32, 1 << _DIGIT_BITS) for _ in range(2))
    clear(counts.address, 4 << bits)
    for group in in_groups(0, count, _GROUP):
        for entry in [Array(source)[index] for index in group]:
            counts[_digit(entry, table.base, bits * 0, bits)] += 1
        prefetch(out + group[0] * 8, write=True)
        prefetch(spare + group[0] * 8, write=True)

    current = Variable(source)
    with loop(0, passes) as done:
        total = Variable(0)
        with loop(0, 1 << bits) as digit:
            places[digit] = total.value
            total.value += counts[digit]
        entries, target = Array(current.value), select(((passes - done) & 1) == 1, out, spare)
        shift = done * bits
        with either(done + 1 == passes) as (last, earlier):
            with last:
                for group in in_groups(0, count, _GROUP):
                    _move(
                        [entries[index] for index in group], table.base, shift, bits, places, target
                    )
            with earlier:  # count the next digit on the way
                clear(counts.address, 4 << bits)
                for group in in_groups(0, count, _GROUP):
                    taken = [entries[index] for index in group]
                    for entry in taken:
                        counts[_digit(entry, table.base, shift + bits, bits)] += 1
                    _move(taken, table.base, shift, bits, places, target)
        current.value = target


@kernel
def _sort_tables(
    task: Task,
    tables: Value,
    table_count: Value,
    bounds: Value,
    entries: Value,
    limit: Value,
    out: Value,
    spare: Value,
) -> None:
    """Sort each table of up to `limit` entries. Returns the number of entries in all tables."""
    total = Variable(0)
    with loop(0, table_count) as index:
        total.value += table_at(tables, bounds, index)[2]
    task.report(total.value)
    low, high = task.share(total.value)
    passed, own = Variable(0), Variable(-1)
    with loop(0, table_count) as index:
        table, begin, count = table_at(tables, bounds, index)
        middle = passed.value + (count >> 1)
        with when((middle >= low) & (middle < high) & (count > 0) & (count <= limit)):
            # A task's tables are adjacent, so they can share the spare room from the first one on.
            own.value = select(own.value < 0, passed.value, own.value)
            source, target = entries + begin * 8, out + passed.value * 8
            with either((count <= 1 << _FEW_BITS) & (table.bits + _FEW_BITS < 32)) as (
                few,
                many,
            ):
                with few:
                    _sort_few(source, count, table, target)
                with many:
                    _sort_many(source, count, table, target, spare + own.value * 8)
        passed.value += count


@kernel
def _count_digits(
    task: Task, source: Value, count: Value, base: Value, shift: Value, bits: Value, counts: Value
) -> None:
    own = Array(counts + (task.index << bits) * 4, I32)
    clear(own.address, 4 << bits)
    with loop(*task.share(count)) as index:
        own[_digit(Array(source)[index], base, shift, bits)] += 1


@kernel
def _place_digits(task: Task, chunks: Value, bits: Value, counts: Value) -> None:
    """Turn each chunk's counts into the places where its entries go."""
    total = Variable(0)
    with loop(0, 1 << bits) as digit:
        with loop(0, chunks) as chunk:
            own = Array(counts + (chunk << bits) * 4, I32)
            found = own[digit]
            own[digit] = total.value
            total.value += found


@kernel
def _move_digits(
    task: Task,
    source: Value,
    count: Value,
    base: Value,
    shift: Value,
    bits: Value,
    places: Value,
    target: Value,
) -> None:
    own = Array(places + (task.index << bits) * 4, I32)
    for group in in_groups(*task.share(count), _GROUP):
        _move([Array(source)[index] for index in group], base, shift, bits, own, target)


def _sort_together(source: int, count: int, table: TableRecord, out: int, spare: int) -> None:
    passes = -(-table.bits // _DIGIT_BITS)
    bits, chunks = -(-table.bits // passes), min(threads(), 1 + count // 4096)
    counts = Scratch(4 * chunks << bits)
    for done in range(passes):
        target = out if (passes - done) % 2 else spare
        arguments = (source, count, table.base, done * bits, bits, counts.address)
        _count_digits()(chunks, *arguments)
        _place_digits()(1, chunks, bits, counts.address)
        _move_digits()(chunks, *arguments, target)
        source = target


def _most_for_one_thread(total: int) -> int:
    """Threads share a table that has most of the entries, or very many and more than its part."""
    if (available := threads()) == 1:
        return total
    dominant, large = total * 5 // 8, max(4 * _SHARED_FROM, total * 5 // (4 * available))
    return max(_SHARED_FROM, min(dominant, large))


def sort(tables: array, bounds: int, entries: int, most: int) -> tuple[Scratch, int]:
    """Sort up to `most` entries, table by table. Returns them, without gaps, and their number."""
    memory, table_count = Scratch(16 * most), len(tables) // _FIELDS
    out, spare = memory.address, memory.address + 8 * most
    limit = most if most <= _SHARED_FROM else _most_for_one_thread(most)
    # One task a thread, so that its spare room stays in the cache from table to table.
    tasks = 1 if (wanted := task_count(most)) == 1 else min(wanted, table_count, threads())
    launch = _sort_tables().prepare(
        tasks, address_of(tables), table_count, bounds, entries, limit=limit, out=out, spare=spare
    )
    count = run(launch)
    if count > limit:
        passed, starts = 0, ctypes.cast(bounds, ctypes.POINTER(ctypes.c_int64))
        for at in range(0, len(tables), _FIELDS):
            table = TableRecord(*tables[at : at + _FIELDS])
            begin, size = starts[table.first], starts[table.end] - starts[table.first]
            if size > limit:
                target = out + 8 * passed
                _sort_together(entries + 8 * begin, size, table, target, spare)
            passed += size
    return memory, count
