"""A heap of the best scored items. A *key* has a score's bits above an item's number.

Keys order as (score, -item) does, so of equal scores the first item wins.
"""

from rowmill.kernels.jit.code import F32, I32, I64, Array, Value, Variable, minimum, repeat, select

NO_KEY = -(1 << 63)
LAST_ITEM = (1 << 31) - 1


def _ordered(bits: Value) -> Value:
    """From a float's bits to an integer that orders as the float does, and back."""
    return select(bits < 0, bits ^ LAST_ITEM, bits)


def key_of(score: Value, item: Value) -> Value:
    return (_ordered(score.view(I32)).to(I64) << 32) | (LAST_ITEM - item)


def score_of(key: Value) -> Value:
    return _ordered((key >> 32).to(I32)).view(F32)


def item_of(key: Value) -> Value:
    return LAST_ITEM - (key & LAST_ITEM)


def replace_least(heap: Array, size: Value, key: Value) -> None:
    place, child = Variable(0), Variable(0)

    def sinks() -> Value:
        left = place.value * 2 + 1
        first, second = minimum(left, size - 1), minimum(left + 1, size - 1)
        child.value = select(heap[second] < heap[first], second, first)
        return (left < size) & (heap[child.value] < key)

    with repeat(sinks):
        heap[place.value] = heap[child.value]
        place.value = child.value
    heap[place.value] = key
