"""The kinds of column, and how each turns its cells into tokens."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from rowmill.recipes.data.features import lists, words
from rowmill.recipes.data.features.numbering import hashes_of_each
from rowmill.recipes.data.reading.chunk import Chunk, as_text, in_seconds
from rowmill.recipes.data.reading.fields import FieldCells, FieldColumn

Kind = Literal["numeric", "categorical", "bag", "text"]
# A model's features stand in this order, and by name within a kind.
KINDS: tuple[Kind, ...] = ("numeric", "categorical", "bag", "text")
# What a version 1 model takes off a bag's items, and off a category.
_AROUND_ITEMS, _POINT_ZERO = " \t\n'\"", r"^(-?[0-9]+)\.0$"


class Spellings(NamedTuple):
    """A column's tokens in the order of its rows, as the data spells them."""

    tokens: pl.Series
    lengths: np.ndarray | None = None  # how many each row has, unless that is always one


class HashedSpellings(NamedTuple):
    """`Spellings` with their hashes. The tokens may still lie in the file's text."""

    tokens: pl.Series | FieldColumn
    lengths: np.ndarray | None
    hashes: np.ndarray


@dataclass(frozen=True)
class Column:
    """A column's definition. The defaults are those of a model in a version 1 folder."""

    name: str
    kind: Kind
    separator: str = "|"  # the marks that may join a bag's items; a cell's first one counts
    bigrams: bool = False  # whether a text's pairs of words are tokens too
    caseless: bool = False  # whether a categorical column's values are read in lower case
    by_value: bool = False  # whether tokens are identities (see `values`), and not spellings
    day_first: bool | None = None  # how training's dates showed that 01/02/2024 is read
    compounds: tuple[str, ...] = ()  # a pretrained file's tokens that stay whole in a text
    is_twin: bool = False  # whether this is the numeric reading of a column that is categorical too

    @property
    def table(self) -> str:
        """The name of the column's table in a model."""
        return f"{self.name} (as a number)" if self.is_twin else self.name

    @property
    def is_pooled(self) -> bool:
        return self.kind in ("bag", "text")

    @property
    def has_identities(self) -> bool:
        return self.by_value and self.kind != "text"

    @cached_property
    def _compounds(self) -> frozenset[str]:
        return frozenset(self.compounds)

    def spellings(self, chunk: Chunk) -> Spellings:
        if not self.is_pooled:
            return Spellings(self._categories(chunk))
        if self.kind == "text":
            tokens, rows = words.words_of(chunk.text(self.name), self._compounds)
            tokens, rows = words.with_bigrams(tokens, rows) if self.bigrams else (tokens, rows)
        elif self.by_value:
            tokens, rows = lists.items_of(chunk.cells[self.name], self.separator, chunk.where)
        else:
            cells = chunk.text(self.name).str.strip_chars("[]")
            tokens, rows = lists.flat(cells.str.split(self.separator))
            tokens = tokens.str.strip_chars(_AROUND_ITEMS)
            present = (tokens != "").to_numpy()
            tokens, rows = tokens.filter(present), rows[present]
        return Spellings(tokens, np.bincount(rows, minlength=len(chunk)))

    def spellings_in(self, cell: str) -> list[str]:
        """`spellings` for one cell of text, without Polars."""
        if self.kind == "text":
            return words.words_in(cell, self._compounds, self.bigrams)
        if self.kind == "bag" and self.by_value:
            return lists.items_in(cell, self.separator)
        if self.kind == "bag":
            items = (item.strip(_AROUND_ITEMS) for item in cell.strip("[]").split(self.separator))
            return list(filter(None, items))
        if self.caseless:
            return [cell.lower()]
        return [cell if self.by_value else re.sub(_POINT_ZERO, r"\1", cell)]

    def _categories(self, chunk: Chunk) -> pl.Series:
        cells = (
            as_text(in_seconds(chunk.cells[self.name])) if self.by_value else chunk.text(self.name)
        )
        if self.caseless:
            return cells.str.to_lowercase()
        if self.by_value or not cells.str.ends_with(".0").any():
            return cells
        return cells.str.replace(_POINT_ZERO, "${1}")


def hashed_spellings(columns: Sequence[Column], chunk: Chunk) -> list[HashedSpellings]:
    """For columns that are not numeric."""
    found: dict[int, HashedSpellings] = {}
    if isinstance(cells := chunk.cells, FieldCells):
        as_they_are = {
            number: cells.positions[column.name]
            for number, column in enumerate(columns)
            if column.kind == "categorical" and column.by_value and not column.caseless
        }
        each = cells.fields.hashes(list(as_they_are.values()))
        for (number, position), hashes in zip(as_they_are.items(), each, strict=True):
            found[number] = HashedSpellings(FieldColumn(cells.fields, position), None, hashes)
    spelled = {n: column.spellings(chunk) for n, column in enumerate(columns) if n not in found}
    others = hashes_of_each([own.tokens for own in spelled.values()])
    for (number, own), hashes in zip(spelled.items(), others, strict=True):
        found[number] = HashedSpellings(*own, hashes)
    return [found[number] for number in range(len(columns))]
