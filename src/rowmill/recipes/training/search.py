"""The stages of a run: its trials, perhaps their blend, and then the training on all rows.

A run without a search has a single trial. The working folder is a model folder that holds the best
model so far. Beside it lies a checkpoint of the stage under way, with the trials finished before,
and the weights of the models that a blend may need.
"""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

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
from rowmill.recipes.models.folder.record import (
    Choices,
    Json,
    RunRecord,
    SearchTrial,
    Summary,
    Tuning,
)
from rowmill.recipes.monitor import log
from rowmill.recipes.tasks.base import (
    Experiment,
    Stage,
    TaskData,
    TrainedModel,
    TrainingJob,
    task_of,
)
from rowmill.recipes.tasks.schedule import TrainingSchedule
from rowmill.recipes.training import building
from rowmill.recipes.training.interrupts import Stopped
from rowmill.recipes.training.trainer import Trainer, uses_bf16

CHECKPOINT_SECONDS = 120.0
_FINAL_RATES = (0.0, 1.0, 0.3, 0.1)  # the factors that are tried for the pass over held-out rows

Shares = dict[int, float]  # of a blend's members, by the number of their trial


def progress_in(saved: SavedModel) -> tuple[list[SearchTrial], bool]:
    """Return an unfinished run's trials, and whether its checkpoint is of the stage after them."""
    published, state = list(saved.description.training.trials), _checkpoint_in(saved.folder)
    if not state or len(state["trials"]) < len(published):
        return published, False
    return list(map(SearchTrial.from_json, state["trials"])), True


def _checkpoint_in(folder: Path) -> Json:
    if not _is_saved(folder / CHECKPOINT):
        return {}
    with Reader(folder / CHECKPOINT) as reader:
        reader.verify(checksums=False)
        return upgrade_checkpoint(values.decode(reader.content["extra"], reader.tensor))


def _is_saved(weights: Path) -> bool:
    return (weights / manifest.NAME).exists()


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
        self._member: int | None = None  # the trial whose refit for a blend is under way
        self._learnt_rows = data.learnt_rows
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
        if plan.trials:
            trainer = None
            best = self._finish_search(best)
        elif plan.uses_all_rows:
            self._fine_tune(best, trainer)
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
            if plan.uses_all_rows and trainer.best_folder:
                tuning |= self._rehearse(trainer, chosen)
        except FloatingPointError as error:
            self._failure = _diverged(progress.epoch, error)
            tuning, validation = {}, {}
        except KeyboardInterrupt:
            self._leave_usable_model(trainer, experiment)
            raise
        self._trials.append(trial := SearchTrial(chosen, validation, tuning, progress))
        is_best, may_blend = trial is self.best(), plan.trials > 1 and self._data.can_blend
        if is_best:
            if plan.trials or (tuning and not plan.uses_all_rows):
                self._keep(trainer, experiment, tuning)
            self.model = trainer.model
        if may_blend and validation:
            if not is_best:
                experiment.finish(trainer.model, tuning)
            rm.save(self._folder_of(len(self._trials) - 1, Stage.TRIAL), trainer.model)
        if plan.trials:
            self._publish()
            self._job.monitor.scored(f"Trial {len(self._trials)}", validation)
        return trainer

    def _leave_usable_model(self, trainer: Trainer, experiment: Experiment) -> None:
        if not self._trials and trainer.progress.best and not trainer.best_folder:
            trainer.restore_best()
            self._keep(trainer, experiment, {})
            self._publish()

    def _rehearse(self, trainer: Trainer, chosen: Choices) -> Tuning:
        """Choose the rate of the last pass, by making it over only the earlier held-out rows."""
        if (experiment := self._data.rehearsal(chosen)) is None:
            return {}
        costs, trainer.after_step = {}, None
        for rate in _FINAL_RATES:
            trainer.load(self.weights)
            trainer.restart()
            experiment.initialize(trainer.model)
            if rate:
                schedule = replace(experiment.schedule, rate=rate)
                trainer.fit(experiment.feed, schedule, title="Trying the last pass, epoch")
            metrics = experiment.validate(trainer.model)
            costs[rate] = self._task.cost(metrics)
            title = f"With a last pass at {rate:g} of the rate" if rate else "Without a last pass"
            self._job.monitor.scored(f"{title}, on the later half of the held-out rows", metrics)
        trainer.load(self.weights)
        return {"last_pass": min(costs, key=costs.__getitem__)}

    def _fine_tune(self, best: SearchTrial, earlier: Trainer | None) -> None:
        experiment = self._data.experiment(best.chosen, Stage.FINE_TUNE)
        trainer, schedule = self._trainer(experiment, earlier), experiment.schedule
        if rate := best.tuning.get("last_pass", 1.0):
            _learn_all_rows(trainer, experiment, replace(schedule, rate=rate * schedule.rate))
        else:
            self._learnt_rows = self._data.train_rows
        self._keep(trainer, experiment, best.tuning)

    def _finish_search(self, best: SearchTrial) -> SearchTrial:
        """Blend the trials if that gains, learn from all rows, and return what was chosen."""
        shares = self._shares()
        blended = self._try_blend(shares, best) if len(shares) > 1 else None
        if not self._data.plan.uses_all_rows and self.weights.exists():
            return blended or best
        self.model = None  # Its tables make room for the next.
        save: Callable[[Path], None]
        if blended:
            members = [self._refit_member(number) for number in shares]
            experiment, model = self._data.blend(members, list(shares.values()))
            save = functools.partial(rm.save, model=model)
        else:
            experiment, trainer = self._refit(best)
            model, save = trainer.model, trainer.save
        chosen = blended or best
        description = experiment.finish(model, chosen.tuning)
        if not self.weights.exists() or experiment.confirms(model, chosen.validation):
            save(self._choose(description, model))
        else:
            log.warning("training on all rows made the model worse, so the validated one is kept")
            self._learnt_rows = self._data.train_rows
        return chosen

    def _shares(self) -> Shares:
        """Return the members of the best blend, among the trials whose weights were kept."""
        numbers = [
            number
            for number, trial in enumerate(self._trials)
            if trial.validation and _is_saved(self._folder_of(number, Stage.TRIAL))
        ]
        numbers.sort(key=lambda number: self._task.cost(self._trials[number].validation))
        if len(numbers) < 2:
            return {}
        self._job.monitor.stage("Blending")
        shares = self._data.shares(self._load(number, Stage.TRIAL) for number in numbers)
        return {number: share for number, share in zip(numbers, shares, strict=True) if share}

    def _try_blend(self, shares: Shares, best: SearchTrial) -> SearchTrial | None:
        """Validate the blend, and keep it if it beats the `best` trial."""
        members = [self._load(number, Stage.TRIAL) for number in shares]
        experiment, model = self._data.blend(members, list(shares.values()))
        tuning, validation = experiment.tune(model, {})
        names = " + ".join(f"{share:.2f} of trial {n + 1}" for n, share in shares.items())
        self._job.monitor.scored(f"The blend, {names}", validation)
        if self._task.cost(validation) >= self._task.cost(best.validation):
            return None
        rm.save(self._choose(experiment.finish(model, tuning), model), model)
        self._publish()
        parts = [self._trials[n].chosen | {"share": share} for n, share in shares.items()]
        # Updates train the blend as a whole, for which the lowest of the rates is the safest.
        gentlest = min((self._trials[n].chosen for n in shares), key=lambda own: own["lr"])
        return SearchTrial(gentlest | {"blend": parts}, validation, tuning, best.progress)

    def _refit(self, trial: SearchTrial) -> tuple[Experiment, Trainer]:
        experiment = self._data.experiment(trial.chosen, Stage.REFIT)
        trainer, epochs = self._trainer(experiment, None), trial.progress.best_at
        _learn_all_rows(trainer, experiment, replace(experiment.schedule, epochs=epochs))
        return experiment, trainer

    def _refit_member(self, number: int) -> TrainedModel:
        if _is_saved(folder := self._folder_of(number, Stage.REFIT)):
            return self._load(number, Stage.REFIT)
        if self._has_checkpoint and _checkpoint_in(self._work).get("member") != number:
            self._has_checkpoint = False
        self._member = number
        experiment, trainer = self._refit(self._trials[number])
        experiment.finish(trainer.model, self._trials[number].tuning)
        rm.save(folder, trainer.model)
        return TrainedModel(experiment, trainer.model)

    def _folder_of(self, number: int, stage: Stage) -> Path:
        return self._work / f"{CHECKPOINT}-{stage.name.lower()}-{number + 1}"

    def _load(self, number: int, stage: Stage) -> TrainedModel:
        experiment = self._data.experiment(self._trials[number].chosen, stage)
        model = building.build(experiment.description, self._ranks)
        rm.load(self._folder_of(number, stage), model)
        return TrainedModel(experiment, model)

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
            state = {"trials": list(map(asdict, self._trials)), "member": self._member}
            state |= trainer.state()
            trainer.save(self._work / CHECKPOINT, state)
            self._saved_at = time.monotonic()
        if any(signals):
            self._signals[:] = self._signals or max(signals)  # It may be another rank's.
            raise Stopped

    def _keep(self, trainer: Trainer, experiment: Experiment, tuning: Tuning) -> None:
        """Finish the trainer's model, and save it as the best so far."""
        trainer.save(self._choose(experiment.finish(trainer.model, tuning), trainer.model))

    def _choose(self, description: Description, model: FieldModel) -> Path:
        """Make this the best model so far, and return where its weights are to be saved."""
        self._description, self.model = description, model
        self.weights = self._work / self._fresh_name()
        return self.weights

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
            learnt_rows=self._learnt_rows,
            epochs=math.ceil(progress.checked_at),
            best_epoch=math.ceil(progress.best_at),
            rows_per_second=round(progress.rows / progress.seconds),
            precision="bf16" if is_bf16 else "fp32",
            chosen=best.chosen | {"dim": description.architecture.dim} | tuned,
            trials=[trial.chosen | (trial.validation or diverged) for trial in trials],
        )


def _learn_all_rows(trainer: Trainer, experiment: Experiment, schedule: TrainingSchedule) -> None:
    try:
        trainer.fit(experiment.feed, schedule, title="All rows, epoch")
    except FloatingPointError as error:
        raise FloatingPointError(_diverged(trainer.progress.epoch, error)) from None


def _are_alike(first: Choices, second: Choices) -> bool:
    """Rates are rounded, so a third of three times a rate is only nearly that rate."""
    is_close = math.isclose(first["lr"], second["lr"], rel_tol=0.2)
    rates = {"lr": None, "weight_decay": None}  # The decay follows from the rate.
    return is_close and first | rates == second | rates


def _diverged(epoch: int, cause: FloatingPointError) -> str:
    return f"training diverged in epoch {epoch + 1}; try a lower --lr or --dense-lr ({cause})"
