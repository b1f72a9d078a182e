"""The gradients of many separate tables, kept as one so that one launch can update them all."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from rowmill.kernels.tables.sort import TableRecord
from rowmill.ops.gradient.grouping import SortedGradient, StagedGradient
from rowmill.ops.gradient.rows import RowGradient, TableSpec


class JoinedTables:
    """These are float32 tables of one width. Each has a record, in which its rows count from 0."""

    def __init__(self, specs: Sequence[TableSpec], records: Sequence[TableRecord]) -> None:
        self.specs, self.records = specs, records
        self.shapes = [spec.shape for spec in specs]
        self.words = array("q", [word for record in records for word in record])


class JoinedPart(NamedTuple):
    """This is one backward pass's gradient for all the tables, and the bounds that it points to."""

    staged: StagedGradient
    bounds: array

    def within(self, record: TableRecord) -> StagedGradient:
        """Return the part that belongs to one table, or to some of its fields."""
        count = self.bounds[record.end] - self.bounds[record.first]
        return self.staged._replace(tables=array("q", record), most=count)


class JoinedGradient:
    """This is the sum of some parts, times a scale for each table.

    Accumulating and clipping change it in place, so that the tables can stay together.
    """

    __slots__ = ("_norms", "_parts", "_whole", "scales", "tables")

    def __init__(self, tables: JoinedTables, part: JoinedPart) -> None:
        self.tables, self.scales = tables, [1.0] * len(tables.specs)
        self._parts: list[JoinedPart] = []
        self.accumulate(part)

    def accumulate(self, part: JoinedPart) -> bool:
        """Add a part, or return False if some table has been scaled already."""
        if self.scales.count(1.0) < len(self.scales):
            return False
        self._parts.append(part)
        # The parts agree on their tables, so rows of the same number in different ones stay apart.
        self._whole = RowGradient(self.tables.specs[0], tuple((p.staged, 1.0) for p in self._parts))
        self._norms: list[float] | None = None
        return True

    def of_table(self, number: int) -> RowGradient:
        record = self.tables.records[number]
        parts = tuple((part.within(record), 1.0) for part in self._parts)
        return RowGradient(self.tables.specs[number], parts, self.scales[number])

    def grouped(self, scale: float) -> SortedGradient | None:
        """Return the entries sorted by table and row, if they are surely finite at this scale."""
        return self._whole.grouped() if self._whole.times(scale).is_surely_finite() else None

    def norm(self, number: int) -> float | None:
        """Return the 2-norm of one table's gradient, or None if the kernels cannot take it."""
        if self._norms is None:
            if (grouped := self._whole.grouped()) is None:
                return None
            self._norms = grouped.norms(1.0, len(self.scales))
        return self._norms[number] * abs(self.scales[number])
