"""The update of a retrieval model: new ids get rows, and the model learns from its whole log."""

import math
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import nn

from rowmill.recipes.data.names import listed
from rowmill.recipes.data.reading.dataset import Data, Dataset
from rowmill.recipes.models.base import FieldModel
from rowmill.recipes.models.folder.record import Metrics
from rowmill.recipes.models.towers import TwoTowers
from rowmill.recipes.monitor import log
from rowmill.recipes.tasks.base import Fit, Measurement, Update
from rowmill.recipes.tasks.gate import weights_objection
from rowmill.recipes.tasks.retrieval import gate, graph, requests
from rowmill.recipes.tasks.retrieval.experiment import FINE_TUNING_EPOCHS, with_log
from rowmill.recipes.tasks.retrieval.feeding import PairFeed
from rowmill.recipes.tasks.retrieval.id_map import LogRows
from rowmill.recipes.tasks.retrieval.label import NDCG, retrieval_label
from rowmill.recipes.tasks.retrieval.log import InteractionLog, learn
from rowmill.recipes.tasks.retrieval.ranking import Candidates
from rowmill.recipes.tasks.retrieval.sides import sides_of
from rowmill.recipes.tasks.schedule import Decay, TrainingSchedule

_CLEARLY_WORSE = 0.03  # of the NDCG, for `--check`


class LogUpdate(Update):
    """Learning from the new pairs alone would undo the old ones, so every table row changes."""

    changes_few_rows = False

    def open(self, data: Data) -> Dataset:
        return requests.open_log(self.description, data, self.job.reading)

    def measure(self, module: nn.Module, data: Data) -> Measurement:
        description, job = self.description, self.job
        label = retrieval_label(description.schema)
        metrics = label.evaluate(description, module, data, job.reading, job.monitor)
        return Measurement(metrics, np.empty(0))

    def score_learnt(self, module: nn.Module, data: Data) -> Metrics:
        """Pairs that the log has are never scored."""
        return {"users": 0}

    def read(self, module: nn.Module, data: Data) -> Metrics:
        job, before, towers = self.job, self.description.schema, cast(TwoTowers, module)
        job.monitor.stage("Reading")
        rows = requests.read_log(
            self.description, data, job.reading, job.monitor, job.settings.time
        )
        job.monitor.stage("Scoring the new rows")
        old = InteractionLog.of(before, towers)
        truth = requests.truth_in(rows, old)
        metrics: Metrics = truth.counts | {"users": 0}
        if len(truth.users):
            label = retrieval_label(before)
            metrics = Candidates(towers, old, label.prior).report(truth, job.monitor)
            label.warn_if_useless(metrics)
        self._objection = self._judge(rows, old, towers, metrics)

        columns = [side.columns for side in sides_of(before)]
        given = {column.name for side in rows.sides for column in side.describing}
        if absent := sorted({column.name for own in columns for column in own[1:]} - given):
            log.warning(f"the new rows lack {listed(absent)}, so new ids go undescribed there")
        schema, self._log, _, _ = learn(before, old, columns, rows, job.settings.min_count)
        self.description = replace(self.description, schema=schema)
        return metrics

    def _judge(
        self, rows: LogRows, old: InteractionLog, towers: TwoTowers, metrics: Metrics
    ) -> str | None:
        weight, temperature = self.description.schema.weight, self.job.settings.temperature
        assert temperature is not None
        if weight and (found := weights_objection(weight, weight.scaled(rows.weights))):
            return found
        return gate.objection(rows, old, towers, temperature, metrics, self.job.summary.validation)

    @torch.no_grad()
    def build(self) -> FieldModel:
        """New ids start as zeros, by which `start` knows them."""
        model = super().build()
        next(model.parameters()).zero_()
        return model

    def start(self, model: FieldModel) -> None:
        graph.start_newcomers(cast(TwoTowers, model), self._log)

    def objection(self) -> str | None:
        return self._objection

    def learn(self, model: FieldModel, fit: Fit, epochs: int | None) -> int:
        towers, epochs = cast(TwoTowers, model), epochs or FINE_TUNING_EPOCHS
        fit(PairFeed(self._log, self.job.settings), TrainingSchedule(epochs, Decay.LINEAR))
        graph.smooth(towers, self._log, self.job.summary.chosen["smoothing"])
        self.description = with_log(self.description, towers, self._log)
        return epochs

    def is_clearly_worse(self, before: Measurement, after: Measurement) -> bool:
        was, now = before.metrics[NDCG], after.metrics[NDCG]
        error = math.sqrt(was * (1 - was) / after.metrics["users"])  # at most, for scores up to 1
        return was - now > max(error, _CLEARLY_WORSE * was)
