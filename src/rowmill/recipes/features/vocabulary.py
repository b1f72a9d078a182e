"""Counting a column's values, and finding their rows."""

from functools import cached_property

import numpy as np
import polars as pl

RARE = 0  # the row that rare and unseen values share


class Tally:
    """Counts tokens in memory that follows the number of distinct ones."""

    def __init__(self) -> None:
        self._parts = [pl.DataFrame(schema={"token": pl.String, "count": pl.Int64})]
        self._unmerged = 0

    def add(self, tokens: pl.Series) -> None:
        counts = tokens.alias("token").value_counts().cast({"count": pl.Int64})
        self._parts.append(_detached(counts))
        self._unmerged += len(counts)
        # Merging only once the new counts rival the old keeps the total work linear.
        if self._unmerged > max(len(self._parts[0]), 1 << 14):
            self.counts()

    def counts(self) -> pl.DataFrame:
        merged = pl.concat(self._parts).group_by("token").agg(pl.col("count").sum())
        self._parts, self._unmerged = [_detached(merged)], 0
        return self._parts[0]


def _detached(counts: pl.DataFrame) -> pl.DataFrame:
    """Copy the tokens: Polars' strings are views, which would keep their whole chunk alive."""
    return counts.with_columns(pl.col("token") + "")


class Vocabulary:
    """The token of each table row, commonest first, and how often training saw it.

    Row `RARE` has no token, and counts all that was too rare for a row of its own.
    """

    def __init__(self, entries: pl.DataFrame) -> None:
        self.entries = entries

    def __setstate__(self, state: dict[str, pl.DataFrame]) -> None:
        self.entries = state["entries"]

    @classmethod
    def of(cls, counts: pl.DataFrame, keep: pl.Expr) -> "Vocabulary":
        kept = counts.filter(keep).sort("count", "token", descending=[True, False])
        rare = {"token": [None], "count": [counts.filter(~keep)["count"].sum()]}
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
        return self._index.find(tokens)

    @cached_property
    def _index(self) -> "TokenIndex":
        return TokenIndex(self.tokens)


class TokenIndex:
    """An open-addressed hash table, probed for a whole column at once.

    A join in Polars would hash the whole vocabulary again for every chunk. The 64-bit hashes are
    distinct within the vocabulary and never stored, so their function may change with Polars.
    """

    def __init__(self, tokens: pl.Series) -> None:
        self.seed = 0
        while (hashes := tokens.hash(self.seed)).n_unique() < len(tokens):
            if tokens.n_unique() < len(tokens):
                raise ValueError("the vocabulary is damaged: it lists a value twice")
            self.seed += 1
        self.hashes = np.concatenate([np.zeros(1, np.uint64), hashes.to_numpy()])
        self.slots = np.full(1 << (2 * len(self.hashes)).bit_length(), RARE, np.int32)
        rows = np.arange(1, len(self.hashes), dtype=np.int32)
        at = self._home(self.hashes[1:])
        while len(rows):
            free = np.flatnonzero(self.slots[at] == RARE)[::-1]  # the commonest writes last
            self.slots[at[free]] = rows[free]
            lost = self.slots[at] != rows
            rows, at = rows[lost], self._next(at[lost])

    def _home(self, hashes: np.ndarray) -> np.ndarray:
        return (hashes >> np.uint64(65 - len(self.slots).bit_length())).astype(np.int64)

    def _next(self, at: np.ndarray) -> np.ndarray:
        return (at + 1) & (len(self.slots) - 1)

    def find(self, tokens: pl.Series) -> np.ndarray:
        hashes = tokens.hash(self.seed).to_numpy()
        at = self._home(hashes)
        found = rows = self.slots[at]
        pending = np.arange(len(hashes))
        while len(wrong := np.flatnonzero((self.hashes[rows] != hashes) & (rows != RARE))):
            pending, hashes, at = pending[wrong], hashes[wrong], self._next(at[wrong])
            found[pending] = rows = self.slots[at]
        return found
