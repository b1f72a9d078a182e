"""Noticing new data that is written otherwise than the training data was."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from rowmill.recipes.data.features.numeric import NumberFeature
from rowmill.recipes.data.features.rows import EncodedRows
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.features.tokens import TokenFeature
from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.data.names import shown
from rowmill.recipes.data.reading.chunk import Chunk
from rowmill.recipes.data.values import dates
from rowmill.recipes.monitor import log

_ENOUGH_ROWS = 20
_STRETCH_ROWS = 2048
_NUMBERS_SAMPLED = 128  # of each stretch


class DriftWatch:
    """Judges all the input, a stretch of rows at a time, and warns once of each column.

    Dates in another format, or prices in another unit, would otherwise only make the scores worse.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._usually_known = [f.rare_share < 0.5 and len(f.counts) > 1 for f in schema.tokens]
        ends = [f.edges[[0, -1]] if len(f.edges) > 1 else [np.nan] * 2 for f in schema.numbers]
        self._low, self._high = np.array(ends, float).reshape(-1, 2).T
        self._waiting: list[tuple[Chunk, EncodedRows]] = []  # too few rows to judge by themselves
        self._warned: set[str] = set()

    def check(self, chunk: Chunk, rows: EncodedRows) -> None:
        parts = [(chunk, rows)]
        if len(chunk) < _ENOUGH_ROWS:
            parts = self._waiting = self._waiting + parts
            if sum(len(chunk) for chunk, _ in parts) < _ENOUGH_ROWS:
                return
            rows, self._waiting = EncodedRows.join([rows for _, rows in parts]), []
        chunks = [chunk for chunk, _ in parts]
        numbers = np.hstack([c.numbers for c in chunks]) if chunks[1:] else chunk.numbers
        bounds = np.linspace(0, len(rows), max(len(rows) // _STRETCH_ROWS, 1) + 1).astype(int)
        self._check_tokens(chunks, rows, bounds)
        self._check_numbers(chunks[0], numbers, bounds)

    def _check_tokens(self, chunks: Sequence[Chunk], rows: EncodedRows, bounds: np.ndarray) -> None:
        first = len(self._schema.numbers)
        single = rows.ids[:, first : first + len(self._schema.categories)] == RARE
        shares = [*np.add.reduceat(single, bounds[:-1], dtype=np.int16).T / np.diff(bounds)]
        for bag in rows.bags:
            unknown = np.flatnonzero(bag.ids == RARE).searchsorted(bag.offsets[bounds])
            shares.append(np.diff(unknown) / np.maximum(np.diff(bag.offsets[bounds]), 1))
        for feature, share, usual in zip(
            self._schema.tokens, shares, self._usually_known, strict=True
        ):
            if feature.column.name in self._warned:
                continue
            if all(chunk.is_empty(feature.column.name) for chunk in chunks):
                if _is_seldom_empty(feature):
                    self._warn(chunks[0], 0, feature, "is empty, and had values in training")
            elif usual and share.max() > 0.9:
                first = int((share > 0.9).argmax())
                self._warn_of_new(chunks[0], int(bounds[first]), feature, share[first])

    def _warn_of_new(self, chunk: Chunk, row: int, feature: TokenFeature, share: float) -> None:
        name, example = feature.column.name, chunk.text(feature.column.name)[row]
        cause = ""
        if re.match(dates.EITHER_ORDER, example) and feature.column.day_first is None:
            cause = "; where day and month cannot be told apart, write dates as 2024-03-01"
        self._warned.add(name)
        log.warning(
            f"{chunk.where(row)} onward: {share:.0%} of the column {shown(name)} is new to the "
            f"model; it has values such as {shown(example)}, and training had "
            f"{shown(feature.vocabulary.tokens[0])}{cause}"
        )

    def _check_numbers(self, chunk: Chunk, numbers: np.ndarray, bounds: np.ndarray) -> None:
        count = min(_NUMBERS_SAMPLED, np.diff(bounds).min())
        sample = numbers[:, np.linspace(bounds[:-1], bounds[1:] - 1, count, axis=1).astype(int)]
        sample = np.sort(np.where(np.isfinite(sample), sample, np.nan))
        present = np.isfinite(sample).sum(2)
        middles = np.take_along_axis(sample, present[..., None] // 2, 2)[..., 0]
        low, high = self._low[:, None], self._high[:, None]
        off = (abs(middles) > 10 * np.maximum(abs(low), abs(high))) | (
            (middles > 0) & (middles < low / 10)
        )
        for column, stretch in np.argwhere(off & (present >= _ENOUGH_ROWS)):
            self._warn(
                chunk,
                bounds[stretch],
                self._schema.numbers[column],
                f"is around {middles[column, stretch]:.6g}, and ran from {self._low[column]:.6g} "
                f"to {self._high[column]:.6g} in training; is it in another unit?",
            )
        for column in np.flatnonzero(~present.any(1)):
            feature = self._schema.numbers[column]
            if feature.counts[0] < feature.counts.sum() / 100 and np.isnan(numbers[column]).all():
                self._warn(chunk, 0, feature, "is empty, and had values in training")

    def _warn(
        self, chunk: Chunk, row: int, feature: NumberFeature | TokenFeature, problem: str
    ) -> None:
        if (name := feature.column.name) not in self._warned:
            self._warned.add(name)
            log.warning(f"{chunk.where(row)} onward: the column {shown(name)} {problem}")


def _is_seldom_empty(feature: TokenFeature) -> bool:
    """Training keeps no count of a bag's or a text's empty cells, so any token must do."""
    if feature.scales:
        return feature.scales.length > 0.99
    if feature.column.is_pooled:
        return len(feature.vocabulary) > 1
    (row,) = feature.rows(pl.Series([""]))
    return row == RARE or feature.counts[row] < feature.counts.sum() / 100
