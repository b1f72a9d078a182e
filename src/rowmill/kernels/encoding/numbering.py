"""Numbers for 64-bit hashes. `recipes.data.features.numbering` has the readable twin."""

from collections.abc import Iterator

from rowmill.kernels.jit.code import (
    I32,
    I64,
    Array,
    Value,
    Variable,
    as_value,
    in_groups,
    load,
    local_array,
    loop,
    minimum,
    prefetch,
    store,
    vector,
    when,
)
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.keys.index import BucketIndex

_PATCH, _AHEAD = 1024, 32


def _each(index: BucketIndex, keys: Value, count: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over the keys with their numbers or -1, while later ones' buckets are being fetched."""
    homes = local_array(I64, _PATCH + _AHEAD)
    with loop(0, count, _PATCH) as first:
        for group in in_groups(0, minimum(count - first, _PATCH + _AHEAD), 8):
            own = load(Array(keys).at(first + group[0]), vector(I64, len(group)))
            store(homes.at(group[0]), index.home(own))
        with loop(0, minimum(count - first, _PATCH)) as place:
            prefetch(homes[minimum(place + _AHEAD, count - first - 1)])
            key = Array(keys)[first + place]
            yield first + place, key, index.get(key, homes[place])


@kernel
def find(task: Task, buckets: Value, room: Value, keys: Value, count: Value, out: Value) -> None:
    """Write each key's number as int32, or -1."""
    for position, _, number in _each(BucketIndex(buckets, room, as_value(0)), keys, count):
        Array(out, I32)[position] = number


@kernel
def enter(
    task: Task,
    buckets: Value,
    room: Value,
    keys: Value,
    count: Value,
    out: Value,
    known: Value,
    firsts: Value,
) -> None:
    """As `find`, but a new key gets the next number from `known` on.

    Lists in `firsts` where each new key first stood, and returns how many there were.
    """
    index, new = BucketIndex(buckets, room, as_value(0)), Variable(0)
    for position, key, found in _each(index, keys, count):
        Array(out, I32)[position] = found
        with when(found < 0, likely=False):
            Array(out, I32)[position] = number = known + new.value
            index.put(key, number)
            Array(firsts)[new.value] = position
            new.value += 1
    task.report(new.value)


@kernel
def count_numbers(
    task: Task, numbers: Value, count: Value, counts: Value, size: Value, out: Value, width: Value
) -> None:
    """Add one to the int64 count of each int32 number. Returns 1 if a number has none.

    `out` gets the numbers in `width` bytes each, and needs three bytes to spare.
    """
    given, totals = Array(numbers, I32), Array(counts)
    with loop(0, count) as position:
        prefetch(totals.at(given[minimum(position + _AHEAD, count - 1)]))
        task.fail_if((number := given[position]).outside(size))
        totals[number] += 1
        Array(out, I32, width)[position] = number
