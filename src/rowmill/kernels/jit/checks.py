"""Checking natively that Python objects and tensors are as they were.

In Python, the checks before a small call take longer than its kernels do. Here they are
calls of the C interfaces of Python and torch, made while holding the interpreter's lock. Each
*probe* gives a few words. The first run logs them, and later runs compare theirs with that log.
"""

import ctypes
import enum
import functools
import itertools
import sys
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rowmill.kernels.jit import compiler
from rowmill.kernels.jit.code import (
    I32,
    I64,
    Array,
    Value,
    Variable,
    builder,
    call,
    either,
    local_array,
    loop,
    record,
    repeat,
    select,
    when,
)
from rowmill.kernels.jit.interfaces import (
    BYTES_AT,
    LENGTH_AT,
    TYPE_AT,
    Interfaces,
    builtin,
    can_read_tensors,
    handle_of,
    table,
)
from rowmill.kernels.jit.launch import address_of

_MISSES = (LookupError, AttributeError)  # Any other error of a probe, such as Ctrl-C, is raised.

# Up to Python 3.12, a dict's length is followed by a number that every change replaces.
_VERSION_AT = LENGTH_AT + 8
_DICTS, _DICTS_HAVE_VERSIONS = (dict, OrderedDict), sys.version_info < (3, 13)


class Probe(enum.IntEnum):
    """This says what to find out about `(first, second)`. The first five call Python."""

    ITEM = 0  # which object `first[second]` is
    ATTRIBUTE = 1  # likewise `getattr(first, second)`
    RESULT = 2  # likewise `first(second)`
    TYPE = 3
    LENGTH = 4
    TENSOR = 5  # its type, shape and strides. Its address too, unless it is an `Argument`.
    FLAT = 6  # likewise, but any size from 1 to 2**31 - 1 will do
    # Quicker forms of those, which `Checks` puts in their place.
    WORD = 7  # what stands at the address `first`
    VERSION = 8  # likewise. While that is as it was, so are the `second` probes that follow.


class Argument(int):
    """In a probe, this stands for an item of the tuple that is passed to the check."""


def _words_of(probes: Sequence[tuple[Probe, Any, Any]]) -> array:
    """Return the probes as the check reads them, with those of each dict under its version."""
    by_dict: dict[int, list[tuple[int, int, int]]] = {}
    others: list[tuple[int, int, int]] = []
    for kind, *operands in probes:
        first, second = (~x if type(x) is Argument else id(x) for x in operands)
        holder, words = type(operands[0]), (kind, first, second)
        if kind is Probe.TYPE and holder is not Argument:
            words = (Probe.WORD, first + TYPE_AT, 0)
        elif kind is Probe.LENGTH and holder in (*_DICTS, list):
            words = (Probe.WORD, first + LENGTH_AT, 0)
        in_dict = holder in _DICTS and kind in (Probe.ITEM, Probe.LENGTH) and second >= 0
        (by_dict.setdefault(first, []) if in_dict else others).append(words)
    listed: list[tuple[int, int, int]] = []
    for address, own in by_dict.items():
        if _DICTS_HAVE_VERSIONS and any(kind is Probe.ITEM for kind, _, _ in own):
            listed.append((Probe.VERSION, address + _VERSION_AT, len(own)))
        listed += own
    return array("q", [word for words in listed + others for word in words])


class _Checklist(NamedTuple):
    table: Any
    misses: Any
    probes: Any
    count: Any
    log: Any


def _emit_check(header: Value, logs: Value, arguments: Value, addresses: Value) -> None:
    """Emit a check that returns 1 if all is as logged, and notes its arguments' addresses."""
    own = _Checklist(*record(header, 0, len(_Checklist._fields)))
    python = Interfaces(own.table)
    cursor, answer = Variable(own.log), local_array(I64, 1)

    def fail_if(condition: Value) -> None:
        with when(condition, likely=False):
            with when(python.call("PyErr_ExceptionMatches", own.misses, result=I32) != 0):
                python.call("PyErr_Clear", result=None)
            builder().ret(I64(0))

    def expect(word: Value) -> None:
        with when(logs != 0, likely=False):
            Array(cursor.value)[0] = word
        fail_if(Array(cursor.value)[0] != word)
        cursor.value += 8

    def resolved(operand: Value) -> Value:
        found = Variable(operand)
        with when(operand < 0):
            found.value = python.call("PyTuple_GetItem", arguments, ~operand)
            fail_if(found.value == 0)
        return found.value

    def probe_object(kind: Value, first: Value, second: Value) -> None:
        result = Variable(0)
        with either(kind == Probe.WORD) as (word, called):
            with word:
                result.value = Array(first)[0]
            with called:
                function = python.addresses[kind]
                result.value = call(function, resolved(first), resolved(second), result=I64)
                with when(kind != Probe.LENGTH):
                    fail_if(result.value == 0)
                    python.call("Py_DecRef", result.value, result=None)
        expect(result.value)

    def probe_tensor(given: Value, is_flat: Value) -> None:
        handle = handle_of(resolved(given))

        def of_tensor(name: str) -> Value:
            answer[0] = 0
            fail_if(python.call(name, handle, answer.address, result=I32) != 0)
            return answer[0]

        for name in ("layout", "device_type", "dtype"):
            expect(of_tensor(name))
        expect(rank := of_tensor("dim"))
        sizes, strides = Array(of_tensor("sizes")), Array(of_tensor("strides"))
        with loop(0, rank) as axis:
            expect(select(is_flat, (sizes[axis] - 1).outside(2**31 - 1).to(I64), sizes[axis]))
            expect(strides[axis])
        address = of_tensor("data_ptr")
        with when(given < 0):
            Array(addresses)[~given] = address
        expect(select(given < 0, (address == 0).to(I64), address))

    def probe_dict(version_at: Value, first: Value, count: Value) -> None:
        logged, version = Array(cursor.value), Array(version_at)[0]
        cursor.value += 8
        with when((logs != 0) | (logged[0] != version), likely=False):
            with loop(first, first + count) as inner:
                probe_object(*record(own.probes, inner, 3))
            logged[0] = version  # what changed was nothing that is watched
        cursor.value = logged.at(count + 1)

    number = Variable(0)
    with repeat(lambda: number.value < own.count):
        kind, first, second = record(own.probes, number.value, 3)
        number.value += 1
        with when(kind == Probe.VERSION):
            probe_dict(first, number.value, second)
            number.value += second
        with when(of_tensor := (kind == Probe.TENSOR) | (kind == Probe.FLAT)):
            probe_tensor(first, kind == Probe.FLAT)
        with when((kind != Probe.VERSION) & ~of_tensor):
            probe_object(kind, first, second)
    builder().ret(I64(1))


@functools.cache
def check_address() -> int:
    return compiler.build("check_objects", _emit_check, 4, I64)


@builtin
def _compare(python: Interfaces, words: Value, arguments: Value) -> None:
    check, header, size = record(words, 0, 3)
    addresses = python.call("PyBytes_FromStringAndSize", 0, size)
    with when(addresses == 0, likely=False):
        builder().ret(I64(0))
    with when(call(check, header, 0, arguments, addresses + BYTES_AT, result=I64) != 0):
        builder().ret(addresses.ir)
    python.call("Py_DecRef", addresses, result=None)
    builder().ret(missed(python, python.address_of(None)).ir)


def missed(python: Interfaces, answer: Value) -> Value:
    """Return a built-in's result for a failed check: `answer`, unless a probe has raised."""
    answer = select(python.call("PyErr_Occurred") == 0, answer, 0)
    python.call("Py_IncRef", answer, result=None)
    return answer


class Checks:
    """This logs probes as things are now. `holds()` is true while they find the same.

    Probes of an `Argument` are repeated by `compare(arguments)`. That gives None if anything
    differs, and else bytes with an int64 for each argument: its address, if probed as a tensor.

    Args:
        found: the objects that the probes find, to be kept from giving their addresses to others.
    """

    def __init__(
        self, probes: Sequence[tuple[Probe, Any, Any]], found: Any, arguments: tuple = ()
    ) -> None:
        if not can_read_tensors():  # Then nothing may hold, and this probe never does.
            probes = [(Probe.RESULT, next, itertools.chain([True], itertools.repeat(False)))]
        self.probes, self.found, words = probes, found, _words_of(probes)
        size = count = len(words) // 3
        for kind, first, _ in probes:
            if kind in (Probe.TENSOR, Probe.FLAT):
                size += 4 + 2 * (arguments[first] if type(first) is Argument else first).dim()
        log, addresses = array("q", bytes(8 * size)), array("q", bytes(8 + 8 * len(arguments)))
        fields = _Checklist(table(), id(_MISSES), address_of(words), count, address_of(log))
        header = array("q", fields)
        self.header, held = address_of(header), (header, words, log, probes, found)
        self.compare = _compare([check_address(), self.header, 8 * len(addresses)], *held)
        self.holds: Callable[[], object] = functools.partial(self.compare, ())
        check = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 5)(check_address())
        if not check(self.header, 1, id(arguments), address_of(addresses)):
            raise LookupError("an object changed while it was being probed")
