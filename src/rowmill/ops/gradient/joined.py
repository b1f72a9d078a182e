"""The gradients of many separate tables, kept as one so that one launch can update them all."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from rowmill.kernels.tables.sort import TableRecord
from rowmill.ops.gradient.grouping import SortedGradient, StagedGradient
from rowmill.ops.gradient.rows import RowGradient, TableSpec


class JoinedTables:
    """Float32 tables of one width. Each has a record, in which its rows count from 0."""

    def __init__(self, specs: Sequence[TableSpec], records: Sequence[TableRecord]) -> None:
        self.specs, self.records = specs, records
        self.shapes = [spec.shape for spec in specs]
        self.words = array("q", [word for record in records for word in record])


class JoinedPart(NamedTuple):
    """One backward pass's gradient for all the tables, and the bounds that it points to."""

    staged: StagedGradient
    bounds: array

    def within(self, record: TableRecord) -> StagedGradient:
        """Return the part that belongs to one table, or to some of its fields."""
        count = self.bounds[record.end] - self.bounds[record.first]
        return self.staged._replace(tables=array("q", record), most=count)


class JoinedGradient:
    """The sum of some parts. Accumulating appends to them."""

    __slots__ = ("parts", "tables")

    def __init__(self, tables: JoinedTables, part: JoinedPart) -> None:
        self.tables, self.parts = tables, [part]

    def of_table(self, number: int) -> RowGradient:
        record = self.tables.records[number]
        parts = tuple((part.within(record), 1.0) for part in self.parts)
        return RowGradient(self.tables.specs[number], parts)

    def grouped(self) -> SortedGradient | None:
        """Return the entries sorted by table and row, or None unless one launch can apply them."""
        # The parts agree on their tables, so rows of the same number in different ones stay apart.
        whole = RowGradient(self.tables.specs[0], tuple((p.staged, 1.0) for p in self.parts))
        return whole.grouped() if whole.is_surely_finite() else None
