"""Calling the C interfaces of Python and torch from emitted code, and emitting built-ins.

Data is read by kernels before torch is loaded, so this does not import it. `ops.backend` does, and
then calls `launch.connect_torch`.
"""

import ctypes
import functools
import sys
from array import array
from collections.abc import Callable, Iterable
from typing import Any

from rowmill.kernels.jit import compiler
from rowmill.kernels.jit.code import I64, Array, Operand, Value, call

# The first five are in the order of `checks.Probe`.
_PYTHON = (
    *("PyObject_GetItem", "PyObject_GetAttr", "PyObject_CallOneArg", "PyObject_Type"),
    *("PyObject_Size", "Py_IncRef", "Py_DecRef", "PyEval_SaveThread", "PyEval_RestoreThread"),
    *("PyErr_Clear", "PyErr_ExceptionMatches", "PyErr_Occurred"),
    *("PyTuple_New", "PyTuple_GetItem", "PyTuple_SetItem", "PyDict_GetItem", "PyList_GetItem"),
    *("PyBytes_FromStringAndSize", "PyUnicode_AsUTF8AndSize", "PyFloat_AsDouble"),
    *("PyLong_FromLongLong", "PyLong_AsLongLongAndOverflow", "PyMem_RawMalloc", "PyMem_RawFree"),
)
_TORCH = ("layout", "device_type", "dtype", "dim", "sizes", "strides", "data_ptr")
_OBJECTS = (str, int, float, type(None), None)
_NAMES = (*_PYTHON, *_TORCH, *_OBJECTS)

# An object's header ends with its type. Lists, dicts and bytes go on with their length.
TYPE_AT, LENGTH_AT = object.__basicsize__ - 8, object.__basicsize__
BYTES_AT = bytes.__basicsize__ - 1
_ONE_ARGUMENT = 8  # CPython's METH_O


def find_in_torch(name: str) -> int:
    """Return the address of a function of PyTorch's stable C interface, or 0 if it is missing."""
    # Except on Windows, the loader also searches the libraries that a library has linked.
    library = "torch_cpu.dll" if sys.platform == "win32" else sys.modules["torch._C"].__file__
    try:
        return ctypes.cast(getattr(ctypes.CDLL(library), name), ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


@functools.cache
def _addresses() -> array:
    """List the functions' addresses, which change by process and so cannot be cached."""
    python = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p) for name in _PYTHON]
    found = [0] * len(_TORCH)  # until `connect_torch`
    return array("q", [*(function.value or 0 for function in python), *found, *map(id, _OBJECTS)])


def connect_torch() -> None:
    """Find the functions that read tensors. Code that is already emitted sees them too."""
    for name in _TORCH:
        _addresses()[_NAMES.index(name)] = find_in_torch(f"aoti_torch_get_{name}")


def table() -> int:
    """Return what emitted code must be given to make an `Interfaces`."""
    return _addresses().buffer_info()[0]


@functools.cache
def _handle_offset() -> int:
    """Return where in its Python object a tensor has its pointer, or 0 if that is not known."""
    example = sys.modules["torch"].Tensor()
    words = (ctypes.c_size_t * (type(example).__basicsize__ // 8)).from_address(id(example))
    return next((8 * at for at, word in enumerate(words) if word == example._cdata), 0)


@functools.cache
def can_read_tensors() -> bool:
    """Return whether emitted code may ask torch about a tensor."""
    return all(_addresses()) and _handle_offset() > 0


class Interfaces:
    """This emits calls of Python's functions, and of torch's `aoti_torch_get_<name>`."""

    def __init__(self, table: Value) -> None:
        self.addresses = Array(table)

    def address_of(self, name: object) -> Value:
        return self.addresses[_NAMES.index(name)]

    def call(self, name: str, *arguments: Operand, result: Any = I64) -> Value:
        return call(self.address_of(name), *arguments, result=result)


def handle_of(tensor: Value) -> Value:
    """Return a tensor as torch's C interface takes it."""
    return tensor + _handle_offset()


def builtin(emit: Callable[[Interfaces, Value, Value], None]) -> Callable[..., Callable[..., Any]]:
    """Declare `emit(interfaces, words, argument)`, which returns a new reference or 0 for an error.

    Calling the result with int64 words, and any objects that those point into, gives a function of
    one argument. It is called as quickly as Python's own; ctypes takes a microsecond more.
    """
    name = emit.__name__.strip("_")

    def body(owner: Value, argument: Value) -> None:
        words = Array(Array(owner + tuple.__basicsize__)[0] + BYTES_AT)
        emit(Interfaces(words[0]), words.at(1), argument)

    @functools.cache
    def definition() -> Any:
        text = ctypes.create_string_buffer(name.encode())
        address = compiler.build(name, body, 2, I64)
        fields = (ctypes.c_int64 * 4)(ctypes.addressof(text), address, _ONE_ARGUMENT, 0)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((text, fields)))  # functions point to these
        return fields

    def make(words: Iterable[int], *held: object) -> Callable[..., Any]:
        owner = (array("q", [table(), *words]).tobytes(), *held)
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
        return signature(("PyCFunction_NewEx", ctypes.pythonapi))(definition(), id(owner), None)

    return make
