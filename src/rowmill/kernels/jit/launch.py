"""Declaring kernels, and running their tasks on torch's own thread pool.

A *launch* is one prepared call of a kernel, as bytes. Any number of them run in one native call.
"""

import functools
import inspect
import os
import struct
import sys
import types
from array import array
from collections.abc import Callable, Hashable
from typing import Any

from rowmill.cpu import fork
from rowmill.kernels.jit import compiler, interfaces
from rowmill.kernels.jit.code import (
    I32,
    I64,
    Array,
    Operand,
    Value,
    Variable,
    atomic,
    builder,
    call,
    clear,
    local_array,
    loop,
    minimum,
    record,
    repeat,
    when,
)
from rowmill.kernels.jit.interfaces import BYTES_AT, LENGTH_AT, Interfaces, builtin

# A launch is int64s: the kernel's address, the number of tasks, the number of arguments, and those.
Launch = bytes

# A running kernel's context is int64s too: its result, the numbers of tasks and of workers, the
# arguments, and for each worker a count of the tasks that were taken from its range.
_HEADER = 3
_MOST_ARGUMENTS, _MOST_WORKERS = 128, 1024

# Work is counted in cache lines moved. Less than this is not worth handing to another thread.
_LINES_PER_TASK = 3000
_TASKS_PER_THREAD = 8


# Torch's `parallel_for` and its count of threads. Without them, as before torch is loaded or after
# a fork, all is serial.
_pool = array("q", [0, 0])
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=functools.partial(_pool.__setitem__, 0, 0))


def connect_torch() -> None:
    """Let kernels use torch's threads and read its tensors. Those that read data need neither."""
    interfaces.connect_torch()
    _pool[1] = interfaces.find_in_torch("torch_get_num_threads")
    if _pool[1] and not fork.forked:
        _pool[0] = interfaces.find_in_torch("torch_parallel_for")


def threads() -> int:
    return sys.modules["torch"].get_num_threads() if _pool[0] else 1


def pool_address() -> int:
    """Return where native code that runs launches finds the address of `parallel_for`."""
    return _pool.buffer_info()[0]


def task_count(lines: int) -> int:
    """Return how many tasks to cut work of this size into: one, or up to a few for each thread."""
    tasks = lines // _LINES_PER_TASK
    if tasks < 2 or (available := threads()) == 1:
        return 1
    return tasks if tasks < available else min(tasks // available, _TASKS_PER_THREAD) * available


class Task:
    """This says what a kernel's body knows of the task that it is running.

    `worker` numbers the threads of a launch, of which there are no more than it has tasks.
    """

    def __init__(
        self, index: Value, count: Value, worker: Value, result: Value, mirrored: Value
    ) -> None:
        self.index, self.count, self.worker = index, count, worker
        self._result, self._mirrored = result, mirrored

    def share(self, total: Value) -> tuple[Value, Value]:
        """Return this task's part of `range(total)`."""
        return total * self.index // self.count, total * (self.index + 1) // self.count

    def backwards(self) -> "Task":
        """Return the same tasks, with each worker starting on what an earlier kernel's did last."""
        return Task(self._mirrored, self.count, self.worker, self._result, self.index)

    def report(self, number: Operand) -> None:
        """A launch returns the largest number that any task reported, or 0."""
        atomic("max", self._result, number)

    def fail_if(self, condition: Value) -> None:
        """Stop this thread, and make the launch return 1."""
        with when(condition, likely=False):
            self.report(1)
            builder().ret_void()


def _emit_worker(
    body: Callable[..., None], kinds: list[Any], arity: int, worker: Value, _: Value, context: Value
) -> None:
    """Run this worker's own range of tasks, then take over what the others have not begun.

    Owning a range keeps a table on the same core from one kernel to the next.
    """
    words = Array(context)
    tasks, workers = words[1], words[2]
    given = iter([words[_HEADER + index] for index in range(arity)])
    arguments = [
        kind._make(next(given) for _ in kind._fields) if hasattr(kind, "_fields") else next(given)
        for kind in kinds
    ]
    with loop(worker, worker + workers) as turn:
        owner = turn % workers
        first, end = tasks * owner // workers, tasks * (owner + 1) // workers
        current = Variable(0)

        def claim() -> Value:
            current.value = first + atomic("add", words.at(owner + (_HEADER + arity)), 1)
            return current.value < end

        with repeat(claim):
            mirrored = first + end - 1 - current.value
            body(Task(current.value, tasks, worker, context, mirrored), *arguments)


def _emit_runner(launches: Value, size: Value, available: Value, parallel_for: Value) -> None:
    """Run launches in turn, each on a private context, until one has a result other than 0."""
    context = local_array(I64, _HEADER + _MOST_ARGUMENTS + _MOST_WORKERS)
    cursor = Variable(launches)
    with repeat(lambda: cursor.value < launches + size):
        launch = Array(cursor.value)
        address, tasks, arity = launch[0], launch[1], launch[2]
        workers = minimum(minimum(tasks, available), _MOST_WORKERS)
        context[0], context[1], context[2] = 0, tasks, workers
        with loop(_HEADER, arity + _HEADER) as word:
            context[word] = launch[word]
        clear(context.at(arity + _HEADER), workers * 8)
        serial = Variable(1)
        with when(workers > 1):  # if the pool fails, this thread takes the tasks that are left
            status = call(parallel_for, 0, workers, 1, address, context.address, result=I32)
            serial.value = status.to(I64)
        with when(serial.value != 0):
            call(address, 0, 1, context.address)
        with when(context[0] != 0):
            builder().ret(context[0].ir)
        cursor.value = launch.at(arity + _HEADER)
    builder().ret(I64(0))


@functools.cache
def runner_address() -> int:
    """Return what native code calls with launches, their size, 1 and 0 to run them serially."""
    return compiler.build("run_launches", _emit_runner, 4, I64)


@builtin
def _run_bytes(python: Interfaces, words: Value, launches: Value) -> None:
    runner, pool = record(words, 0, 2)
    (parallel_for, count_threads), available = record(pool, 0, 2), local_array(I32, 1)
    available[0] = 1
    with when(parallel_for != 0):
        call(count_threads, available.address, result=I32)
    size, thread = Array(launches + LENGTH_AT)[0], python.call("PyEval_SaveThread")
    result = call(runner, launches + BYTES_AT, size, available[0], parallel_for, result=I64)
    python.call("PyEval_RestoreThread", thread, result=None)
    builder().ret(python.call("PyLong_FromLongLong", result).ir)


@functools.cache
def _runner() -> Callable[[Launch], int]:
    return _run_bytes([runner_address(), pool_address()])


def run(launch: Launch) -> int:
    """Run joined launches until one has a result other than 0, and return that result."""
    return _runner()(launch)


def as_call(launch: Launch) -> tuple[Any, ...]:
    """Return `run(launch)` for later: a function that executes no Python, and its arguments."""
    return _runner(), launch


class Kernel:
    """This is compiled code. Call it with the number of tasks, then its integers and addresses.

    `prepare` takes the same, and gives a `Launch` that is yet to be run. The caller keeps the
    memory that it names alive.
    """

    prepare: Callable[..., Launch]

    def __init__(self, name: str, body: Callable[..., None]) -> None:
        self.name = name
        parameters = list(inspect.signature(body).parameters.values())[1:]
        names = [field for p in parameters for field in getattr(p.annotation, "_fields", [p.name])]
        if len(names) > _MOST_ARGUMENTS:
            raise ValueError(f"kernel {name} has more than {_MOST_ARGUMENTS} arguments")
        worker = functools.partial(
            _emit_worker, body, [p.annotation for p in parameters], len(names)
        )
        self.address = compiler.build(name, worker, 3)
        _runner()  # so that no launch waits for the compiler
        # A function with the kernel's own parameters, so that Python matches their names at its
        # usual speed. `collections.namedtuple` makes its constructor in the same way.
        listed, pack = ", ".join(names), struct.Struct(f"{_HEADER + len(names)}q").pack
        packing = f"_pack({self.address}, _tasks or 1, {len(names)}, {listed})"
        self.prepare = eval(f"lambda _tasks, /, {listed}: {packing}", {"_pack": pack})
        self._by_name = eval(f"lambda _tasks, /, *, {listed or '_'}: {packing}", {"_pack": pack})
        self._names = frozenset(names)

    def __call__(self, tasks: int, /, *arguments: int, **named: int) -> int:
        return run(self.prepare(tasks, *arguments, **named))

    def bind(self, **fixed: int) -> Callable[..., Launch]:
        """Return `prepare` with these arguments filled in once. It takes the others by name."""
        if unknown := fixed.keys() - self._names:
            raise TypeError(f"kernel {self.name} has no arguments {sorted(unknown)}")
        bound = types.FunctionType(self._by_name.__code__, self._by_name.__globals__)
        bound.__kwdefaults__ = fixed
        return bound


def kernel(body: Callable[..., None]) -> Callable[..., Kernel]:
    """Declare `body(variant..., /, task, argument...)` as a family of kernels.

    The positional-only parameters are fixed at compile time. Calling the result with them gives
    that variant's `Kernel`; the parameters after `task` are its run-time int64 arguments. One that
    is annotated with a named tuple stands for an argument for each of its fields.
    """

    @functools.cache
    def variant(*fixed: Hashable) -> Kernel:
        return Kernel(body.__name__, functools.partial(body, *fixed))

    variant.__doc__ = body.__doc__
    return variant


def address_of(numbers: array) -> int:
    return numbers.buffer_info()[0]
