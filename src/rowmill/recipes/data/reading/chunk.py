"""What every kind of input is turned into: some rows, as typed columns."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import polars as pl

from rowmill.recipes.data.names import shown
from rowmill.recipes.data.reading.fields import FieldCells, FieldColumn
from rowmill.recipes.data.reading.numbers import NumberReader
from rowmill.recipes.data.values import weighted
from rowmill.recipes.data.values.numbers import widened
from rowmill.recipes.data.values.rules import ValueRules


@dataclass(frozen=True)
class Selection:
    """The columns to read, and the rules to read them by. A column may be wanted in both ways."""

    cells: Sequence[str]  # as they are stored
    numbers: Sequence[str] = ()  # as float64
    single: Collection[str] = ()  # those of `cells` that take one value, and never a list
    rules: ValueRules = field(default_factory=ValueRules)
    weighted: Collection[str] = ()  # those of `cells` that are weighted bags

    @property
    def only_numbers(self) -> set[str]:
        """The columns that a parser may turn into numbers by itself."""
        return set() if self.rules.may_group_with_points else set(self.numbers) - set(self.cells)


class JoinedCells(Mapping[str, pl.Series]):
    """A chunk's `own` cells, and side tables' columns, whose rows are gathered only on demand."""

    def __init__(
        self, own: Mapping[str, pl.Series], others: Mapping[str, tuple[pl.Series, np.ndarray]]
    ) -> None:
        self.own, self._others = own, others

    def __getitem__(self, name: str) -> pl.Series:
        if name not in self._others:
            return self.own[name]
        column, rows = self._others[name]
        return column.gather(rows)

    def __iter__(self) -> Iterator[str]:
        return iter((*self.own, *self._others))

    def __len__(self) -> int:
        return len(self.own) + len(self._others)


@dataclass(frozen=True)
class Chunk:
    """Some rows of one file or frame.

    A column of `cells` has the type that it was stored with. By the time that a `Dataset` yields
    the chunk, bytes and Python's objects have become text, and text is cleaned and never null.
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
    rules: ValueRules = field(default_factory=ValueRules)
    is_clean: bool = False  # whether its text is known to need no cleaning
    # JSON comes as text. This gives a column with its types, slowly, for where they matter.
    json_values: Callable[[str], pl.Series] | None = None
    written: Mapping[str, pl.Series] = field(default_factory=dict)  # text before it was cleaned
    # For a column of Python's objects, this says which cells were neither text nor bytes.
    typed: Mapping[str, pl.Series] = field(default_factory=dict)
    # Given a column, and the marks that join its items if it is a bag, this says whether the dates
    # in the chunk's whole file start with the day. It is None where they do not show it.
    day_order: Callable[[str, str | None], bool | None] = lambda name, marks: None
    # For each column that comes from a side table alone, this gives the rows' places there.
    joined: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, row: int) -> str:
        return f"{self.origin} {self.lines[row]}"

    def take(self, rows: np.ndarray) -> "Chunk":
        """Return a chunk of the rows at these positions."""
        cells, written, typed = (
            {name: column.gather(rows) for name, column in columns.items()}
            for columns in (self.cells, self.written, self.typed)
        )
        lines, numbers = self.lines[rows], self.numbers[:, rows]
        joined = {name: places[rows] for name, places in self.joined.items()}
        chunk = replace(self, cells=cells, written=written, typed=typed, joined=joined)
        return replace(chunk, lines=lines, numbers=numbers)

    def text(self, name: str) -> pl.Series:
        """Return a column as its CSV would have it."""
        cells = self.cells[name]
        text = self.rules.texts(cells)
        if (self.number_reader.decimal or self.rules.decimal) == "," and cells.dtype.is_numeric():
            return text.str.replace(".", ",", literal=True)
        return text

    def as_written(self, name: str) -> pl.Series:
        """Return a column as text that is not cleaned. A duration is a number."""
        cells = self.written[name] if name in self.written else self.cells[name]
        return self.rules.texts(self.rules.durations_as_numbers(cells))

    def kept(self, name: str) -> pl.Series:
        """Return a column for a results file, where it must still match the user's own data."""
        if name not in self.written:
            return self.text(name)
        return self.as_written(name).str.strip_chars(self.rules.blanks)

    def items(self, name: str, marks: str) -> tuple[pl.Series, np.ndarray]:
        """Return all the items of a column of lists, and the row that each is from."""
        return self.rules.items_of(self.cells[name], marks, self.where)

    def weighted_items(self, name: str) -> weighted.WeightedItems:
        """Return all the items of a weighted bag."""
        if (cells := self.cells[name]).dtype == weighted.WEIGHTED:
            return weighted.WeightedItems.of_column(cells)
        texts, rows = self.items(name, weighted.MARKS)
        return weighted.items_of(texts, rows, lambda at: f"{self.where(at)}, column {shown(name)}")

    def hashed_in_place(self, names: Sequence[str]) -> list[tuple[FieldColumn, np.ndarray]]:
        """Return these columns and their cells' hashes if they lie in the file's text, or none."""
        cells = self._own_cells()
        if not isinstance(cells, FieldCells) or any(name not in cells for name in names):
            return []
        fields, positions = cells.fields, [cells.positions[name] for name in names]
        columns = [FieldColumn(fields, position) for position in positions]
        return list(zip(columns, fields.hashes(positions), strict=True))

    def _own_cells(self) -> Mapping[str, pl.Series]:
        return self.cells.own if isinstance(self.cells, JoinedCells) else self.cells

    def holds_lists(self, name: str) -> bool:
        is_bare = isinstance(own := self._own_cells(), FieldCells) and name in own
        return not is_bare and self.cells[name].dtype == pl.List

    def is_empty(self, name: str) -> bool:
        """Return whether every cell of a column is."""
        if isinstance(own := self._own_cells(), FieldCells) and name in own:
            return own.fields.is_empty(own.positions[name])
        if (cells := self.cells[name]).dtype == weighted.WEIGHTED:
            return not cells.list.len().sum()
        return (cells.dtype == pl.List or cells[0] in ("", None)) and (self.text(name) == "").all()

    def read_numbers(self, names: Sequence[str]) -> np.ndarray:
        """Return these columns as float64 [columns, rows], with NaN for what is missing."""
        parsed = self.cells.numbers if isinstance(self.cells, FieldCells) else {}
        if isinstance(self.cells, FieldCells) and list(parsed) == list(names):
            return self.cells.number_matrix
        numbers = np.empty((len(names), len(self)))
        texts: dict[int, pl.Series] = {}
        for place, name in enumerate(names):
            if name in parsed:
                numbers[place] = parsed[name]
            elif (cells := self.rules.durations_as_numbers(self.cells[name])).dtype.is_numeric():
                numbers[place] = widened(cells).to_numpy()
            else:
                numbers[place], text = np.nan, self.rules.texts(cells).alias(name)
                if name in self.typed:
                    # A number among texts is not subject to their decimal mark.
                    stored = text.set(~self.typed[name], "").cast(pl.Float64, strict=False)
                    numbers[place], text = stored.to_numpy(), text.set(stored.is_not_null(), "")
                texts[place] = text
        if texts:
            read = self.number_reader.read(pl.DataFrame([*texts.values()]), self.rules, self.where)
            for place, column in zip(texts, read, strict=True):
                np.copyto(numbers[place], column.to_numpy(), where=np.isnan(numbers[place]))
        return numbers


# This parses some rows when it is called. Ranks share the reading by each calling only some.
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
        """Yield chunks with a column for each key of `spellings`, whose value is its own name here.

        The columns `numeric` are needed as numbers only, and may come as such.
        """
