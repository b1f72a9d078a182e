"""A whole call as one built-in function: it checks, makes the outputs and runs launches."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from rowmill.kernels.jit import launch
from rowmill.kernels.jit.checks import Checks, check_address, missed
from rowmill.kernels.jit.code import (
    I32,
    I64,
    Array,
    Value,
    Variable,
    as_value,
    builder,
    call,
    local_array,
    loop,
    record,
    select,
    when,
)
from rowmill.kernels.jit.interfaces import Interfaces, builtin, handle_of
from rowmill.kernels.jit.launch import address_of

MOST_TENSORS, STACK_BYTES = 128, 64 << 10


class _Service(NamedTuple):
    check: Any
    checklist: Any
    runner: Any
    words: Any
    word_count: Any
    first_launch: Any  # among the words
    blanks: Any  # records of a word's position, a position in `addresses`, and a distance
    blank_count: Any
    argument_count: Any
    make: Any  # `make(example)` gives an output
    examples: Any  # a tuple
    output_count: Any
    heap_size: Any  # of the launches' memory, or 0 if the stack has room for it
    refusal: Any  # an empty tuple
    lengths: Any  # records of an argument, and of an argument that must be as long
    length_count: Any
    threads: Any
    pool: Any  # the place of the address of torch's `parallel_for`


@builtin
def _serve(python: Interfaces, words: Value, arguments: Value) -> None:
    own = _Service(*record(words, 0, len(_Service._fields)))
    addresses = local_array(I64, 2 * MOST_TENSORS + 2)
    stack, sizes = local_array(I64, STACK_BYTES // 8 + 16), local_array(I64, 1)
    outputs = Variable(0)

    def leave_if(condition: Value, result: Value | int) -> None:
        """A result of 0 raises the error that Python has noted."""
        with when(condition, likely=False):
            python.call("Py_DecRef", outputs.value, result=None)
            python.call("Py_IncRef", result, result=None)
            builder().ret(as_value(result).ir)

    leave_if(python.call("PyObject_Size", arguments) != own.argument_count, own.refusal)
    holds = call(own.check, own.checklist, 0, arguments, addresses.address, result=I64)
    with when(holds == 0, likely=False):
        builder().ret(missed(python, own.refusal).ir)

    def length_of(number: Value) -> Value:
        tensor = python.call("PyTuple_GetItem", arguments, number)
        python.call("sizes", handle_of(tensor), sizes.address, result=I32)
        return Array(sizes[0])[0]

    with loop(0, own.length_count) as number:
        first, second = record(own.lengths, number, 2)
        length = length_of(first)
        leave_if(length != length_of(second), own.refusal)
        addresses[own.argument_count + own.output_count + 2 + number] = length

    outputs.value = python.call("PyTuple_New", own.output_count)
    leave_if(outputs.value == 0, 0)
    with loop(0, own.output_count) as number:
        example = python.call("PyTuple_GetItem", own.examples, number)
        output = python.call("PyObject_CallOneArg", own.make, example)
        leave_if(output == 0, 0)
        python.call("PyTuple_SetItem", outputs.value, number, output, result=I32)
        place = addresses.at(own.argument_count + number)
        leave_if(python.call("data_ptr", handle_of(output), place, result=I32) != 0, own.refusal)

    heap, memory = Variable(0), Variable(stack.at(own.word_count))
    with when(own.heap_size != 0):
        heap.value = memory.value = python.call("PyMem_RawMalloc", own.heap_size + 64)
        leave_if(heap.value == 0, own.refusal)
    addresses[own.argument_count + own.output_count] = (memory.value + 63) & -64
    addresses[own.argument_count + own.output_count + 1] = stack.address
    with loop(0, own.word_count) as place:
        stack[place] = Array(own.words)[place]
    with loop(0, own.blank_count) as number:
        place, source, distance = record(own.blanks, number, 3)
        stack[place] = addresses[source] + distance

    thread, size = python.call("PyEval_SaveThread"), (own.word_count - own.first_launch) * 8
    parallel_for = Array(own.pool)[0]  # which is 0 after a fork
    threads = select(parallel_for == 0, 1, own.threads)
    failed = call(own.runner, stack.at(own.first_launch), size, threads, parallel_for, result=I64)
    python.call("PyEval_RestoreThread", thread, result=None)
    python.call("PyMem_RawFree", heap.value, result=None)
    leave_if(failed != 0, own.refusal)
    builder().ret(outputs.value.ir)


def served(
    checks: Checks,
    words: array,
    first_launch: int,
    blanks: Sequence[tuple[int, int, int]],
    argument_count: int,
    examples: tuple[torch.Tensor, ...],
    memory_size: int,
    lengths: Sequence[tuple[int, int]],
) -> Callable[[tuple], tuple]:
    """Return a function that checks its arguments, runs launches, and gives new outputs.

    It gives none if a check or a launch fails.

    Args:
        words: launches from `first_launch` on. They must fit in `STACK_BYTES`.
        blanks: a word's position, what it is to point to, and the distance from that. The
            arguments are counted first, then the outputs, the launches' memory, the words, and
            the `lengths`.
        examples: a tensor like each output.
        lengths: pairs of arguments that the checks probe as flat, and that must be equally long.
    """
    listed, refusal = array("q", [word for blank in blanks for word in blank]), ()
    pairs = array("q", [number for pair in lengths for number in pair])
    service = _Service(
        check=check_address(),
        checklist=checks.header,
        runner=launch.runner_address(),
        words=address_of(words),
        word_count=len(words),
        first_launch=first_launch,
        blanks=address_of(listed),
        blank_count=len(blanks),
        argument_count=argument_count,
        make=id(make := torch.empty_like),
        examples=id(examples),
        output_count=len(examples),
        heap_size=memory_size if memory_size + 8 * len(words) > STACK_BYTES else 0,
        refusal=id(refusal),
        lengths=address_of(pairs),
        length_count=len(lengths),
        threads=launch.threads(),
        pool=launch.pool_address(),
    )
    return _serve(service, checks, words, listed, pairs, make, examples, refusal)
