"""Joins the entries of several lookups, or of one with weights or padding, before sorting.

A merged entry's source no longer numbers a bag. It numbers a *link*, which gives the address of the
bag's gradient and a factor for it.
"""

from typing import Any, NamedTuple

from rowmill.kernels.jit.code import (
    F32,
    F64,
    I32,
    Array,
    Value,
    Variable,
    load,
    loop,
    record,
    select,
    store,
    when,
)
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.tables.lookup import NO_ENTRY, SOURCE_MASK
from rowmill.kernels.tables.sort import table_at


class PartRecord(NamedTuple):
    """This is the gradient of one lookup in one stack, as int64 fields in memory."""

    tables: Any
    table_count: Any
    bounds: Any
    entries: Any
    staged: Any
    weights: Any  # a float32 for each id, or 0
    winners: Any  # under max pooling, which id won each column of each bag; otherwise 0
    factor: Any  # the bits of a float64


class Link:
    """This has an address (8 bytes), a factor (4), and for maxima a position (4) and winners."""

    def __init__(self, links: Value, index: Value, masked: bool) -> None:
        self.gradient = links + index * self.size(masked)
        self.factor, self.position, self.winners = (self.gradient + n for n in (8, 12, 16))

    @staticmethod
    def size(masked: bool) -> int:
        return 24 if masked else 16


@kernel
def merge(
    masked: bool,
    /,
    task: Task,
    parts: Value,
    part_count: Value,
    groups: Value,
    width: Value,
    out: Value,
    out_bounds: Value,
    links: Value,
) -> None:
    """Write the entries that get a gradient, in one group for each table or in just one."""
    written = Variable(0)
    Array(out_bounds)[0] = 0
    with loop(0, groups) as group:
        with loop(0, part_count) as index:
            part = PartRecord(*record(parts, index, len(PartRecord._fields)))
            with loop(group, select(groups == 1, part.table_count, group + 1)) as table:
                _, begin, count = table_at(part.tables, part.bounds, table)
                with loop(begin, begin + count) as position:
                    entry = Array(part.entries)[position]
                    with when(entry != NO_ENTRY):
                        link = Link(links, written.value, masked)
                        _write_link(link, part, position, (entry & SOURCE_MASK) * width * 4, masked)
                        Array(out)[written.value] = (entry >> 32 << 32) | written.value
                        written.value += 1
        Array(out_bounds)[group + 1] = written.value


def _write_link(link: Link, part: PartRecord, position: Value, offset: Value, masked: bool) -> None:
    factor = Variable(part.factor.view(F64).to(F32))
    with when(part.weights != 0):
        factor.value *= load(part.weights + position * 4, F32)
    store(link.gradient, part.staged + offset)
    store(link.factor, factor.value)
    if masked:
        store(link.position, position.to(I32))
        store(link.winners, select(part.winners != 0, part.winners + offset, 0))
