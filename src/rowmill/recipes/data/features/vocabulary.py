"""Counting a column's values, and finding their rows."""

from functools import cached_property

import numpy as np
import polars as pl

from rowmill.recipes.data.features.numbering import Numbering, counted, hashes_of
from rowmill.recipes.data.reading.fields import FieldColumn, column_of
from rowmill.recipes.data.values.identity import likenesses

RARE = 0  # the row that rare and unseen values share
# For a weighted bag, `Tally.counts` also has the sums of each spelling's values to these powers.
MOMENTS = ("power 0", "power 1", "power 2")
_MOST_LINE_BYTES = 1 << 20


class Tally:
    """Gives each spelling a provisional id and counts it, in memory that follows their number."""

    def __init__(self, *, weighted: bool = False) -> None:
        self._numbering = Numbering()
        # Spellings from a file's text stay lines, which are smaller than a column, until the end.
        self._spellings: list[pl.Series | bytearray] = [pl.Series(dtype=pl.String)]
        self._codes = [np.zeros(0, bool)]
        self._counts = np.zeros(0, np.int64)
        self._moments = np.zeros((len(MOMENTS) if weighted else 0, 0))

    def add(
        self,
        spellings: pl.Series | FieldColumn,
        hashes: np.ndarray,
        values: np.ndarray | None = None,
    ) -> np.ndarray:
        """Count these spellings, and return their narrow ids.

        Args:
            spellings: The spellings.
            hashes: Their `hashes_of`.
            values: Their values, if the tally is `weighted`.
        """
        ids, firsts = self._numbering.enter(hashes)
        if len(firsts) and isinstance(spellings, FieldColumn):
            lines = self._spellings[-1]
            if not isinstance(lines, bytearray) or len(lines) > _MOST_LINE_BYTES:
                self._spellings.append(lines := bytearray())
            lines += spellings.lines(firsts)
            self._codes.append(spellings.are_codes(firsts))
        elif len(firsts):
            # A copy: Polars' strings are views, which would keep their whole chunk alive.
            self._spellings.append(spellings.gather(firsts) + "")
            self._codes.append(np.zeros(len(firsts), bool))
        if len(self._numbering) > len(self._counts):
            self._counts = np.append(self._counts, np.zeros(len(self._numbering), np.int64))
            self._moments = np.pad(self._moments, [(0, 0), (0, len(self._numbering))])
        if values is not None:
            for power, sums in enumerate(self._moments):
                np.add.at(sums, ids, values**power)
        return counted(ids, self._counts[: len(self._numbering)])

    def discount(self, ids: np.ndarray) -> None:
        """Take these out of the counts. Their values still count toward the moments."""
        np.subtract.at(self._counts, ids, 1)

    def counts(self) -> pl.DataFrame:
        """Return each id's `token` and `count`, and whether it `is_code` for certain."""
        parts = [own if isinstance(own, pl.Series) else column_of(own) for own in self._spellings]
        self._spellings = [tokens := pl.concat(parts, rechunk=True)]
        moments = dict(zip(MOMENTS, self._moments[:, : len(tokens)], strict=False))
        own = {"count": self._counts[: len(tokens)], "is_code": np.concatenate(self._codes)}
        return pl.DataFrame({"token": tokens, **own, **moments})

    def hashes(self) -> np.ndarray:
        """Return the hash of each id's spelling."""
        return self._numbering.hashes()


class Vocabulary:
    """The token of each table row, and how often training saw it.

    Row `RARE` has no token, and counts all that was too rare for a row of its own. `of` puts the
    commonest first, but nothing relies on that order, so rows may be appended.

    Args:
        entries: Each row's `token` and `count`.
        spellings: The other ways in which training wrote these tokens. Only an export needs them,
            because it cannot work out a spelling's token.
    """

    def __init__(self, entries: pl.DataFrame, spellings: pl.Series | None = None) -> None:
        self.entries = entries
        self.spellings = pl.Series(dtype=pl.String) if spellings is None else spellings

    def __reduce__(self) -> tuple[type, tuple[pl.DataFrame, pl.Series]]:
        return Vocabulary, (self.entries, self.spellings)

    @classmethod
    def of(cls, counts: pl.DataFrame, keep: pl.Expr) -> "Vocabulary":
        kept = counts.select("token", "count").filter(keep)
        kept = kept.sort(pl.struct(-pl.col("count"), "token"))  # One key is quicker than two.
        rare = {"token": [None], "count": [int(counts["count"].sum()) - int(kept["count"].sum())]}
        return cls(pl.concat([pl.DataFrame(rare, schema=kept.schema), kept]))

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def tokens(self) -> pl.Series:
        """The tokens of row 1 onward."""
        return self.entries["token"][1:]

    @property
    def counts(self) -> np.ndarray:
        return self.entries["count"].to_numpy()

    def rows(self, tokens: pl.Series) -> np.ndarray:
        """Return the row of exactly each token."""
        return self.rows_of_hashes(hashes_of(tokens))

    def rows_of_hashes(self, hashes: np.ndarray) -> np.ndarray:
        rows = self._index.find(hashes)
        rows += 1
        return rows

    def rows_of_alike(self, hashes: np.ndarray) -> np.ndarray:
        """Return the row of the one token with each hashed likeness that is spelled otherwise."""
        index, rows = self._stand_ins
        return rows[index.find(hashes)]

    @cached_property
    def respelled(self) -> pl.DataFrame:
        """The `row`, `token` and `likeness` of the tokens that are not their own likeness."""
        table = pl.DataFrame({"token": self.tokens, "likeness": likenesses(self.tokens)})
        return table.with_row_index("row", 1).filter(pl.col("token") != pl.col("likeness"))

    @cached_property
    def _index(self) -> Numbering:
        index = Numbering()
        index.enter(hashes_of(self.tokens))
        if len(index) < len(self.tokens):
            raise ValueError("the vocabulary is damaged: it lists a value twice")
        return index

    @cached_property
    def _stand_ins(self) -> tuple[Numbering, np.ndarray]:
        table, index = self.respelled.filter(pl.col("likeness").is_unique()), Numbering()
        index.enter(hashes_of(table["likeness"]))
        return index, np.append(table["row"].to_numpy(), RARE).astype(np.int32)
