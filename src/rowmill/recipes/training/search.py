"""The stages of a run: its trials, and then the best one's training on all rows.

A run without a search has a single trial. The working folder is a model folder that holds the best
model so far. Beside it lies a checkpoint of the stage under way, with the trials finished before.
"""

import math
import time
from dataclasses import asdict, replace

import torch

import rowmill as rm
from rowmill.io.checkpoint import manifest, values
from rowmill.io.checkpoint.reader import Reader
from rowmill.migrations.folders import upgrade_checkpoint
from rowmill.recipes.models.base import FieldModel
from rowmill.recipes.models.folder import commit
from rowmill.recipes.models.folder.description import (
    CHECKPOINT,
    UNFINISHED,
    Description,
    SavedModel,
)
from rowmill.recipes.models.folder.record import Choices, RunRecord, SearchTrial, Summary, Tuning
from rowmill.recipes.tasks.base import Experiment, Stage, TaskData, TrainingJob, task_of
from rowmill.recipes.training import building
from rowmill.recipes.training.interrupts import Stopped
from rowmill.recipes.training.trainer import Trainer, uses_bf16

CHECKPOINT_SECONDS = 120.0


def progress_in(saved: SavedModel) -> tuple[list[SearchTrial], bool]:
    """Return an unfinished run's trials, and whether its checkpoint is of the stage after them."""
    published, checkpoint = list(saved.description.training.trials), saved.folder / CHECKPOINT
    if not (checkpoint / manifest.NAME).exists():
        return published, False
    with Reader(checkpoint) as reader:
        reader.verify(checksums=False)
        state = upgrade_checkpoint(values.decode(reader.content["extra"], reader.tensor))
    if len(state["trials"]) < len(published):
        return published, False
    return list(map(SearchTrial.from_json, state["trials"])), True


class Search:
    """After `run`, `model` is the finished model, which is saved in `weights`.

    Args:
        signals: Once it is not empty, the search saves a checkpoint and raises `Stopped`.
        saved: The working folder's model, if the run is resumed.
    """

    def __init__(
        self, job: TrainingJob, data: TaskData, signals: list[int], saved: SavedModel | None
    ) -> None:
        self._job, self._data, self._signals, self._ranks = job, data, signals, job.ranks
        self._task, self._work = task_of(data.description.schema), job.out / UNFINISHED
        earlier = saved.description.training if saved else RunRecord(job.settings)
        self._record = RunRecord(job.settings, earlier.filled_in, data.digests, data.plan)
        self._trials, self._has_checkpoint = progress_in(saved) if saved else ([], False)
        self._saved_at = time.monotonic()
        self._failure = "training diverged in every trial"
        # These three are of the best model so far.
        self._description = saved.description if saved else None
        self.weights = saved.weights if saved else self._work / self._fresh_name()
        self.model: FieldModel | None = None
        if earlier.settings != job.settings:
            self._publish()

    def run(self) -> Description:
        plan, trainer = self._data.plan, None
        while len(self._trials) < max(plan.trials, 1) and (chosen := self._next()):
            trainer = None  # Its tables make room for the next.
            trainer = self._try(chosen)
        if (best := self.best()) is None:
            if plan.trials or not self.weights.exists():
                self._ranks.once(commit.discard, self._work)
            raise FloatingPointError(self._failure)
        if plan.trials and (plan.uses_all_rows or not self.weights.exists()):
            trainer = self.model = None
            self._learn_all_rows(best, Stage.REFIT, None)
        elif plan.uses_all_rows:
            self._learn_all_rows(best, Stage.FINE_TUNE, trainer)
        assert self._description is not None
        if self.model is None:
            self.model = building.build(self._description, self._ranks)
            rm.load(self.weights, self.model)
        summary = self._summary(best, self._description, self.model)
        record = replace(self._record, summary=summary, history=tuple(best.progress.history))
        return replace(self._description, training=record)

    def best(self) -> SearchTrial | None:
        finished = (trial for trial in self._trials if trial.validation)
        return min(finished, key=lambda trial: self._task.cost(trial.validation), default=None)

    def _next(self) -> Choices | None:
        for chosen in self._data.candidates(self.best()):
            if not any(_are_alike(chosen, trial.chosen) for trial in self._trials):
                return chosen
        return None

    def _try(self, chosen: Choices) -> Trainer:
        plan = self._data.plan
        if plan.trials:
            self._job.monitor.trying(chosen)
        experiment = self._data.experiment(chosen, Stage.TRIAL)
        trainer = self._trainer(experiment, None)
        if self._description is None:
            self._description = experiment.description
            self._ranks.once(commit.discard, self._work)
            self._ranks.once(self._work.mkdir)
            self._publish()
        if not plan.trials and not experiment.schedule.snapshots:
            trainer.best_folder = self.weights  # A large model gets no second copy in memory.
        progress = trainer.progress
        try:
            trainer.fit(experiment.feed, experiment.schedule, experiment.validate)
            assert progress.best is not None
            tuning, validation = experiment.tune(trainer.model, progress.best)
        except FloatingPointError as error:
            self._failure = _diverged(progress.epoch, error)
            tuning, validation = {}, {}
        except KeyboardInterrupt:
            self._leave_usable_model(trainer, experiment)
            raise
        self._trials.append(trial := SearchTrial(chosen, validation, tuning, progress))
        if trial is self.best():
            if plan.trials or (tuning and not plan.uses_all_rows):
                self._keep(trainer, experiment, tuning)
            self.model = trainer.model
        if plan.trials:
            self._publish()
        return trainer

    def _leave_usable_model(self, trainer: Trainer, experiment: Experiment) -> None:
        if not self._trials and trainer.progress.best and not trainer.best_folder:
            trainer.restore_best()
            self._keep(trainer, experiment, {})
            self._publish()

    def _learn_all_rows(self, best: SearchTrial, stage: Stage, earlier: Trainer | None) -> None:
        experiment = self._data.experiment(best.chosen, stage)
        trainer, schedule = self._trainer(experiment, earlier), experiment.schedule
        if stage is Stage.REFIT:
            schedule = replace(schedule, epochs=best.progress.best_at)
        try:
            trainer.fit(experiment.feed, schedule, title="All rows, epoch")
        except FloatingPointError as error:
            raise FloatingPointError(_diverged(trainer.progress.epoch, error)) from None
        self._keep(trainer, experiment, best.tuning)

    def _trainer(self, experiment: Experiment, earlier: Trainer | None) -> Trainer:
        """Return a trainer that goes on from the checkpoint or the `earlier` one, or a new one."""
        description, settings, ranks = experiment.description, experiment.settings, self._ranks
        torch.default_generator.manual_seed(settings.seed)
        if trainer := earlier:
            trainer.restart()
        else:
            with ranks.together():
                building.check_memory(experiment, ranks.size)
            model = building.build(description, ranks)
            trainer = Trainer(model, self._task, settings, self._job.monitor, ranks)
        if self._has_checkpoint:
            trainer.restore(upgrade_checkpoint(trainer.load(self._work / CHECKPOINT)))
        else:
            experiment.initialize(trainer.model)
        self._has_checkpoint, trainer.after_step = False, self._after_step
        return trainer

    def _after_step(self, trainer: Trainer, must_save: bool) -> None:
        is_due = must_save or time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
        signals, dues = zip(*self._ranks.gather([self._signals[:1], is_due]), strict=True)
        if any(signals) or any(dues):
            state = trainer.state() | {"trials": list(map(asdict, self._trials))}
            trainer.save(self._work / CHECKPOINT, state)
            self._saved_at = time.monotonic()
        if any(signals):
            self._signals[:] = self._signals or max(signals)  # It may be another rank's.
            raise Stopped

    def _keep(self, trainer: Trainer, experiment: Experiment, tuning: Tuning) -> None:
        """Finish the trainer's model, and save it as the best so far."""
        self._description = experiment.finish(trainer.model, tuning)
        self.model, self.weights = trainer.model, self._work / self._fresh_name()
        trainer.save(self.weights)

    def _fresh_name(self) -> str:
        return self._ranks.gather(commit.fresh_name("weights"))[0]

    def _publish(self) -> None:
        assert self._description is not None
        # Without a search, only the checkpoint can say that the one trial is finished.
        trials = tuple(self._trials) if self._data.plan.trials else ()
        description = replace(self._description, training=replace(self._record, trials=trials))
        self._ranks.once(commit.publish, self._work, description, self.weights.name)

    def _summary(self, best: SearchTrial, description: Description, model: FieldModel) -> Summary:
        progress, diverged = best.progress, {self._task.objective: None}
        tuned = {name: value for name, value in best.tuning.items() if isinstance(value, float)}
        is_bf16 = uses_bf16(model, self._job.settings.choosing(best.chosen))
        trials = self._trials if self._data.plan.trials else []
        return Summary(
            validation=best.validation,
            train_rows=self._data.train_rows,
            learnt_rows=self._data.learnt_rows,
            epochs=math.ceil(progress.checked_at),
            best_epoch=math.ceil(progress.best_at),
            rows_per_second=round(progress.rows / progress.seconds),
            precision="bf16" if is_bf16 else "fp32",
            chosen=best.chosen | {"dim": description.architecture.dim} | tuned,
            trials=[trial.chosen | (trial.validation or diverged) for trial in trials],
        )


def _are_alike(first: Choices, second: Choices) -> bool:
    """Rates are rounded, so a third of three times a rate is only nearly that rate."""
    is_close = math.isclose(first["lr"], second["lr"], rel_tol=0.2)
    return is_close and first | {"lr": None} == second | {"lr": None}


def _diverged(epoch: int, cause: FloatingPointError) -> str:
    return f"training diverged in epoch {epoch + 1}; try a lower --lr or --dense-lr ({cause})"
