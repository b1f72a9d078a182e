"""Categorical, bag and text columns, fitted to the training rows and grown by later ones."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from rowmill.recipes.data.features.columns import Column
from rowmill.recipes.data.features.numbering import hashes_of
from rowmill.recipes.data.features.rows import Ragged
from rowmill.recipes.data.features.scales import ItemScales, ValueMoments
from rowmill.recipes.data.features.vocabulary import RARE, Vocabulary
from rowmill.recipes.data.names import shown
from rowmill.recipes.data.reading.chunk import Chunk
from rowmill.recipes.data.reading.fields import FieldColumn
from rowmill.recipes.data.values import dates, words
from rowmill.recipes.data.values.identity import (
    LONG_NUMBER,
    has_lost_digits,
    identities,
    likenesses,
)
from rowmill.recipes.data.values.series import patched
from rowmill.recipes.monitor import log

# This gets the `token` and `count` of new values, commonest first, and says which get a row.
Admission = Callable[[pl.DataFrame], np.ndarray]


@dataclass(frozen=True)
class TokenFeature:
    """A categorical, bag or text column, with a table row for each token that is common enough."""

    column: Column
    vocabulary: Vocabulary
    scales: ItemScales | None = None  # of a weighted bag's values

    @classmethod
    def empty(cls, column: Column) -> "TokenFeature":
        entries = pl.DataFrame([(None, 0)], {"token": pl.String, "count": pl.Int64}, orient="row")
        return cls(column, Vocabulary(entries))

    @classmethod
    def fit(
        cls, column: Column, counts: pl.DataFrame, keep: pl.Expr, *, merge: bool = False
    ) -> "TokenFeature":
        """Give a row to each of training's values that is common enough.

        Args:
            column: The column.
            counts: Each spelling's `token` and `count`, and perhaps whether it `is_code`.
            keep: Says by those two which values get a row.
            merge: A spelling may be listed several times.
        """
        spellings = counts["token"]
        if column.compounds:
            seen = spellings.filter(words.are_compounds(spellings)).unique().sort()
            column = replace(column, compounds=tuple(seen))
        column, tokens, is_odd = _identified(column, counts)
        odd = spellings.filter(is_odd)
        if merge or not tokens.equals(odd):
            counts = counts.with_columns(token=patched(spellings, is_odd, tokens))
            counts = counts.group_by("token").sum()
        return cls(column, Vocabulary.of(counts, keep))._with_spellings(odd, tokens)

    def with_scales(self, counts: pl.DataFrame, bags: int) -> "TokenFeature":
        """Fit a weighted bag's scales to a `Tally`'s counts of this many `bags`."""
        moments = ValueMoments.of(
            counts, self.rows(counts["token"], warn=False), len(self.vocabulary)
        )
        return replace(self, scales=ItemScales.fit(moments, bags))

    def grown(
        self, counts: pl.DataFrame, admit: Admission, *, lasting: bool = True
    ) -> tuple["TokenFeature", np.ndarray]:
        """Return the feature with rows appended for new values, and the row of each spelling.

        Args:
            counts: The `token` and `count` of every spelling in the new rows, known ones too.
            admit: Chooses the new values that get a row.
            lasting: The model is to keep the result. So `007` is a new value beside `7` if the
                rows show that it is one, and its spellings are noted.
        """
        spellings, known = counts["token"], self.vocabulary
        rows = self.rows(spellings)
        column, odd_tokens, is_odd = _identified(self.column, counts)
        tokens = patched(spellings, is_odd, odd_tokens)
        if lasting and column.has_identities:
            rows[self._mere_look_alikes(tokens, rows)] = RARE
        unknown = pl.DataFrame({"token": tokens, "count": counts["count"]}).filter(
            is_new := rows == RARE
        )
        totals = unknown.group_by("token").sum().sort("count", "token", descending=[True, False])
        new = Vocabulary.of(totals.filter(admit(totals)), pl.lit(True))
        found = new.rows(unknown["token"])
        rows[is_new] = np.where(found == RARE, RARE, found + len(known) - 1)
        seen = np.bincount(rows, counts["count"].to_numpy(), len(known) + len(new) - 1)
        seen[: len(known)] += known.counts
        every = pl.concat([known.entries["token"], new.tokens])
        entries = pl.DataFrame({"token": every, "count": seen.astype(np.int64)})
        scales = self.scales and self.scales.grown(ValueMoments.of(counts, rows, len(entries)))
        feature = TokenFeature(column, Vocabulary(entries, known.spellings), scales)
        if lasting:
            feature = feature._with_spellings(spellings.filter(is_odd), odd_tokens)
        return feature, rows

    def _mere_look_alikes(self, tokens: pl.Series, rows: np.ndarray) -> np.ndarray:
        """Return which tokens are other values than the known ones whose `rows` they were given.

        That is so if the rows have both, or if their other ids kept or lack zeros as before.
        """
        is_exact = (rows != RARE) & (self.vocabulary.rows(tokens) == rows)
        if not (is_alike := (rows != RARE) & ~is_exact).any():
            return is_alike
        claims = pl.DataFrame({"row": rows, "token": tokens, "is_exact": is_exact})
        claims = claims.with_columns(known=self.vocabulary.entries["token"].gather(rows))
        token, width = pl.col("token"), pl.col("token").str.len_bytes()
        known_width, is_whole = pl.col("known").str.len_bytes(), token.str.contains("^[0-9]+$")
        unchanged = pl.col("is_exact") & is_whole
        none_padded = (width > known_width) & (width.filter(unchanged).min() < width)
        zeros_kept = (width < known_width) & (unchanged & token.str.contains("^0.")).any()
        by_zeros = is_whole & pl.col("known").str.contains("^[0-9]+$") & (none_padded | zeros_kept)
        apart = (token.n_unique().over("row") > 1) | by_zeros.fill_null(False)
        is_apart = is_alike & claims.select(apart).to_series().to_numpy()
        merged = claims.filter(is_alike & ~is_apart).filter(token != "", pl.col("known") != "")
        if len(merged):
            log.warning(
                f"in the column {shown(self.column.name)}, {shown(merged[0, 'token'])} is taken "
                f"for the known {shown(merged[0, 'known'])}; ids that only look alike are merged "
                f"so, {merged['row'].n_unique():,} in all"
            )
        return is_apart

    def _with_spellings(self, spellings: pl.Series, tokens: pl.Series) -> "TokenFeature":
        """Note the spellings that reach a row and are not its token, but for those like `7.0`."""
        known = self.vocabulary
        if len(spellings) and len(spellings := spellings.filter(spellings != tokens + ".0")):
            spellings = spellings.filter(known.rows(spellings) == RARE)
        if not len(spellings):
            return self
        spellings = spellings.filter(self.rows(spellings, warn=False) != RARE).unique().sort()
        every = pl.concat([known.spellings, spellings]).unique(maintain_order=True)
        return replace(self, vocabulary=Vocabulary(known.entries, every))

    @property
    def counts(self) -> np.ndarray:
        return self.vocabulary.counts

    @property
    def rare_share(self) -> float:
        return float(self.counts[RARE] / max(self.counts.sum(), 1))

    def rows(
        self,
        spellings: pl.Series | FieldColumn,
        hashes: np.ndarray | None = None,
        *,
        warn: bool = True,
        chunk: Chunk | None = None,
        codes: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return the row of each spelling: its own token's, its identity's, or its likeness's.

        Args:
            spellings: The spellings.
            hashes: Their `hashes_of`, if those are at hand.
            warn: Warn of ids that have lost digits.
            chunk: The chunk that they are from, if the rest of its file has more.
            codes: Which of them are known to be codes, as `FieldColumn` defines those.
        """
        column, vocabulary = self.column, self.vocabulary
        if hashes is None:
            assert isinstance(spellings, pl.Series)
            hashes = hashes_of(spellings)
        rows = vocabulary.rows_of_hashes(hashes)
        if column.kind == "text" or not len(missed := np.flatnonzero(rows == RARE)):
            return rows
        if column.has_identities and len(vocabulary.respelled):
            rows[missed] = vocabulary.rows_of_alike(hashes[missed])
        if isinstance(spellings, FieldColumn) and not column.caseless:
            missed = missed[~spellings.are_codes(missed)]
        elif codes is not None and not column.caseless:
            missed = missed[~codes[missed]]
        if len(missed) and (is_odd := column.may_respell(left := spellings.gather(missed))).any():
            odd = column.cleaned(left.filter(is_odd))
            rows[missed[is_odd.to_numpy()]] = self._rows_of_odd(odd, warn, chunk)
        return rows

    def build_indexes(self) -> None:
        """Do now what `rows` would do when it first meets a known and an unknown value."""
        none = np.empty(0, np.uint64)
        self.vocabulary.rows_of_hashes(none)
        if self.column.has_identities:
            self.vocabulary.rows_of_alike(none)

    def lookups(
        self, rows: np.ndarray, lengths: np.ndarray | None, values: np.ndarray | None = None
    ) -> np.ndarray | Ragged:
        """Return the table `rows` of a column's tokens as `Schema.assemble` takes them.

        Args:
            rows: The tokens' rows, in the order of the data.
            lengths: How many tokens each cell of a bag or a text has.
            values: The tokens' values, in a weighted bag.
        """
        if lengths is None:
            return rows
        if self.scales is None or values is None:
            return Ragged.of(rows, lengths)
        return self.scales.weighted(Ragged.of(rows, lengths), values)

    def _rows_of_odd(self, spellings: pl.Series, warn: bool, chunk: Chunk | None) -> np.ndarray:
        vocabulary = self.vocabulary
        rows = vocabulary.rows(spellings)
        if not self.column.has_identities or not (left := rows == RARE).any():
            return rows
        spellings = spellings.filter(left)
        # Most often these are only numbers with leading zeros, which are their own identities.
        tokens = spellings
        if spellings.str.contains("[^0-9]").any():
            if warn:
                long = spellings.filter(spellings.str.contains(LONG_NUMBER))
                self.warn_if_rounded(long.head(100))
            tokens = identities(spellings, self._day_order(spellings, chunk))
        rows[left] = found = vocabulary.rows(tokens)
        if (left := rows == RARE).any():
            hashes = hashes_of(likenesses(tokens.filter(found == RARE)))
            found = vocabulary.rows_of_hashes(hashes)
            rows[left] = np.where(found == RARE, vocabulary.rows_of_alike(hashes), found)
        return rows

    def _day_order(self, spellings: pl.Series, chunk: Chunk | None) -> bool | None:
        """Return how to read 01/02/2024: as these show, or else their file, or else training."""
        column, order = self.column, dates.day_order(spellings)
        if order is None and chunk is not None and spellings.str.contains(dates.EITHER_ORDER).any():
            order = chunk.day_order(column.name, column.separator if column.is_pooled else None)
        return column.day_first if order is None else order

    def warn_if_rounded(self, spellings: Iterable[str]) -> None:
        """Warn of ids that have lost digits, once for the column."""
        if not self._rounded and (example := next(filter(has_lost_digits, spellings), None)):
            self._rounded.append(example)
            log.warning(
                f"the column {shown(self.column.name)} has ids such as {shown(example)}, whose "
                "last digits a spreadsheet or a float has lost, so different ids look alike; "
                "export the column again, as text"
            )

    @cached_property
    def _rounded(self) -> list[str]:
        return []

    def doubts(self) -> Iterator[str]:
        """Yield warnings that name the tokens that may or may not be what they seem."""
        if not self.column.has_identities:
            return
        name, vocabulary = shown(self.column.name), self.vocabulary
        common = vocabulary.tokens.head(1000)
        self.warn_if_rounded(common)  # With a decimal comma, such an id is its own token.
        if len(dated := common.filter(common.str.contains(dates.EITHER_ORDER))) > len(common) / 4:
            yield (
                f"the column {name} has dates such as {shown(dated[0])}, in which day and month "
                "cannot be told apart; they are read as text, and will not match dates in another "
                "form"
            )
        numbers = vocabulary.respelled.filter(pl.col("token").str.contains("^[-+0-9.]+$"))
        if len(twins := numbers.filter(vocabulary.rows(numbers["likeness"]) > 0)):
            _, token, likeness = twins.row(0)
            both = f"{shown(token)} and {shown(likeness)}"
            yield f"the column {name} has both {both}; they stay apart"

    def describe(self) -> str:
        text = "words and pairs" if self.column.bigrams else "words"
        items = "items with values" if self.column.is_weighted else "items"
        things = {"bag": items, "text": text}.get(self.column.kind, "values")
        rare = f", {self.rare_share:.1%} rare" if self.rare_share >= 0.0005 else ""
        return f"{len(self.vocabulary) - 1:,} {things}{rare}"


def _identified(column: Column, counts: pl.DataFrame) -> tuple[Column, pl.Series, pl.Series]:
    """Return the column with its dates' order, the odd spellings' tokens, and which are odd."""
    written, is_odd = counts["token"], np.ones(len(counts), bool)
    if "is_code" in counts and not column.caseless:
        is_odd = ~counts["is_code"].to_numpy()
    is_odd[is_odd] = column.may_respell(written.filter(is_odd)).to_numpy()
    tokens = column.cleaned(written.filter(is_odd))
    if column.has_identities:
        if (order := dates.day_order(tokens)) is None:
            order = column.day_first
        elif column.day_first is None:
            column = replace(column, day_first=order)
        tokens = identities(tokens, order)
    return column, tokens, pl.Series(is_odd)
