"""Finds the distinct integers of an array.

Keys that lie close together, as the ids of a table do, are marked in a bitmap, where a key's rank
is the number of marks before its own. Others go through an open-addressing hash table.
"""

from rowmill.kernels.jit.code import (
    I32,
    INDEX_TYPES,
    Array,
    Value,
    Variable,
    clear,
    intrinsic,
    loop,
    maximum,
    minimum,
    prefetch,
    repeat,
    select,
)
from rowmill.kernels.jit.launch import Task, kernel

SLOT_SIZE = 16  # the key, and its number plus one; 0 marks a free slot
MAX_MARKED = 2**31 - 1  # keys, whose positions and counts share a word
_AHEAD, _FAR_AHEAD = 24, 96
_LOW_HALF = 2**32 - 1


class _Slots:
    def __init__(self, address: Value, bits: Value, salt: Value) -> None:
        self.keys, self.numbers = Array(address, stride=16), Array(address + 8, stride=16)
        self._bits, self._salt = bits, salt

    def home(self, key: Value) -> Value:
        mixed = (key ^ self._salt) * 0x2545F4914F6CDD1D
        return (mixed ^ (mixed >> 32)) * 0x61C8864680B583EB >> (64 - self._bits)

    def find(self, key: Value) -> Value:
        """Return the slot that holds `key`, or the free one where it belongs."""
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
def gather(size: int, /, task: Task, source: Value, index: Value, count: Value, out: Value) -> None:
    """Write `out = source[index]`, where `out` may be `index` itself."""
    given, (begin, end) = Array(source, INDEX_TYPES[size]), task.share(count)
    with loop(begin, end) as at:
        prefetch(given.at(Array(index)[minimum(at + _FAR_AHEAD, end - 1)]))
        Array(out, INDEX_TYPES[size])[at] = given[Array(index)[at]]


def _place(key: Value, low: Value, words: Value) -> tuple[Value, Value]:
    """Return a key's word of 32 marks, and its own mark.

    A key changed meanwhile stays in bounds.
    """
    return minimum((key - low) >> 5, words - 1), 1 << ((key - low) & 31)


@kernel
def mark_keys(
    key_size: int, /, task: Task, keys: Value, count: Value, low: Value, words: Value, maps: Value
) -> None:
    """Each task marks its share of the keys in a bitmap of its own."""
    given, own = Array(keys, INDEX_TYPES[key_size]), Array(maps + task.index * words * 4, I32)
    clear(own.address, words * 4)
    with loop(*task.share(count)) as at:
        word, mark = _place(given[at], low, words)
        own[word] |= mark


@kernel
def join_marks(task: Task, maps: Value, map_count: Value, words: Value, index: Value) -> None:
    """Give each word all the maps' marks, and above them the count so far. Returns the total."""
    total = Variable(0)
    with loop(0, words) as word:
        marks = Variable(0)
        with loop(0, map_count) as number:
            marks.value |= Array(maps, I32)[number * words + word] & _LOW_HALF
        Array(index)[word] = (total.value << 32) | marks.value
        total.value += intrinsic("ctpop", marks.value)
    task.report(total.value)


@kernel
def rank_keys(
    key_size: int,
    /,
    task: Task,
    keys: Value,
    count: Value,
    low: Value,
    words: Value,
    index: Value,
    found: Value,
    inverse: Value,
    tallies: Value,
) -> None:
    """Write each key's rank. A task's tally of a rank is its count above its first position."""
    given, own = Array(keys, INDEX_TYPES[key_size]), Array(tallies + task.index * found * 8)
    clear(own.address, found * 8)
    begin, end = task.share(count)
    with loop(begin, end) as at:
        prefetch(Array(index).at((given[minimum(at + _FAR_AHEAD, end - 1)] - low) >> 5))
        word, mark = _place(given[at], low, words)
        entry = Array(index)[word]
        rank = (entry >> 32) + intrinsic("ctpop", entry & (mark - 1))
        Array(inverse)[at] = minimum(rank, found - 1)
    with loop(0, end - begin) as done:  # backwards, so that the first position is written last
        at = end - 1 - done
        prefetch(own.at(Array(inverse)[maximum(at - _FAR_AHEAD, begin)]), write=True)
        rank = Array(inverse)[at]
        own[rank] = ((own[rank] | _LOW_HALF) + 1) | at


@kernel
def join_tallies(
    task: Task, tallies: Value, tally_count: Value, found: Value, firsts: Value, counts: Value
) -> None:
    with loop(*task.share(found)) as rank:
        first, total = Variable(0), Variable(0)
        with loop(0, tally_count) as number:
            tally = Array(tallies)[number * found + rank]
            first.value = select(total.value == 0, tally & _LOW_HALF, first.value)
            total.value += tally >> 32
        Array(firsts)[rank], Array(counts)[rank] = first.value, total.value
