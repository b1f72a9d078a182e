"""Checking natively that Python objects and tensors are as they were.

In Python, the checks before a small call take longer than its kernels do. Here they are
calls of the C interfaces of Python and torch, made while holding the interpreter's lock. Each
*probe* gives a few words. The first run logs them, and later runs compare theirs with that log.
"""

import ctypes
import enum
import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
    select,
    when,
)
from rowmill.kernels.jit.launch import address_of

_PYTHON = (
    *("PyObject_GetItem", "PyObject_GetAttr", "PyObject_CallOneArg", "PyObject_Type"),
    *("PyObject_Size", "PyTuple_GetItem", "PyLong_AsVoidPtr", "Py_DecRef", "PyErr_Clear"),
    *("PyEval_SaveThread", "PyEval_RestoreThread"),
)
_TORCH = ("layout", "device_type", "dtype", "dim", "sizes", "strides", "data_ptr")
_POINTER_NAME = "_cdata"  # of a tensor's attribute. Torch's handle is the address of that pointer.
MOST_ARGUMENTS, STACK_BYTES = 128, 64 << 10


class Probe(enum.IntEnum):
    """What to find out about `(first, second)`. The first five are positions in `_PYTHON`."""

    ITEM = 0  # which object `first[second]` is
    ATTRIBUTE = 1  # likewise `getattr(first, second)`
    RESULT = 2  # likewise `first(second)`
    TYPE = 3
    LENGTH = 4
    TENSOR = 5  # its type, shape and strides. Its address too, unless it is an `Argument`.


class Argument(int):
    """In a probe, this stands for an item of the tuple that is passed to the check."""


@functools.cache
def _functions() -> array:
    python = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p) for name in _PYTHON]
    found = [launch.find_in_torch(f"aoti_torch_get_{name}") for name in _TORCH]
    return array("q", [function.value or 0 for function in python] + found)


def available() -> bool:
    """Whether this build of torch has the functions that the probes call."""
    return all(_functions())


class _Checklist(NamedTuple):
    functions: Any
    pointer_name: Any
    probes: Any
    count: Any
    log: Any

    def call(self, name: str, *arguments: Operand, result: Any = I64) -> Value:
        function = Array(self.functions)[(*_PYTHON, *_TORCH).index(name)]
        return call(function, *arguments, result=result)


def _emit_check(header: Value, logs: Value, arguments: Value, addresses: Value) -> None:
    """Returns 1 if all is as in the log. Writes the address of each argument that is probed."""
    own = _Checklist(*record(header, 0, len(_Checklist._fields)))
    cursor, cells = Variable(own.log), local_array(I64, 2)

    def fail_if(condition: Value) -> None:
        with when(condition, likely=False):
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

    def of_tensor(name: str) -> Value:
        cells[1] = 0
        fail_if(own.call(name, cells.at(0), cells.at(1), result=I32) != 0)
        return cells[1]

    with loop(0, own.count) as number:
        kind, given, second = record(own.probes, number, 3)
        first = resolved(given)
        with either(kind == Probe.TENSOR) as (tensor, other):
            with other:
                result = call(Array(own.functions)[kind], first, resolved(second), result=I64)
                with when(kind != Probe.LENGTH):
                    fail_if(result == 0)
                    own.call("Py_DecRef", result, result=None)
                expect(result)
            with tensor:
                pointer = own.call("PyObject_GetAttr", first, own.pointer_name)
                fail_if(pointer == 0)
                cells[0] = own.call("PyLong_AsVoidPtr", pointer)
                own.call("Py_DecRef", pointer, result=None)
                for name in ("layout", "device_type", "dtype"):
                    expect(of_tensor(name))
                expect(rank := of_tensor("dim"))
                for name in ("sizes", "strides"):
                    numbers = Array(of_tensor(name))
                    with loop(0, rank) as axis:
                        expect(numbers[axis])
                address = of_tensor("data_ptr")
                with either(given < 0) as (passed, held):
                    with passed:
                        expect((address == 0).to(I64))
                        Array(addresses)[~given] = address
                    with held:
                        expect(address)
    builder().ret(I64(1))


@functools.cache
def _check() -> int:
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
        self.probes, self.found, words, size = probes, found, array("q"), 0
        for kind, *operands in probes:
            words.extend([kind, *(~x if type(x) is Argument else id(x) for x in operands)])
            tensor = arguments[operands[0]] if type(operands[0]) is Argument else operands[0]
            size += 6 + 2 * tensor.dim() if kind is Probe.TENSOR else 1
        self._held = words, array("q", bytes(8 * size)), array("q", bytes(8 * len(arguments)))
        listed, log, addresses = map(address_of, self._held)
        header = _Checklist(address_of(_functions()), id(_POINTER_NAME), listed, len(probes), log)
        self.header = array("q", header)
        check = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 5)(_check())
        self._compare = functools.partial(check, address_of(self.header), 0)
        self.holds: Callable[[], int] = functools.partial(self._compare, 0, 0)
        vars(self.holds)["held"] = self._held, self.header, probes, found  # it may outlive this
        if not check(address_of(self.header), 1, id(arguments), addresses):
            raise LookupError("an object changed while it was being probed")

    def addresses_in(self, arguments: tuple) -> array | None:
        """The address of each argument that is probed as a tensor, or None if anything differs."""
        addresses = self._held[-1][:]
        return addresses if self._compare(id(arguments), addresses.buffer_info()[0]) else None


class _Service(NamedTuple):
    check: Any
    checklist: Any
    runner: Any
    words: Any
    word_count: Any
    first_launch: Any  # among the words
    blanks: Any  # records of a word's position, a position in `addresses`, and a distance
    blank_count: Any
    memory: Any  # the position in `addresses` of the call's memory. That of its words follows.


def _emit_serve(header: Value, arguments: Value, memory: Value) -> None:
    own = _Service(*record(header, 0, len(_Service._fields)))
    addresses, stack = local_array(I64, MOST_ARGUMENTS + 2), local_array(I64, STACK_BYTES // 8 + 16)
    with when(call(own.check, own.checklist, 0, arguments, addresses.address, result=I64) == 0):
        builder().ret(I64(0))
    addresses[own.memory] = select(memory == 0, (stack.at(own.word_count) + 63) & -64, memory)
    addresses[own.memory + 1] = stack.address
    with loop(0, own.word_count) as place:
        stack[place] = Array(own.words)[place]
    with loop(0, own.blank_count) as number:
        place, source, distance = record(own.blanks, number, 3)
        stack[place] = addresses[source] + distance
    python = _Checklist(*record(own.checklist, 0, len(_Checklist._fields)))
    thread, size = python.call("PyEval_SaveThread"), (own.word_count - own.first_launch) * 8
    failed = call(own.runner, stack.at(own.first_launch), size, 1, 0, result=I64)
    python.call("PyEval_RestoreThread", thread, result=None)
    builder().ret((failed == 0).to(I64).ir)


@functools.cache
def _serve() -> Callable[[int, tuple, int], int]:
    signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.py_object, ctypes.c_int64)
    return signature(compiler.build("check_and_run", _emit_serve, 3, I64))


class Served:
    """`run(tensors, memory)` checks, then runs launches on this thread, and says whether it did.

    With 0 for the address of their `memory`, the launches get what the words leave of the stack.

    Args:
        words: launches from `first_launch` on. They must fit in `STACK_BYTES`.
        blanks: a word's position, what it is to point to, and the distance from that. The
            `tensors` are counted first, then the launches' memory, and then the words.
    """

    def __init__(
        self,
        checks: Checks,
        words: array,
        first_launch: int,
        blanks: Sequence[tuple[int, int, int]],
        tensors: int,
    ) -> None:
        listed = array("q", [word for blank in blanks for word in blank])
        service = _Service(
            check=_check(),
            checklist=address_of(checks.header),
            runner=launch.runner_address(),
            words=address_of(words),
            word_count=len(words),
            first_launch=first_launch,
            blanks=address_of(listed),
            blank_count=len(blanks),
            memory=tensors,
        )
        self._held = checks, words, listed, array("q", service)
        self.run = functools.partial(_serve(), address_of(self._held[-1]))
