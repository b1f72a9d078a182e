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
from rowmill.recipes import parallel
from rowmill.recipes.folder import commit
from rowmill.recipes.folder import description as descriptions
from rowmill.recipes.folder.description import CHECKPOINT, DESCRIPTION, UNFINISHED, Description
from rowmill.recipes.monitor import Monitor, log
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.training import curve
from rowmill.recipes.training.fitting import Fit, RunFolders
from rowmill.recipes.training.preparing import Inputs, Prepared, prepare
from rowmill.recipes.training.team import UNLIKE_RANKS, Team

# What may change when a run is resumed: when it stops, and where the vectors, now copied, lay.
_FREE_ON_RESUME = ("epochs", "patience", "vectors")
_ADVICE = "repeat the first command with --resume, or start anew with --overwrite alone"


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
    work, team = out / UNFINISHED, Team.join()
    with contextlib.ExitStack() as stack, torch.random.fork_rng(devices=[]):
        team.once(stack.enter_context, commit.writing(out))
        disk.refresh(work)
        under_way = (work / DESCRIPTION).exists()
        finished = resume and not under_way and not overwrite and (out / DESCRIPTION).exists()
        goes_on = resume and under_way and (work / CHECKPOINT / manifest.NAME).exists()
        seen = [out.is_dir(), under_way, finished, goes_on]
        if any(other != seen for other in team.gather(seen)):
            raise FileNotFoundError(f"{out} is not the same folder on every rank; use a shared one")
        with team.together():
            _check_folder(out, under_way, resume=resume, overwrite=overwrite or finished)
            saved = None
            if finished or (resume and under_way):
                saved = descriptions.read(out if finished else work)
                _check_same_settings(saved.description, settings, out, finished=finished)
            saved = saved if finished or goes_on else None
        if any(other != _as_json(settings) for other in team.gather(_as_json(settings))):
            raise ValueError(UNLIKE_RANKS)
        with team.together(), parallel.unpinned():
            known = saved.description if saved else None
            data = stack.enter_context(prepare(inputs, settings, out, monitor, team, known))
        digests = [spool.digest.hexdigest() for spool in (data.training, data.validation)]
        if any(other != digests for other in team.gather(digests)):
            raise ValueError(UNLIKE_RANKS)
        if known and known.training["data"] != digests:
            raise ValueError(
                f"cannot resume {out}: the data is not the same as at first; {_ADVICE}"
            )

        if saved and finished:
            description = saved.description
            rm.load(saved.weights, model := team.build(description))
            team.once(commit.discard, work)  # a kill may have come while it was being removed
            log.warning(f"the training of {out} has finished already")
        else:
            identity = {"settings": _as_json(settings), "data": digests}
            data.description = replace(data.description, training=identity)
            fit = _start(data, settings, work, monitor, team, saved.weights if saved else None)
            description, model = _finish(fit, data.description, out), fit.model
        summary, task = description.training["summary"], description.schema.label
        scored = team.score(model, task, data.test.in_order()) if len(data.test) else {}
    return (scored or summary["validation"]) | summary


def _check_folder(out: Path, under_way: bool, *, resume: bool, overwrite: bool) -> None:
    if under_way and not (resume or overwrite):
        raise FileExistsError(
            f"{out} holds an unfinished run; pass --resume to go on, or --overwrite to start anew"
        )
    commit.check_target(out, overwrite or under_way)
    work = out / UNFINISHED
    ours = ("vocabulary", "weights", CHECKPOINT, DESCRIPTION, "model-", ".rowmill-")
    if work.exists() and not all(path.name.startswith(ours) for path in work.iterdir()):
        raise FileExistsError(f"{work} has files that training did not put there; move them away")


def _as_json(settings: TrainOptions) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(settings)))


def _check_same_settings(
    before: Description, settings: TrainOptions, out: Path, *, finished: bool
) -> None:
    if before.bits:
        raise ValueError(
            f"{out} is quantised to {before.bits} bits and cannot be trained; train its original"
        )
    for option, value in _as_json(settings).items():
        earlier = before.training["settings"].get(option, value)
        if earlier != value and option not in (("vectors",) if finished else _FREE_ON_RESUME):
            flag = option.replace("_", "-")
            was = "left out" if earlier in (None, []) else earlier
            raise ValueError(f"cannot resume {out}: --{flag} was {was} at first; {_ADVICE}")


def _start(
    data: Prepared,
    settings: TrainOptions,
    work: Path,
    monitor: Monitor,
    team: Team,
    best_so_far: Path | None,
) -> Fit:
    """A new run, or the one in `work` whose best weights go to `best_so_far`."""
    torch.default_generator.manual_seed(settings.seed)
    model = team.build(data.description)
    if data.pretrained:
        data.pretrained.copy_into(model, data.description.schema, team)
    weights = best_so_far or work / team.gather(commit.fresh_name("weights"))[0]
    fit = Fit(model, data, settings, RunFolders(weights, work / CHECKPOINT), monitor, team)
    if best_so_far:
        fit.resume()
    else:
        team.once(_begin, work, data.description, weights.name)
    return fit


def _begin(work: Path, description: Description, weights: str) -> None:
    commit.discard(work)
    work.mkdir()
    commit.publish(work, description, weights)


def _finish(fit: Fit, description: Description, out: Path) -> Description:
    try:
        fit.run()
    except FloatingPointError as error:
        if fit.progress.best is None:
            fit.team.once(commit.discard, out / UNFINISHED)
        raise FloatingPointError(
            f"training diverged in epoch {fit.progress.epoch + 1}; try a lower --lr or --dense-lr "
            f"({error})"
        ) from None
    progress = fit.progress
    assert progress.best is not None
    summary = {
        "validation": {
            k: v for k, v in progress.best.items() if k not in ("epoch", "train_logloss")
        },
        "train_rows": len(fit.training),
        "epochs": progress.epoch,
        "best_epoch": progress.best["epoch"],
        "rows_per_second": round(progress.rows / progress.seconds),
        "precision": "bf16" if fit.bf16 else "fp32",
    }
    record = description.training | {"summary": summary, "history": progress.history}
    description = replace(description, training=record)
    fit.team.once(_publish, fit, description, out)
    return description


def _publish(fit: Fit, description: Description, out: Path) -> None:
    commit.check_target(out, overwrite=True)
    weights = commit.adopt(out, fit.folders.weights)
    commit.publish(out, description, weights, curve.draw(fit.progress))
    commit.discard(out / UNFINISHED)
