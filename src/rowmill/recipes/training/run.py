"""A whole training run, from data files to a model folder."""

import contextlib
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

import rowmill as rm
from rowmill.io import disk
from rowmill.io.checkpoint import manifest
from rowmill.recipes.data import parallel
from rowmill.recipes.models.folder import commit
from rowmill.recipes.models.folder import description as descriptions
from rowmill.recipes.models.folder.description import (
    CHECKPOINT,
    DESCRIPTION,
    UNFINISHED,
    Description,
    SavedModel,
)
from rowmill.recipes.monitor import Monitor, log
from rowmill.recipes.ranks import UNLIKE_RANKS, RankGroup
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.tasks.metrics import warn_if_useless
from rowmill.recipes.tasks.supervised import planning
from rowmill.recipes.tasks.supervised.planning import TrainingPlan
from rowmill.recipes.tasks.supervised.preparing import Inputs, Prepared, prepare
from rowmill.recipes.training import curve, starting
from rowmill.recipes.training.fitting import Fit, RunFolders
from rowmill.recipes.training.learner import Learner
from rowmill.recipes.training.outcome import Trained, begin, chosen_of, diverged
from rowmill.recipes.training.search import SettingsSearch

# What may change when a run is resumed: when it stops, and where the vectors, now copied, lay.
_FREE_ON_RESUME = ("epochs", "patience", "vectors")
ADVICE = "repeat the first command with --resume, or start anew with --overwrite alone"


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
    work, team = out / UNFINISHED, RankGroup.join()
    with contextlib.ExitStack() as stack, torch.random.fork_rng(devices=[]):
        team.once(stack.enter_context, commit.writing(out))
        disk.refresh(work)
        under_way = (work / DESCRIPTION).exists()
        finished = resume and not under_way and not overwrite and (out / DESCRIPTION).exists()
        checkpointed = resume and under_way and (work / CHECKPOINT / manifest.NAME).exists()
        seen = [out.is_dir(), under_way, finished, checkpointed]
        if any(other != seen for other in team.gather(seen)):
            raise FileNotFoundError(f"{out} is not the same folder on every rank; use a shared one")
        with team.together():
            check_folder(out, under_way, resume=resume, overwrite=overwrite or finished)
            saved = None
            if finished or (resume and under_way):
                saved = descriptions.read(out if finished else work)
                check_same_settings(saved.description, settings, out, finished=finished)
            known = saved if finished or checkpointed else None
            searched = saved if saved and "trials" in saved.description.training else None
            plan = None
            if earlier := known or searched:
                record = earlier.description.training
                plan = TrainingPlan.stored_in(record, has_valid=inputs.valid is not None)
            if searched and team.size > 1:
                raise ValueError(f"{out} holds an unfinished search; resume it without torchrun")
        if any(other != as_json(settings) for other in team.gather(as_json(settings))):
            raise ValueError(UNLIKE_RANKS)
        with team.together(), parallel.unpinned():
            before = known.description if known else None
            data = stack.enter_context(prepare(inputs, settings, out, monitor, team, before, plan))
        digests = [spool.digest.hexdigest() for spool in (data.training, data.validation)]
        if any(other != digests for other in team.gather(digests)):
            raise ValueError(UNLIKE_RANKS)
        if earlier and earlier.description.training["data"] != digests:
            raise ValueError(f"cannot resume {out}: the data is not the same as at first; {ADVICE}")

        if known and finished:
            description = known.description
            rm.load(known.weights, model := team.build(description))
            team.once(commit.discard, work)  # a kill may have come while it was being removed
            log.warning(f"the training of {out} has finished already")
        else:
            identity = {"settings": as_json(settings), "data": digests, "plan": asdict(data.plan)}
            data.description = replace(data.description, training=identity)
            if data.plan.trials:
                # With other limits the finished trials might have ended otherwise.
                is_same = searched and _same_limits(searched.description, settings)
                trained = SettingsSearch(data, settings, work, monitor).run(
                    searched if is_same else None
                )
            else:
                trained = _fit(data, settings, work, monitor, team, known)
            description, model = _finish(trained, data, settings, out, team), trained.model
        summary, schema = description.training["summary"], description.schema
        warn_if_useless(summary["validation"], schema.label.objective, "validation rows")
        scored = {}
        if len(data.test):
            parts = map(schema.paired, data.test.in_order())
            scored = team.score(model, description.scores(), parts)
            warn_if_useless(scored, schema.label.objective, "test rows")
    return (scored or summary["validation"]) | summary


def check_folder(out: Path, under_way: bool, *, resume: bool, overwrite: bool) -> None:
    if under_way and not (resume or overwrite):
        raise FileExistsError(
            f"{out} holds an unfinished run; pass --resume to go on, or --overwrite to start anew"
        )
    commit.check_target(out, overwrite or under_way)
    work = out / UNFINISHED
    ours = ("vocabulary", "weights", CHECKPOINT, DESCRIPTION, "model-", ".rowmill-")
    if work.exists() and not all(path.name.startswith(ours) for path in work.iterdir()):
        raise FileExistsError(f"{work} has files that training did not put there; move them away")


def as_json(settings: TrainOptions) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(settings)))


def check_same_settings(
    before: Description, settings: TrainOptions, out: Path, *, finished: bool
) -> None:
    if before.bits:
        raise ValueError(
            f"{out} is quantised to {before.bits} bits and cannot be trained; train its original"
        )
    for option, value in as_json(settings).items():
        earlier = before.training["settings"].get(option)
        if value is None and not _is_planned(before):
            value = planning.RELEASE_DEFAULTS.get(option)
        if earlier != value and option not in (("vectors",) if finished else _FREE_ON_RESUME):
            flag = option.replace("_", "-")
            was = "left out" if earlier in (None, []) else earlier
            raise ValueError(f"cannot resume {out}: --{flag} was {was} at first; {ADVICE}")


def _is_planned(description: Description) -> bool:
    """False for a run that version 0.1 began, which goes on as that version would have."""
    return description.training.get("plan", {}).get("hides_ids", False)


def _same_limits(before: Description, settings: TrainOptions) -> bool:
    stored = before.training["settings"]
    return (stored["epochs"], stored["patience"]) == (settings.epochs, settings.patience)


def _fit(
    data: Prepared,
    settings: TrainOptions,
    work: Path,
    monitor: Monitor,
    team: RankGroup,
    saved: SavedModel | None,
) -> Trained:
    """A new run without a search, or the one in `work` whose best model is `saved`."""
    description, rows = data.description, len(data.training)
    if data.plan.hides_ids:
        settings = planning.single(settings, description.schema, rows)
    else:
        settings = planning.as_released(settings, rows)
    with team.together():
        starting.check_memory(description, settings, copies=1, ranks=team.size)
    model = starting.start(description, settings.seed, data.pretrained, team)
    weights = saved.weights if saved else work / team.gather(commit.fresh_name("weights"))[0]
    learner = Learner(model, description.schema.label, settings, rows, team)
    fit = Fit(learner, data, RunFolders(weights, work / CHECKPOINT), monitor)
    if saved:
        fit.resume()
    else:
        team.once(begin, work, description, weights.name)
    try:
        fit.run()
        if data.plan.uses_all_rows:
            fit.learn_held_out(weights := work / team.gather(commit.fresh_name("weights"))[0])
    except FloatingPointError as error:
        if learner.progress.best is None:
            team.once(commit.discard, work)
        raise diverged(learner.progress.epoch + 1, error) from None
    assert learner.progress.best is not None
    best = learner.progress.best.items()
    validation = {name: value for name, value in best if not name.startswith(("epoch", "train_"))}
    return Trained(description, model, weights, chosen_of(settings), learner.progress, validation)


def _finish(
    trained: Trained, data: Prepared, settings: TrainOptions, out: Path, team: RankGroup
) -> Description:
    learnt = len(data.validation) * data.plan.uses_all_rows
    summary = trained.summary(len(data.training), learnt, settings.precision)
    record = {"summary": summary, "history": trained.progress.history}
    description = replace(trained.description, training=trained.description.training | record)
    team.once(_publish, trained, description, data, out)
    return description


def _publish(trained: Trained, description: Description, data: Prepared, out: Path) -> None:
    commit.check_target(out, overwrite=True)
    weights = commit.adopt(out, trained.weights)
    picture = curve.draw(trained.progress, description.schema.label)
    commit.publish(out, description, weights, picture, data.sources)
    commit.discard(out / UNFINISHED)
