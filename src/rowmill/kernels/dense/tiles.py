"""Tiles of samples, and the kernel that runs a list of instructions on them.

A *tile* holds the values of a few dozen samples, with the samples in the vectors' lanes: each
number of a sample is one *row* of the tile. So all arithmetic is on whole vectors whatever a
layer's width, weights are read in place, and slicing or joining only changes a table of rows.

An *instruction* is a record of int64 fields, after the address of the *routine* that carries it
out. Routines know no widths, so models share them. Each works on a *group* of tiles.
"""

import functools
import typing
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from rowmill.kernels.jit import compiler, host
from rowmill.kernels.jit.code import (
    F32,
    I32,
    I64,
    Array,
    Value,
    Variable,
    call,
    clear,
    load,
    local_array,
    loop,
    minimum,
    record,
    select,
    store,
    vector,
    when,
)
from rowmill.kernels.jit.launch import Task, kernel

ZERO_ROW = 0  # always holds zeros
SAMPLES_PER_UNIT = 64  # tasks get whole units, which are whole tiles on every processor


class Geometry(NamedTuple):
    """The sizes that suit a processor's registers."""

    lanes: int  # floats in a vector
    samples: int  # in a tile: two vectors, or a single sample
    across: int  # vectors in each row of a product's block of registers

    @classmethod
    def of_host(cls) -> "Geometry":
        features = host.target().features
        lanes = 16 if "avx512f" in features else 8 if "avx" in features else 4
        return cls(lanes, 2 * lanes, 4 if features & {"avx512f", "neon"} else 2)

    @property
    def row_bytes(self) -> int:
        return 4 * self.samples

    @property
    def vector(self) -> Any:
        return vector(F32, self.lanes)

    @property
    def row(self) -> Any:
        return vector(F32, self.samples)


class Group(NamedTuple):
    """What a routine knows of the tiles that it works on. Sizes are in bytes."""

    work: Any  # the first tile
    tile_size: Any
    tiles: Any
    first: Any  # sample, within the batch
    samples: Any
    batch: Any  # the number of samples in the whole call
    is_first: Any  # of its task
    tensors: Any  # the addresses of the call's tensors, by slot
    spare: Any  # memory for one instruction to hand to the next
    sums: Any  # this task's partial sums over the batch
    seed: Any
    failed: Any  # the address of an int64, which an instruction sets to stop the launch

    def tensor(self, slot: Value) -> Value:
        return Array(self.tensors)[slot]

    def tile(self, number: Value) -> Value:
        return self.work + number * self.tile_size


class ProgramHeader(NamedTuple):
    """The start of a list of instructions, whose addresses follow it. Sizes are in bytes."""

    instructions: Any
    tile_size: Any
    group_samples: Any
    runs_once: Any  # for one sample, whatever the batch, since no value differs between samples
    spare_start: Any  # within a thread's memory
    memory_size: Any  # of a thread
    sums_size: Any  # of a task
    cleared_size: Any  # of the leading sums. Instructions overwrite the others in a first group.


def routine(body: Callable[..., None]) -> Callable[..., int]:
    """Declare `body(variant..., /, group, fields)`, where `fields` is annotated with its record.

    Calling the result with a variant gives the address of its code.
    """
    kind = typing.get_type_hints(body)["fields"]

    @functools.cache
    def variant(*fixed: Hashable) -> int:
        def emit(group: Value, instruction: Value) -> None:
            fields = kind(*record(instruction + 8, 0, len(kind._fields)))
            body(*fixed, Group(*record(group, 0, len(Group._fields))), fields)

        return compiler.build(body.__name__, emit, 2)

    variant.__doc__ = body.__doc__
    return variant


def row_table(address: Value) -> Array:
    """Rows are listed by their int32 distance from the tile's start."""
    return Array(address, I32)


@kernel
def run_tiles(
    geometry: Geometry,
    /,
    task: Task,
    program: Value,
    batch: Value,
    tensors: Value,
    memory: Value,
    sums: Value,
    seed: Value,
) -> None:
    """Take this task's samples through the instructions, a group at a time."""
    header = ProgramHeader(*record(program, 0, len(ProgramHeader._fields)))
    instructions = Array(program + 8 * len(ProgramHeader._fields))
    work, sums = memory + task.worker * header.memory_size, sums + task.index * header.sums_size
    clear(sums, select(batch == 0, header.sums_size, header.cleared_size))
    with loop(0, header.group_samples // geometry.samples) as tile:
        clear(work + tile * header.tile_size + ZERO_ROW, geometry.row_bytes)
    count = select(header.runs_once != 0, 1, batch)
    low, high = task.share((count + (SAMPLES_PER_UNIT - 1)) // SAMPLES_PER_UNIT)
    end, words = minimum(high * SAMPLES_PER_UNIT, count), local_array(I64, len(Group._fields))
    failed = local_array(I64, 1)
    failed[0] = 0
    with loop(low * SAMPLES_PER_UNIT, end, header.group_samples) as first:
        samples = minimum(end - first, header.group_samples)
        group = Group(
            work=work,
            tile_size=header.tile_size,
            tiles=(samples + (geometry.samples - 1)) // geometry.samples,
            first=first,
            samples=samples,
            batch=batch,
            is_first=(first == low * SAMPLES_PER_UNIT).to(I64),
            tensors=tensors,
            spare=work + header.spare_start,
            sums=sums,
            seed=seed,
            failed=failed.address,
        )
        for place, value in enumerate(group):
            words[place] = value
        with loop(0, header.instructions) as number:
            instruction = instructions[number]
            call(Array(instruction)[0], words.address, instruction)
        task.fail_if(failed[0] != 0)


class SumRecord(NamedTuple):
    """Where a matrix lies among a task's sums, and where its total goes. Distances are in bytes."""

    start: Any  # among the sums
    rows: Any
    columns: Any
    stride: Any  # among the sums, whose rows are padded to whole vectors
    slot: Any  # of the tensor that gets the total
    offset: Any  # within that tensor
    pitch: Any  # between that tensor's rows
    adds: Any  # to what the tensor holds, instead of overwriting it


@kernel
def add_sums(
    geometry: Geometry,
    /,
    task: Task,
    records: Value,
    count: Value,
    sums: Value,
    sums_size: Value,
    parts: Value,
    tensors: Value,
) -> None:
    """Write the totals over the batch, adding the tasks' partial sums in a fixed order."""
    with loop(0, count) as number:
        place = SumRecord(*record(records, number, len(SumRecord._fields)))
        tensor, whole = Array(tensors)[place.slot] + place.offset, place.columns & -geometry.lanes
        runs = (0, whole, geometry.lanes), (whole, place.columns, 1)
        with loop(*task.share(place.rows)) as row:
            target, source = tensor + row * place.pitch, sums + place.start + row * place.stride
            with loop(1, parts) as part:
                with loop(0, place.columns * 4, 4 * geometry.lanes) as at:
                    term = load(source + part * sums_size + at, geometry.vector)
                    store(source + at, load(source + at, geometry.vector) + term)
            for begin, end, step in runs:
                with loop(begin * 4, end * 4, step * 4) as at:
                    total = Variable(load(source + at, vector(F32, step)))
                    with when(place.adds != 0):
                        total.value += load(target + at, vector(F32, step))
                    store(target + at, total.value)
