"""Finds the distinct integers of an array with an open-addressing hash table."""

from rowmill.kernels.code import (
    INDEX_TYPES,
    Array,
    Value,
    Variable,
    clear,
    loop,
    minimum,
    prefetch,
    repeat,
    select,
)
from rowmill.kernels.launch import Task, kernel

SLOT_SIZE = 16  # the key, and its number plus one; 0 marks a free slot
_AHEAD = 24


class _Slots:
    def __init__(self, address: Value, bits: Value, salt: Value) -> None:
        self.keys, self.numbers = Array(address, stride=16), Array(address + 8, stride=16)
        self._bits, self._salt = bits, salt

    def home(self, key: Value) -> Value:
        mixed = (key ^ self._salt) * 0x2545F4914F6CDD1D
        return (mixed ^ (mixed >> 32)) * 0x61C8864680B583EB >> (64 - self._bits)

    def find(self, key: Value) -> Value:
        """The slot that holds `key`, or the free one where it belongs."""
        slot = Variable(self.home(key))
        with repeat(lambda: (self.numbers[slot.value] != 0) & (self.keys[slot.value] != key)):
            slot.value = (slot.value + 1) & ((1 << self._bits) - 1)
        return slot.value


@kernel
def number_keys(
    key_size: int,
    /,
    task: Task,
    keys: Value,
    count: Value,
    progress: Value,
    slots: Value,
    bits: Value,
    salt: Value,
    inverse: Value,
    firsts: Value,
    counts: Value,
) -> None:
    """Number keys in order of first appearance, until done or the table is a quarter full.

    `progress` holds how many keys have been read and how many were distinct. The table is rebuilt
    from those, so the caller can go on with a larger one.
    """
    given, table = Array(keys, INDEX_TYPES[key_size]), _Slots(slots, bits, salt)
    position, found = (Variable(Array(progress)[field]) for field in range(2))
    clear(slots, SLOT_SIZE << bits)
    with loop(0, found.value) as number:
        key = given[Array(firsts)[number]]
        slot = table.find(key)
        table.keys[slot], table.numbers[slot] = key, number + 1

    with repeat(lambda: (position.value < count) & (found.value < (1 << (bits - 2)))):
        at = position.value
        prefetch(table.keys.at(table.home(given[minimum(at + _AHEAD, count - 1)])))
        key = given[at]
        slot = table.find(key)
        # New and known keys take the same instructions: a branch here would be unpredictable.
        stored = table.numbers[slot]
        new = stored == 0
        number = select(new, found.value, stored - 1)
        table.keys[slot], table.numbers[slot] = key, number + 1
        Array(firsts)[found.value], Array(counts)[found.value] = at, 0
        Array(counts)[number] += 1
        Array(inverse)[at] = number
        found.value = select(new, found.value + 1, found.value)
        position.value = at + 1
    Array(progress)[0], Array(progress)[1] = position.value, found.value


@kernel
def renumber(task: Task, numbers: Value, count: Value, new_numbers: Value) -> None:
    with loop(*task.share(count)) as position:
        Array(numbers)[position] = Array(new_numbers)[Array(numbers)[position]]
