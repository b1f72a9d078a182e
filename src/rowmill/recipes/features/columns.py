"""The kinds of column, and how each turns its cells into tokens."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

Kind = Literal["numeric", "categorical", "bag", "text"]
# A model's features stand in this order, and by name within a kind.
KINDS: tuple[Kind, ...] = ("numeric", "categorical", "bag", "text")

# A word, or any other visible character. Scripts without spaces go by the character.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = rf"[\w--[{_UNSPACED}]]+|[^\s\p{{C}}]"


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    separator: str = "|"  # between a bag's items
    bigrams: bool = False  # whether a text's pairs of words are tokens too
    caseless: bool = False  # whether a categorical column's values are read in lower case

    @property
    def is_pooled(self) -> bool:
        return self.kind in ("bag", "text")

    def tokens(self, cells: pl.Series) -> tuple[pl.Series, np.ndarray]:
        """All the cells' tokens, and the row that each is from, in order."""
        if not self.is_pooled:
            tokens = cells.str.to_lowercase() if self.caseless else whole_numbers(cells)
            return tokens, np.arange(len(cells))
        if self.kind == "bag":
            items, rows = _flat(cells.str.strip_chars("[]").str.split(self.separator))
            items = items.str.strip_chars(" \t\n'\"")
            present = (items != "").to_numpy()
            return items.filter(present), rows[present]
        folded = cells.str.normalize("NFKC").str.to_lowercase().str.replace_all("\u2019", "'")
        words, rows = _flat(folded.str.extract_all(_WORD))
        return _with_bigrams(words, rows) if self.bigrams else (words, rows)


def whole_numbers(cells: pl.Series) -> pl.Series:
    """Read `12.0` as `12`: that is what becomes of ids in a data frame once one is missing."""
    if not cells.str.ends_with(".0").any():
        return cells
    return cells.str.replace(r"^(-?[0-9]+)\.0$", "${1}")


def _flat(lists: pl.Series) -> tuple[pl.Series, np.ndarray]:
    rows = np.repeat(np.arange(len(lists)), lists.list.len().to_numpy())
    return lists.explode(empty_as_null=False), rows


def _with_bigrams(words: pl.Series, rows: np.ndarray) -> tuple[pl.Series, np.ndarray]:
    first = np.flatnonzero(rows[:-1] == rows[1:])
    pairs = words.gather(first) + " " + words.gather(first + 1)
    rows = np.concatenate([rows, rows[first]])
    order = np.argsort(rows, kind="stable")
    return pl.concat([words, pairs]).gather(order), rows[order]
