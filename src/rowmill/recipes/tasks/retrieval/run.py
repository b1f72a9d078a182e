"""A whole training run, from a log's files to a model folder."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

import rowmill as rm
from rowmill.io.checkpoint import manifest, values
from rowmill.io.checkpoint.reader import Reader
from rowmill.recipes.data import parallel
from rowmill.recipes.data.features.fingerprints import Source
from rowmill.recipes.models.folder import commit
from rowmill.recipes.models.folder import description as descriptions
from rowmill.recipes.models.folder.description import (
    CHECKPOINT,
    DESCRIPTION,
    UNFINISHED,
    Description,
)
from rowmill.recipes.monitor import Monitor, log
from rowmill.recipes.ranks import RankGroup
from rowmill.recipes.serving.predictor import module_of
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.tasks.retrieval import graph, planning
from rowmill.recipes.tasks.retrieval.fitting import TowerFit, merit
from rowmill.recipes.tasks.retrieval.label import warn_if_no_better
from rowmill.recipes.tasks.retrieval.log import InteractionLog
from rowmill.recipes.tasks.retrieval.preparing import PreparedLog, prepare
from rowmill.recipes.tasks.retrieval.ranking import Candidates
from rowmill.recipes.tasks.retrieval.sides import task_of
from rowmill.recipes.tasks.supervised.planning import TrainingPlan
from rowmill.recipes.tasks.supervised.preparing import Inputs
from rowmill.recipes.training import curve, fitting, interrupts, starting
from rowmill.recipes.training import run as runs
from rowmill.recipes.training.learner import Progress
from rowmill.recipes.training.outcome import begin

SETTLING_EPOCHS = 2


def run(
    inputs: Inputs,
    settings: TrainOptions,
    out: Path,
    monitor: Monitor,
    *,
    resume: bool,
    overwrite: bool,
) -> dict[str, Any]:
    """Train in `out/unfinished`, so that a model in `out` stays whole until the new one is."""
    if RankGroup.join().size > 1:
        raise ValueError("--task retrieval trains in one process; run it without torchrun")
    work = out / UNFINISHED
    with commit.writing(out), torch.random.fork_rng(devices=[]):
        under_way = (work / DESCRIPTION).exists()
        finished = resume and not under_way and not overwrite and (out / DESCRIPTION).exists()
        runs.check_folder(out, under_way, resume=resume, overwrite=overwrite or finished)
        saved = None
        if finished or (resume and under_way):
            saved = descriptions.read(out if finished else work)
            runs.check_same_settings(saved.description, settings, out, finished=finished)
            if "updates" in saved.description.training:
                raise ValueError(
                    f"cannot resume {out}: its training has finished, and it was updated since; "
                    "pass --overwrite to train anew"
                )
        with parallel.unpinned():
            data = prepare(inputs, settings, monitor)
        digest, memory = data.digest(), data.whole
        if saved and saved.description.training["data"] != digest:
            raise ValueError(
                f"cannot resume {out}: the data is not the same as at first; {runs.ADVICE}"
            )

        if saved and finished:
            description, model = saved.description, module_of(saved, mmap=False)
            commit.discard(work)
            log.warning(f"the training of {out} has finished already")
        else:
            trials = planning.trials_for(settings, len(memory.interactions.items))
            plan = TrainingPlan(trials, settings.valid_fraction or 0.0, inputs.valid is None)
            if saved:
                plan = TrainingPlan(**saved.description.training["plan"])
            identity = {"settings": runs.as_json(settings), "data": digest, "plan": asdict(plan)}
            data.description = replace(data.description, training=identity)
            description, model = _Stages(data, settings, plan, out, monitor).run(bool(saved))
        summary = description.training["summary"]
        warn_if_no_better(summary["validation"], "validation users")
        scored = {}
        if data.test:
            monitor.stage("Testing")
            prior = task_of(description.schema).prior
            scored = Candidates(model, memory, prior).report(data.test, monitor)  # type: ignore[arg-type]
            warn_if_no_better(scored, "test users")
    return (scored or summary["validation"]) | summary


class _Stages:
    """The trials, and then the winner's training on all pairs. A checkpoint can lie in any."""

    def __init__(
        self,
        data: PreparedLog,
        given: TrainOptions,
        plan: TrainingPlan,
        out: Path,
        monitor: Monitor,
    ) -> None:
        self._data, self._given, self._plan, self._monitor = data, given, plan, monitor
        self._out, self._checkpoint = out, out / UNFINISHED / CHECKPOINT
        self._trials: list[dict[str, Any]] = []  # the finished ones
        self._is_resuming = False
        self._interrupted: list[int] = []
        self._saved_at = time.monotonic()

    def run(self, resumes: bool) -> tuple[Description, Any]:
        if resumes and (self._checkpoint / manifest.NAME).exists():
            with Reader(self._checkpoint) as reader:
                reader.verify()
                self._trials = values.decode(reader.content["extra"], reader.tensor)["trials"]
            self._is_resuming = True
        try:
            # After a pause, leaving the block delivers the signal.
            with interrupts.deferred() as self._interrupted, contextlib.suppress(_Paused):
                fit = self._train()
                description = self._publish(fit)
        except FloatingPointError as error:
            commit.discard(self._out / UNFINISHED)
            raise FloatingPointError(f"training diverged; try a lower --lr ({error})") from None
        return description, fit.model

    def _train(self) -> TowerFit:
        data, fit = self._data, None
        while len(self._trials) < max(self._plan.trials, 1) and (settings := self._next()):
            if self._plan.trials > 1:
                self._monitor.trying(_chosen(settings))
            fit = None  # Its tables make room for the next.
            fit = self._fit(settings, data.training)
            fit.validated(data.validation)
            found = fit.tuned(data.validation) | {"progress": asdict(fit.progress)}
            self._trials.append({"chosen": _chosen(settings), **found})
        best = self._best()
        settings = replace(self._given, **best["chosen"])
        if not self._plan.trials and self._plan.uses_all_rows:
            fit = self._fit(settings, data.whole, fit)
            fit.settle(min(SETTLING_EPOCHS, settings.epochs), "All rows, epoch")
        elif fit is None or self._plan.uses_all_rows or best is not self._trials[-1]:
            fit = None
            fit = self._fit(settings, data.whole)
            fit.repeat(best["progress"]["best"]["epoch"])
        fit.smooth(best["smoothing"])
        return fit

    def _best(self) -> dict[str, Any]:
        return max(self._trials, key=lambda trial: merit(trial["validation"]))

    def _next(self) -> TrainOptions | None:
        if not (tried := [trial["chosen"] for trial in self._trials]):
            return planning.first(self._given, self._data.whole.interactions)
        changes = planning.changes(self._given, replace(self._given, **self._best()["chosen"]))
        return next((own for own in changes if _chosen(own) not in tried), None)

    def _description(self, settings: TrainOptions) -> Description:
        description, dim = self._data.description, settings.dim or 1
        architecture = replace(description.architecture, dim=dim, text_dim=dim)
        return replace(description, architecture=architecture)

    def _fit(
        self, settings: TrainOptions, memory: InteractionLog, earlier: TowerFit | None = None
    ) -> TowerFit:
        """From the checkpoint if it has not been taken up yet, or from `earlier`, or anew."""
        description = self._description(settings)
        torch.default_generator.manual_seed(settings.seed)
        if earlier:
            fit = TowerFit(earlier.model, memory, settings, self._monitor, earlier.optimizer)
            graph.start_newcomers(fit.model, memory)
        else:
            starting.check_tables(description, settings, copies=4)
            model: Any = description.architecture.build(description.schema)
            fit = TowerFit(model, memory, settings, self._monitor)
            if self._is_resuming:
                fit.restore(rm.load(self._checkpoint, model, fit.optimizer))
            else:
                graph.start(model, memory)
                if not self._trials:
                    begin(self._out / UNFINISHED, description, commit.fresh_name("weights"))
        self._is_resuming = False
        fit.pause = lambda: self._pause(fit)
        return fit

    def _pause(self, fit: TowerFit) -> None:
        if self._interrupted or time.monotonic() - self._saved_at > fitting.CHECKPOINT_SECONDS:
            extra = fit.state() | {"trials": self._trials}
            rm.save(self._checkpoint, fit.model, fit.optimizer, extra=extra)
            self._saved_at = time.monotonic()
        if self._interrupted:
            raise _Paused

    def _publish(self, fit: TowerFit) -> Description:
        data, best, out = self._data, self._best(), self._out
        progress = Progress(**best["progress"])
        assert progress.best is not None
        scoring = {name: best[name] for name in ("smoothing", "prior")}
        summary = {
            "validation": best["validation"],
            "train_rows": len(data.training.interactions.items),
            "learnt_rows": len(data.whole.interactions.items),
            "epochs": progress.epoch,
            "best_epoch": progress.best["epoch"],
            "rows_per_second": round(progress.rows / progress.seconds),
            "precision": "fp32",
            "chosen": best["chosen"] | scoring,
            "trials": [trial["chosen"] | trial["validation"] for trial in self._trials],
        }
        description = self._description(fit.settings)
        schema = description.schema
        description = replace(
            description,
            schema=replace(schema, label=replace(task_of(schema), prior=best["prior"])),
            training=description.training | {"summary": summary, "history": progress.history},
        )
        self._monitor.stage("Saving")
        commit.check_target(out, overwrite=True)
        description = publish(
            out, description, fit, curve.draw(progress, schema.label), data.sources
        )
        commit.discard(out / UNFINISHED)
        return description


class _Paused(Exception):
    """The checkpoint is written, and training is to stop."""


def publish(
    folder: Path,
    description: Description,
    fit: TowerFit,
    picture: bytes,
    sources: Sequence[Source] = (),
) -> Description:
    """Make the fitted model, with its log and its optimizer's state, the folder's."""
    sizes = fit.model.keep_log(fit.memory.arrays())
    description = replace(
        description, architecture=replace(description.architecture, log_sizes=sizes)
    )
    rm.save(folder / (weights := commit.fresh_name("weights")), fit.model, fit.optimizer)
    commit.publish(folder, description, weights, picture, sources)
    return description


def _chosen(settings: TrainOptions) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in planning.CHOICES}
