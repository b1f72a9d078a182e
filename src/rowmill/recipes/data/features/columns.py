"""The kinds of column, and how each turns its cells into tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from rowmill.recipes.data.features.numbering import Numbering, hashes_of, hashes_of_each
from rowmill.recipes.data.reading.chunk import Chunk, Selection
from rowmill.recipes.data.reading.fields import FieldColumn
from rowmill.recipes.data.values import words
from rowmill.recipes.data.values.identity import are_few_and_ascii, may_change
from rowmill.recipes.data.values.rules import ValueRules
from rowmill.recipes.data.values.series import map_distinct

Kind = Literal["numeric", "categorical", "bag", "text"]
# A model's features stand in this order, and by name within a kind.
KINDS: tuple[Kind, ...] = ("numeric", "categorical", "bag", "text")


class Spellings(NamedTuple):
    """A column's tokens in the order of its rows, as the data spells them."""

    tokens: pl.Series
    lengths: np.ndarray | None = None  # how many each row has, unless that is always one


class HashedSpellings(NamedTuple):
    """`Spellings` with their hashes. The tokens may still lie in the file's text."""

    tokens: pl.Series | FieldColumn
    lengths: np.ndarray | None
    hashes: np.ndarray
    values: np.ndarray | None = None  # of a weighted bag's items


@dataclass(frozen=True)
class Column:
    """How a model reads one column. All its columns have the same `rules`."""

    name: str
    kind: Kind
    separator: str = "|"  # the marks that may join a bag's items; a cell's first one counts
    bigrams: bool = False  # whether a text's pairs of words are tokens too
    caseless: bool = False  # whether a categorical column's values are read in lower case
    day_first: bool | None = None  # how training's dates showed that 01/02/2024 is read
    compounds: tuple[str, ...] = ()  # a pretrained file's tokens that stay whole in a text
    is_twin: bool = False  # whether this is the numeric reading of a column that is categorical too
    rules: ValueRules = field(default_factory=ValueRules)
    is_weighted: bool = False  # whether a bag's items have values, which weigh their lookups

    @property
    def table(self) -> str:
        """The name of the column's table in a model."""
        return f"{self.name} (as a number)" if self.is_twin else self.name

    @property
    def is_pooled(self) -> bool:
        return self.kind in ("bag", "text")

    @property
    def has_identities(self) -> bool:
        return self.rules.has_identities and self.kind != "text"

    @cached_property
    def _compounds(self) -> frozenset[str]:
        return frozenset(self.compounds)

    def spellings_in(self, value: object) -> list[str]:
        """Return the tokens of one value, as it spells them. A category has exactly one."""
        rules = self.rules
        if self.kind == "bag":
            return rules.items(value, self.separator)
        if self.kind == "text":
            return words.words_in(rules.cleaned(rules.text(value)), self._compounds, self.bigrams)
        return [rules.category(rules.text(value), self.caseless)]

    def spellings(self, chunk: Chunk) -> Spellings:
        """Return `spellings_in` for a chunk's rows."""
        if not self.is_pooled:
            return Spellings(self.cleaned(chunk.as_written(self.name)))
        if self.kind == "bag":
            tokens, rows = chunk.items(self.name, self.separator)
        else:
            tokens, rows = words.words_of(chunk.text(self.name), self._compounds)
            if self.bigrams:
                tokens, rows = words.with_bigrams(tokens, rows)
        return Spellings(tokens, np.bincount(rows, minlength=len(chunk)))

    def may_respell(self, spellings: pl.Series) -> pl.Series:
        """Return False for each of these spellings that is surely its own token."""
        if self.kind == "text" or self.caseless:
            return pl.Series(np.full(len(spellings), self.caseless))
        return may_change(spellings)

    def cleaned(self, spellings: pl.Series) -> pl.Series:
        """Return the spellings from `hashed_spellings` as the method `spellings` gives them."""
        if self.is_pooled:
            return spellings
        if are_few_and_ascii(spellings):
            return map_distinct(lambda text: self.rules.category(text, self.caseless), spellings)
        return self.rules.categories(spellings, self.caseless)


def hashed_spellings(columns: Sequence[Column], chunk: Chunk) -> list[HashedSpellings]:
    """Hash the tokens of columns that are not numeric.

    Categories are hashed as they are written. A `TokenFeature` cleans those that it does not know.
    """
    found: dict[str, HashedSpellings] = {}
    categories = [column.name for column in columns if not column.is_pooled]
    for name, (tokens, hashes) in zip(categories, chunk.hashed_in_place(categories), strict=False):
        found[name] = HashedSpellings(tokens, None, hashes)
    for name in (column.name for column in columns if column.is_weighted):
        items, values, rows = chunk.weighted_items(name)
        lengths = np.bincount(rows, minlength=len(chunk))
        found[name] = HashedSpellings(items, lengths, hashes_of(items), values)
    others = [column for column in columns if column.name not in found]
    spelled = [
        c.spellings(chunk) if c.is_pooled else Spellings(chunk.as_written(c.name)) for c in others
    ]
    hashed = hashes_of_each([own.tokens for own in spelled])
    for column, own, hashes in zip(others, spelled, hashed, strict=True):
        found[column.name] = HashedSpellings(*own, hashes)
    return [found[column.name] for column in columns]


class DistinctCells(NamedTuple):
    """A column's different texts, in the order in which they first appear."""

    texts: pl.Series
    firsts: np.ndarray  # the first row with each
    places: np.ndarray  # of each row's text among them

    @classmethod
    def of(cls, chunk: Chunk, name: str) -> "DistinctCells":
        cells: pl.Series | FieldColumn
        if in_place := chunk.hashed_in_place([name]):
            cells, hashes = in_place[0]
        else:
            hashes = hashes_of(cells := chunk.text(name))
        places, firsts = Numbering().enter(hashes)
        return cls(cells.gather(firsts), firsts, places)


def selection_of(columns: Sequence[Column], others: Sequence[str]) -> Selection:
    """Return what to read for a model's columns, and for `others` such as the label."""
    return Selection(
        cells=list(dict.fromkeys([*others, *(c.name for c in columns if c.kind != "numeric")])),
        numbers=[column.name for column in columns if column.kind == "numeric"],
        single={column.name for column in columns if column.kind != "bag"},
        rules=columns[0].rules,
        weighted=[column.name for column in columns if column.is_weighted],
    )
