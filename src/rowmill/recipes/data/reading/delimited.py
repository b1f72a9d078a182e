"""CSV and its kin, parsed once by the kernels or Polars, and only in the wanted columns."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from rowmill.recipes.data.reading import totals
from rowmill.recipes.data.reading.blocks import TextFile
from rowmill.recipes.data.reading.chunk import Chunk, Deferred
from rowmill.recipes.data.reading.fields import FieldCells
from rowmill.recipes.data.reading.layout import FileLayout
from rowmill.recipes.data.reading.numbers import NumberReader
from rowmill.recipes.data.reading.quotes import STAND_IN
from rowmill.recipes.data.reading.records import RecordScanner, RegularText
from rowmill.recipes.data.values.rules import BLANKS


class DelimitedFile:
    def __init__(self, file: TextFile, layout: FileLayout, decimal: str | None) -> None:
        self.file, self.layout, self.separator = file, layout, layout.splitter.separator
        self.title, self.size, self.names = str(file.path), file.size, layout.names
        self.origin = self.title
        if layout.has_header:
            self.origin += f", line {layout.first_line - 1}"
        self._numbers = NumberReader(decimal, doubt_points=self.separator != ",")
        self._has_odd_numbers = False  # such as NA or 12,5, which Polars' parser refuses
        self._has_long_numbers = False  # such as 1e-3, which the kernels leave to Polars
        self._header = _folded(pl.Series(self.names, dtype=pl.String)).to_list()
        self._totals: dict[bool, list[int]] = {}  # their lines at the top and at the bottom

    def deferred(
        self, spellings: Mapping[str, str], numeric: Collection[str]
    ) -> Iterator[Deferred]:
        known = {name: position for position, name in enumerate(self.names)}
        positions = {name: known[own] for name, own in spellings.items()}
        blocks = itertools.pairwise(itertools.chain(self._blocks(), [None]))
        for number, (regular, following) in enumerate(blocks):
            assert regular is not None
            left_out = []
            if number == 0:
                left_out += self._total_lines(regular, top=True)
            if following is None:
                left_out += self._total_lines(regular, top=False)
            yield functools.partial(self._chunks, regular, positions, numeric, left_out)

    def _blocks(self) -> Iterator[RegularText]:
        return (regular for regular in RecordScanner(self.file, self.layout) if len(regular.lines))

    def _total_lines(self, regular: RegularText, *, top: bool) -> list[int]:
        if top not in self._totals:
            self._totals[top] = found = self._find_totals(regular, top=top)
            if found:
                self.file.warn(totals.warning(found), found[0])
        return self._totals[top]

    def _find_totals(self, regular: RegularText, *, top: bool) -> list[int]:
        wanted = totals.SAMPLE_ROWS
        rows = self._filled_rows(sample := regular.edge(wanted, top=top))
        # A spreadsheet may end in any number of rows of bare separators.
        if len(rows) < wanted // 2 and len(regular.lines) > wanted:
            sample = regular
        elif not totals.may_have_totals(rows if top else rows[::-1], is_top=top):
            return []
        cells, lines = self._data_in(sample)
        order = slice(None, wanted) if top else slice(None, -wanted - 1, -1)
        end = totals.TableEnd(cells[order], lines[order], top)
        return totals.summary_lines(end, self._scan, f"{self.title}, line")

    def _filled_rows(self, regular: RegularText) -> list[list[str]]:
        """Split a few rows without Polars, and pass over blank ones and the header's repeats."""
        # Regular text has no carriage return, so that can mark the separators outside quotes.
        text = regular.text.decode()
        parts = text.split('"') if regular.quoted else [text]
        parts[::2] = [part.replace(self.separator, "\r") for part in parts[::2]]
        parts[1::2] = [part.replace("\n", " ") for part in parts[1::2]]
        rows = (line.split("\r") for line in "".join(parts).split("\n") if line.strip(BLANKS))
        return [row for row in rows if tuple(row) != self.names]

    def _data_in(self, regular: RegularText) -> tuple[pl.DataFrame, np.ndarray]:
        """All the cells of the rows that are data, as text, and those rows' lines."""
        parsed = self._parse(regular, range(len(self.names)))
        columns = {place: cells.str.strip_chars(BLANKS) for place, cells in parsed.items()}
        keep = self._are_data(columns, regular.lines) if len(columns) > 1 else columns[0] != ""
        return pl.DataFrame(list(columns.values())).filter(keep), regular.lines[keep]

    def _scan(self, columns: Sequence[int]) -> Iterator[pl.DataFrame]:
        return (self._data_in(regular)[0][:, columns] for regular in self._blocks())

    def _chunks(
        self,
        regular: RegularText,
        positions: Mapping[str, int],
        numeric: Collection[str],
        left_out: Sequence[int],
    ) -> list[Chunk]:
        origin = f"{self.title}, line"
        if left_out:
            data, lines = self._data_in(regular)
            data, lines = data.filter(keep := ~np.isin(lines, left_out)), lines[keep]
            cells = {name: data[:, position].alias(name) for name, position in positions.items()}
            return [Chunk(cells, origin, lines, regular.done, self._numbers)]
        if bare := self._bare(regular, positions, numeric):
            return [Chunk(bare, origin, regular.lines, regular.done, self._numbers, is_clean=True)]
        wanted, columns = sorted(set(positions.values())) or [0], None
        if numeric and not self._has_odd_numbers:
            as_text = {position for name, position in positions.items() if name not in numeric}
            try:
                if self._numbers.takes_points(numeric, regular.text):
                    columns = self._parse(regular, wanted, set(wanted) - as_text)
            except pl.exceptions.ComputeError:
                self._has_odd_numbers = True
        columns, lines = columns or self._parse(regular, wanted), regular.lines
        # Only a row whose wanted cells look like no data needs a look at its other cells.
        if self._may_not_be_data(columns, any(c.dtype != pl.String for c in columns.values())):
            keep = self._are_data(self._parse(regular, range(len(self.names))), lines)
            columns, lines = {p: cells.filter(keep) for p, cells in columns.items()}, lines[keep]
        cells = {name: columns[position].alias(name) for name, position in positions.items()}
        # Most logs are bare ASCII, where cleaning would cost more than parsing.
        blanks = set(b' \t\x00\x0b\x0c"') - {ord(self.separator)}
        is_clean = regular.text.isascii() and not any(blank in regular.text for blank in blanks)
        return [Chunk(cells, origin, lines, regular.done, self._numbers, is_clean=is_clean)]

    def _bare(
        self, regular: RegularText, positions: Mapping[str, int], numeric: Collection[str]
    ) -> FieldCells | None:
        """The cells without Polars' parser, unless there is anything unusual among them."""
        if regular.fields is None or self._has_long_numbers:
            return None
        names = [name for name in positions if name in numeric]
        if names and not self._numbers.takes_points(numeric, regular.text):
            return None
        if (numbers := regular.fields.numbers([positions[name] for name in names])) is None:
            self._has_long_numbers = True
            return None
        cells = FieldCells(regular.fields, positions, names, numbers)
        if regular.fields.has_empty_row(positions.values()):
            return None
        return None if not names and self._like_headers(cells).any() else cells

    def _parse(
        self, regular: RegularText, wanted: Iterable[int], numeric: Collection[int] = ()
    ) -> dict[int, pl.Series]:
        text, width = regular.text, len(self.names)
        like_zlib = text.startswith(b"x")  # which Polars would try to unpack
        frame = pl.read_csv(
            b"\n" + text if like_zlib else text,
            skip_lines=int(like_zlib),
            has_header=False,
            schema={str(p): pl.Float64 if p in numeric else pl.String for p in range(width)},
            columns=list(wanted),
            separator=self.separator,
            quote_char='"' if regular.quoted else None,
            empty_string_is_null=False,
        )
        if len(frame) != len(regular.lines):
            raise ValueError(f"{self.title}, line {regular.lines[0]} onward cannot be parsed")
        if self.separator == STAND_IN and regular.quoted:
            written = self.layout.splitter.written
            frame = frame.with_columns(pl.col(pl.String).str.replace_many({STAND_IN: written}))
        if regular.quoted:
            frame = frame.with_columns(pl.col(pl.String).fill_null(""))
        return {int(cells.name): cells for cells in frame}

    def _may_not_be_data(self, columns: Mapping[Any, pl.Series], has_numbers: bool) -> bool:
        """A header is not among rows that have been read with numbers in them."""
        if len(self.names) == 1:  # blank lines are gone already, and "" is a row
            return False
        return bool(
            _rows_where(columns, _is_blank).any()
            or (not has_numbers and self._like_headers(columns).any())
        )

    def _like_headers(self, columns: Mapping[Any, pl.Series]) -> np.ndarray:
        """The rows in which every cell is one of the columns' names."""
        return _rows_where(columns, lambda cells: _folded(cells).is_in(self._header))

    def _are_data(self, whole: Mapping[int, pl.Series], lines: np.ndarray) -> np.ndarray:
        """False for rows of bare separators, and for headers where files were joined."""
        keep = ~_rows_where(whole, _is_blank)
        if not keep.all():
            self.file.warn("skipped rows in which every cell is empty")
        rows = np.flatnonzero(self._like_headers(whole) & keep)
        spelled = zip(*(_folded(cells.gather(rows)) for cells in whole.values()), strict=True)
        for row, names in zip(rows, spelled, strict=True):
            keep[row] = list(names) != self._header
            if keep[row] and self.layout.has_header and {*names} == {*self._header}:
                raise ValueError(
                    f"{self.title}, line {lines[row]}: the header comes again with its columns in "
                    "another order; give the files that were joined here one by one"
                )
        return keep


def _folded(names: pl.Series) -> pl.Series:
    """`User ID` and `user_id` alike."""
    return names.str.strip_chars(BLANKS).str.to_lowercase().str.replace_all(r"[\s_-]+", "_")


def _is_blank(cells: pl.Series) -> pl.Series:
    return cells.str.strip_chars(BLANKS) == "" if cells.dtype == pl.String else cells.is_null()


def _rows_where(
    columns: Mapping[Any, pl.Series], holds: Callable[[pl.Series], pl.Series]
) -> np.ndarray:
    """The rows in which something holds for every cell. It stops once no row is left."""
    rows = np.ones(1, dtype=bool)
    for cells in columns.values():
        if not (rows := rows & holds(cells).to_numpy()).any():
            break
    return rows
