"""Counting which items occur near which in users' histories. `ops.neighbours` has a twin."""

from rowmill.kernels.jit.code import (
    F32,
    I32,
    I64,
    Array,
    Value,
    Variable,
    as_value,
    local_array,
    loop,
    maximum,
    minimum,
    record,
    select,
    store,
    vector,
    when,
)
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.retrieval import heap

MOST_NEIGHBOURS = 1024
SUMS = 4  # for each item in a worker's scratch memory: the channels, and padding
# A neighbour's rank follows its sums together, after and before, in these proportions.
RANK_WEIGHTS = (1.0, 1.0, 0.5)


@kernel
def count(
    channels: int,
    /,
    task: Task,
    first_item: Value,
    item_count: Value,
    catalogue: Value,
    events: Value,
    weights: Value,
    owners: Value,
    histories: Value,
    window: Value,
    places: Value,
    place_offsets: Value,
    old_items: Value,
    old_counts: Value,
    old_offsets: Value,
    rank_scales: Value,
    scratch: Value,
    room: Value,
    new_items: Value,
    new_counts: Value,
) -> None:
    """Write the best neighbours of `item_count` items, from `first_item` on, in no order.

    `histories` has the start, the first new event and the end of each history, and `owners` each
    event's history. `places` lists each item's events. `room` cuts the output into a part for each
    of the items; what is not needed of a part stays as it was. A worker's `scratch` has `SUMS`
    zeros and an int32 for each item of the catalogue.
    """
    own_scratch = scratch + task.worker * catalogue * (4 * SUMS + 4)
    sums = Array(own_scratch, F32, stride=4 * SUMS)
    touched, used = Array(own_scratch + catalogue * 4 * SUMS, I32), Variable(0)
    best = local_array(I64, MOST_NEIGHBOURS)

    def add(other: Value, amounts: list[Value]) -> None:
        """The first channel is positive, so it shows whether the item has been met."""
        row = Array(sums.at(other), F32)
        with when(row[0] == 0):
            touched[used.value] = other
            used.value += 1
        for channel, amount in enumerate(amounts[:channels]):
            row[channel] = row[channel] + amount

    with loop(*task.share(item_count)) as number:
        item, used.value = first_item + number, 0
        with loop(*record(old_offsets + item * 8, 0, 2)) as edge:
            counts = Array(old_counts + edge * (4 * channels), F32)
            add(Array(old_items, I32)[edge], [counts[channel] for channel in range(channels)])
        with loop(*record(place_offsets + item * 8, 0, 2)) as entry:
            place = Array(places)[entry]
            start, first_new, end = record(histories, Array(owners, I32)[place], 3)
            low = maximum(place - window, select(place < first_new, first_new, start))
            with loop(low, minimum(place + window + 1, end)) as near:
                other = Array(events, I32)[near]
                together = Array(weights, F32)[place] * Array(weights, F32)[near]
                with when((other != item) & (together > 0)):
                    closeness = 1 / (near - place).to(F32)
                    add(other, [together, maximum(closeness, 0), maximum(0 - closeness, 0)])

        first, last = record(room + number * 8, 0, 2)
        size = minimum(last - first, used.value)
        with loop(0, size) as slot:
            best[slot] = heap.NO_KEY
        with when(size > 0), loop(0, used.value) as slot:
            row = Array(sums.at(other := touched[slot]), F32)
            total = row[0]
            for channel in range(1, channels):
                total = total + row[channel] * RANK_WEIGHTS[channel]
            key = heap.key_of(total * Array(rank_scales, F32)[other], other)
            with when(key > best[0]):
                heap.replace_least(best, size, key)
        with loop(0, size) as slot:
            Array(new_items, I32)[first + slot] = other = heap.item_of(best[slot])
            counts = Array(new_counts + (first + slot) * (4 * channels), F32)
            for channel in range(channels):
                counts[channel] = Array(sums.at(other), F32)[channel]
        with loop(0, used.value) as slot:
            store(sums.at(touched[slot]), as_value(0, vector(F32, SUMS)))
