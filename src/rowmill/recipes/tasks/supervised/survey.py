"""The one pass over the training data.

Each spelling gets a provisional id as it is first met, and the rows go to a temporary file with
those ids and their raw numbers. Once all are counted, the features are fitted and the rows are
renumbered, with no second look at the input. Under `torchrun` each rank does this for its turn of
the chunks. A side table's tokens are counted from how often the rows name each of its ids.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from rowmill.recipes.data import parallel
from rowmill.recipes.data.backlog import Backlog
from rowmill.recipes.data.features.columns import (
    Column,
    HashedSpellings,
    hashed_spellings,
    selection_of,
)
from rowmill.recipes.data.features.fingerprints import (
    Source,
    SourceLog,
    fingerprints_of,
    own_tokens,
)
from rowmill.recipes.data.features.joining import TableUsage, unread_keys
from rowmill.recipes.data.features.numeric import NumberFeature
from rowmill.recipes.data.features.rows import EncodedRows, Ragged, Renumbered, Targets
from rowmill.recipes.data.features.schema import RowWeight, Schema
from rowmill.recipes.data.features.side_tables import SideTable
from rowmill.recipes.data.features.tokens import TokenFeature
from rowmill.recipes.data.features.vocabulary import Tally
from rowmill.recipes.data.names import listed, shown
from rowmill.recipes.data.reading.chunk import Chunk
from rowmill.recipes.data.reading.dataset import Dataset
from rowmill.recipes.monitor import Monitor, log
from rowmill.recipes.ranks import RankGroup
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.tasks.quantities import times_of, weights_of
from rowmill.recipes.tasks.supervised.label import LabelSurvey, RowLabel

_SAMPLE_ROWS = 100_000
_SAMPLE_CELLS = 4_000_000

# For rows' places in all the input, whether each is held out for validation.
HeldOut = Callable[[np.ndarray], np.ndarray]


class _SpelledChunk(NamedTuple):
    chunk: Chunk
    numbers: np.ndarray
    spellings: dict[str, HashedSpellings]
    fingerprints: np.ndarray


class _DraftTokens(NamedTuple):
    ids: np.ndarray
    lengths: np.ndarray | None  # of each row's ids, for a bag or a text
    values: np.ndarray | None  # of each id, for a weighted bag


@dataclass(frozen=True)
class _Draft:
    """A chunk's rows with provisional ids."""

    targets: Targets  # with the weights as they were read
    numbers: np.ndarray  # [numeric columns, rows], as they were read
    tokens: dict[str, _DraftTokens]  # for each other column of the log
    side_rows: dict[int, np.ndarray]  # in each side table that gave a column, by its position


class Survey:
    """`weight` and `time` name the columns that have those roles, if any do."""

    def __init__(
        self,
        labels: LabelSurvey,
        columns: Sequence[Column],
        scratch: Path,
        ranks: RankGroup,
        *,
        weight: str | None = None,
        time: str | None = None,
        side_tables: tuple[SideTable, ...] = (),
    ) -> None:
        self._side_tables, self._usage = side_tables, TableUsage(side_tables)
        self._columns, self._ranks, self._labels = columns, ranks, labels
        self._weight, self._time = weight, time
        self._times: list[np.ndarray] = []  # of each own draft
        self._total_weight, self._lookups = 0.0, 0  # of this rank's rows
        self._numeric = [column for column in columns if column.kind == "numeric"]
        self._others = [column for column in columns if column.kind != "numeric"]
        self._tallies = {c.name: Tally(weighted=c.is_weighted) for c in self._others}
        self._joined: set[str] = set()  # the columns that come from a side table alone
        self._backlog = Backlog[_Draft](scratch)
        self._starts: list[int] = []  # the place in all the input of each own draft's first row
        self.rows = 0  # of all ranks
        self.sources: list[Source] = []

    def close(self) -> None:
        self._backlog.close()

    def read(self, source: Dataset, monitor: Monitor) -> None:
        def spell(chunk: Chunk) -> _SpelledChunk:
            own = own_tokens(self._others, chunk)
            spelled = hashed_spellings(own, chunk)
            fingerprints = fingerprints_of(chunk, self._columns, roles, spelled)
            by_name = dict(zip((column.name for column in own), spelled, strict=True))
            return _SpelledChunk(chunk, _narrowed(chunk.numbers), by_name, fingerprints)

        ranks, source_log = self._ranks, SourceLog()
        sizes: list[tuple[int, ...]] = []  # of each draft, behind its place in the input
        roles = [name for name in (self._labels.name, self._weight, self._time) if name]
        roles += unread_keys(self._side_tables, self._columns)
        chunks = source.chunks(selection_of(self._columns, roles), ranks.rank, ranks.size)
        with (
            closing(parallel.mapped(spell, chunks)) as spelled,
            closing(parallel.ahead(map(self._numbered, spelled), 1)) as numbered,
        ):
            for (chunk, numbers, _, fingerprints), tokens in numbered:
                source_log.add(chunk, fingerprints)
                self._joined.update(chunk.joined)
                named = self._usage.add(chunk).items()
                side_rows = {self._side_tables.index(table): rows for table, rows in named}
                self._backlog.append(_Draft(self._targets(chunk), numbers, tokens, side_rows))
                self._lookups += numbers.size + sum(len(own.ids) for own in tokens.values())
                if self._time:
                    self._times.append(times_of(chunk, self._time))
                sizes.append((chunk.batch, len(sizes), len(chunk), ranks.rank))
                monitor.advance(len(chunk) * ranks.size, chunk.done)
        for _, _, size, rank in sorted(s for own in ranks.gather(sizes) for s in own):
            if rank == ranks.rank:
                self._starts.append(self.rows)
            self.rows += size
        if not self.rows:
            raise ValueError(f"{source} has no rows of data")
        self.sources = SourceLog.sources(ranks.gather(source_log), source)
        self._usage.report(needs_a_match=ranks.size == 1)
        for column in self._others:
            if column.name in self._joined:
                self._lookups += int(self._usage.tokens(column)["count"].sum())

    def _numbered(self, spelled: _SpelledChunk) -> tuple[_SpelledChunk, dict[str, _DraftTokens]]:
        tokens = {}
        for name, own in spelled.spellings.items():
            ids = self._tallies[name].add(own.tokens, own.hashes, own.values)
            tokens[name] = _DraftTokens(ids, own.lengths, own.values)
        return spelled._replace(spellings={}), tokens

    def _counts(self, column: Column) -> pl.DataFrame:
        if column.name in self._joined:
            return self._usage.tokens(column)
        return self._tallies[column.name].counts()

    def _targets(self, chunk: Chunk) -> Targets:
        if self._weight is None:
            return self._labels.add(chunk)
        weights = weights_of(chunk, self._weight)
        self._total_weight += float(weights.sum())
        return self._labels.add(chunk, weights)._replace(weights=weights)

    def lookups(self) -> int:
        """The number of ids and numbers in all ranks' rows."""
        return sum(self._ranks.gather(self._lookups))

    def times(self) -> np.ndarray:
        """Every row's time, in the order of the input."""
        parts = self._ranks.gather(dict(zip(self._starts, self._times, strict=True)))
        by_start = {start: times for own in parts for start, times in own.items()}
        return np.concatenate([by_start[start] for start in sorted(by_start)])

    def task(self, positive: str | None) -> RowLabel:
        return self._labels.merged(self._ranks.gather(self._labels)).task(positive)

    def _row_weight(self) -> RowWeight | None:
        if self._weight is None:
            return None
        if not 0 < (mean := sum(self._ranks.gather(self._total_weight)) / self.rows) < np.inf:
            raise ValueError(f"the weights in {shown(self._weight)} add up to {mean}")
        return RowWeight(self._weight, float(f"{mean:.6g}"))

    def _drafts(self, *, last: bool = False) -> Iterator[tuple[np.ndarray, _Draft]]:
        """This rank's rows again, with their places in all the input."""
        for start, draft in zip(self._starts, self._backlog.items(last=last), strict=True):
            yield start + np.arange(len(draft.targets.labels)), draft

    def fit(
        self, task: RowLabel, held_out: HeldOut, settings: TrainOptions, pretrained: pl.Series
    ) -> Schema:
        """Features from the rows that are not `held_out`.

        A word among the `pretrained` ones gets a row however rare it is.
        """
        sample = np.hstack(self._ranks.gather(self._set_aside(held_out)))
        numbers = tuple(map(NumberFeature.fit, self._numeric, sample))
        own = list(parallel.mapped(self._counts, self._others))
        counts = [pl.concat(self._ranks.gather(column)) for column in own]

        def fit(position: int) -> tuple[TokenFeature, list[str]]:
            column, keep = self._others[position], pl.col("count") >= settings.min_count
            if column.kind == "text" and len(pretrained):
                keep |= pl.col("token").is_in(pretrained.implode()) & (pl.col("count") > 0)
            feature = TokenFeature.fit(column, counts[position], keep, merge=self._ranks.size > 1)
            if column.is_weighted:
                feature = feature.with_scales(counts[position], self.rows)
            return feature, list(feature.doubts())

        fitted = list(parallel.mapped(fit, range(len(counts))))
        tokens = tuple(feature for feature, _ in fitted)
        for doubt in (doubt for _, doubts in fitted for doubt in doubts):
            log.warning(doubt)
        if idle := [feature.column.name for feature in tokens if len(feature.vocabulary) == 1]:
            least = settings.min_count
            log.warning(f"nothing is learnt from {listed(idle)}: no value occurs {least} times")
        return Schema(
            task, numbers, tokens, weight=self._row_weight(), side_tables=self._side_tables
        )

    def _set_aside(self, held_out: HeldOut) -> np.ndarray:
        """Take the held-out rows out of the counts, and return a sample of the others' numbers."""
        size = min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(len(self._numeric), 1), self.rows)
        chosen = np.sort(np.random.default_rng(0).choice(self.rows, size, replace=False))
        samples = [np.empty((len(self._numeric), 0))]
        for places, draft in parallel.ahead(self._drafts()):
            held = held_out(places)
            rows = np.flatnonzero(held)
            for name, (ids, lengths, _) in draft.tokens.items():
                self._tallies[name].discount(ids[rows if lengths is None else held.repeat(lengths)])
            for position, named in draft.side_rows.items():
                np.subtract.at(self._usage.counts[self._side_tables[position]], named[rows], 1)
            own = chosen[slice(*chosen.searchsorted([places[0], places[-1] + 1]))] - places[0]
            samples.append(draft.numbers[:, own[~held[own]]].astype(np.float64))
        return np.hstack(samples)

    def encoded(
        self, schema: Schema, held_out: HeldOut
    ) -> Iterator[tuple[EncodedRows, EncodedRows]]:
        """All ranks' rows in the order of the input, as pairs of training and held-out ones."""
        features = {feature.column.name: feature for feature in schema.tokens}

        def final_rows(name: str) -> np.ndarray:
            counts = (tally := self._tallies.pop(name)).counts()
            codes = counts["is_code"].to_numpy()
            return features[name].rows(counts["token"], tally.hashes(), codes=codes)

        names = list(self._tallies)
        final = dict(zip(names, parallel.mapped(final_rows, names), strict=True))
        owners = {name: n for n, table in enumerate(self._side_tables) for name in table.cells}

        def lookups(name: str, draft: _Draft) -> np.ndarray | Renumbered | Ragged:
            if name not in draft.tokens:
                return schema.joined_lookups(name, draft.side_rows[owners[name]])
            ids, lengths, values = draft.tokens[name]
            if lengths is None:
                return Renumbered(ids, final[name])
            return features[name].lookups(final[name].take(ids), lengths, values)

        def renumber(
            item: tuple[np.ndarray, _Draft],
        ) -> tuple[int, tuple[EncodedRows, EncodedRows]]:
            places, draft = item
            tokens = [lookups(name, draft) for name in features]
            targets = self._labels.final(schema.label, draft.targets)
            if schema.weight and draft.targets.weights is not None:
                targets = targets._replace(weights=schema.weight.scaled(draft.targets.weights))
            rows = schema.assemble(targets, draft.numbers, tokens)
            held = held_out(places)
            return int(places[0]), (rows[np.flatnonzero(~held)], rows[np.flatnonzero(held)])

        with closing(parallel.mapped(renumber, self._drafts(last=True))) as own:
            yield from self._ranks.in_order(own)


def _narrowed(numbers: np.ndarray) -> np.ndarray:
    """As float32 if that changes none of them, which halves what goes to the disk."""
    with np.errstate(over="ignore"):
        narrow = numbers.astype(np.float32)
    return numbers if (narrow > numbers).any() or (narrow < numbers).any() else narrow
