"""What every kind of input is turned into: some rows, as typed columns."""

import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import polars as pl

from rowmill.recipes.data.reading.numbers import NumberReader

BLANKS = " \t\n\r\x00\x0b\x0c\xa0\u2007\u200b\u202f\u3000\ufeff"


@dataclass(frozen=True)
class Selection:
    """The columns to read. One may be wanted in both ways."""

    cells: Sequence[str]  # as they are stored
    numbers: Sequence[str] = ()  # as float64
    raw_durations: bool = False  # whether a duration counts its own unit, and not seconds


@dataclass(frozen=True)
class Chunk:
    """Some rows of one file or frame.

    A column of `cells` has the type that it was stored with. Text is trimmed, in Unicode's composed
    form, and never null.
    """

    cells: Mapping[str, pl.Series]
    origin: str  # what messages put before a line's number
    lines: np.ndarray
    done: float  # the share of all the input that has been read
    number_reader: NumberReader
    # The selection's numbers, [columns, rows], with NaN for what is missing.
    numbers: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    batch: int = 0  # the place, in all the input, of the `Deferred` that made this chunk
    part: int = 0  # the place of its file or frame among those of the input

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, row: int) -> str:
        return f"{self.origin} {self.lines[row]}"

    def take(self, rows: np.ndarray) -> "Chunk":
        """The rows at these positions, which keep their line numbers."""
        cells = {name: own.gather(rows) for name, own in self.cells.items()}
        return replace(self, cells=cells, lines=self.lines[rows], numbers=self.numbers[:, rows])

    def text(self, name: str) -> pl.Series:
        """A column as its CSV would have it."""
        cells = self.cells[name]
        text = as_text(cells)
        if self.number_reader.decimal == "," and cells.dtype.is_numeric():
            return text.str.replace(".", ",", literal=True)
        return text


# Parses some rows when it is called. Ranks share the reading by each calling only some of these.
Deferred = Callable[[], list[Chunk]]


class InputPart(Protocol):
    """One file or frame."""

    title: str
    origin: str  # the title, with the header's line if there is one
    size: int  # in bytes
    names: tuple[str, ...]  # "" where a field has none

    def deferred(
        self, spellings: Mapping[str, str], numeric: Collection[str]
    ) -> Iterator[Deferred]:
        """Chunks with a column for each key of `spellings`, whose value is the part's own name.

        The columns `numeric` are needed as numbers only, and may come as such.
        """


def as_text(cells: pl.Series) -> pl.Series:
    kind = cells.dtype
    if kind == pl.String:
        return cells
    if isinstance(kind, pl.List):
        return cleaned(cells.cast(pl.List(pl.String)).list.join("|"))
    if kind == pl.Binary:
        return cells.bin.encode("hex").fill_null("")
    if kind.is_float():
        cells = cells.fill_nan(None)
    return (cells.to_physical() if kind == pl.Duration else cells).cast(pl.String).fill_null("")


def in_seconds(cells: pl.Series) -> pl.Series:
    """Durations as numbers that do not depend on their unit. Any other column stays as it is."""
    if not isinstance(cells.dtype, pl.Duration):
        return cells
    ticks = {"ms": 10**3, "us": 10**6, "ns": 10**9}[cells.dtype.time_unit]
    return pl.Series(cells.name, cells.to_physical().to_numpy() / ticks, nan_to_null=True)


def cleaned_columns(frame: pl.DataFrame) -> dict[str, pl.Series]:
    """With text as a chunk holds it. All columns go together, as a query has a fixed cost."""
    text = pl.col(pl.String)
    frame = frame.with_columns(text.fill_null("").str.strip_chars(BLANKS))
    is_ascii = frame.select(text.str.len_bytes().sum() == text.str.len_chars().sum())
    others = {column.name for column in is_ascii if not column.item()}
    return {c.name: c.str.normalize("NFC") if c.name in others else c for c in frame}


def cleaned(cells: pl.Series) -> pl.Series:
    return cleaned_columns(cells.to_frame())[cells.name]


def cleaned_text(text: str) -> str:
    """`cleaned` for one text."""
    return unicodedata.normalize("NFC", text.strip(BLANKS))
