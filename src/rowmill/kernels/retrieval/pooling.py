"""Summing the neighbour lists of a history's items. `ops.neighbour_terms` has the formula.

A worker's scratch memory has a bit and an int32 slot for each item, and a row for each slot. A task
clears the bits and the slots, which are 0 again after each query,
and slot 0 stands for an item that was not met.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rowmill.kernels.jit.code import (
    F32,
    I1,
    I8,
    I32,
    Array,
    Value,
    Variable,
    across_lanes,
    as_value,
    clear,
    intrinsic,
    load,
    loop,
    record,
    repeat,
    store,
    vector,
    when,
)
from rowmill.kernels.jit.launch import Kernel, Task, kernel

Variants = Callable[[int], Kernel]  # by the number of channels
PROFILES = 4
_GROUP, _GROUP_BYTES = vector(F32, PROFILES), 4 * PROFILES


class PoolInput(NamedTuple):
    """The kernels get the address of these words."""

    catalogue: int
    neighbours: int
    counts: int
    neighbour_offsets: int
    scales: int
    entries: int
    entry_weights: int
    hidden: int
    entry_offsets: int
    scratch: int
    scratch_bytes: int  # of one worker


def scratch_bytes(catalogue: int, channels: int, slots: int) -> int:
    return 8 * -(-catalogue // 64) + 4 * catalogue + (slots + 1) * (channels + 2) * _GROUP_BYTES


class _Pool:
    """A slot's row has a group of sums for each channel, one for the item itself, and its shift."""

    def __init__(self, channels: int, task: Task, words: Value) -> None:
        given = record(words, 0, len(PoolInput._fields))
        self.given, self.channels = dict(zip(PoolInput._fields, given, strict=True)), channels
        self.words = (self.given["catalogue"] + 63) >> 6
        self.bits = Array(self.given["scratch"] + task.worker * self.given["scratch_bytes"])
        self.slots = Array(self.bits.at(self.words), I32)
        self.rows = Array(self.slots.at(self.given["catalogue"]), stride=self._row_bytes)
        self.used = Variable(0)
        clear(self.bits.address, self.rows.at(1) - self.bits.address)

    @property
    def _row_bytes(self) -> int:
        return (self.channels + 2) * _GROUP_BYTES

    def _meet(self, item: Value) -> Value:
        with when(self.slots[item] == 0):
            self.used.value += 1
            self.slots[item] = self.used.value
            self.bits[item >> 6] = self.bits[item >> 6] | (1 << (item & 63))
            clear(self.rows.at(self.used.value), self._row_bytes)
        return self.rows.at(self.slots[item])

    def fill(self, query: Value) -> None:
        given, channels, self.used.value = self.given, self.channels, 0
        with loop(*record(given["entry_offsets"] + query * 8, 0, 2)) as entry:
            item = Array(given["entries"], I32)[entry]
            first = given["entry_weights"] + entry * ((channels + 1) * _GROUP_BYTES)
            weights = [load(first + group * _GROUP_BYTES, _GROUP) for group in range(channels + 1)]
            own = self._meet(item) + channels * _GROUP_BYTES
            store(own, load(own, _GROUP) + weights[-1])
            with when(Array(given["hidden"], I8)[entry] != 0):
                Array(own + _GROUP_BYTES, F32)[0] = -math.inf
            with when(across_lanes("fmax", weights[0]) > 0):
                with loop(*record(given["neighbour_offsets"] + item * 8, 0, 2)) as edge:
                    row = self._meet(Array(given["neighbours"], I32)[edge])
                    counts = Array(given["counts"] + edge * (4 * channels), F32)
                    for channel in range(channels):
                        at = row + channel * _GROUP_BYTES
                        store(at, load(at, _GROUP) + weights[channel] * counts[channel])

    def terms(self, item: Value) -> list[Value]:
        row, scale = self.rows.at(self.slots[item]), Array(self.given["scales"], F32)[item]
        sums = [load(row + group * _GROUP_BYTES, _GROUP) for group in range(self.channels + 1)]
        return [intrinsic("sqrt", own) for own in (*(own * scale for own in sums[:-1]), sums[-1])]

    def shift(self, item: Value) -> Value:
        return load(self.rows.at(self.slots[item]) + (self.channels + 1) * _GROUP_BYTES, F32)

    def drain(self) -> Iterator[Value]:
        """The items that were met, ascending. Each is forgotten after the caller's turn."""
        with loop(0, self.words) as word:
            left = Variable(self.bits[word])
            self.bits[word] = 0
            with repeat(lambda: left.value != 0):
                item = word * 64 + intrinsic("cttz", left.value, as_value(1, I1))
                left.value &= left.value - 1
                yield item
                self.slots[item] = 0


@kernel
def weighted(
    channels: int,
    /,
    task: Task,
    words: Value,
    queries: Value,
    weights: Value,
    room: Value,
    items: Value,
    values: Value,
    ends: Value,
) -> None:
    """Write each query's items and their terms' weighted sums, from its place in `room` on."""
    pool = _Pool(channels, task, words)
    with loop(*task.share(queries)) as query:
        pool.fill(query)
        place, first = Variable(Array(room)[query]), weights + query * (channels + 1) * _GROUP_BYTES
        for item in pool.drain():
            total = as_value(0, _GROUP)
            for group, term in enumerate(pool.terms(item)):
                total = total + term * load(first + group * _GROUP_BYTES, _GROUP)
            Array(items, I32)[place.value] = item
            Array(values, F32)[place.value] = across_lanes("fadd", total) + pool.shift(item)
            place.value += 1
        Array(ends)[query] = place.value


@kernel
def terms(
    channels: int,
    /,
    task: Task,
    words: Value,
    queries: Value,
    candidates: Value,
    count: Value,
    out: Value,
) -> None:
    """Write the terms of `candidates` [queries, count] to `out` [queries, count, terms]."""
    pool = _Pool(channels, task, words)
    with loop(*task.share(queries)) as query:
        pool.fill(query)
        with loop(query * count, (query + 1) * count) as place:
            for group, term in enumerate(pool.terms(Array(candidates, I32)[place])):
                store(out + (place * (channels + 1) + group) * _GROUP_BYTES, term)
        for _ in pool.drain():
            pass
