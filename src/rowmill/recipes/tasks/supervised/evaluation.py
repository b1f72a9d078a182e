"""Scoring a model on labelled data: as a whole, by segment, within groups and in a picture."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import polars as pl
from torch import Tensor, nn

from rowmill.io.disk import replacing
from rowmill.recipes.data.features.numbering import hashes_of
from rowmill.recipes.data.features.rows import Targets
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.limits import MAX_SEGMENTS
from rowmill.recipes.data.names import key, shown
from rowmill.recipes.data.reading.chunk import Chunk
from rowmill.recipes.data.reading.dataset import Data
from rowmill.recipes.data.values.identity import identities
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.models.folder.record import Metrics
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.settings import EvaluateOptions, ReadOptions
from rowmill.recipes.tasks.supervised import scoring
from rowmill.recipes.tasks.supervised.importance import Importance
from rowmill.recipes.tasks.supervised.label import row_label
from rowmill.recipes.tasks.supervised.new_data import labelled_rows
from rowmill.recipes.tasks.supervised.plots import Plot
from rowmill.recipes.tasks.supervised.ranking_metrics import grouped_auc

_NO_GROUP = 0  # in the place of the hash of an empty value


def evaluate(
    description: Description,
    module: nn.Module,
    data: Data,
    reading: ReadOptions,
    monitor: Monitor,
    options: EvaluateOptions,
    plot: Plot | None,
) -> Metrics:
    """Return the metrics that the `options` ask for, and draw the `plot` if there is one."""
    schema, label = description.schema, row_label(description.schema)
    by, group = _spelling(schema, options.by), _spelling(schema, options.group)
    if by and group and key(by) == key(group):
        group = by
    scorer, whole = scoring.Scorer(module, label), _Report(description)
    segments = _SegmentReports(description, by) if by else None
    sample = Importance(description) if options.importance else None
    with ExitStack() as stack:
        # A file that cannot be written is found out before the work is done.
        stream = stack.enter_context(replacing(Path(options.plot))) if options.plot else None
        also = [name for name in (by, group) if name]
        for chunk, rows in labelled_rows(description, data, reading, monitor, also=also):
            groups = _groups(chunk, group) if group else None
            members = segments.members(chunk) if segments else {}
            for piece, outputs in scorer(rows, chunk.done):
                targets = rows.targets.take(piece)
                whole.add(outputs, targets, None if groups is None else groups[piece])
                for report, own in _within(members, piece):
                    own_groups = None if groups is None else groups[own]
                    report.add(outputs[own - piece.start], rows.targets.take(own), own_groups)
                if plot:
                    plot.add(outputs.numpy(), label.unthinned(targets))
            if sample:
                sample.add(rows)
        result = whole.result() | whole.scores.tables()
        if segments:
            result["segments"] = segments.result()
        if sample:
            result["importance"] = sample.result(module)
        if plot and stream:
            plot.save(stream, options.plot_format, label.name, result["rows"])
    return result


def _spelling(schema: Schema, name: str | None) -> str | None:
    """Return the model's own spelling of a column, so that the column is read only once."""
    known = [schema.label.name, *(feature.column.name for feature in schema.features)]
    if schema.weight:
        known.append(schema.weight.name)
    return name and next((own for own in known if key(own) == key(name)), name)


def _groups(chunk: Chunk, name: str) -> np.ndarray:
    values = identities(chunk.text(name))
    return np.where((values == "").to_numpy(), np.uint64(_NO_GROUP), hashes_of(values))


class _Report:
    """The metrics of some rows, with their GAUC if they come in groups."""

    def __init__(self, description: Description) -> None:
        self._label = row_label(description.schema)
        self.scores = self._label.scores(description.constant)
        self._grouped: list[list[np.ndarray]] = []

    def add(self, outputs: Tensor, targets: Targets, groups: np.ndarray | None) -> None:
        self.scores.add(outputs, targets)
        if groups is not None:
            weights = self._label.unthinned(targets).weights_or_ones()
            arrays = groups, outputs.numpy()[:, 0], targets.labels == 1, weights
            self._grouped.append([array[groups != _NO_GROUP] for array in arrays])

    def result(self) -> Metrics:
        result = self.scores.result()
        if not self._grouped:
            return result
        gauc, count = grouped_auc(*map(np.concatenate, zip(*self._grouped, strict=True)))
        first = {name: result[name] for name in ("rows", "logloss", "auc")}
        return first | {"gauc": gauc, "groups": count} | result


class _SegmentReports:
    """A report for each value of a column, or for each item if the column holds lists."""

    def __init__(self, description: Description, name: str) -> None:
        self._description, self._name = description, name
        schema = description.schema
        marks = {f.column.name: f.column.separator for f in schema.tokens if f.column.kind == "bag"}
        self._marks = (marks | {schema.label.name: getattr(schema.label, "marks", None)}).get(name)
        self._reports: dict[str, _Report] = {}  # by a value's identity
        self._spellings: dict[str, str] = {}

    def members(self, chunk: Chunk) -> dict[_Report, np.ndarray]:
        """Return the chunk's rows in each of its segments, in rising order."""
        values, rows = self._values(chunk)
        table = pl.DataFrame({"value": identities(values), "spelling": values, "row": rows})
        segments = table.group_by("value").agg(pl.first("spelling"), pl.col("row").unique().sort())
        members = {}
        for value, spelling, own in zip(*segments, strict=True):
            if value not in self._reports:
                if len(self._reports) == MAX_SEGMENTS:
                    raise ValueError(
                        f"--by {shown(self._name)} has more than {MAX_SEGMENTS:,} different "
                        "values, which is the limit; cut numbers into ranges first, and pass a "
                        "column of ids to --group"
                    )
                self._reports[value], self._spellings[value] = _Report(self._description), spelling
            members[self._reports[value]] = own.to_numpy(writable=True)
        return members

    def _values(self, chunk: Chunk) -> tuple[pl.Series, np.ndarray]:
        """Return the values, and the row of each. An empty list has the empty value."""
        every_row = np.arange(len(chunk))
        if self._marks is None and chunk.cells[self._name].dtype != pl.List:
            return chunk.text(self._name), every_row
        items, rows = chunk.items(self._name, self._marks or "|")
        empty = np.setdiff1d(every_row, rows)
        return items.extend_constant("", len(empty)), np.append(rows, empty)

    def result(self) -> list[Metrics]:
        """Return each segment's metrics, the largest segment first."""
        results = []
        for value, report in self._reports.items():
            scores = report.scores
            metrics = report.result() if scores.weight else {"rows": scores.rows}
            results.append({"segment": self._spellings[value]} | metrics)
        return sorted(results, key=lambda result: (-result["rows"], result["segment"]))


def _within(
    members: dict[_Report, np.ndarray], piece: slice
) -> Iterator[tuple[_Report, np.ndarray]]:
    """Yield each segment that has rows in this piece of the chunk, with those rows."""
    for report, rows in members.items():
        first, end = rows.searchsorted([piece.start, piece.stop])
        if first < end:
            yield report, rows[first:end]
