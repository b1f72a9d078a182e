"""The fields of delimited text, where they lie. Polars' parser is the plain twin.

*Bounds* are int32: -1, and then where each field's separator or line end stands, row by row.
"""

from collections.abc import Iterator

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
    intrinsic,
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


@kernel
def split(
    task: Task, text: Value, size: Value, separator: Value, fields: Value, bounds: Value
) -> None:
    """Write the bounds. Returns 1 unless there are just so many `fields`, all of them bare.

    A bare field is printable ASCII, without quotes, and with no space at either end.
    """
    source, out, tail = Array(text, I8), Array(bounds, I32), local_array(I8, _BLOCK)
    whole = size - size % _BLOCK
    with loop(0, _BLOCK) as place:
        tail[place] = select(whole + place < size, source[minimum(whole + place, size - 1)], 126)
    out[0] = -1
    found, spaces = Variable(0), Variable(0)
    with loop(0, size, _BLOCK) as first:
        block = load(select(first < whole, text + first, tail.address), vector(I8, _BLOCK))
        ends = ((block == separator.to(I8)) | (block == ord("\n"))).cast(I64)
        odd = ((block < ord(" ")) | (block == ord('"'))).cast(I64)  # bytes past ASCII are negative
        task.fail_if(((odd & ~ends) != 0) | (found.value > fields))
        spaces.value |= (block == ord(" ")).cast(I64)
        left, written = Variable(ends), Variable(found.value)
        with repeat(lambda: left.value != 0):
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
) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over the listed columns' fields: the place in a [count, rows] result, start and end."""
    with loop(0, rows, _TILE) as first, loop(0, count) as number:
        column = Array(columns)[number]
        with loop(first, minimum(first + _TILE, rows)) as row:
            yield number * rows + row, *_span(bounds, row * width + column)


def _word(text: Value, size: Value, start: Value) -> Value:
    """The eight bytes from `start`, with zeros for those past the text."""
    inside = minimum(start, size - WORD)
    return load(text + inside, I64) >> (start - inside) * 8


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
    for place, start, end in _cells(bounds, width, rows, columns, count):
        state = Variable((end - start + 1) * MIXERS[0])
        with loop(start, end, WORD) as at:
            beyond = 8 * (WORD - minimum(end - at, WORD))
            mixed = (state.value ^ (_word(text, size, at) << beyond)) * MIXERS[1]
            mixed = (mixed ^ (mixed >> 32)) * MIXERS[2]
            state.value = mixed ^ (mixed >> 29)
        Array(out)[place] = state.value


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
    for place, start, end in _cells(bounds, width, rows, columns, count):
        fits, whole = _whole_number(_word(text, size, start), end - start)
        # Logs mix empty and filled cells at random, so this takes no branch.
        nan_if_empty = (end - start - 1) >> 52 << 51
        Array(out)[place] = whole.to(F64).view(I64) | nan_if_empty
        with when(~fits, likely=False):
            fits, Array(out, F64)[place] = Utf8(text + start, end - start).decimal()
            task.fail_if(~fits)


@kernel
def are_codes(
    task: Task, text: Value, size: Value, bounds: Value, fields: Value, count: Value, out: Value
) -> None:
    """Write a byte for each listed field: whether it is a code, as `FieldColumn` defines that."""
    with loop(0, count) as number:
        prefetch(Array(bounds, I32).at(Array(fields)[minimum(number + 16, count - 1)]))
        prefetch(text + _span(bounds, Array(fields)[minimum(number + 8, count - 1)])[0], WORD)
        start, end = _span(bounds, Array(fields)[number])
        letters, digits = Variable(0), Variable(0)
        with loop(start, end) as at:
            byte = Array(text, I8)[at]
            letters.value += (~((byte | 32) - ord("a")).outside(26) | (byte == ord("_"))).to(I64)
            digits.value += (~(byte - ord("0")).outside(10)).to(I64)
        is_padded = (letters.value == 0) & (Array(text, I8)[start] == ord("0"))
        is_long = end - start >= SHORTEST_CODE
        Array(out, I8)[number] = (
            (letters.value + digits.value == end - start) & is_long & ~is_padded
        )


@kernel
def lines(
    task: Task, text: Value, size: Value, bounds: Value, fields: Value, count: Value, out: Value
) -> None:
    """Copy the listed fields, each with a line end. `out` has a `WORD` to spare."""
    cursor = Variable(out)
    with loop(0, count) as number:
        start, end = _span(bounds, Array(fields)[number])
        with loop(start, end, WORD) as at:
            store(cursor.value + (at - start), _word(text, size, at))
        Array(cursor.value, I8)[end - start] = ord("\n")
        cursor.value += end - start + 1
