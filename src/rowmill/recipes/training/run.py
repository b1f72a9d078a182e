"""A whole training run, from data files to a model folder."""

from __future__ import annotations

import contextlib
import enum
from dataclasses import asdict, fields, replace
from typing import TYPE_CHECKING

import rowmill as rm
from rowmill.cpu.sharing import fewer_threads, sharing_cores
from rowmill.io import disk
from rowmill.kernels.jit.memory import return_freed_memory
from rowmill.recipes.data import parallel
from rowmill.recipes.lazy import torch
from rowmill.recipes.models.folder import commit
from rowmill.recipes.models.folder.description import (
    CHECKPOINT,
    DESCRIPTION,
    UNFINISHED,
    Description,
    SavedModel,
)
from rowmill.recipes.models.folder.record import Metrics
from rowmill.recipes.monitor import log
from rowmill.recipes.settings import TrainOptions, flag
from rowmill.recipes.tasks import catalogue
from rowmill.recipes.tasks.base import TaskData, TrainingJob, task_of
from rowmill.recipes.training import curve, interrupts

if TYPE_CHECKING:
    from rowmill.recipes.models.base import FieldModel

_LIMITS = ("epochs", "patience")  # They may change while the first trial is under way.
_ADVICE = "repeat the first command with --resume, or start anew with --overwrite alone"


class _Start(enum.StrEnum):
    ANEW = enum.auto()
    RESUMED = enum.auto()
    FINISHED = enum.auto()


@sharing_cores()
@fewer_threads()
def run(job: TrainingJob, *, resume: bool, overwrite: bool) -> Metrics:
    """Train in `out/unfinished`, so that a model in `out` stays whole until the new one is."""
    task_class, settings = catalogue.resolve(job.settings)
    out, ranks = job.out, job.ranks
    with ranks.together():
        job.require_files()
    with contextlib.ExitStack() as stack:
        ranks.once(stack.enter_context, commit.writing(out))
        start = _find_start(job, resume=resume, overwrite=overwrite)
        ranks.require_same(settings)
        with ranks.together():
            saved, settings = _earlier_run(job, start, settings)
        job = replace(job, settings=settings)
        with ranks.together(), parallel.unpinned():
            earlier = saved.description if saved else None
            data = stack.enter_context(task_class.prepare(job, earlier))
        ranks.require_same(data.digests)
        if earlier and earlier.training.data not in (data.digests, ()):
            raise ValueError(
                f"cannot resume {out}: the data is not the same as at first; {_ADVICE}"
            )

        stack.enter_context(torch.random.fork_rng(devices=[]))
        if saved and start is _Start.FINISHED:
            from rowmill.recipes.training import building

            description, model = saved.description, building.build(saved.description, ranks)
            rm.load(saved.weights, model)
            ranks.once(commit.discard, out / UNFINISHED)  # A kill may have left a part of it.
            log.warning(f"the training of {out} has finished already")
        else:
            description, model = _train(job, data, saved)
        summary, task = description.training.summary, task_of(description.schema)
        assert summary is not None
        task.warn_if_useless(scores := summary.validation, "validation")
        if job.test is not None:
            job.monitor.stage("Testing")
            task.warn_if_useless(scores := data.test(description, model), "test")
    return scores | asdict(summary)


def _train(
    job: TrainingJob, data: TaskData, saved: SavedModel | None
) -> tuple[Description, FieldModel]:
    from rowmill.recipes.training.search import Search

    def publish() -> None:
        best = search.best()
        assert best is not None
        commit.check_target(job.out, overwrite=True)
        task = task_of(description.schema)
        picture = curve.draw(best.progress, task) if job.draws_curve else b""
        weights = commit.adopt(job.out, search.weights)
        commit.publish(job.out, description, weights, picture, data.sources)
        commit.discard(job.out / UNFINISHED)

    with interrupts.deferred() as signals:
        search = Search(job, data, signals, saved)
        description = search.run()
        job.monitor.stage("Saving")
        return_freed_memory()
        job.ranks.once(publish)
    assert search.model is not None
    return description, search.model


def _find_start(job: TrainingJob, *, resume: bool, overwrite: bool) -> _Start:
    """Say how the run starts, and refuse a folder in which it would replace what it must not."""
    out, work = job.out, job.out / UNFINISHED
    disk.refresh(work)
    is_under_way, start = (work / DESCRIPTION).exists(), _Start.ANEW
    if resume and is_under_way:
        start = _Start.RESUMED
    elif resume and not overwrite and (out / DESCRIPTION).exists():
        start = _Start.FINISHED
    seen = [out.is_dir(), is_under_way, start.value]
    if any(other != seen for other in job.ranks.gather(seen)):
        raise FileNotFoundError(f"{out} is not the same folder on every rank; use a shared one")
    if is_under_way and not (resume or overwrite):
        raise FileExistsError(
            f"{out} holds an unfinished run; pass --resume to go on, or --overwrite to start anew"
        )
    with job.ranks.together():
        commit.check_target(out, overwrite or start is not _Start.ANEW)
        ours = ("vocabulary", "weights", "side-", CHECKPOINT, DESCRIPTION, "model-", ".rowmill-")
        if work.exists() and not all(path.name.startswith(ours) for path in work.iterdir()):
            raise FileExistsError(
                f"{work} has files that training did not put there; move them away"
            )
    return start


def _earlier_run(
    job: TrainingJob, start: _Start, settings: TrainOptions
) -> tuple[SavedModel | None, TrainOptions]:
    """Return the saved run to go on from, if there is one, and the settings to go on with."""
    if start is _Start.ANEW:
        return None, settings
    from rowmill.recipes.training.search import progress_in

    out = job.out
    saved = catalogue.read(out if start is _Start.FINISHED else out / UNFINISHED)
    record = saved.description.training
    if bits := saved.description.bits:
        raise ValueError(
            f"{out} is quantised to {bits} bits and cannot be trained; train its original"
        )
    if record.updates.count:
        raise ValueError(
            f"cannot resume {out}: its training has finished, and it was updated since; "
            "pass --overwrite to train anew"
        )
    left_out = [name for name in record.filled_in if getattr(settings, name) is None]
    settings = settings.choosing({name: getattr(record.settings, name) for name in left_out})
    changed = [
        field.name
        for field in fields(settings)
        if getattr(settings, field.name) != getattr(record.settings, field.name)
        and field.name != "vectors"  # They may have moved since they were copied.
    ]
    if start is _Start.RESUMED and set(changed) <= set(_LIMITS):
        trials, has_checkpoint = progress_in(saved)
        if record.plan.trials and job.ranks.size > 1:
            raise ValueError(f"{out} holds an unfinished search; resume it without torchrun")
        if not trials:
            return (saved if has_checkpoint else None), settings
        if changed and record.plan.trials:  # The finished trials might have ended otherwise.
            return None, settings
    if changed:
        name = min(changed, key=lambda name: name in _LIMITS)
        was = getattr(record.settings, name)
        was = "left out" if was in (None, ()) else was
        raise ValueError(f"cannot resume {out}: {flag(name)} was {was} at first; {_ADVICE}")
    return saved, settings
