"""Reading what some data says of users or of items: their ids, and their latest descriptions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from rowmill.recipes.data.features.columns import Column, selection_of
from rowmill.recipes.data.features.numbering import hashes_of
from rowmill.recipes.data.features.numeric import NumberFeature
from rowmill.recipes.data.features.rows import Ragged
from rowmill.recipes.data.features.tokens import TokenFeature
from rowmill.recipes.data.features.vocabulary import RARE, Tally
from rowmill.recipes.data.names import key, shown
from rowmill.recipes.data.reading.chunk import Chunk
from rowmill.recipes.data.reading.dataset import Dataset
from rowmill.recipes.data.values.identity import NULLS
from rowmill.recipes.monitor import Monitor, log
from rowmill.recipes.tasks.quantities import times_of, weights_of
from rowmill.recipes.tasks.retrieval.recency import with_calendar_numbers_read
from rowmill.recipes.tasks.retrieval.sides import kept

_MISSING = ("", *NULLS)


class IdMap:
    """Numbers the spellings of an id as it meets them. `columns` are the id's, then any others."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.id, self._tally, self._rows = columns[0], Tally(), 0
        self.describing = columns[1:]
        self._numbers = [np.empty(0, np.int32)]
        self._values: dict[Column, list[pl.DataFrame]] = {column: [] for column in columns[1:]}

    def add(self, chunk: Chunk, ids: pl.Series, times: np.ndarray, numeric: Sequence[str]) -> None:
        """`numeric` names the chunk's numbers."""
        self._numbers.append(numbers := self._tally.add(ids, hashes_of(ids)).astype(np.int32))
        self._add_values(chunk, numbers, times, self.describing, numeric)

    def add_descriptions(
        self, chunk: Chunk, ids: pl.Series, columns: Sequence[Column], numeric: Sequence[str]
    ) -> None:
        """Take a side table's rows. They are no events, and count as older than every event."""
        numbers = self._tally.add(ids, hashes_of(ids)).astype(np.int32)
        self._add_values(chunk, numbers, np.full(len(chunk), -np.inf), columns, numeric)

    def _add_values(
        self,
        chunk: Chunk,
        numbers: np.ndarray,
        times: np.ndarray,
        columns: Sequence[Column],
        numeric: Sequence[str],
    ) -> None:
        for column in columns:
            parts = self._values.setdefault(column, [])
            is_number = column.kind == "numeric"
            read = chunk.numbers[numeric.index(column.name)] if is_number else None
            cells = chunk.text(column.name) if read is None else pl.Series(read)
            rows = pl.DataFrame({"id": numbers, "cell": cells.hash(), "time": times})
            rows = rows.with_row_index("row").sort("time", maintain_order=True)
            rows = rows.unique(["id", "cell"], keep="last", maintain_order=True)
            chosen = rows["row"].to_numpy()
            if read is not None:
                rows = rows.with_columns(value=read[chosen]).filter(pl.col("value").is_not_nan())
            else:
                tokens, lengths = column.spellings(chunk.take(chosen))
                rows = rows if lengths is None else rows[np.arange(len(rows)).repeat(lengths)]
                # A copy: Polars' strings are views, which would keep their whole chunk alive.
                rows = rows.with_columns(value=tokens + "")
                rows = rows if lengths is not None else rows.filter(~tokens.is_in(_MISSING))
            parts.append(rows.with_columns(pl.col("row").cast(pl.Int64) + self._rows))
        self._rows += len(chunk)

    def numbers(self) -> np.ndarray:
        """The number of each row's spelling."""
        return np.concatenate(self._numbers)

    def spellings(self) -> pl.DataFrame:
        """The `token` and `count` of each number."""
        return self._tally.counts()

    def values(self, column: Column, owners: np.ndarray) -> pl.DataFrame:
        """The `owner` and `value` of what the latest cell that is not empty holds, by owner.

        `owners` says whom each spelling of the id stands for.
        """
        if not self._values.get(column):
            kind = pl.Float64 if column.kind == "numeric" else pl.String
            return pl.DataFrame(schema={"owner": pl.Int64, "value": kind})
        rows = pl.concat(self._values[column])
        rows = rows.with_columns(owner=owners[rows["id"].to_numpy()].astype(np.int64))
        rows = rows.sort("owner", "time", "row", maintain_order=True)
        is_latest = pl.col("row") == pl.col("row").last().over("owner")
        varied = rows.filter(pl.col("cell") != pl.col("cell").last().over("owner"))["owner"]
        if varied.n_unique() > rows["owner"].n_unique() / 5 and not column.is_twin:
            log.warning(
                f"the column {shown(column.name)} differs among the rows of one "
                f"{shown(self.id.name)}, for {varied.n_unique():,} of them; the latest is used"
            )
        return rows.filter(is_latest).select("owner", "value")


class LogRows(NamedTuple):
    sides: list[IdMap]
    weights: np.ndarray
    times: np.ndarray
    mean_weight: float = 1.0  # in training

    @property
    def amounts(self) -> np.ndarray:
        return self.weights / self.mean_weight


def read(
    source: Dataset,
    sides: Sequence[Sequence[Column]],
    monitor: Monitor,
    weight: str | None = None,
    time: str | None = None,
) -> LogRows:
    """One pass over the data. It must have each side's first column, and may lack the others."""
    present = set(map(key, source.names))
    sides = [[first, *(c for c in rest if key(c.name) in present)] for first, *rest in sides]
    selection = selection_of([c for side in sides for c in side], [*filter(None, (weight, time))])
    found, weights, times = list(map(IdMap, sides)), [np.empty(0)], [np.empty(0)]
    skipped, first_skipped = 0, ""
    for chunk in source.chunks(selection):
        monitor.advance(len(chunk), chunk.done)
        if nested := [own.id.name for own in found if chunk.cells[own.id.name].dtype.is_nested()]:
            raise ValueError(
                f"{chunk.where(0)}: the column {shown(nested[0])} holds lists; give each id its "
                "own row"
            )
        ids = [chunk.as_written(own.id.name).str.strip_chars(chunk.rules.blanks) for own in found]
        if (lacks := np.array([own.is_in(_MISSING).to_numpy() for own in ids])).any():
            row, side = np.argwhere(lacks.T)[0]
            first_skipped = first_skipped or f"{chunk.where(row)}: no {shown(found[side].id.name)}"
            whole = np.flatnonzero(~lacks.any(0))
            skipped += len(chunk) - len(whole)
            chunk, ids = chunk.take(whole), [own.gather(whole) for own in ids]
        if len(chunk):
            weights.append(weights_of(chunk, weight) if weight else np.ones(len(chunk)))
            times.append(times_of(chunk, time) if time else np.zeros(len(chunk)))
            for own, spelled in zip(found, ids, strict=True):
                own.add(chunk, spelled, times[-1], selection.numbers)
    if skipped:
        log.warning(f"{first_skipped}; rows without an id are left out, {skipped:,} in all")
    return LogRows(
        found, np.concatenate(weights), with_calendar_numbers_read(np.concatenate(times))
    )


def grown(
    feature: TokenFeature, counts: pl.DataFrame, least: int = 1, *, lasting: bool = False
) -> tuple[TokenFeature, np.ndarray]:
    """Return `TokenFeature.grown` with rows for the new values that come `least` times."""
    return feature.grown(counts, lambda new: new["count"].to_numpy() >= least, lasting=lasting)


def bag_of(feature: NumberFeature | TokenFeature, values: pl.DataFrame, owners: int) -> Ragged:
    """`IdMap.values` as each owner's table rows, without the values that have none."""
    if isinstance(feature, NumberFeature):
        rows = feature.encode(values["value"].to_numpy())[1].astype(np.int32)
    else:
        rows = feature.rows(values["value"])
    bag = Ragged.of(rows, np.bincount(values["owner"].to_numpy(), minlength=owners))
    return kept(bag, rows != RARE)
