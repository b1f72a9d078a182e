"""The settings that are tried on a log, and how two towers are trained with them.

The defaults follow from the log's size and shape, and never from the clock.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rowmill.recipes.models.base import FieldModel
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.models.folder.record import Choices, Metrics, RunPlan, SearchTrial, Tuning
from rowmill.recipes.models.towers import TwoTowers
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.settings import OPTIMIZERS, TrainOptions
from rowmill.recipes.tasks.base import Experiment, Stage, TaskData, TrainingJob
from rowmill.recipes.tasks.retrieval import graph
from rowmill.recipes.tasks.retrieval.feeding import PairFeed, prior_of
from rowmill.recipes.tasks.retrieval.label import retrieval_label
from rowmill.recipes.tasks.retrieval.log import InteractionLog
from rowmill.recipes.tasks.retrieval.preparing import PreparedLog
from rowmill.recipes.tasks.retrieval.ranking import Candidates
from rowmill.recipes.tasks.schedule import Decay, TrainingSchedule, batch_size_for, patience_for

FINE_TUNING_EPOCHS = 2

_FEW_PAIRS = 250_000
_TRIALS = {_FEW_PAIRS: 4, 500_000: 2}  # Up to each number of pairs, so many settings are tried.
_TEMPERATURES = (0.07, 0.1, 0.14, 0.2, 0.28, 0.4, 0.56)
_WIDE_CATALOGUE = 5000  # equally popular items, or as much entropy
_SMOOTHING = 0.5
_PRIOR_FACTOR, _PRIOR_STEPS = 1.35, 4


class LogData(TaskData):
    def __init__(self, job: TrainingJob, log: PreparedLog, earlier: Description | None) -> None:
        self.job, self.log = job, log
        self.description, self.digests, self.sources = log.description, (log.digest(),), log.sources
        self.train_rows = len(log.training.interactions.items)
        self.learnt_rows = len(log.whole.interactions.items)
        trials = job.settings.trials_for(self.learnt_rows, _TRIALS)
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
        given, items = self.job.settings, self.log.whole.interactions.items
        shares = np.unique(items, return_counts=True)[1] / len(items)
        is_wide = np.exp(-(shares * np.log(shares)).sum()) > _WIDE_CATALOGUE
        if len(items) <= _FEW_PAIRS:
            temperature, dim = (0.14 if is_wide else 0.2), 64
        else:
            temperature, dim = (0.1, 192) if is_wide else (0.2, 128)
        return {
            "temperature": given.temperature or temperature,
            "dim": given.dim or dim,
            "lr": given.lr or OPTIMIZERS[given.optimizer][1],
            "batch_size": given.batch_size or batch_size_for(len(items), 48),
            "patience": given.patience or 2,
        }

    def experiment(self, chosen: Choices, stage: Stage) -> Experiment:
        return _TowerExperiment(self, self.job.settings.choosing(chosen), stage)

    def test(self, description: Description, model: FieldModel) -> Metrics:
        assert self.log.test is not None
        candidates = Candidates(
            _towers(model), self.log.whole, retrieval_label(description.schema).prior
        )
        return candidates.report(self.log.test, self.job.monitor)


class _TowerExperiment(Experiment):
    def __init__(self, data: LogData, settings: TrainOptions, stage: Stage) -> None:
        assert settings.temperature is not None
        assert settings.dim is not None
        self._data, self._stage, self._prior = data, stage, prior_of(settings.temperature)
        self._log = data.log.training if stage is Stage.TRIAL else data.log.whole
        shape = replace(data.description.architecture, dim=settings.dim, text_dim=settings.dim)
        self.description, self.settings = replace(data.description, architecture=shape), settings
        self.feed = PairFeed(self._log, settings)
        if stage is Stage.FINE_TUNE:
            self.schedule = TrainingSchedule(min(FINE_TUNING_EPOCHS, settings.epochs), Decay.LINEAR)
        else:
            self.schedule = TrainingSchedule(
                settings.epochs,
                snapshots=4,
                patience=patience_for(settings.patience, self.feed.steps),
                # An epoch of a large log must gain more to be worth its cost.
                min_gain=0.001 if data.train_rows <= _FEW_PAIRS else 0.01,
            )

    def initialize(self, model: FieldModel) -> None:
        start = graph.start_newcomers if self._stage is Stage.FINE_TUNE else graph.start
        start(_towers(model), self._log)

    def validate(self, model: FieldModel, prior: float | None = None) -> Metrics:
        candidates = Candidates(_towers(model), self._log, prior or self._prior)
        return candidates.metrics(self._data.log.validation, candidates.for_users, Monitor())

    def tune(self, model: FieldModel, best: Metrics) -> tuple[Tuning, Metrics]:
        """Choose whether to smooth the items' vectors, and then the weight of popularity."""
        self._data.job.monitor.stage("Tuning the scores")
        cost, towers = retrieval_label(self.description.schema).cost, _towers(model)
        items = model.tables.weight(self._log.items.side.name).detach()
        trained, lowest, smoothing, prior = items.clone(), cost(best), 0.0, self._prior
        graph.smooth(towers, self._log, _SMOOTHING)
        if (found := cost(self.validate(model))) < lowest:
            lowest, smoothing = found, _SMOOTHING
        else:
            items.copy_(trained)
        for factor in (_PRIOR_FACTOR, 1 / _PRIOR_FACTOR):
            for other in (self._prior * factor**step for step in range(1, _PRIOR_STEPS + 1)):
                if (found := cost(self.validate(model, other))) >= lowest:
                    break
                lowest, prior = found, other
            if prior != self._prior:
                break
        report = Candidates(towers, self._log, prior).report(self._data.log.validation, Monitor())
        items.copy_(trained)
        return {"smoothing": smoothing, "prior": round(prior, 6)}, report

    def finish(self, model: FieldModel, tuning: Tuning) -> Description:
        graph.smooth(_towers(model), self._log, tuning.get("smoothing", 0.0))
        schema = self.description.schema
        label = replace(retrieval_label(schema), prior=tuning.get("prior", self._prior))
        description = replace(self.description, schema=replace(schema, label=label))
        return with_log(description, _towers(model), self._data.log.whole)


def with_log(description: Description, model: TwoTowers, log: InteractionLog) -> Description:
    """Store the log in the model, and describe a model that has room for it."""
    architecture = replace(description.architecture, log_sizes=model.keep_log(log.arrays()))
    return replace(description, architecture=architecture)


def _towers(model: FieldModel) -> TwoTowers:
    assert isinstance(model, TwoTowers)
    return model
