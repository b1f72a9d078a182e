"""Sums over fields of a function of each field's row, which is evaluated once for a distinct row.

The work is cut into *strips* of one vector of results, so that a block's sums and the lines of
many fields stay in the cache together. A strip's *members* are the fields that add to it. Backward,
the gradients of the samples that share a row are added up before the function sees them.
"""

import functools
from typing import Any, NamedTuple

from rowmill.kernels.dense.distinct import (
    BLOCK,
    NUMBER_STEP,
    SAMPLES_AT_ONCE,
    FieldBlock,
    blocks_in,
    numbers_in,
    samples_in,
)
from rowmill.kernels.dense.row_functions import FieldLines, RowFunction, StripWeights, resized
from rowmill.kernels.jit import compiler
from rowmill.kernels.jit.code import (
    F32,
    I64,
    LINE,
    Array,
    Value,
    Variable,
    call,
    clear,
    load,
    local_array,
    loop,
    minimum,
    prefetch,
    record,
    repeat,
    select,
    store,
    vector,
    when,
)
from rowmill.kernels.jit.launch import Task, kernel

_LINES_IN_PASS = BLOCK + 1024  # that are made before they are added to the samples' sums
_MEMBERS_IN_PASS = 64
_MEMBERS_AT_ONCE = 4  # backward, so that a run of equal ids does not wait for its own stores
_SAMPLE_COST, _ROW_COST = 1, 10  # by which the fields are dealt to the tasks
MEMORY_SIZE = LINE * (BLOCK + max(_LINES_IN_PASS, _MEMBERS_AT_ONCE * BLOCK))  # of a thread


class Strip(NamedTuple):
    """The start of a strip's description. A `StripParameter` for each parameter follows it.

    Distances are in bytes. A member is its field, the distance of its first column in the row, and
    that of its first number in each parameter. Members are in the order of their fields.
    """

    members: Any
    member_count: Any
    results: Any
    slot: Any  # of the pooled tensor
    offset: Any  # within a sample's row there
    pitch: Any


class StripParameter(NamedTuple):
    slot: Any
    result_stride: Any
    column_stride: Any


class StripJob(NamedTuple):
    """What a strip's routine knows of the block that it works on."""

    first: Any  # sample
    samples: Any
    fields: Any  # the block's `FieldBlock`s
    tensors: Any  # the addresses of the call's tensors, by slot
    memory: Any
    # For the backward pass: the task's fields, the address of each field's gradient or 0, and the
    # addresses of the tensors' gradients.
    low: Any = 0
    high: Any = 0
    row_gradients: Any = 0
    gradients: Any = 0


class _StripWork:
    """Emits one strip's work on one block."""

    def __init__(self, function: RowFunction, job: Value, strip: Value) -> None:
        self._function, self._job = function, StripJob(*record(job, 0, len(StripJob._fields)))
        self._strip = Strip(*record(strip, 0, len(Strip._fields)))
        after = strip + 8 * len(Strip._fields)
        self._parameters = [
            StripParameter(*record(after, number, len(StripParameter._fields)))
            for number in range(function.parameters)
        ]
        self._kind, self._size = vector(F32, function.lanes), 4 * function.lanes
        self._samples = Array(self._job.memory, stride=self._size)  # their sums, or gradients
        self._lines = self._job.memory + BLOCK * LINE

    def _member(self, number: Value) -> list[Value]:
        return record(self._strip.members, number, 2 + len(self._parameters))

    def _rows(self, number: Value) -> FieldBlock:
        return FieldBlock.at(self._job.fields, self._member(number)[0])

    def _field(self, number: Value, lines: Value, backward: bool) -> FieldLines:
        (_, column, *offsets), rows, weights = self._member(number), self._rows(number), []
        for (slot, *strides), offset in zip(self._parameters, offsets, strict=True):
            gradient: Any = 0
            if backward:
                gradient = Array(self._job.gradients)[slot]
                gradient = select(gradient == 0, 0, gradient + offset)
            weights.append(
                StripWeights(Array(self._job.tensors)[slot] + offset, gradient, *strides)
            )
        return FieldLines(rows.count, rows.rows + column, lines, self._strip.results, weights)

    def _line(self, lines: Value, number: Value) -> Value:
        if self._size < NUMBER_STEP:
            return lines + number // (NUMBER_STEP // self._size)
        return lines + number * (self._size // NUMBER_STEP)

    def _pooled(self, tensors: Value) -> Array:
        strip = self._strip
        start = Array(tensors)[strip.slot] + self._job.first * strip.pitch + strip.offset
        return Array(start, stride=strip.pitch)

    def forward(self) -> None:
        samples, count = self._job.samples, self._strip.member_count
        made, number = local_array(I64, 2 * _MEMBERS_IN_PASS), Variable(0)
        pooled = self._pooled(self._job.tensors)
        with repeat(lambda: number.value < count):
            first, used = number.value, Variable(0)
            end = minimum(first + _MEMBERS_IN_PASS, count)

            def next_fits() -> Value:
                rows = self._rows(minimum(number.value, end - 1))
                return (number.value < end) & (used.value + rows.count <= _LINES_IN_PASS)

            with repeat(next_fits):
                lines, rows = self._lines + used.value * self._size, self._rows(number.value)
                self._function.forward(self._field(number.value, lines, backward=False))
                place = 2 * (number.value - first)
                made[place], made[place + 1] = rows.numbering, lines
                used.value += rows.count
                number.value += 1
            is_last = number.value == count
            with loop(0, samples, SAMPLES_AT_ONCE) as start:
                group = [start + step for step in range(SAMPLES_AT_ONCE)]
                sums = [Variable(0, self._kind) for _ in group]
                with when(first != 0):
                    for sample, total in zip(group, sums, strict=True):
                        total.value = load(self._samples.at(sample), self._kind)
                with loop(0, number.value - first) as member:
                    numbering, lines = record(made.address, member, 2)
                    for sample, total in zip(group, sums, strict=True):
                        line = self._line(lines, numbers_in(numbering)[sample])
                        total.value += load(line, self._kind)
                with when(~is_last):
                    for sample, total in zip(group, sums, strict=True):
                        store(self._samples.at(sample), total.value)
                with when(is_last):
                    # Samples past the end share the last one's place, so that is written last.
                    for sample, total in reversed(list(zip(group, sums, strict=True))):
                        target = pooled.at(minimum(sample, samples - 1))
                        prefetch(pooled.at(sample + 2 * SAMPLES_AT_ONCE), write=True)
                        store(target, resized(total.value, self._function.stored))

    def _add_by_row(self, first: Value, starts: list[Value]) -> None:
        numbers = [numbers_in(self._rows(first + n).numbering) for n in range(len(starts))]
        with loop(0, self._job.samples) as sample:
            gradient = load(self._samples.at(sample), self._kind)
            lines = [self._line(at, own[sample]) for at, own in zip(starts, numbers, strict=True)]
            for line, total in [(line, load(line, self._kind) + gradient) for line in lines]:
                store(line, total)

    def backward(self) -> None:
        job, begin, end = self._job, Variable(0), Variable(0)
        with loop(0, self._strip.member_count) as number:
            begin.value += (self._member(number)[0] < job.low).to(I64)
            end.value += (self._member(number)[0] < job.high).to(I64)
        with when((begin.value < end.value) & (Array(job.gradients)[self._strip.slot] != 0)):
            pooled, stored = self._pooled(job.gradients), vector(F32, self._function.stored)
            with loop(0, job.samples) as sample:
                prefetch(pooled.at(sample + 32))
                gradient = resized(load(pooled.at(sample), stored), self._function.lanes)
                store(self._samples.at(sample), gradient)
            with loop(begin.value, end.value, _MEMBERS_AT_ONCE) as first:
                self._take_back(first, minimum(end.value - first, _MEMBERS_AT_ONCE))

    def _take_back(self, first: Value, count: Value) -> None:
        starts, free = local_array(I64, _MEMBERS_AT_ONCE), Variable(self._lines)
        with loop(0, count) as member:
            starts[member] = free.value
            free.value += self._rows(first + member).count * self._size
        clear(self._lines, free.value - self._lines)
        for size in range(1, _MEMBERS_AT_ONCE + 1):
            with when(count == size):
                self._add_by_row(first, [starts[member] for member in range(size)])
        with loop(0, count) as member:
            field, column, *_ = self._member(first + member)
            gradients = Array(self._job.row_gradients)[field]
            lines = self._field(first + member, starts[member], backward=True)
            self._function.backward(lines, gradients + column, gradients != 0)


@functools.cache
def strip_routine(function: RowFunction, backward: bool) -> int:
    """The address of code that takes a `StripJob` and a `Strip`."""

    def emit(job: Value, strip: Value) -> None:
        work = _StripWork(function, job, strip)
        work.backward() if backward else work.forward()

    return compiler.build("unpool_strip" if backward else "pool_strip", emit, 2)


class PoolingCall(NamedTuple):
    strips: Any  # for each, the addresses of its routine and of its description
    strip_count: Any
    table: Any  # of `FieldBlock`
    fields: Any
    batch: Any
    tensors: Any
    memory: Any  # MEMORY_SIZE for each thread

    def run(self, task: Task, block: Value, strip: Value, *backward: Value) -> None:
        job = StripJob(
            block * BLOCK,
            samples_in(block, self.batch),
            self.table + block * self.fields * (8 * len(FieldBlock._fields)),
            self.tensors,
            self.memory + task.worker * MEMORY_SIZE,
            *backward,
        )
        words = local_array(I64, len(job))
        for place, value in enumerate(job):
            words[place] = value
        routine, description = record(self.strips, strip, 2)
        call(routine, words.address, description)


@kernel
def pool_strips(task: Task, given: PoolingCall) -> None:
    """Write the pooled tensors."""
    with loop(*task.share(blocks_in(given.batch) * given.strip_count)) as job:
        given.run(task, job // given.strip_count, job % given.strip_count)


@kernel
def unpool_strips(
    task: Task, given: PoolingCall, row_gradients: Value, pitches: Value, gradients: Value
) -> None:
    """Write the rows' gradients, and add to the parameters'. An address of 0 stands for none.

    `row_gradients` is a table [blocks, fields], and `pitches` has the size of each field's row. A
    field belongs to one task, so no two fields may share a number of a parameter with a gradient.
    """

    def cost(field: Value) -> Value:
        rows = FieldBlock.at(given.table, field).count
        return minimum(given.batch, BLOCK) * _SAMPLE_COST + rows * _ROW_COST

    total, passed, low, high = (Variable(0) for _ in range(4))
    with loop(0, given.fields) as field:
        total.value += cost(field)
    begin, end = task.share(total.value)
    with loop(0, given.fields) as field:
        middle = passed.value + (cost(field) >> 1)
        low.value += (middle < begin).to(I64)
        high.value += (middle < end).to(I64)
        passed.value += cost(field)
    with loop(0, blocks_in(given.batch)) as block:
        own = Array(row_gradients + block * given.fields * 8)
        with loop(low.value, high.value) as field, when(own[field] != 0):
            rows = FieldBlock.at(given.table, block * given.fields + field).count
            clear(own[field], rows * Array(pitches)[field])
        with loop(0, given.strip_count) as strip:
            given.run(task, block, strip, low.value, high.value, own.address, gradients)
