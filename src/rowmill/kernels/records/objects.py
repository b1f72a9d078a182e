"""Python's strings and numbers, read through its C interface under the interpreter's lock."""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

from rowmill.kernels.jit import compiler
from rowmill.kernels.jit.code import (
    F64,
    I8,
    I32,
    I64,
    Operand,
    Value,
    Variable,
    as_value,
    builder,
    load,
    local_array,
    loop,
    repeat,
    select,
    when,
)
from rowmill.kernels.jit.interfaces import TYPE_AT, Interfaces, table

_MOST_DIGITS = 15  # so many are exact in float64, and one division then rounds correctly


def holding_the_lock(emit: Callable[..., Value], words: int) -> Callable[[], Callable[..., int]]:
    """Declare `emit(python, word..., object) -> int64`. Calling the result compiles it."""

    def body(addresses: Value, *arguments: Value) -> None:
        builder().ret(emit(Interpreter(addresses), *arguments).ir)

    @functools.cache
    def compiled() -> Callable[..., int]:
        signature = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * (words + 2), ctypes.py_object)
        address = compiler.build(emit.__name__.strip("_"), body, words + 2, I64)
        return functools.partial(signature(address), table())

    return compiled


class Utf8(NamedTuple):
    """The bytes of a text. `start` is 0 where there is none."""

    start: Value
    size: Value

    def byte(self, position: Operand) -> Value:
        return load(self.start + position, I8).to(I64, signed=False)

    def hash(self) -> Value:
        state = Variable(0x2545F4914F6CDD1D)
        with loop(0, self.size) as position:
            mixed = (state.value ^ self.byte(position)) * 0x61C8864680B583EB
            state.value = mixed ^ (mixed >> 29)
        return state.value

    def decimal(self) -> tuple[Value, Value]:
        """Whether this is a short number such as -12.5 or is empty, and its value or NaN."""
        negative = Variable(0)
        with when(self.size > 0):
            negative.value = (self.byte(0) == ord("-")).to(I64)
        whole, digits, points, scale = Variable(0), Variable(0), Variable(0), Variable(1)
        with loop(negative.value, self.size) as position:
            digit = self.byte(position) - ord("0")
            is_digit = ~digit.outside(10)
            whole.value = select(is_digit, whole.value * 10 + digit, whole.value)
            scale.value = select(is_digit & (points.value > 0), scale.value * 10, scale.value)
            digits.value += is_digit.to(I64)
            points.value += (digit == ord(".") - ord("0")).to(I64)
        fits = (negative.value + digits.value + points.value == self.size) & (points.value < 2)
        fits = fits & (digits.value > 0) & (digits.value <= _MOST_DIGITS)
        signed = select(negative.value > 0, 0 - whole.value, whole.value)
        number = select(self.size == 0, float("nan"), signed.to(F64) / scale.value.to(F64))
        return fits | (self.size == 0), number


class Interpreter(Interfaces):
    """Emits calls that run no Python code of a value's own, and leave no exception set."""

    def has_type(self, value: Value, kind: type) -> Value:
        """Exactly that type: a subclass may be spelled otherwise, as `bool` is."""
        return load(value + TYPE_AT, I64) == self.address_of(kind)

    def whole_number(self, value: Value) -> tuple[Value, Value]:
        """Whether an `int` fits int64, and its value."""
        overflow = local_array(I32, 1)
        number = self.call("PyLong_AsLongLongAndOverflow", value, overflow.address)
        return overflow[0] == 0, number

    def text(self, value: Value) -> Utf8:
        """A `str`, an `int` from 0 up as its digits, or None as the empty text."""
        start, size, digits = Variable(0), local_array(I64, 1), local_array(I8, 20)
        size[0] = 0
        with when(self.has_type(value, str), likely=True):
            start.value = self.call("PyUnicode_AsUTF8AndSize", value, size.address)
            with when(start.value == 0, likely=False):  # it has a lone surrogate
                self.call("PyErr_Clear", result=None)
                size[0] = 0
        with when(self.has_type(value, type(None))):
            start.value = digits.address
        with when(self.has_type(value, int)):
            fits, number = self.whole_number(value)
            with when(fits & (number >= 0)):
                rest = Variable(number)
                with repeat(lambda: (rest.value > 0) | (size[0] == 0)):
                    size[0] += 1
                    digits[20 - size[0]] = rest.value % 10 + ord("0")
                    rest.value = rest.value // 10
                start.value = digits.at(20 - size[0])
        return Utf8(start.value, size[0])

    def number(self, value: Value) -> tuple[Value, Value]:
        """Whether this is plainly a number or missing, and its value or NaN."""
        known, number = Variable(0), Variable(as_value(0, F64))
        with when(self.has_type(value, float)):
            known.value, number.value = 1, self.call("PyFloat_AsDouble", value, result=F64)
        with when(self.has_type(value, int)):
            fits, whole = self.whole_number(value)
            known.value, number.value = fits.to(I64), whole.to(F64)
        with when(known.value == 0):
            text = self.text(value)
            fits, number.value = text.decimal()
            known.value = (fits & (text.start != 0)).to(I64)
        return known.value != 0, number.value
