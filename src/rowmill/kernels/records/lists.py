"""One column of many records, a Python list, to its numbers or table rows.

As in `encode`, only the usual values are done. Each function returns how many it has left to
Python, and writes their int32 positions to `left`.
"""

from rowmill.kernels.jit.code import (
    F64,
    I32,
    I64,
    Array,
    Value,
    Variable,
    as_value,
    loop,
    maximum,
    record,
    select,
    when,
)
from rowmill.kernels.keys.index import HashIndex
from rowmill.kernels.records.encode import ColumnPlan, Handling, has_no_other_spelling
from rowmill.kernels.records.objects import Interpreter, Utf8, holding_the_lock


def _encode_tokens(
    python: Interpreter,
    plan: Value,
    longest: Value,
    work: Value,
    out: Value,
    left: Value,
    values: Value,
) -> Value:
    """Write an int32 row for each value. `work` has room for their int64 hashes."""
    column = ColumnPlan(*record(plan, 0, len(ColumnPlan._fields)))
    index, count = HashIndex(column.slots, column.room, as_value(0)), Variable(0)
    size, hashes, rows = python.call("PyObject_Size", values), Array(work), Array(out, I32)

    def text_at(position: Value) -> Utf8:
        return python.text(python.call("PyList_GetItem", values, position))

    # All the slots are asked for before any is read, so that their cache misses overlap.
    with loop(0, size) as position:
        text = text_at(position)
        hashes[position] = hashed = text.hash()
        rows[position] = (text.start != 0).to(I64)
        index.fetch(hashed)

    with loop(0, size) as position:
        row = select(rows[position] != 0, index.get(hashes[position]), -1)
        rows[position] = maximum(row, 0)
        with when(row < 0):
            text = text_at(position)
            is_plain = (text.start != 0) & has_no_other_spelling(text) & (text.size <= longest)
            with when(~is_plain | (column.handling != Handling.ANY_TOKEN)):
                Array(left, I32)[count.value] = position
                count.value += 1
    return count.value


def _encode_numbers(
    python: Interpreter, handling: Value, out: Value, left: Value, values: Value
) -> Value:
    """Write a float64 for each value."""
    count = Variable(0)
    with loop(0, python.call("PyObject_Size", values)) as position:
        value = python.call("PyList_GetItem", values, position)
        is_known, Array(out, F64)[position] = python.number(value)
        is_doubtful = (handling == Handling.TYPED_NUMBER) & python.has_type(value, str)
        with when(~is_known | is_doubtful, likely=False):
            Array(left, I32)[count.value] = position
            count.value += 1
    return count.value


encode_tokens = holding_the_lock(_encode_tokens, 5)
encode_numbers = holding_the_lock(_encode_numbers, 3)
