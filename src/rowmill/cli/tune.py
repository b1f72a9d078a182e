"""`rowmill tune`: time a command under each launch setting and save the best as a profile."""

import math
import os
import re
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from rowmill.cli.output import JsonFlag, print_json, print_table, printable
from rowmill.cli.run import Command, libraries_of, warn
from rowmill.cpu.plan import Plan, make_plan
from rowmill.cpu.processes import Job, exit_like
from rowmill.cpu.settings import Settings, write_profile
from rowmill.cpu.topology import read_machine
from rowmill.cpu.tuning import RunFailed, Trial, Tuner, candidates


def tune(
    command: Command,
    out: Annotated[Path, typer.Option(help="The profile to write.")] = Path("rowmill-profile.json"),
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the profile if it exists.")
    ] = False,
    repeats: Annotated[int, typer.Option(help="Runs of each setting.")] = 5,
    metric: Annotated[
        str | None,
        typer.Option(
            metavar="REGEX",
            help="Compare the last number that this pattern's group matches in the command's "
            "output. Default: the time that the command takes.",
        ),
    ] = None,
    maximize: Annotated[
        bool, typer.Option("--maximize", help="A higher --metric is better.")
    ] = False,
    instances: Annotated[
        list[int] | None,
        typer.Option(help="Also try this many copies at once, by seconds a copy. Repeatable."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a command many times under different settings, and save those that beat the noise."""
    pattern = _pattern(metric, maximize, instances)
    check_target(out, overwrite)
    machine, libraries = read_machine(), libraries_of(command)
    changes = [*candidates(machine, libraries, os.environ)]
    changes += [Settings(instances=count) for count in dict.fromkeys(instances or ()) if count != 1]

    def plan(settings: Settings) -> Plan:
        return make_plan(machine, libraries, os.environ, Settings(), settings)

    for note in dict.fromkeys(
        n for settings in (Settings(), *changes) for n in plan(settings).notes
    ):
        warn(note)
    tuner = Tuner(
        lambda settings: _measure(command, plan(settings), pattern), repeats, maximize, warn
    )
    trials, best = tuner.tune(changes)
    unit = "metric" if pattern else "seconds"
    if not as_json:
        _print_trials(trials, unit)
    write_profile(out, best, machine)
    if as_json:
        results = [_as_json(trial) for trial in trials]
        print_json({"unit": unit, "results": results, "best": best.given(), "profile": str(out)})
    else:
        verdict = (
            f"Best: {best}." if best.given() else "Nothing beat the defaults beyond the noise."
        )
        print(printable(f"{verdict} Saved for `rowmill run --profile {out}`."))


def check_target(path: Path, overwrite: bool) -> None:
    """Refuse a file that cannot or may not be written, before the long measurement."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name a file")
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists; pass --overwrite to replace it")
    if not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: its folder is missing or read-only")


def _pattern(
    metric: str | None, maximize: bool, instances: list[int] | None
) -> re.Pattern[str] | None:
    if metric is None:
        if maximize:
            raise ValueError("--maximize needs --metric; a shorter time is always better")
        return None
    if instances:
        raise ValueError("--instances compares seconds a copy, and cannot be used with --metric")
    try:
        pattern = re.compile(metric, re.MULTILINE)
    except re.error as error:
        raise ValueError(f"--metric is not a regular expression: {error}") from None
    if pattern.groups != 1:
        raise ValueError("--metric needs one group around the number, as in 'p99 ([0-9.]+)'")
    return pattern


def _measure(command: list[str], plan: Plan, pattern: re.Pattern[str] | None) -> float:
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        outcome = Job(command, plan.instances, os.environ, output).run()
        seconds = time.perf_counter() - start
        output.seek(0)
        text = output.read().decode(errors="replace")
    if outcome.stopped_by:
        exit_like(-outcome.stopped_by)
    last_line = text.strip().rpartition("\n")[2][-300:]
    ending = f"its output ended with: {last_line}" if last_line else "it printed nothing"
    if outcome.status:
        how = f"status {outcome.status}" if outcome.status > 0 else f"signal {-outcome.status}"
        raise RunFailed(f"the command ended with {how}; {ending}")
    if pattern is None:
        return seconds / len(plan.instances)
    try:
        figure = float(pattern.findall(text)[-1])
    except (IndexError, ValueError):
        figure = math.nan
    if not math.isfinite(figure):
        raise RunFailed(f"--metric matched no finite number; {ending}")
    return figure


def _as_json(trial: Trial) -> dict[str, object]:
    return {
        "settings": trial.settings.given(),
        "median": trial.median if trial.figures else None,
        "change": trial.change,
        "verdict": trial.verdict,
        "runs": trial.figures,
        "error": trial.error,
    }


def _print_trials(trials: list[Trial], unit: str) -> None:
    rows = []
    for trial in trials:
        if trial.error:
            warn(f"{trial.settings}: {trial.error}")
        runs = trial.figures
        figures = [f"{x:.4g}" for x in (trial.median, min(runs), max(runs))] if runs else [""] * 3
        change = "" if trial.change is None else f"{trial.change:+.1%}"
        rows.append([trial.settings, *figures, change, trial.verdict])
    print_table(["settings", f"median {unit}", "min", "max", "change", "verdict"], rows)
