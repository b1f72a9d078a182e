"""The update of a retrieval model: new ids get rows, and the model learns from the new events."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from rowmill.recipes.data.names import listed
from rowmill.recipes.data.reading.dataset import Data, Dataset
from rowmill.recipes.models.base import FieldModel
from rowmill.recipes.models.folder.record import Metrics
from rowmill.recipes.monitor import log
from rowmill.recipes.settings import EvaluateOptions
from rowmill.recipes.tasks.base import Fit, Measurement, Update
from rowmill.recipes.tasks.gate import ENOUGH_ROWS, weights_objection
from rowmill.recipes.tasks.retrieval import gate, graph, requests, side_tables
from rowmill.recipes.tasks.retrieval.evaluation import Evaluation, GroundTruth
from rowmill.recipes.tasks.retrieval.experiment import (
    FINE_TUNING,
    as_towers,
    feed_of,
    sized,
    with_log,
)
from rowmill.recipes.tasks.retrieval.id_map import IdMap, LogRows
from rowmill.recipes.tasks.retrieval.label import NDCG, retrieval_label
from rowmill.recipes.tasks.retrieval.log import InteractionLog, grow
from rowmill.recipes.tasks.retrieval.ranking import Ranker
from rowmill.recipes.tasks.retrieval.sides import sides_of
from rowmill.recipes.tasks.retrieval.splitting import most_queries

_CLEARLY_WORSE = 0.03  # of the NDCG, for `--check`


class LogUpdate(Update):
    """The work follows the number of new rows. The log and its counts are written anew."""

    changes_few_rows, grows_with_tables = False, True

    @property
    def _is_by_event(self) -> bool:
        """Rows are scored as validation's were."""
        return "events" in self.job.summary.validation

    def open(self, data: Data) -> Dataset:
        return requests.open_log(self.description, data, self.job.reading)

    def measure(self, module: nn.Module, data: Data) -> Measurement:
        description, job = self.description, self.job
        label, options = (
            retrieval_label(description.schema),
            EvaluateOptions(next=self._is_by_event),
        )
        metrics = label.evaluate(description, module, data, job.reading, job.monitor, options)
        return Measurement(metrics, np.empty(0))

    def score_learnt(self, module: nn.Module, data: Data) -> Metrics:
        """Pairs that the log has are never scored."""
        return {"users": 0}

    def read(self, module: nn.Module, data: Data | None) -> Metrics:
        job, before, towers = self.job, self.description.schema, as_towers(module)
        self._old, label = InteractionLog.of(before, towers), retrieval_label(before)
        columns = [side.columns for side in sides_of(before)]
        metrics: Metrics = {}
        self._objection: str | None = None
        if data is None:
            rows = LogRows(list(map(IdMap, columns)), np.empty(0), np.empty(0))
        else:
            job.monitor.stage("Reading")
            rows = requests.read_log(self.description, data, job.reading, job.monitor)
            metrics = self._score(rows, Ranker(towers, self._old, label))
            given = {column.name for side in rows.sides for column in side.describing}
            given.update(name for table in before.side_tables for name in table.cells)
            if absent := sorted({column.name for own in columns for column in own[1:]} - given):
                log.warning(f"the new rows lack {listed(absent)}, so new ids go undescribed there")
        schema, grown, events = grow(
            before, self._take_descriptions(rows), columns, rows, job.settings.min_count
        )
        self._log, self._label, self._histories = grown, label, None
        if data is not None:
            self._log, self._label = grown.extended(events, label)
            self._histories = self._log.to_revisit(events, label, job.settings.seed)
        self.description = sized(replace(self.description, schema=schema))
        return metrics

    def _take_descriptions(self, rows: LogRows) -> InteractionLog:
        """Add the tables' new and changed rows to `rows`, and return the log without the old."""
        old, saved = self._old, self.job.saved.description.schema.side_tables
        for before, table in zip(saved, self.description.schema.side_tables, strict=True):
            of_users = table.key == old.users.side.name
            ids, known = (rows.sides[0], old.users) if of_users else (rows.sides[1], old.items)
            side_tables.count_absent(table, ids, "the new rows", needs_a_match=False)
            if table is not before:
                changed = table.changed_rows(before)
                old = side_tables.without_descriptions(old, table, changed)
                changed = np.append(changed, np.arange(len(before), len(table)))
                side_tables.describe(ids, known.side.columns, table, changed, known)
        return old

    def _score(self, rows: LogRows, ranker: Ranker) -> Metrics:
        job, old, label = self.job, ranker.log, ranker.label
        job.monitor.stage("Scoring the new rows")
        later = requests.later_rows(rows, old)
        truth = later.truth(old, seen=label.seen, by_event=self._is_by_event)
        metrics: Metrics = truth.counts | {"users": 0}
        if truth.size:
            sample = truth.at_most(most_queries(len(old.items.rows)))._replace(counts=truth.counts)
            metrics = Evaluation(ranker, ranker.catalogue).report(sample, job.monitor)
        if truth.size >= ENOUGH_ROWS:
            label.warn_if_useless(metrics)
        self._objection = self._judge(rows, truth, ranker, metrics)
        return metrics

    def _judge(
        self, rows: LogRows, truth: GroundTruth, ranker: Ranker, metrics: Metrics
    ) -> str | None:
        weight, temperature = self.description.schema.weight, self.job.settings.temperature
        assert temperature is not None
        if weight and (found := weights_objection(weight, weight.scaled(rows.weights))):
            return found
        return gate.objection(
            rows, truth, ranker, temperature, metrics, self.job.summary.validation
        )

    @torch.no_grad()
    def build(self) -> FieldModel:
        """New ids start as zeros, by which `start` knows them."""
        model = super().build()
        next(model.tables.parameters()).zero_()
        return model

    def start(self, model: FieldModel) -> None:
        graph.clear_idle_rows(as_towers(model), self._old)
        if self._histories is not None:
            graph.start_newcomers(as_towers(model), self._log, self._histories)

    def objection(self) -> str | None:
        return self._objection

    def learn(self, model: FieldModel, fit: Fit, epochs: int | None) -> int:
        if self._histories is None:
            epochs = 0
        else:
            epochs = epochs or int(FINE_TUNING.epochs)
            feed = feed_of(self._log, self._histories, self._label, self.job.settings)
            if feed.steps:
                fit(feed, replace(FINE_TUNING, epochs=epochs))
        graph.lend_unknown_row(as_towers(model), self._log)
        self.description = with_log(self.description, as_towers(model), self._log, self._label)
        return epochs

    def is_clearly_worse(self, before: Measurement, after: Measurement) -> bool:
        was, now = before.metrics[NDCG], after.metrics[NDCG]
        error = math.sqrt(was * (1 - was) / after.metrics["users"])  # at most, for scores up to 1
        return was - now > max(error, _CLEARLY_WORSE * was)
