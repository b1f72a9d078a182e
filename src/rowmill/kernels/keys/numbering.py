"""Lists the distinct ids of each table, so that a rank asks for every row once."""

from typing import Any

from rowmill.kernels.jit.code import (
    I32,
    Array,
    Value,
    Variable,
    clear,
    either,
    loop,
    maximum,
    minimum,
    select,
)
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.keys.index import SLOT_SIZE, HashIndex, slot_count


def scratch_size(longest: int | Value) -> Any:
    """Return the bytes for tables of up to this many ids, with slots a quarter full."""
    return slot_count(2 * longest) * SLOT_SIZE


class _Direct:
    """This stands in for a `HashIndex`, with a slot for every id up to `last`."""

    def __init__(self, address: Value, last: Value) -> None:
        self._numbers, self._last = Array(address, I32), last

    def fetch(self, key: Value) -> None:
        pass

    def setdefault(self, key: Value, number: Value) -> Value:
        slot = select(key.outside(self._last), self._last, key)  # the caller may be changing them
        self._numbers[slot] = stored = select(
            self._numbers[slot] == 0, number + 1, self._numbers[slot]
        )
        return stored - 1


def _number(
    seen: HashIndex | _Direct, begin: Value, end: Value, found: Variable, *arrays: Array
) -> None:
    given, inverse, distinct, counts = arrays
    with loop(begin, end) as position:
        seen.fetch(given[minimum(position + 16, end - 1)])
        # New and known keys take the same instructions: a branch would be unpredictable.
        key = given[position]
        distinct[found.value], counts[found.value] = key, 0
        inverse[position] = number = seen.setdefault(key, found.value)
        counts[number] += 1
        found.value = maximum(found.value, number + 1)


@kernel
def number_distinct(
    task: Task,
    bounds: Value,
    largest: Value,
    tables: Value,
    salt: Value,
    keys: Value,
    scratch: Value,
    inverse: Value,
    distinct: Value,
    counts: Value,
    sizes: Value,
) -> None:
    """Number each table's keys by first appearance, and list the distinct ones table by table.

    `largest` has each table's largest id, or -1. Ids of a short range need no hashing.
    """
    given, listed = Array(keys), Variable(0)
    with loop(0, tables) as table:
        begin, end, last = Array(bounds)[table], Array(bounds)[table + 1], Array(largest)[table]
        own_keys, own_counts = (Array(array + 8 * listed.value) for array in (distinct, counts))
        found, arrays = Variable(0), (given, Array(inverse), own_keys, own_counts)
        with either(last.outside(scratch_size(end - begin) // 4)) as (hashed, direct):
            with hashed:
                clear(scratch, scratch_size(end - begin))
                _number(HashIndex(scratch, 2 * (end - begin), salt), begin, end, found, *arrays)
            with direct:
                clear(scratch, 4 * (last + 1))
                _number(_Direct(scratch, last), begin, end, found, *arrays)
        Array(sizes)[table] = found.value
        listed.value += found.value
