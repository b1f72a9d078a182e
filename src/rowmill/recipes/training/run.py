"""A whole training run, from data files to a model folder."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

import rowmill as rm
from rowmill.recipes.folder import description as folder
from rowmill.recipes.monitor import Monitor, log
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.training import curve
from rowmill.recipes.training.fitting import Fit
from rowmill.recipes.training.preparing import Inputs, Prepared, prepare
from rowmill.recipes.training.team import Team

# What may change when a run is resumed: when it stops, and where the vectors, now copied, lay.
_FREE_ON_RESUME = ("epochs", "patience", "vectors")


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
    work, team = out / folder.UNFINISHED, Team.join()
    under_way = (work / folder.DESCRIPTION).exists()
    finished = resume and not under_way and not overwrite and (out / folder.DESCRIPTION).exists()
    seen = [under_way, finished, resume and (work / folder.CHECKPOINT).exists()]
    if any(other != seen for other in team.gather(seen)):
        raise FileNotFoundError(f"{out} is not the same folder on every rank; use a shared one")
    if finished and (bits := folder.read(out).bits):
        raise ValueError(
            f"{out} is quantised to {bits} bits and cannot be trained; train its original"
        )
    with team.together():
        _check_folder(out, under_way, resume=resume, overwrite=overwrite or finished)
    with _made(out), contextlib.ExitStack() as stack, torch.random.fork_rng(devices=[]):
        with team.together():
            data = stack.enter_context(prepare(inputs, settings, out, monitor))
        identity = _identity(settings, data)
        if any(other != identity for other in team.gather(identity)):
            raise ValueError("every rank must be given the same data and the same options")
        if finished:
            description = folder.read(out)
            _check_same(description.training, identity, out, also=("epochs", "patience"))
            rm.load(out / folder.WEIGHTS, model := team.build(description))
            team.once(folder.discard, work)  # a kill may have come while it was being removed
            log.warning(f"the training of {out} has finished already")
        else:
            fit = _start(data, settings, work, identity, monitor, team, resume and under_way)
            description = _finish(fit, replace(data.description, training=identity), out)
            model = fit.model
        summary = description.training["summary"]
        scored = team.score(model, data.test.in_order()) if len(data.test) else {}
    return (scored or summary["validation"]) | summary


def _check_folder(out: Path, under_way: bool, *, resume: bool, overwrite: bool) -> None:
    if under_way and not (resume or overwrite):
        raise FileExistsError(
            f"{out} holds an unfinished run; pass --resume to go on, or --overwrite to start anew"
        )
    folder.check_target(out, overwrite or under_way)
    work = out / folder.UNFINISHED
    ours = (folder.VOCABULARY, folder.WEIGHTS, folder.CHECKPOINT, folder.DESCRIPTION, ".rowmill-")
    if work.exists() and not all(path.name.startswith(ours) for path in work.iterdir()):
        raise FileExistsError(f"{work} has files that training did not put there; move them away")


@contextlib.contextmanager
def _made(out: Path) -> Iterator[None]:
    """Make the folder, and take it back if the run is refused before it has written anything."""
    existed = out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        if not existed:
            with contextlib.suppress(OSError):  # it is not empty
                out.rmdir()


def _identity(settings: TrainOptions, data: Prepared) -> dict[str, Any]:
    """What a resumed run must share with the one that it continues."""
    digests = [spool.digest.hexdigest() for spool in (data.training, data.validation)]
    return {"settings": json.loads(json.dumps(asdict(settings))), "data": digests}


def _check_same(
    before: dict[str, Any], now: dict[str, Any], out: Path, also: tuple[str, ...] = ()
) -> None:
    advice = "repeat the first command with --resume, or start anew with --overwrite alone"
    for option, value in now["settings"].items():
        earlier = before["settings"].get(option, value)
        if earlier != value and (option in also or option not in _FREE_ON_RESUME):
            flag = option.replace("_", "-")
            was = "left out" if earlier in (None, []) else earlier
            raise ValueError(f"cannot resume {out}: --{flag} was {was} at first; {advice}")
    if before["data"] != now["data"]:
        raise ValueError(f"cannot resume {out}: the data is not the same as at first; {advice}")


def _start(
    data: Prepared,
    settings: TrainOptions,
    work: Path,
    identity: dict[str, Any],
    monitor: Monitor,
    team: Team,
    resume: bool,
) -> Fit:
    description = data.description
    torch.default_generator.manual_seed(settings.seed)
    model = team.build(description)
    if data.pretrained:
        data.pretrained.copy_into(model, description.schema, team)
    fit = Fit(model, data.training, data.validation, settings, work, monitor, team)
    if resume:
        _check_same(folder.read(work).training, identity, work.parent)
    if resume and (work / folder.CHECKPOINT).exists():
        fit.resume()
    else:
        team.once(_begin, work, replace(description, training=identity))
    return fit


def _begin(work: Path, description: folder.Description) -> None:
    folder.discard(work)
    work.mkdir()
    folder.write(work, description)


def _finish(fit: Fit, description: folder.Description, out: Path) -> folder.Description:
    try:
        fit.run()
    except FloatingPointError as error:
        if fit.progress.best is None:
            fit.team.once(folder.discard, fit.work)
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
    description, once = replace(description, training=record), fit.team.once
    once(folder.check_target, out, True)
    once(folder.vacate, out)
    rm.save(out / folder.WEIGHTS, fit.model)
    once(folder.write, out, description)
    once(curve.draw, progress, out / folder.CURVE)
    once(folder.discard, fit.work)
    return description
