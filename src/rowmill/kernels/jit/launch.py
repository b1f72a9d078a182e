"""Declaring kernels, and running their tasks on torch's own thread pool."""

import ctypes
import functools
import inspect
import struct
from array import array
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch

from rowmill.cpu import fork
from rowmill.kernels.jit import compiler
from rowmill.kernels.jit.code import (
    Array,
    Operand,
    Value,
    Variable,
    atomic,
    builder,
    loop,
    repeat,
    when,
)

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
_HEADER = 3  # words before the arguments: result, tasks, workers

# Work is counted in cache lines moved. Less than this is not worth handing to another thread.
_LINES_PER_TASK = 3000
_TASKS_PER_THREAD = 8


def _find_parallel_for() -> Any:
    """`torch_parallel_for` of PyTorch's stable C interface, or None."""
    for library in Path(torch.__file__).parent.glob("lib/*torch_cpu.*"):
        try:
            function = ctypes.CDLL(str(library)).torch_parallel_for
        except (OSError, AttributeError):
            continue
        function.argtypes = [ctypes.c_int64] * 5
        return function
    return None


_parallel_for = _find_parallel_for()


def threads() -> int:
    return 1 if fork.forked or _parallel_for is None else torch.get_num_threads()


def task_count(lines: int) -> int:
    """How many tasks to cut work of this size into: one, or up to a few for each thread."""
    tasks = lines // _LINES_PER_TASK
    if tasks < 2 or (available := threads()) == 1:
        return 1
    return tasks if tasks < available else min(tasks // available, _TASKS_PER_THREAD) * available


class Task:
    """What a kernel's body knows of the task that it is running."""

    def __init__(self, index: Value, count: Value, result: Value, mirrored: Value) -> None:
        self.index, self.count, self._result, self._mirrored = index, count, result, mirrored

    def share(self, total: Value) -> tuple[Value, Value]:
        """This task's part of `range(total)`."""
        return total * self.index // self.count, total * (self.index + 1) // self.count

    def backwards(self) -> "Task":
        """The same tasks, with each worker starting on what an earlier kernel's did last."""
        return Task(self._mirrored, self.count, self._result, self.index)

    def report(self, number: Operand) -> None:
        """A launch returns the largest number that any task reported, or 0."""
        atomic("max", self._result, number)

    def fail_if(self, condition: Value) -> None:
        """Stop this thread, and make the launch return 1."""
        with when(condition, likely=False):
            self.report(1)
            builder().ret_void()


def _emit_worker(
    body: Callable[..., None], arity: int, worker: Value, _end: Value, context: Value
) -> None:
    """Run this worker's own range of tasks, then take over what the others have not begun.

    Owning a range keeps a table on the same core from one kernel to the next.
    """
    words = Array(context)
    tasks, workers = words[1], words[2]
    arguments = [words[_HEADER + index] for index in range(arity)]
    with loop(worker, worker + workers) as turn:
        owner = turn % workers
        first, end = tasks * owner // workers, tasks * (owner + 1) // workers
        current = Variable(0)

        def claim() -> Value:
            current.value = first + atomic("add", words.at(owner + (_HEADER + arity)), 1)
            return current.value < end

        with repeat(claim):
            body(Task(current.value, tasks, context, first + end - 1 - current.value), *arguments)


class Kernel:
    """Compiled code. Call it with the number of tasks, then its integers and addresses."""

    def __init__(self, name: str, body: Callable[..., None]) -> None:
        self.name = name
        arity = len(inspect.signature(body).parameters) - 1
        self._pack = struct.Struct(f"{_HEADER + arity}q8x").pack  # with one worker's counter
        self._address = compiler.build(name, functools.partial(_emit_worker, body, arity), 3)
        self._serial = _Entry(self._address)

    def __call__(self, tasks: int, *arguments: int) -> int:
        if tasks <= 1 or (available := threads()) == 1:
            context = array("q", self._pack(0, tasks, 1, *arguments))
            self._serial(0, 1, context.buffer_info()[0])
            return context[0]
        workers = tasks if tasks < available else available
        context = array("q", self._pack(0, tasks, workers, *arguments) + bytes(8 * workers))
        if _parallel_for(0, workers, 1, self._address, context.buffer_info()[0]):
            raise RuntimeError("torch's thread pool could not run a kernel")
        return context[0]


def kernel(body: Callable[..., None]) -> Callable[..., Kernel]:
    """Declare `body(variant..., /, task, argument...)` as a family of kernels.

    The positional-only parameters are fixed at compile time. Calling the result with them gives
    that variant's `Kernel`; the parameters after `task` are its run-time int64 arguments.
    """

    @functools.cache
    def variant(*fixed: Hashable) -> Kernel:
        return Kernel(body.__name__, functools.partial(body, *fixed))

    variant.__doc__ = body.__doc__
    return variant


def address_of(numbers: array) -> int:
    return numbers.buffer_info()[0]
