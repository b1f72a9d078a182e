"""A side table: one row for each id, with columns that a model reads as if its log had them."""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import polars as pl

from rowmill.recipes.data.features.columns import Column, hashed_spellings
from rowmill.recipes.data.features.tokens import TokenFeature
from rowmill.recipes.data.features.vocabulary import Vocabulary
from rowmill.recipes.data.names import shown
from rowmill.recipes.data.reading.chunk import Chunk, Selection
from rowmill.recipes.data.reading.numbers import NumberReader
from rowmill.recipes.data.values.identity import identities
from rowmill.recipes.data.values.series import nested
from rowmill.recipes.data.values.weighted import WEIGHTED

ABSENT = 0  # the row of every id that the table lacks
_CELL, _NUMBER = "cell:", "number:"  # They start the names of a stored table's columns.


@dataclass(frozen=True, eq=False)
class SideTable:
    """Row `ABSENT` is empty, and each other row belongs to that row of the `keys`' vocabulary.

    Attributes:
        name: The file or frame that it first came from.
        keys: The ids. Their column has the name that the log gives it.
        own_key: The name of that column in the table's own file.
        cells: Every other column, as cleaned text or as lists of it.
        numbers: The columns that are read as numbers, with NaN for what is missing.
    """

    name: str
    keys: TokenFeature
    own_key: str
    cells: Mapping[str, pl.Series]
    numbers: Mapping[str, np.ndarray]

    def __len__(self) -> int:
        """Return the number of rows, with the empty one."""
        return len(self.keys.vocabulary)

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def key(self) -> str:
        return self.keys.column.name

    @property
    def names(self) -> list[str]:
        return list(self.cells)

    def holding(self, selection: Selection) -> "SideTable":
        """Return the table itself, which has been read already. A `TableFile` reads here."""
        return self

    @cached_property
    def lookup(self) -> TokenFeature:
        """The keys and, one past the last row, the empty id, which must not pass for `NA`."""
        entries = self.keys.vocabulary.entries
        blank = pl.DataFrame([pl.Series("token", [""]), pl.Series("count", [0])])
        return TokenFeature(self.keys.column, Vocabulary(entries.vstack(blank)))

    def rows_in(self, chunk: Chunk) -> np.ndarray:
        """Return the table's row for each row of a log."""
        (ids,) = hashed_spellings([self.keys.column], chunk)
        return self.lookup.rows(ids.tokens, ids.hashes) % len(self)

    def rows_of(self, ids: pl.Series) -> np.ndarray:
        """Return the table's row for each of these spellings of an id."""
        return self.lookup.rows(ids) % len(self)

    def changed_rows(self, before: "SideTable") -> np.ndarray:
        """Return the rows of an earlier state of this table that have other values by now."""
        rows, is_changed = np.arange(len(before)), np.zeros(len(before), bool)
        for name in () if before is self else self.cells:
            if name in self.numbers:
                old, new = (pl.Series(table.numbers[name][rows]) for table in (before, self))
            else:
                old, new = (table.chunk([name], rows).text(name) for table in (before, self))
                if self.keys.column.rules.has_identities:  # An export may write 7.0 for 7.
                    old, new = identities(old), identities(new)
            is_changed |= (old != new).to_numpy()
        return np.flatnonzero(is_changed)

    def chunk(self, names: Iterable[str], rows: np.ndarray | None = None) -> Chunk:
        """Return some columns of these rows, or of all, in the form that features read."""
        rows = np.arange(len(self)) if rows is None else rows
        cells = {name: self.cells[name].gather(rows) for name in names}
        origin, rules = f"{self.name}, kept row", self.keys.column.rules
        return Chunk(cells, origin, rows, 1.0, NumberReader(None), rules=rules, is_clean=True)

    @cached_property
    def stored(self) -> bytes:
        """The table as a Parquet file."""
        columns = {"token": self.keys.vocabulary.entries["token"]}
        columns |= {_CELL + name: cells for name, cells in self.cells.items()}
        columns |= {_NUMBER + name: pl.Series(own) for name, own in self.numbers.items()}
        pl.DataFrame(columns).write_parquet(file := io.BytesIO())
        return file.getvalue()

    @classmethod
    def of_stored(cls, name: str, key: Column, own_key: str, stored: bytes) -> "SideTable":
        frame = pl.read_parquet(stored).rechunk()
        entries = frame.select("token", count=pl.lit(1, pl.Int64))

        def starting(start: str) -> dict[str, pl.Series]:
            return {c.name.removeprefix(start): c for c in frame if c.name.startswith(start)}

        cells = {own: column.alias(own) for own, column in starting(_CELL).items()}
        numbers = {own: column.to_numpy() for own, column in starting(_NUMBER).items()}
        table = cls(name, TokenFeature(key, Vocabulary(entries)), own_key, cells, numbers)
        vars(table)["stored"] = stored  # So an update that leaves it alone keeps its file.
        return table


def kept_cells(chunk: Chunk, name: str) -> pl.Series:
    """Return a chunk's column as a side table holds it."""
    cells, rules = chunk.cells[name], chunk.rules
    if cells.dtype == WEIGHTED:
        raise ValueError(
            f"{chunk.where(0)}: the column {shown(name)} has items with values, which a side table "
            "cannot hold; put it in the log"
        )
    if cells.dtype == pl.List:
        return rules.text_lists(cells)
    return cells if cells.dtype == pl.String else rules.texts(rules.durations_as_numbers(cells))


def in_one_form(parts: Sequence[pl.Series], column: Column) -> list[pl.Series]:
    """Return the parts of one column as lists if any of them has lists, and else as they are."""
    if all(part.dtype == pl.String for part in parts):
        return list(parts)

    def as_lists(part: pl.Series) -> pl.Series:
        items, rows = column.rules.items_of(part, column.separator, lambda _: column.name)
        return nested(items, rows, len(part))

    return [part if part.dtype == pl.List else as_lists(part) for part in parts]
