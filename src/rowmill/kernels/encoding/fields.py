"""The fields of delimited text, where they lie. Polars' parser is the plain twin.

*Bounds* are int32: -1, and then where each field's separator or line end stands, row by row.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from rowmill.kernels.jit.code import (
    F64,
    I1,
    I8,
    I32,
    I64,
    Array,
    Value,
    Variable,
    as_value,
    from_lanes,
    in_groups,
    intrinsic,
    lane_bits,
    load,
    local_array,
    loop,
    minimum,
    prefetch,
    repeat,
    select,
    store,
    vector,
    when,
)
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.records.objects import Utf8

_BLOCK = 64  # bytes that are looked at together
_BURST = 12  # bounds that are written without a look at how many there are
SPARE_BOUNDS = _BLOCK + _BURST + 1  # `split` needs room for so many more than there are fields
WORD = 8  # A text has at least so many bytes.
MIXERS = (0x2545F4914F6CDD1D, 0x61C8864680B583EB, 0x14057B7EF767814F)  # the hash's odd factors
SHORTEST_CODE = 6  # Shorter words may mean something, as FALSE and 1e5 do.
_EACH_BYTE = 0x0101010101010101
_TILE = 8  # rows, whose results fill a cache line for each column


def _blocks(text: Value, size: Value) -> Iterator[tuple[Value, Value]]:
    """Loop over the text in vectors of bytes, with their places. The last is filled with tildes."""
    tail, whole = local_array(I8, _BLOCK), size - size % _BLOCK
    with loop(0, _BLOCK) as place:
        byte = Array(text, I8)[minimum(whole + place, size - 1)]
        tail[place] = select(whole + place < size, byte, ord("~"))
    with loop(0, size, _BLOCK) as first:
        yield first, load(select(first < whole, text + first, tail.address), vector(I8, _BLOCK))


@kernel
def line_ends(task: Task, text: Value, size: Value, out: Value, room: Value) -> None:
    """Return the number of line feeds, and write the int64 places of the first `room`."""
    found = Variable(0)
    for first, block in _blocks(text, size):
        left = Variable((block == ord("\n")).cast(I64))
        with repeat(lambda: left.value != 0):  # noqa: B023
            with when(found.value < room):
                Array(out)[found.value] = first + intrinsic("cttz", left.value, as_value(0, I1))
            found.value += 1
            left.value &= left.value - 1
    task.report(found.value)


@kernel
def split(
    task: Task, text: Value, size: Value, separator: Value, fields: Value, bounds: Value
) -> None:
    """Write the bounds. Returns 1 unless there are just so many `fields`, all of them bare.

    A bare field is printable ASCII, without quotes, and with no space at either end.
    """
    source, out = Array(text, I8), Array(bounds, I32)
    out[0] = -1
    found, spaces = Variable(0), Variable(0)
    for first, block in _blocks(text, size):
        ends = ((block == separator.to(I8)) | (block == ord("\n"))).cast(I64)
        odd = ((block < ord(" ")) | (block == ord('"'))).cast(I64)  # bytes past ASCII are negative
        task.fail_if(((odd & ~ends) != 0) | (found.value > fields))
        spaces.value |= (block == ord(" ")).cast(I64)
        left, written = Variable(ends), Variable(found.value)
        with repeat(lambda: left.value != 0):  # noqa: B023
            for step in range(_BURST):
                out[written.value + (step + 1)] = first + intrinsic(
                    "cttz", left.value, as_value(0, I1)
                )
                left.value &= left.value - 1
            written.value += _BURST
        found.value += intrinsic("ctpop", ends)
    task.fail_if(found.value != fields)
    with when(spaces.value != 0), loop(0, fields) as field:
        start, end = out[field] + 1, out[field + 1]
        with when(start < end):
            task.fail_if((source[start] == ord(" ")) | (source[end - 1] == ord(" ")))


def _span(bounds: Value, field: Value) -> tuple[Value, Value]:
    return Array(bounds, I32)[field] + 1, Array(bounds, I32)[field + 1]


def _cells(
    bounds: Value, width: Value, rows: Value, columns: Value, count: Value
) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Loop over the listed columns' fields, a few rows at a time.

    Yields the first one's place in a [count, rows] result and its number among the fields, and
    vectors of their starts and ends. The caller's loop body is emitted twice.
    """
    for group in in_groups(0, rows, _TILE):
        with loop(0, count) as number:
            fields = [row * width + Array(columns)[number] for row in group]
            pairs = from_lanes([load(bounds + 4 * field, I64) for field in fields])
            yield number * rows + group[0], fields[0], pairs.to(I32).to(I64) + 1, pairs >> 32


def _word(text: Value, size: Value, start: Value) -> Value:
    """The eight bytes from each `start`, with zeros for those past the text."""
    inside = minimum(start, size - WORD)
    lanes = [load(text + inside.lane(lane), I64) for lane in range(start.lanes)]
    return (from_lanes(lanes) if lanes else load(text + inside, I64)) >> (start - inside) * 8


@kernel
def hashes(
    task: Task,
    text: Value,
    size: Value,
    bounds: Value,
    width: Value,
    rows: Value,
    columns: Value,
    count: Value,
    out: Value,
) -> None:
    """Each field's 64-bit hash."""
    for place, _, start, end in _cells(bounds, width, rows, columns, count):
        state, at = Variable((end - start + 1) * MIXERS[0]), Variable(start)
        with repeat(lambda: lane_bits(at.value < end) != 0):  # noqa: B023
            beyond = 8 * (WORD - minimum(end - at.value, WORD))
            mixed = (state.value ^ (_word(text, size, at.value) << beyond)) * MIXERS[1]
            mixed = (mixed ^ (mixed >> 32)) * MIXERS[2]
            state.value = select(at.value < end, mixed ^ (mixed >> 29), state.value)
            at.value += WORD
        store(Array(out).at(place), state.value)


def _whole_number(word: Value, length: Value) -> tuple[Value, Value]:
    """Whether a word starts with `length` digits, which may be none, and their value."""
    half_unused = 4 * (WORD - minimum(length, WORD))  # A shift by all 64 bits is undefined.
    digits = (word ^ _EACH_BYTE * ord("0")) << half_unused << half_unused
    fits = ((digits + _EACH_BYTE * (127 - 9)) | digits) >> 7 & _EACH_BYTE == 0
    for bits, mask in ((8, 0x00FF00FF00FF00FF), (16, 0x0000FFFF0000FFFF), (32, 0xFFFFFFFF)):
        digits = (digits * 10 ** (bits // 8) + (digits >> bits)) & mask  # joins neighbours
    return fits & (length <= WORD), digits


@kernel
def numbers(
    task: Task,
    text: Value,
    size: Value,
    bounds: Value,
    width: Value,
    rows: Value,
    columns: Value,
    count: Value,
    out: Value,
) -> None:
    """Each field as float64, NaN if it is empty. Returns 1 if any is not a short decimal."""
    for place, first, start, end in _cells(bounds, width, rows, columns, count):
        fits, whole = _whole_number(_word(text, size, start), end - start)
        store(Array(out).at(place), select(end == start, math.nan, whole.to(I32).to(F64)))
        others = Variable(lane_bits(~fits))
        with repeat(lambda: others.value != 0):  # noqa: B023
            lane = intrinsic("cttz", others.value, as_value(0, I1))
            start, end = _span(bounds, first + lane * width)
            fits, Array(out, F64)[place + lane] = Utf8(text + start, end - start).decimal()
            task.fail_if(~fits)
            others.value &= others.value - 1


class ListedFields(NamedTuple):
    """Some rows of one column."""

    text: Any
    size: Any
    bounds: Any
    width: Any
    column: Any
    rows: Any  # their int64 numbers
    count: Any


def _listed(listed: ListedFields) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over the fields, while later ones are being fetched: each one's place, start and end."""

    def field(place: Value) -> Value:
        return Array(listed.rows)[minimum(place, listed.count - 1)] * listed.width + listed.column

    with loop(0, listed.count) as place:
        prefetch(Array(listed.bounds, I32).at(field(place + 32)))
        prefetch(listed.text + _span(listed.bounds, field(place + 16))[0], WORD)
        yield place, *_span(listed.bounds, field(place))


@kernel
def are_codes(task: Task, listed: ListedFields, out: Value) -> None:
    """Write a byte for each listed field: whether it is a code, as `FieldColumn` defines that."""
    text, size = listed.text, listed.size
    for number, start, end in _listed(listed):
        letters, others = Variable(0), Variable(0)
        with loop(start, end, WORD) as at:
            word = _word(text, size, at).cast(vector(I8, WORD))
            inside = (1 << minimum(end - at, WORD)) - 1
            own = lane_bits(~((word | 32) - ord("a")).outside(26) | (word == ord("_")))
            letters.value |= own & inside
            others.value |= lane_bits((word - ord("0")).outside(10)) & ~own & inside
        is_padded = (letters.value == 0) & (Array(text, I8)[start] == ord("0"))
        Array(out, I8)[number] = (others.value == 0) & (end - start >= SHORTEST_CODE) & ~is_padded


@kernel
def lines(task: Task, listed: ListedFields, out: Value, room: Value) -> None:
    """Return the size of the fields with a line end each, and copy those that have `room`.

    `out` has a `WORD` to spare.
    """
    total = Variable(0)
    for _, start, end in _listed(listed):
        with when(total.value + (end - start) < room, likely=True):
            with loop(start, end, WORD) as at:
                store(out + total.value + (at - start), _word(listed.text, listed.size, at))
            Array(out + total.value, I8)[end - start] = ord("\n")
        total.value += end - start + 1
    task.report(total.value)
