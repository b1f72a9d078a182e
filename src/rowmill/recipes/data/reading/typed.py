"""Parquet files and data frames, whose columns keep the types that they were stored with."""

import functools
import itertools
import re
import tempfile
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl

from rowmill.recipes.data import limits
from rowmill.recipes.data.names import shown
from rowmill.recipes.data.reading import matrices, totals
from rowmill.recipes.data.reading.chunk import Chunk, Deferred
from rowmill.recipes.data.reading.numbers import NumberReader
from rowmill.recipes.data.values.weighted import WEIGHTED
from rowmill.recipes.monitor import log

_CELL_BYTES = 8
_PROBE_ROWS = 64
_SCAN_ROWS = 100_000
_SMALL_ROWS = 2_000  # which are read sooner at once than at both ends
# Each slice of a Parquet file pays for finding its pages, so several chunks are read at once.
_CHUNKS_A_SLICE = 4


@contextmanager
def _errors(title: str) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"{title} cannot be read: {reason}") from None


class TypedTable:
    """One Parquet file or frame, as an `InputPart`."""

    def __init__(self, table: pl.LazyFrame, title: str, size: int, decimal: str | None) -> None:
        """`table` must be quick to slice: a frame in memory, or a plain scan of Parquet."""
        self.table, self.title, self.origin, self.size = table, title, title, size
        self._numbers = NumberReader(decimal)
        with _errors(title):
            self.types = table.collect_schema()
            self.rows: int = table.select(pl.len()).collect().item()
        self.names = tuple(self.types)
        self._total_rows: list[int] | None = None  # once they have been looked for

    @classmethod
    def of_parquet(cls, path: Path, decimal: str | None, title: str = "") -> "TypedTable":
        scan = pl.scan_parquet(path.absolute(), glob=False, hive_partitioning=False)
        return cls(scan, title or str(path), path.stat().st_size, decimal)

    @classmethod
    def of_query(cls, query: pl.LazyFrame, decimal: str | None) -> "TypedTable":
        """Run a query once, into a temporary file: its rows may outgrow memory, or change order."""
        folder, title = tempfile.TemporaryDirectory(prefix="rowmill-"), "the lazy frame"
        with _errors(title):
            query.sink_parquet(path := Path(folder.name, "rows.parquet"), compression="lz4")
        table = cls.of_parquet(path, decimal, title)
        weakref.finalize(table, folder.cleanup)
        return table

    @classmethod
    def of_matrix(cls, frame: pl.DataFrame) -> "TypedTable":
        """Take a frame that `matrices` has made, in which no row can be a totals row."""
        table = cls(frame.lazy(), matrices.TITLE, int(frame.estimated_size()), None)
        table._total_rows = []
        return table

    def ends(self) -> str:
        """Return the number of rows, and the first and last of them, as text."""
        ends = self.table.head(_PROBE_ROWS), self.table.tail(_PROBE_ROWS)
        text = ascii([self.rows, *(end.collect().rows() for end in ends)])
        return re.sub(" at 0x[0-9a-f]+", "", text)  # An object's address differs between ranks.

    def leave_out_totals(self) -> None:
        """Skip a spreadsheet's totals row from now on. It has a sum in a column of numbers."""
        has_numbers = any(kind.is_numeric() for kind in self.types.values())
        if self._total_rows is not None or not has_numbers:
            return
        self._total_rows = []
        plain = self.table.select(pl.selectors.numeric() | pl.selectors.string())

        def scan(columns: Sequence[int]) -> Iterator[pl.DataFrame]:
            for start in range(0, self.rows, _SCAN_ROWS):
                yield _as_text(plain.select(pl.nth(columns)).slice(start, _SCAN_ROWS).collect())

        size = min(totals.SAMPLE_ROWS, self.rows)
        with _errors(self.title):
            if self.rows <= _SMALL_ROWS:
                first = last = plain.collect()
            else:
                first, last = plain.head(size).collect(), plain.tail(size).collect()
            for sample, is_top in ((first.head(size), True), (last.tail(size), False)):
                order = 1 if is_top else -1
                if not totals.may_have_totals(sample.rows()[::order], is_top=is_top):
                    continue
                lines = 1 + np.arange(size) if is_top else self.rows - np.arange(size)
                end = totals.TableEnd(_as_text(sample)[::order], lines, is_top)
                if found := totals.summary_lines(end, scan, f"{self.title}, row"):
                    log.warning(f"{self.title}, row {found[0]}: {totals.warning(found)}")
                    self._total_rows += found

    def _column(self, name: str) -> pl.Expr:
        column, kind = pl.nth(self.names.index(name)), self.types[name]
        inner = kind.inner if isinstance(kind, pl.List | pl.Array) else kind
        if (inner.is_nested() and kind != WEIGHTED) or inner.is_extension():
            raise ValueError(
                f"{self.title}: the column {shown(name)} holds {kind}, which is not supported; "
                "store it as text or numbers, or leave it out with --ignore"
            )
        if isinstance(kind, pl.Array):
            return column.arr.to_list()
        return column.cast(pl.String) if kind in (pl.Categorical, pl.Enum, pl.Null) else column

    def deferred(
        self, spellings: Mapping[str, str], numeric: Collection[str]
    ) -> Iterator[Deferred]:
        if not self.rows:
            return
        columns = [self._column(own).alias(name) for name, own in spellings.items()]
        query = self.table.select(columns or pl.nth(0).is_null().alias(""))
        step = self._slice_rows(query) if self.rows > _PROBE_ROWS else self.rows
        for start in range(0, self.rows, step):
            yield functools.partial(self._chunks, query.slice(start, step), start)

    def _slice_rows(self, query: pl.LazyFrame) -> int:
        places = {0, self.rows // 2, self.rows - _PROBE_ROWS}
        with _errors(self.title):
            probes = [query.slice(place, _PROBE_ROWS).collect() for place in places]
        row_bytes = max(_row_bytes(probe).mean() for probe in probes)
        return max(int(_CHUNKS_A_SLICE * limits.CHUNK_BYTES / row_bytes), 1)

    def _chunks(self, query: pl.LazyFrame, start: int) -> list[Chunk]:
        with _errors(self.title):
            frame = query.collect()
        cuts = np.flatnonzero(np.diff((_row_bytes(frame).cumsum() - 1) // limits.CHUNK_BYTES)) + 1
        chunks = []
        for first, end in itertools.pairwise([0, *cuts.tolist(), len(frame)]):
            rows, lines = frame[first:end], start + 1 + np.arange(first, end)
            if self._total_rows:
                rows, lines = rows.filter(keep := ~np.isin(lines, self._total_rows)), lines[keep]
            cells, done = rows.to_dict(), (start + end) / self.rows
            chunks.append(Chunk(cells, f"{self.title}, row", lines, done, self._numbers))
        return chunks


def _as_text(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.fill_nan(None).cast(pl.String).fill_null("")


def _row_bytes(frame: pl.DataFrame) -> np.ndarray:
    """Estimate how much each row would take in a text file."""
    items = pl.selectors.list().list.len().cast(pl.Int64)
    texts = pl.col(pl.String).str.len_bytes(), pl.col(pl.Binary).bin.size()
    lengths = frame.select(*texts, items * _CELL_BYTES)
    sizes = np.full(len(frame), _CELL_BYTES * frame.width, np.int64)
    for column in lengths.fill_null(0):
        sizes += column.to_numpy()
    return sizes
