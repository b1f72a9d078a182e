"""What the commands that read data share: their reading options, progress bar and metrics."""

import inspect
import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import Field, fields
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from rowmill.cli.output import print_table, printable, stderr
from rowmill.recipes.monitor import Monitor, log
from rowmill.recipes.settings import ReadOptions, flag, metric_titles

if TYPE_CHECKING:
    from rowmill.recipes.serving.predictor import Predictor

Command = TypeVar("Command", bound=Callable[..., None])

Files = Annotated[
    list[Path],
    typer.Argument(help="CSV, TSV, Parquet, JSON Lines, fastText or libsvm files, or folders."),
]
Model = Annotated[Path, typer.Argument(help="A folder that `rowmill train` wrote.")]
Mmap = Annotated[
    bool, typer.Option("--mmap", help="Map the tables, and share them among processes.")
]
Out = Annotated[
    Path | None, typer.Option(help="A .csv, .tsv or .parquet file. Default: standard output.")
]

_LOG_SECONDS = 30.0


def flags_of(*groups: type, **choices: Collection[str]) -> Callable[[Command], Command]:
    """Give a command a flag for each field of these classes of options, in its `**keywords`.

    `choices` lists the values of an option that does not declare them itself.
    """

    def parameter(field: Field[Any]) -> inspect.Parameter:
        option = field.metadata["option"]
        values = ", ".join(choices.get(field.name, option.choices))
        declared = typer.Option(
            flag(field.name),
            help=f"{option.help} One of {values}." if values else option.help,
            metavar=option.metavar,
            rich_help_panel=option.panel,
        )
        return inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None if option.flag_type else field.default,
            annotation=Annotated[option.flag_type or field.type, declared],
        )

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        added = [parameter(field) for group in groups for field in fields(group)]
        vars(command)["__signature__"] = inspect.Signature([*own, *added])
        return command

    return decorate


def names_in(given: Sequence[str] | None) -> list[str]:
    """Return the columns of a flag that may be repeated, and may list several with commas."""
    return [name.strip() for names in given or () for name in names.split(",")]


def check_inputs(model: Path, files: Sequence[Path] = (), **reading: Any) -> None:
    """Report a wrong reading option, or a missing model or file, before torch is loaded."""
    from rowmill.recipes.data.reading.files import data_files
    from rowmill.recipes.models.folder.description import require_model

    ReadOptions(**reading)
    require_model(model)
    for path in files:
        next(data_files(path))


def load_for_one_use(model: Path, *, mmap: bool, encodes: bool = False) -> "Predictor":
    """Load a model without compiling kernels for the forms of input that will never come.

    For a command that `encodes` rows, the vocabularies are indexed while torch is being imported.
    """
    from rowmill.recipes.lazy import importing_torch
    from rowmill.recipes.models.folder.description import SavedModel, module_of
    from rowmill.recipes.tasks import catalogue

    def build(saved: SavedModel) -> "Predictor":
        with importing_torch():
            for feature in saved.description.schema.tokens if encodes else ():
                feature.build_indexes()
        from rowmill.recipes.serving.predictor import Predictor

        return Predictor(saved.description, module_of(saved, mmap=mmap))

    return catalogue.using(model, build)


def describe(metrics: Mapping[str, Any], most: int | None = None) -> str:
    parts = []
    for name, title in metric_titles(metrics).items():
        parts.append(f"{title} {figure(metrics[name])}")
        if (baseline := metrics.get(f"popularity_{name}")) is not None:
            recent = metrics.get(f"recent_popularity_{name}")
            lately = "" if recent is None else f", recent popularity {figure(recent)}"
            parts[-1] += f" (popularity {figure(baseline)}{lately})"
    return ", ".join(parts[:most])


def describe_rows(result: Mapping[str, Any], kind: str = "rows") -> str:
    users = f" of {result['users']:,} users" if result.get("users") else ""
    if "events" in result:
        return f"{result['events']:,} next events{users}"
    return f"{result['rows']:,} {kind}{users}"


def figure(value: float | None) -> str:
    if value is None:
        return "undefined (one class)"
    return f"{value:.4f}" if value == 0 or 0.001 <= abs(value) < 1e7 else f"{value:.4e}"


def describe_choice(chosen: Mapping[str, Any]) -> str:
    """The settings that a run chose or was given, as the flags that they are."""
    if members := chosen.get("blend"):
        return "a blend: " + "; ".join(map(describe_member, members))
    names = ("model", "temperature", "dim", "lr", "dense_lr", "batch_size", "split", "half_life")
    flags = " ".join(f"{flag(name)} {chosen[name]}" for name in names if chosen.get(name))
    for name in ("optimizer", "weight_decay"):
        flags += f" {flag(name)} {chosen[name]}" if name in chosen else ""
    if chosen.get("bigrams"):
        flags += " --bigrams"
    return f"{flags}, with pairs of columns" if chosen.get("pairs") else flags


def describe_member(member: Mapping[str, Any]) -> str:
    return f"{member['share']:.2f} of {describe_choice(member)}"


def say(text: str) -> None:
    stderr.print(printable(text), soft_wrap=True)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}")


class _Display(Monitor):
    """A bar on a terminal. In a log, where a bar cannot be redrawn, a line now and then."""

    def __init__(self, bar: Progress) -> None:
        self.bar, self.task = bar, bar.add_task("Starting", total=1, pace="")
        self.stage("Starting")

    def stage(self, name: str) -> None:
        self.name, self.rows, self.first_done = name, 0, 0.0
        self.started = self.logged = self.latest = time.monotonic()
        self.bar.reset(self.task, description=name, pace="")

    def advance(self, rows: int, done: float) -> None:
        if not self.rows:
            self.first_done = done  # a resumed epoch does not start from nothing
            self.first_at = time.monotonic()
        self.rows, self.latest = self.rows + rows, time.monotonic()
        pace = self._speed()
        if done > self.first_done:
            left = (self.latest - self.first_at) * (1 - done) / (done - self.first_done)
            pace += f", {timedelta(seconds=round(left))} left"
        self.bar.update(self.task, completed=done, pace=pace)
        if self.bar.disable and self.latest - self.logged > _LOG_SECONDS:
            self.logged = self.latest
            say(f"{self.name}: {done:.0%}, {pace}")

    def _speed(self) -> str:
        return f"{self.rows / max(self.latest - self.started, 1e-6):,.0f} rows/s"

    def columns(self, summary: Sequence[tuple[str, str, str]]) -> None:
        print_table(("column", "kind", ""), summary, stderr)

    def trying(self, chosen: Mapping[str, Any]) -> None:
        say(f"Trying {describe_choice(chosen)}")

    def scored(self, title: str, metrics: Mapping[str, Any]) -> None:
        say(f"{title}: validation {describe(metrics, 2)}" if metrics else f"{title} diverged")

    def checked(self, record: Mapping[str, float]) -> None:
        loss = {k.removeprefix("train_"): v for k, v in record.items() if k.startswith("train_")}
        say(
            f"{self.name}: training {describe(loss)}; validation {describe(record, 2)}; "
            f"{self._speed()}"
        )


@contextmanager
def display() -> Iterator[Monitor]:
    """Show progress and warnings on standard error."""
    bar = Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[pace]}"),
        console=stderr,
        transient=True,
        redirect_stdout=False,
        disable=not stderr.is_interactive,
    )
    log.addHandler(handler := _Warnings())
    try:
        with bar:
            yield _Display(bar)
    finally:
        log.removeHandler(handler)
