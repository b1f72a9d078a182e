"""Numbers for 64-bit hashes. `recipes.data.features.numbering` has the readable twin."""

from collections.abc import Iterator

from rowmill.kernels.jit.code import I32, Array, Value, Variable, as_value, loop, minimum, when
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.keys.index import HashIndex

_AHEAD = 16


def _each(index: HashIndex, keys: Value, count: Value) -> Iterator[tuple[Value, Value]]:
    """Loop over the keys, while the slots of later ones are being fetched."""
    with loop(0, count) as position:
        index.fetch(Array(keys)[minimum(position + _AHEAD, count - 1)])
        yield position, Array(keys)[position]


@kernel
def find(task: Task, slots: Value, room: Value, keys: Value, count: Value, out: Value) -> None:
    """Write each key's number as int32, or -1."""
    index = HashIndex(slots, room, as_value(0))
    for position, key in _each(index, keys, count):
        Array(out, I32)[position] = index.get(key)


@kernel
def enter(
    task: Task,
    slots: Value,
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
    index, new = HashIndex(slots, room, as_value(0)), Variable(0)
    for position, key in _each(index, keys, count):
        number = Variable(index.get(key))
        with when(number.value < 0, likely=False):
            number.value = known + new.value
            index.put(key, number.value)
            Array(firsts)[new.value] = position
            new.value += 1
        Array(out, I32)[position] = number.value
    task.report(new.value)
