"""Rows for the values that an update brings. They are appended, so old rows keep their places."""

import functools
import math
import mmap
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import polars as pl
import torch

from rowmill.recipes.data.features.columns import hashed_spellings
from rowmill.recipes.data.features.joining import TableUsage
from rowmill.recipes.data.features.pairs import keys_of
from rowmill.recipes.data.features.rows import EncodedRows
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.features.vocabulary import RARE, Tally
from rowmill.recipes.data.reading.chunk import Chunk
from rowmill.recipes.models.base import TableModel
from rowmill.recipes.models.folder.architecture import Architecture
from rowmill.recipes.tasks.supervised.waiting import WaitingRoom

_MOST_PIECES = 16  # of counts, before they are added up


class _Census:
    """How often the new rows use each row of a table, and each token that has none."""

    def __init__(self, rows: int) -> None:
        self.known = np.zeros(rows, np.int64)
        self._unknown = [pl.DataFrame(schema={"token": pl.String, "count": pl.Int64})]

    def add(self, ids: np.ndarray, unknown: pl.Series) -> None:
        np.add.at(self.known, ids, 1)
        # A copy: Polars' strings are views, which would keep their whole chunk alive.
        counted = unknown.alias("token").value_counts(name="count")
        self._unknown.append(counted.select(pl.col("token") + "", pl.col("count").cast(pl.Int64)))
        if len(self._unknown) > _MOST_PIECES:
            self._unknown = [self.unknown()]

    def unknown(self) -> pl.DataFrame:
        return pl.concat(self._unknown).group_by("token").sum()


class Growth:
    """Counts the new rows' values, and admits those that have now been seen `min_count` times."""

    def __init__(
        self, schema: Schema, frozen_text: bool, min_count: int, room: WaitingRoom
    ) -> None:
        self._schema, self._min_count, self._room = schema, min_count, room
        self._usage, self._joined = TableUsage(schema.side_tables), set[str]()
        self._tallies = {
            position: Tally(weighted=feature.column.is_weighted)
            for position, feature in enumerate(schema.tokens)
            if not (frozen_text and feature.column.kind == "text")  # its rows could learn nothing
        }

    def count(self, chunk: Chunk) -> None:
        self._usage.add(chunk)
        self._joined.update(chunk.joined)
        columns = {position: self._schema.tokens[position].column for position in self._tallies}
        columns = {place: own for place, own in columns.items() if own.name not in chunk.joined}
        spelled = hashed_spellings(list(columns.values()), chunk)
        for position, own in zip(columns, spelled, strict=True):
            self._tallies[position].add(own.tokens, own.hashes, own.values)

    def with_tokens(self) -> Schema:
        """The schema with longer vocabularies, and without its pairs."""
        features = list(self._schema.tokens)
        for position, tally in self._tallies.items():
            admit = functools.partial(self._room.enter, position, least=self._min_count)
            column = features[position].column
            counts = self._usage.tokens(column) if column.name in self._joined else tally.counts()
            features[position], _ = features[position].grown(counts, admit)
        return replace(self._schema, tokens=tuple(features), pairs=())

    def with_pairs(self, schema: Schema, parts: Iterable[EncodedRows]) -> Schema:
        """`parts` are the new rows, as the `schema` from `with_tokens` encodes them."""
        censuses = [_Census(len(pair.counts)) for pair in self._schema.pairs]
        for part in parts if censuses else ():
            for pair, census in zip(self._schema.pairs, censuses, strict=True):
                first, second = part.ids[:, pair.first], part.ids[:, pair.second]
                ids = pair.rows(first, second)
                census.add(ids, pl.Series(keys_of(first, second)[ids == RARE]).cast(pl.String))
        pairs = []
        for number, (pair, census) in enumerate(zip(self._schema.pairs, censuses, strict=True)):
            position = len(schema.tokens) + number
            new, counts = self._admit(position, census, pair.counts, max(self._min_count, 2))
            keys = np.append(pair.keys, new.cast(pl.Int64).to_numpy())
            pairs.append(replace(pair, keys=keys, counts=counts))
        return replace(schema, pairs=tuple(pairs))

    def _admit(
        self, position: int, census: _Census, before: np.ndarray, least: int
    ) -> tuple[pl.Series, np.ndarray]:
        """The tokens that get rows, and the count of every row from now on."""
        unknown = census.unknown().sort("count", "token", descending=[True, False])
        is_due = self._room.enter(position, unknown, least)
        new, counts = unknown.filter(is_due), before + census.known
        counts[RARE] -= new["count"].sum()
        return new["token"], np.append(counts, new["count"].to_numpy())


def with_room(architecture: Architecture, model: TableModel, schema: Schema) -> Architecture:
    """The architecture whose tables hold the grown `schema`.

    Tables lie end to end in memory. Each grows by whole pages, so that those behind it can still
    be mapped from the files that hold them.
    """
    rows = []
    for field, (_, feature) in zip(model.fields, schema.tables, strict=True):
        step = mmap.PAGESIZE // math.gcd(mmap.PAGESIZE, 4 * field.dim)
        rows.append(field.rows + step * math.ceil(max(len(feature.counts) - field.rows, 0) / step))
    return replace(architecture, table_rows=tuple(rows))


@torch.no_grad()
def start_new_rows(model: TableModel, before: Schema, after: Schema) -> None:
    """A new value starts from the row that it has shared so far."""
    for (name, old), (_, new) in zip(before.tables, after.tables, strict=True):
        if len(new.counts) > len(old.counts):
            table = model.tables.weight(name)
            table[len(old.counts) : len(new.counts)] = table[RARE]
