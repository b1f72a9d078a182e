"""Trying a few settings on the validation rows, and training the best on all rows.

After each trial the working folder holds a checkpoint of the best so far, and its description
lists the finished trials. A resumed search begins with the next one.
"""

import math
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

import rowmill as rm
from rowmill.recipes.data.features import pairs
from rowmill.recipes.data.spool import Spool
from rowmill.recipes.models.folder import commit
from rowmill.recipes.models.folder.description import CHECKPOINT, SavedModel
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.ranks import RankGroup
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.tasks.supervised import calibration, planning, scoring
from rowmill.recipes.tasks.supervised.planning import Candidate
from rowmill.recipes.tasks.supervised.preparing import Prepared
from rowmill.recipes.training import starting
from rowmill.recipes.training.learner import Progress
from rowmill.recipes.training.outcome import Trained, begin, chosen_of, diverged
from rowmill.recipes.training.trial import AveragedRun

_MOST_PAIRED_ROWS = 2_000_000  # Pairs are counted in memory.
_COPIES = 4  # of the weights: the latest, their average, the best average and the one before


class SettingsSearch:
    def __init__(
        self, data: Prepared, settings: TrainOptions, work: Path, monitor: Monitor
    ) -> None:
        self._data, self._settings, self._work, self._monitor = data, settings, work, monitor
        self._schema = data.description.schema
        self._objective = self._schema.label.objective
        self._pairs: list[tuple[int, int]] = []
        if settings.model is None and len(data.training) <= _MOST_PAIRED_ROWS:
            first = len(self._schema.numbers)
            columns = range(first, first + len(self._schema.categories))
            self._pairs = pairs.worth_trying(_ids(data.training), columns)
        self._trials: list[dict[str, Any]] = []  # each one's choices and validation loss
        self._leader: dict[str, Any] = {}  # what else is needed of the best
        self._description, self._weights = data.description, commit.fresh_name(CHECKPOINT)

    def run(self, saved: SavedModel | None) -> Trained:
        """`saved` is the working folder's model, if the same search was begun there."""
        if saved:
            self._description, self._weights = saved.description, saved.weights.name
            self._trials = saved.description.training["trials"]
            self._leader = saved.description.training["leader"]
        failure = None
        while len(self._trials) < self._data.plan.trials and (candidate := self._next()):
            failure = self._try(candidate) or failure
        if not self._leader:
            commit.discard(self._work)
            raise failure or diverged(1, "in every trial")
        return self._finish()

    def _best(self) -> Candidate:
        return self._candidate(self._trials[self._leader["trial"]]["chosen"])

    def _candidate(self, chosen: dict[str, Any]) -> Candidate:
        options = {name: value for name, value in chosen.items() if name != "pairs"}
        return Candidate(replace(self._settings, **options), chosen["pairs"])

    def _next(self) -> Candidate | None:
        tried = [trial["chosen"] for trial in self._trials]
        best, epochs = (self._best(), self._leader["epochs"]) if self._leader else (None, 0)
        shape = self._schema, len(self._data.training), len(self._pairs)
        proposed = planning.candidates(self._settings, *shape, best, epochs)
        return next((c for c in proposed if not _is_among(chosen_of(*c), tried)), None)

    def _trial(self, candidate: Candidate, rows: Spool) -> AveragedRun:
        schema, settings = self._schema, candidate.settings
        if candidate.pairs:
            names = [name for name, _ in schema.tables]
            fitted = pairs.fit(_ids(rows), self._pairs, names, max(settings.min_count, 2))
            schema = replace(schema, pairs=fitted)
        description = self._data.describing(settings, schema)
        starting.check_memory(description, settings, _COPIES, ranks=1)
        model = starting.start(description, settings.seed, self._data.pretrained, RankGroup())
        return AveragedRun(model, description, settings, rows, self._monitor)

    def _try(self, candidate: Candidate) -> FloatingPointError | None:
        chosen, failure = chosen_of(*candidate), None
        self._monitor.trying(chosen)
        trial, loss = self._trial(candidate, self._data.training), None
        if not self._trials:
            begin(self._work, trial.description, self._weights)
        try:
            trial.run(self._data.held_out)
            loss = self._judge(trial)
        except FloatingPointError as error:
            failure = diverged(trial.learner.progress.epoch + 1, error)
        except KeyboardInterrupt:
            if not self._trials and trial.learner.progress.best:  # leave a model that can be used
                trial.keep_best()
                trial.learner.save(self._work / self._weights)
            raise
        self._trials.append({"chosen": chosen, self._objective: loss})
        record = self._description.training | {"trials": self._trials, "leader": self._leader}
        commit.publish(self._work, replace(self._description, training=record), self._weights)
        return failure

    def _judge(self, trial: AveragedRun) -> float:
        """Calibrate the trial's model, and keep it if it is the best so far."""
        learner, description, held = trial.learner, trial.description, self._data.held_out
        correction = calibration.fit(
            learner.model, learner.task, held.for_model(description.schema)
        )
        correction.fold_into(learner.model)
        scores = scoring.score(
            learner.model, description.scores(), held.for_model(description.schema)
        )
        if (
            not self._leader
            or scores[self._objective] < self._leader["validation"][self._objective]
        ):
            assert learner.progress.best is not None
            self._description, self._weights = description, commit.fresh_name(CHECKPOINT)
            learner.save(self._work / self._weights)
            self._leader = {
                "trial": len(self._trials),
                "epochs": learner.progress.best["epoch"],
                "calibration": correction,
                "validation": scores,
                "progress": asdict(learner.progress),
            }
        return scores[self._objective]

    def _finish(self) -> Trained:
        best, leader, data = self._best(), self._leader, self._data
        description, weights = self._description, self._work / self._weights
        if data.plan.uses_all_rows:
            with closing(Spool(self._work)) as rows:
                for part in (p for own in (data.training, data.validation) for p in own.in_order()):
                    rows.append(part)
                rows.finish()
                trial = self._trial(best, rows)
                trial.repeat(leader["epochs"])
            description, model = trial.description, trial.learner.model
            calibration.Calibration(*leader["calibration"]).fold_into(model)
            trial.learner.save(weights := self._work / commit.fresh_name("weights"))
        else:
            rm.load(weights, model := RankGroup().build(description))
        return Trained(
            description=replace(description, training=data.description.training),
            model=model,
            weights=weights,
            chosen=chosen_of(*best),
            progress=Progress(**leader["progress"]),
            validation=leader["validation"],
            trials=[
                trial["chosen"] | {self._objective: trial[self._objective]}
                for trial in self._trials
            ],
        )


def _is_among(chosen: dict[str, Any], tried: list[dict[str, Any]]) -> bool:
    """Rates are rounded, so a third of three times a rate is only nearly that rate."""
    rate = chosen["lr"]
    return any(
        other | {"lr": rate} == chosen and math.isclose(other["lr"], rate, rel_tol=0.2)
        for other in tried
    )


def _ids(rows: Spool) -> np.ndarray:
    return np.concatenate([part.ids for part in rows.in_order()])
