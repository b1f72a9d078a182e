"""Lists the distinct ids of each table, so that a rank asks for every row once."""

from typing import Any

from rowmill.kernels.code import Array, Value, Variable, clear, loop, maximum, minimum
from rowmill.kernels.keys import SLOT_SIZE, Index, slot_count
from rowmill.kernels.launch import Task, kernel


def scratch_size(longest: int | Value) -> Any:
    """For tables of up to this many ids. The slots are at most a quarter full."""
    return slot_count(2 * longest) * SLOT_SIZE


@kernel
def number_distinct(
    task: Task,
    bounds: Value,
    tables: Value,
    salt: Value,
    keys: Value,
    scratch: Value,
    inverse: Value,
    distinct: Value,
    counts: Value,
    sizes: Value,
) -> None:
    """Number each table's keys by first appearance, and list the distinct ones table by table."""
    given, listed = Array(keys), Variable(0)
    with loop(0, tables) as table:
        begin, end = Array(bounds)[table], Array(bounds)[table + 1]
        clear(scratch, scratch_size(end - begin))
        seen, found = Index(scratch, 2 * (end - begin), salt), Variable(0)
        own_keys, own_counts = (Array(array + 8 * listed.value) for array in (distinct, counts))
        with loop(begin, end) as position:
            seen.fetch(given[minimum(position + 16, end - 1)])
            # New and known keys take the same instructions: a branch would be unpredictable.
            own_keys[found.value], own_counts[found.value] = given[position], 0
            Array(inverse)[position] = number = seen.setdefault(given[position], found.value)
            own_counts[number] += 1
            found.value = maximum(found.value, number + 1)
        Array(sizes)[table] = found.value
        listed.value += found.value
