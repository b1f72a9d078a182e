"""CSV and its kin, parsed once by Polars, and only in the columns that are wanted."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from rowmill.recipes.reading.blocks import TextFile
from rowmill.recipes.reading.chunk import BLANKS, Chunk, Deferred
from rowmill.recipes.reading.layout import FileLayout
from rowmill.recipes.reading.numbers import NumberReader
from rowmill.recipes.reading.records import RecordScanner, RegularText


class DelimitedFile:
    def __init__(self, file: TextFile, layout: FileLayout, decimal: str | None) -> None:
        self.file, self.layout, self.separator = file, layout, layout.splitter.separator
        self.title, self.size, self.names = str(file.path), file.size, layout.names
        self.origin = self.title + f", line {layout.first_line - 1}" * layout.has_header
        self._numbers = NumberReader(decimal, doubt_points=self.separator != ",")
        self._has_odd_numbers = False  # such as NA or 12,5, which Polars' parser refuses

    def deferred(
        self, spellings: Mapping[str, str], numeric: Collection[str]
    ) -> Iterator[Deferred]:
        known = {name: position for position, name in enumerate(self.names)}
        positions = {name: known[own] for name, own in spellings.items()}
        for regular in RecordScanner(self.file, self.layout):
            if len(regular.lines):
                yield functools.partial(self._chunks, regular, positions, numeric)

    def _chunks(
        self, regular: RegularText, positions: Mapping[str, int], numeric: Collection[str]
    ) -> list[Chunk]:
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
        if self._may_not_be_data(columns):
            whole = self._parse(regular, range(len(self.names)))
            self._refuse_other_header(whole, lines)
            if _rows_equal(whole, [""] * len(whole)).any() and len(whole) > 1:
                self.file.warn("skipped rows in which every cell is empty")
            keep = ~self._not_data(whole)
            columns, lines = {p: cells.filter(keep) for p, cells in columns.items()}, lines[keep]
        cells = {name: columns[position].alias(name) for name, position in positions.items()}
        return [Chunk(cells, f"{self.title}, line", lines, regular.done, self._numbers)]

    def _parse(
        self, regular: RegularText, wanted: Iterable[int], numeric: Collection[int] = ()
    ) -> dict[int, pl.Series]:
        text, width = regular.text, len(self.names)
        like_zlib = text.startswith(b"x")  # which Polars would try to unpack
        frame = pl.read_csv(
            b"\n" * like_zlib + text,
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
        # Most logs are bare ASCII, where cleaning would cost more than parsing.
        foreign, blanks = not text.isascii(), set(b' \t\x00\x0b\x0c"') - {ord(self.separator)}
        if foreign or any(blank in text for blank in blanks):
            trimmed = pl.col(pl.String).fill_null("").str.strip_chars(BLANKS)
            frame = frame.with_columns(trimmed.str.normalize("NFC") if foreign else trimmed)
        return {int(cells.name): cells for cells in frame}

    def _may_not_be_data(self, columns: Mapping[int, pl.Series]) -> bool:
        if len(self.names) == 1:  # blank lines are gone already, and "" is a row
            return False
        blank = _rows_equal(columns, [""] * len(self.names))
        return bool(blank.any() or _rows_among(columns, self.names).any())

    def _refuse_other_header(self, whole: Mapping[int, pl.Series], lines: np.ndarray) -> None:
        for row in np.flatnonzero(_rows_among(whole, self.names)).tolist():
            fields = tuple(cells[row] for cells in whole.values())
            if self.layout.has_header and fields != self.names and {*fields} == {*self.names}:
                raise ValueError(
                    f"{self.title}, line {lines[row]}: the header comes again with its columns in "
                    "another order; give the files that were joined here one by one"
                )

    def _not_data(self, columns: Mapping[int, pl.Series]) -> np.ndarray:
        """Rows of bare separators, and headers in the middle of files that were joined."""
        return _rows_equal(columns, [""] * len(self.names)) | _rows_equal(columns, self.names)


def _rows_equal(columns: Mapping[int, pl.Series], values: Sequence[str]) -> np.ndarray:
    equal = np.ones(1, dtype=bool)
    for position, cells in columns.items():
        if cells.dtype == pl.String:
            equal = equal & (cells == values[position]).to_numpy()
        else:
            equal = equal & cells.is_null().to_numpy() & (not values[position])
        if not equal.any():
            break
    return equal


def _rows_among(columns: Mapping[int, pl.Series], values: Sequence[str]) -> np.ndarray:
    """The rows in which every cell is one of `values`."""
    among = np.ones(1, dtype=bool)
    for cells in columns.values():
        among = among & (cells.dtype == pl.String and cells.is_in(values).to_numpy())
        if not among.any():
            break
    return among
