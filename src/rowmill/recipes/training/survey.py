"""The first pass over the training data: its classes, vocabularies and numeric ranges."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from rowmill.recipes.features.columns import Column
from rowmill.recipes.features.fitted import NumberFeature, TokenFeature
from rowmill.recipes.features.schema import Schema
from rowmill.recipes.features.vocabulary import Tally, Vocabulary
from rowmill.recipes.monitor import Monitor, log
from rowmill.recipes.names import listed
from rowmill.recipes.reading.source import Chunk, Dataset
from rowmill.recipes.tasks.classification import LabelSurvey

_SAMPLE_ROWS = 100_000
_SAMPLE_CELLS = 4_000_000


def split(chunks: Iterator[Chunk], share: float, seed: int) -> Iterator[tuple[Chunk, np.ndarray]]:
    """Each chunk, and which of its rows are held out for validation.

    One random row is taken from every stretch of `1 / share` rows. So even a small or sorted file
    gives up its exact share of each class, and the choice does not depend on how it was chunked.
    """
    start = 0
    for chunk in chunks:
        position = np.arange(start, start := start + len(chunk))
        if not share:
            yield chunk, np.zeros(len(chunk), dtype=bool)
            continue
        stretch = np.floor(position * share)
        first, end = np.ceil(stretch / share), np.ceil((stretch + 1) / share)
        yield chunk, position == first + np.floor(_uniform(stretch, seed) * (end - first))


def _uniform(numbers: np.ndarray, seed: int) -> np.ndarray:
    """A value in [0, 1) for each number, from the SplitMix64 generator's mixing function."""
    x = (numbers.astype(np.uint64) + np.uint64((seed << 32) + 1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (x >> np.uint64(11)) / 2.0**53


class _Reservoir:
    """A uniform sample of rows: those that drew the smallest random numbers."""

    def __init__(self, width: int) -> None:
        self.size = min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(width, 1))
        self.rows, self.draws = np.empty((0, width)), np.empty(0)
        self.rng = np.random.default_rng(0)

    def add(self, rows: np.ndarray) -> None:
        draws = self.rng.random(len(rows))
        if len(self.draws) < self.size:
            room = self.size - len(self.draws)
            self.rows = np.concatenate([self.rows, rows[:room]])
            self.draws = np.concatenate([self.draws, draws[:room]])
            rows, draws = rows[room:], draws[room:]
        if len(draws):
            order = np.argpartition(np.concatenate([self.draws, draws]), self.size)
            arriving, leaving = order[: self.size], order[self.size :]
            arriving, leaving = arriving[arriving >= self.size], leaving[leaving < self.size]
            self.rows[leaving] = rows[arriving - self.size]
            self.draws[leaving] = draws[arriving - self.size]


class Survey:
    """Counts of the training rows. Held-out rows add nothing but their classes."""

    def __init__(self, label: str, columns: Sequence[Column]) -> None:
        self.labels = LabelSurvey(label)
        self.numeric = [column for column in columns if column.kind == "numeric"]
        self.sample = _Reservoir(len(self.numeric))
        self.tallies = {column: Tally() for column in columns if column.kind != "numeric"}

    def read(self, source: Dataset, share: float, seed: int, monitor: Monitor) -> None:
        numeric = [column.name for column in self.numeric]
        names = [self.labels.name, *numeric, *(column.name for column in self.tallies)]
        for chunk, held in split(source.chunks(names), share, seed):
            self.labels.add(chunk)
            self.sample.add(chunk.numbers(numeric)[~held])
            cells = chunk.cells.filter(~held)
            for column, tally in self.tallies.items():
                tally.add(column.tokens(cells[column.name])[0])
            monitor.advance(len(chunk), chunk.done)
        if not self.labels.counts:
            raise ValueError(f"{source} has no rows of data")

    def words(self) -> list[str]:
        """Every word of the text columns."""
        counts = [t.counts() for column, t in self.tallies.items() if column.kind == "text"]
        words = pl.concat(counts)["token"].unique().sort()
        return words.filter(~words.str.contains(" ", literal=True)).to_list()

    def schema(self, positive: str | None, min_count: int, pretrained: Mapping[str, int]) -> Schema:
        """Fit the features, using up the counts. A word with a vector needs no more than one."""
        label = self.labels.label(positive)
        numbers = tuple(map(NumberFeature.fit, self.numeric, self.sample.rows.T))
        tokens = []
        for column in list(self.tallies):
            keep = pl.col("count") >= min_count
            if column.kind == "text" and pretrained:
                keep |= pl.col("token").is_in(list(pretrained))
            vocabulary = Vocabulary.of(self.tallies.pop(column).counts(), keep)
            tokens.append(TokenFeature(column, vocabulary))
        if idle := [feature.column.name for feature in tokens if len(feature.vocabulary) == 1]:
            log.warning(f"nothing is learnt from {listed(idle)}: no value occurs {min_count} times")
        return Schema(label, numbers, tuple(tokens))
