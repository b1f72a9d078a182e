"""The settings that are tried on a log, and how a model is trained with them.

The defaults follow from the log's size and shape, and never from the clock.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rowmill.recipes.models.base import FieldModel
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.models.folder.record import Choices, Metrics, RunPlan, SearchTrial, Tuning
from rowmill.recipes.models.towers import TwoTowers
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.settings import OPTIMIZERS, TrainOptions
from rowmill.recipes.tasks.base import Experiment, Feed, Stage, TaskData, TrainingJob
from rowmill.recipes.tasks.retrieval import graph, recency
from rowmill.recipes.tasks.retrieval.blending import BlendFitter, first_guess
from rowmill.recipes.tasks.retrieval.evaluation import Evaluation, GroundTruth
from rowmill.recipes.tasks.retrieval.feeding import PairFeed, prior_of
from rowmill.recipes.tasks.retrieval.interactions import Interactions
from rowmill.recipes.tasks.retrieval.label import RetrievalLabel, retrieval_label
from rowmill.recipes.tasks.retrieval.log import InteractionLog
from rowmill.recipes.tasks.retrieval.preparing import PreparedLog
from rowmill.recipes.tasks.retrieval.ranking import Ranker
from rowmill.recipes.tasks.retrieval.sequences import SequenceFeed
from rowmill.recipes.tasks.retrieval.statistics import ALL_TIME
from rowmill.recipes.tasks.schedule import Decay, TrainingSchedule, batch_size_for, patience_for

FINE_TUNING = TrainingSchedule(2, Decay.LINEAR, rate=0.5)

_FEW_ROWS = 250_000
# Up to each number of rows, so many settings are tried: without an order, and with one.
_TRIALS, _ORDERED_TRIALS = {_FEW_ROWS: 4, 500_000: 2}, {50_000: 3}
_TEMPERATURES = (0.07, 0.1, 0.14, 0.2, 0.28, 0.4, 0.56)
_WIDE_CATALOGUE = 5000  # equally popular items, or as much entropy
_SMOOTHING = 0.5
_MOST_CHECKED = 6000  # queries, after each epoch


class LogData(TaskData):
    def __init__(self, job: TrainingJob, log: PreparedLog, earlier: Description | None) -> None:
        self.job, self.log, self.label = job, log, retrieval_label(log.description.schema)
        self.description, self.digests, self.sources = log.description, (log.digest,), log.sources
        self.train_rows = len(log.training.interactions.items)
        self.learnt_rows = len(log.whole.interactions.items)
        affordable = _ORDERED_TRIALS if self.label.is_ordered else _TRIALS
        trials = job.settings.trials_for(self.learnt_rows, affordable)
        plan = RunPlan(trials, job.settings.valid_fraction or 0.0, uses_all_rows=job.valid is None)
        self.plan = earlier.training.plan if earlier else plan

    def candidates(self, best: SearchTrial | None) -> Iterator[Choices]:
        yield self._first_choice()
        if best is None:
            return
        given, chosen = self.job.settings, best.chosen
        if given.temperature is None:
            place = _TEMPERATURES.index(chosen["temperature"])
            for other in (place + 1, place - 1):
                if 0 <= other < len(_TEMPERATURES):
                    yield chosen | {"temperature": _TEMPERATURES[other]}
        if given.lr is None:
            yield from (chosen | {"lr": chosen["lr"] * factor} for factor in (0.5, 2))
        if given.dim is None and chosen["dim"] < 256:
            yield chosen | {"dim": 2 * chosen["dim"]}

    def _first_choice(self) -> Choices:
        """To tell more items apart takes a lower temperature, and with enough data wider tables."""
        given, label, rows = self.job.settings, self.label, self.learnt_rows
        shares = np.unique(self.log.whole.interactions.items, return_counts=True)[1] / rows
        is_wide = np.exp(-(shares * np.log(shares)).sum()) > _WIDE_CATALOGUE
        if label.is_ordered:
            temperature, dim = 0.1, 64
        elif rows <= _FEW_ROWS:
            temperature, dim = (0.14 if is_wide else 0.2), 64
        else:
            temperature, dim = (0.1, 192) if is_wide else (0.2, 128)
        chosen: Choices = {
            "temperature": given.temperature or temperature,
            "dim": given.dim or dim,
            "lr": given.lr or OPTIMIZERS[given.optimizer][1],
            "batch_size": given.batch_size or batch_size_for(rows, 48),
            "patience": given.patience or 2,
        }
        if label.is_ordered:
            half_life = "none"
            if label.half_life and label.favours_recent:
                half_life = recency.spelled(label.half_life, label.now)
            chosen |= {
                "dense_lr": given.dense_lr or 0.003,
                "split": self.log.split,
                "half_life": half_life,
            }
        return chosen

    def experiment(self, chosen: Choices, stage: Stage) -> Experiment:
        return _TowerExperiment(self, self.job.settings.choosing(chosen), stage)

    def test(self, description: Description, model: FieldModel) -> Metrics:
        assert self.log.test is not None
        label = retrieval_label(description.schema)
        ranker = Ranker(as_towers(model), self.log.whole, label)
        return Evaluation(ranker, ranker.catalogue).report(self.log.test, self.job.monitor)


class _TowerExperiment(Experiment):
    def __init__(self, data: LogData, settings: TrainOptions, stage: Stage) -> None:
        assert settings.temperature is not None
        assert settings.dim is not None
        self._data, self._stage, self._temperature = data, stage, settings.temperature
        self._log, label = (
            (data.log.training, data.label)
            if stage is Stage.TRIAL
            else (data.log.whole, data.log.whole_label)
        )
        self._label = replace(label, prior=prior_of(settings.temperature))
        shape = replace(data.description.architecture, dim=settings.dim, text_dim=settings.dim)
        self.description, self.settings = (
            sized(replace(data.description, architecture=shape)),
            settings,
        )
        self._histories = self._log.interactions
        if stage is Stage.FINE_TUNE:
            self._histories = self._log.to_revisit(data.log.held_out, label, settings.seed)
        self.feed = feed_of(self._log, self._histories, label, settings)
        if stage is Stage.FINE_TUNE:
            self.schedule = replace(FINE_TUNING, epochs=min(FINE_TUNING.epochs, settings.epochs))
        else:
            self.schedule = TrainingSchedule(
                settings.epochs,
                snapshots=4,
                patience=patience_for(settings.patience, self.feed.steps),
                # An epoch of a large log must gain more to be worth its cost.
                min_gain=0.001 if data.train_rows <= _FEW_ROWS else 0.01,
            )

    def initialize(self, model: FieldModel) -> None:
        if self._stage is Stage.FINE_TUNE:
            graph.start_newcomers(as_towers(model), self._log, self._histories)
        else:
            graph.start(as_towers(model), self._log)

    def _evaluation(self, ranker: Ranker) -> Evaluation:
        """Items that only the held-out events have did not exist yet, so they are not ranked."""
        existing = self._log.statistics.popularity[:, ALL_TIME] > 0
        among = ranker.catalogue.search.only(existing) if self._data.plan.uses_all_rows else None
        return Evaluation(ranker, ranker.catalogue, among)

    def validate(self, model: FieldModel) -> Metrics:
        """Score the vectors without the counts, on what they are trained for."""
        validation = self._data.log.validation
        truth = (
            validation.fresh
            if self._label.is_ordered and validation.fresh.size
            else validation.reported
        )
        uncounted = replace(self._log, statistics=self._log.statistics.without_neighbours())
        ranker = Ranker(as_towers(model), uncounted, replace(self._label, neighbours=0))
        if self._label.seen:
            ranker.weights[:] = first_guess(ranker)
        report = self._evaluation(ranker).report(
            truth.at_most(_MOST_CHECKED), Monitor(), baselines=False
        )
        return {name: value for name, value in report.items() if isinstance(value, float)}

    def tune(self, model: FieldModel, best: Metrics) -> tuple[Tuning, Metrics]:
        """Choose whether to smooth the items' vectors, and fit the weights of a score's parts."""
        self._data.job.monitor.stage("Tuning the scores")
        towers, validation, cost = as_towers(model), self._data.log.validation, self._label.cost
        items = model.tables.weight(self._log.items.side.name).detach()
        trained, smoothing = items.clone(), 0.0
        if not self._label.is_ordered:
            graph.smooth(towers, self._log, smoothing := _SMOOTHING)
            if cost(self.validate(model)) >= cost(best):
                items.copy_(trained)
                smoothing = 0.0
        ranker = Ranker(towers, self._log, self._label)
        evaluation = self._evaluation(ranker)

        def fitted(truth: GroundTruth) -> np.ndarray | None:
            if not truth.size:
                return None
            fitter = BlendFitter(ranker, truth, evaluation.among, self._temperature)
            return fitter.best_weights()

        fresh = fitted(validation.fresh)
        stored = fresh if validation.stored is validation.fresh else fitted(validation.stored)
        described = fitted(validation.described)
        blend = [first_guess(ranker) if own is None else own for own in (stored, fresh, described)]
        ranker.weights[: len(blend)] = blend
        report = evaluation.report(validation.reported, Monitor())
        items.copy_(trained)
        return {"smoothing": smoothing, "blend": np.concatenate(blend).tolist()}, report

    def finish(self, model: FieldModel, tuning: Tuning) -> Description:
        graph.smooth(as_towers(model), self._log, tuning.get("smoothing", 0.0))
        graph.lend_unknown_row(as_towers(model), self._data.log.whole)
        blend, prior = tuple(tuning.get("blend", ())), self._label.prior
        label = replace(self._data.log.whole_label, prior=prior, blend=blend)
        return with_log(self.description, as_towers(model), self._data.log.whole, label)


def feed_of(
    log: InteractionLog, histories: Interactions, label: RetrievalLabel, settings: TrainOptions
) -> Feed[Any]:
    return (SequenceFeed if label.is_ordered else PairFeed)(log, histories, settings)


def sized(description: Description) -> Description:
    """Give each table as many rows as it needs. An ordered model has no vectors for users' ids."""
    label = retrieval_label(description.schema)
    rows = tuple(
        1 if label.is_ordered and name == label.user[0] else len(feature.counts)
        for name, feature in description.schema.tables
    )
    return replace(description, architecture=replace(description.architecture, table_rows=rows))


def with_log(
    description: Description, model: TwoTowers, log: InteractionLog, label: RetrievalLabel
) -> Description:
    """Store the log in the model, and describe a model that has room for it."""
    architecture = replace(description.architecture, log_sizes=model.keep_log(log.arrays()))
    return replace(
        description, schema=replace(description.schema, label=label), architecture=architecture
    )


def as_towers(model: object) -> TwoTowers:
    assert isinstance(model, TwoTowers)
    return model
