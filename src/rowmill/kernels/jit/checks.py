"""Checking natively that Python objects and tensors are as they were.

In Python, the checks before a small call take longer than its kernels do. Here they are
calls of the C interfaces of Python and torch, made while holding the interpreter's lock. Each
*probe* gives a few words. The first run logs them, and later runs compare theirs with that log.
"""

import ctypes
import enum
import functools
import sys
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from rowmill.kernels.jit import compiler, launch
from rowmill.kernels.jit.code import (
    I32,
    I64,
    Array,
    Operand,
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
from rowmill.kernels.jit.launch import address_of

_PYTHON = (
    *("PyObject_GetItem", "PyObject_GetAttr", "PyObject_CallOneArg", "PyObject_Type"),
    *("PyObject_Size", "PyTuple_GetItem", "Py_DecRef", "PyErr_Clear"),
    *("PyEval_SaveThread", "PyEval_RestoreThread", "PyTuple_New", "PyTuple_SetItem", "Py_IncRef"),
    *("PyMem_RawMalloc", "PyMem_RawFree", "PyErr_ExceptionMatches", "PyErr_Occurred"),
)
_TORCH = ("layout", "device_type", "dtype", "dim", "sizes", "strides", "data_ptr")
_MISSES = (LookupError, AttributeError)  # Any other error of a probe, such as Ctrl-C, is raised.

# CPython's objects begin with a header that ends in their type. Lists and dicts go on with their
# length, and up to Python 3.12 dicts with a number that every change replaces.
_TYPE_AT, _LENGTH_AT, _VERSION_AT = (object.__basicsize__ + offset for offset in (-8, 0, 8))
_DICTS, _DICTS_HAVE_VERSIONS = (dict, OrderedDict), sys.version_info < (3, 13)


class Probe(enum.IntEnum):
    """What to find out about `(first, second)`. The first five are positions in `_PYTHON`."""

    ITEM = 0  # which object `first[second]` is
    ATTRIBUTE = 1  # likewise `getattr(first, second)`
    RESULT = 2  # likewise `first(second)`
    TYPE = 3
    LENGTH = 4
    TENSOR = 5  # its type, shape and strides. Its address too, unless it is an `Argument`.
    # Quicker forms of those, which `Checks` puts in their place.
    WORD = 6  # what stands at the address `first`
    VERSION = 7  # likewise. While that is as it was, so are the `second` probes that follow.


class Argument(int):
    """In a probe, this stands for an item of the tuple that is passed to the check."""


def _words_of(probes: Sequence[tuple[Probe, Any, Any]]) -> array:
    """The probes as the check reads them, with those of each dict under its version."""
    by_dict: dict[int, list[tuple[int, int, int]]] = {}
    others: list[tuple[int, int, int]] = []
    for kind, *operands in probes:
        first, second = (~x if type(x) is Argument else id(x) for x in operands)
        holder, words = type(operands[0]), (kind, first, second)
        if kind is Probe.TYPE and holder is not Argument:
            words = (Probe.WORD, first + _TYPE_AT, 0)
        elif kind is Probe.LENGTH and holder in (*_DICTS, list):
            words = (Probe.WORD, first + _LENGTH_AT, 0)
        in_dict = holder in _DICTS and kind in (Probe.ITEM, Probe.LENGTH) and second >= 0
        (by_dict.setdefault(first, []) if in_dict else others).append(words)
    listed: list[tuple[int, int, int]] = []
    for address, own in by_dict.items():
        if _DICTS_HAVE_VERSIONS and any(kind is Probe.ITEM for kind, _, _ in own):
            listed.append((Probe.VERSION, address + _VERSION_AT, len(own)))
        listed += own
    return array("q", [word for words in listed + others for word in words])


@functools.cache
def _functions() -> array:
    python = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p) for name in _PYTHON]
    found = [launch.find_in_torch(f"aoti_torch_get_{name}") for name in _TORCH]
    return array("q", [function.value or 0 for function in python] + found)


def available() -> bool:
    """Whether this build of torch has the functions that the probes call."""
    return all(_functions())


class Checklist(NamedTuple):
    """What native code is given of a `Checks`."""

    functions: Any
    misses: Any
    probes: Any
    count: Any
    log: Any

    def call(self, name: str, *arguments: Operand, result: Any = I64) -> Value:
        function = Array(self.functions)[(*_PYTHON, *_TORCH).index(name)]
        return call(function, *arguments, result=result)


def handle_of(tensor: Value) -> Value:
    """A tensor as torch's C interface takes it: the place of the pointer in its Python object."""
    example = torch.Tensor()
    words = (ctypes.c_size_t * (torch.Tensor.__basicsize__ // 8)).from_address(id(example))
    return tensor + 8 * list(words).index(example._cdata)


def _emit_check(header: Value, logs: Value, arguments: Value, addresses: Value) -> None:
    """Returns 1 if all is as in the log. Writes the address of each argument that is probed."""
    own = Checklist(*record(header, 0, len(Checklist._fields)))
    cursor, answer = Variable(own.log), local_array(I64, 1)

    def fail_if(condition: Value) -> None:
        with when(condition, likely=False):
            with when(own.call("PyErr_ExceptionMatches", own.misses, result=I32) != 0):
                own.call("PyErr_Clear", result=None)
            builder().ret(I64(0))

    def expect(word: Value) -> None:
        with when(logs != 0, likely=False):
            Array(cursor.value)[0] = word
        fail_if(Array(cursor.value)[0] != word)
        cursor.value += 8

    def resolved(operand: Value) -> Value:
        found = Variable(operand)
        with when(operand < 0):
            found.value = own.call("PyTuple_GetItem", arguments, ~operand)
            fail_if(found.value == 0)
        return found.value

    def probe_object(kind: Value, first: Value, second: Value) -> None:
        result = Variable(0)
        with either(kind == Probe.WORD) as (word, called):
            with word:
                result.value = Array(first)[0]
            with called:
                function = Array(own.functions)[kind]
                result.value = call(function, resolved(first), resolved(second), result=I64)
                with when(kind != Probe.LENGTH):
                    fail_if(result.value == 0)
                    own.call("Py_DecRef", result.value, result=None)
        expect(result.value)

    def probe_tensor(given: Value) -> None:
        handle = handle_of(resolved(given))

        def of_tensor(name: str) -> Value:
            answer[0] = 0
            fail_if(own.call(name, handle, answer.address, result=I32) != 0)
            return answer[0]

        for name in ("layout", "device_type", "dtype"):
            expect(of_tensor(name))
        expect(rank := of_tensor("dim"))
        for name in ("sizes", "strides"):
            numbers = Array(of_tensor(name))
            with loop(0, rank) as axis:
                expect(numbers[axis])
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
        with when(kind == Probe.TENSOR):
            probe_tensor(first)
        with when((kind != Probe.VERSION) & (kind != Probe.TENSOR)):
            probe_object(kind, first, second)
    builder().ret(I64(1))


@functools.cache
def check_address() -> int:
    return compiler.build("check_objects", _emit_check, 4, I64)


class Checks:
    """Probes, logged as things are now. `holds()` is true while they find the same.

    Args:
        found: the objects that the probes find, to be kept from giving their addresses to others.
        arguments: for probes of an `Argument`, which `addresses_in` or `Served` can repeat.
    """

    def __init__(
        self, probes: Sequence[tuple[Probe, Any, Any]], found: Any, arguments: tuple = ()
    ) -> None:
        self.probes, self.found, words = probes, found, _words_of(probes)
        size = count = len(words) // 3
        for kind, first, _ in probes:
            if kind is Probe.TENSOR:
                size += 4 + 2 * (arguments[first] if type(first) is Argument else first).dim()
        self._held = words, array("q", bytes(8 * size)), array("q", bytes(8 * len(arguments)))
        listed, log, addresses = map(address_of, self._held)
        functions = address_of(_functions())
        header = Checklist(functions, id(_MISSES), listed, count, log)
        self.header = array("q", header)
        check = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 5)(check_address())
        self._compare = functools.partial(check, address_of(self.header), 0)
        self.holds: Callable[[], int] = functools.partial(self._compare, 0, 0)
        vars(self.holds)["held"] = self._held, self.header, probes, found  # it may outlive this
        if not check(address_of(self.header), 1, id(arguments), addresses):
            raise LookupError("an object changed while it was being probed")

    def addresses_in(self, arguments: tuple) -> array | None:
        """The address of each argument that is probed as a tensor, or None if anything differs."""
        addresses = self._held[-1][:]
        return addresses if self._compare(id(arguments), addresses.buffer_info()[0]) else None
