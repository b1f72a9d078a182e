"""One record, a Python dict, to its numbers and table rows.

This encodes only the usual values, and lists the columns that it leaves to Python.
`recipes.data.values` defines the result for all of them.
"""

import enum
from typing import Any, NamedTuple

from rowmill.kernels.jit.code import (
    F64,
    I32,
    I64,
    Array,
    Value,
    Variable,
    as_value,
    call,
    either,
    loop,
    maximum,
    record,
    select,
    when,
)
from rowmill.kernels.keys.index import HashIndex
from rowmill.kernels.records.objects import Interpreter, Utf8, holding_the_lock

_SHORTEST_WORD = 6  # Shorter ones may be another spelling of a value, as FALSE, NaN and 1e5 are.


class Handling(enum.IntEnum):
    """What the kernel may do with a column."""

    NOTHING = 0
    NUMBER = 1
    TYPED_NUMBER = 2  # leave text, whose point may mark thousands
    KNOWN_TOKEN = 3  # look its value up
    ANY_TOKEN = 4  # also give row 0 to a value that is not there and has no other spelling


class ColumnPlan(NamedTuple):
    """int64 fields in memory."""

    name: Any  # the address of the key
    handling: Any
    slots: Any  # of the column's `HashIndex`
    room: Any


class RecordJob(NamedTuple):
    """int64 fields in memory. Each array has an item for each column, the numeric ones first."""

    columns: Any
    count: Any
    numbers: Any  # float64
    rows: Any  # int32
    work: Any  # two int64
    left: Any  # int32: the positions of the columns that are not done
    runner: Any  # which is given `launches` if no column is left
    launches: Any
    size: Any
    longest: Any  # in bytes; a longer text is left, to be refused


def has_no_other_spelling(text: Utf8) -> Value:
    """Return true only where cleaning and `recipes.data.values.identity` change nothing."""

    def kind(byte: Value) -> Value:
        is_letter = ~((byte | 32) - ord("a")).outside(26) | (byte == ord("_"))
        other = select((byte - ord("!")).outside(94), blank, mark)
        return select((byte - ord("0")).outside(10), select(is_letter, letter, other), digit)

    digit, letter, mark, blank = range(4)  # all that is not ASCII counts as blank
    worst, first = Variable(digit), Variable(0)
    with loop(0, text.size) as position:
        worst.value = maximum(worst.value, kind(text.byte(position)))
        first.value = text.byte(0)
    is_number = (worst.value == digit) & ((first.value != ord("0")) | (text.size == 1))
    is_word = (worst.value == letter) | ((worst.value == mark) & (kind(first.value) == letter))
    return is_number | (is_word & (text.size >= _SHORTEST_WORD))


def _encode_record(python: Interpreter, address: Value, given: Value) -> Value:
    """`given` is exactly a dict. Returns how many columns are left."""
    job = RecordJob(*record(address, 0, len(RecordJob._fields)))
    hashes, is_hashed = Array(job.work, stride=16), Array(job.work + 8, stride=16)
    left = Variable(0)

    def plan(position: Value) -> tuple[ColumnPlan, HashIndex]:
        column = ColumnPlan(*record(job.columns, position, len(ColumnPlan._fields)))
        return column, HashIndex(column.slots, column.room, as_value(0))

    def leave(position: Value) -> None:
        Array(job.left, I32)[left.value] = position
        left.value += 1

    # All the slots are asked for before any is read, so that their cache misses overlap.
    with loop(0, job.count) as position:
        column, index = plan(position)
        value, done = python.call("PyDict_GetItem", given, column.name), Variable(0)
        is_hashed[position] = 0
        with when((value != 0) & (column.handling != Handling.NOTHING), likely=True):
            with either(column.handling < Handling.KNOWN_TOKEN) as (number, token):
                with number:
                    known, Array(job.numbers, F64)[position] = python.number(value)
                    is_typed_only = column.handling == Handling.TYPED_NUMBER
                    done.value = (known & ~(is_typed_only & python.has_type(value, str))).to(I64)
                with token:
                    text = python.text(value)
                    with when(text.start != 0, likely=True):
                        hashes[position] = hashed = text.hash()
                        index.fetch(hashed)
                        is_hashed[position], done.value = 1, 1
        with when(done.value == 0, likely=False):
            leave(position)

    with loop(0, job.count) as position:
        with when(is_hashed[position] != 0):
            column, index = plan(position)
            row = index.get(hashes[position])
            Array(job.rows, I32)[position] = maximum(row, 0)
            with when(row < 0):
                value, is_new = python.call("PyDict_GetItem", given, column.name), Variable(0)
                with when((value != 0) & (column.handling == Handling.ANY_TOKEN)):
                    text = python.text(value)
                    is_plain = has_no_other_spelling(text) & (text.size <= job.longest)
                    is_new.value = (is_plain & (text.start != 0)).to(I64)
                with when(is_new.value == 0):
                    leave(position)

    with when(left.value == 0, likely=True):
        call(job.runner, job.launches, job.size, 1, 0, result=I64)
    return left.value


def _enter_tokens(
    python: Interpreter, slots: Value, room: Value, rows: Value, count: Value, tokens: Value
) -> Value:
    """Give each of a list's `count` tokens its int32 row, unless it has one."""
    index = HashIndex(slots, room, as_value(0))
    with loop(0, count) as position:
        text = python.text(python.call("PyList_GetItem", tokens, position))
        index.setdefault(text.hash(), Array(rows, I32)[position])
    return as_value(0)


def _find_token(python: Interpreter, slots: Value, room: Value, token: Value) -> Value:
    """Return a token's row, or 0."""
    text = python.text(token)
    row = HashIndex(slots, room, as_value(0)).get(text.hash())
    return select(text.start == 0, 0, maximum(row, 0))


encode_record = holding_the_lock(_encode_record, 1)
enter_tokens = holding_the_lock(_enter_tokens, 4)
find_token = holding_the_lock(_find_token, 2)
