"""Finding a task in the catalogue: for a user's options, or for a model folder."""

import importlib
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path

from rowmill.recipes.models.folder import description as descriptions
from rowmill.recipes.models.folder.description import DESCRIPTION, Result, SavedModel
from rowmill.recipes.settings import EvaluateOptions, TrainOptions, choose, flag
from rowmill.recipes.tasks import TASKS
from rowmill.recipes.tasks.base import LearningTask


def task_class(kind: str) -> type[LearningTask]:
    module, _, name = TASKS[kind].rpartition(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


def resolve(settings: TrainOptions) -> tuple[type[LearningTask], TrainOptions]:
    """Return the task that the settings name or imply, and the settings with its exact name."""
    if settings.task is None:
        kind = next((kind for kind in TASKS if task_class(kind).is_implied_by(settings)), None)
    else:
        kind = choose("task", settings.task, TASKS)
    task = task_class(kind or next(iter(TASKS)))
    refuse_foreign_options(task, settings)
    return task, replace(settings, task=kind)


def foreign_options(task: type[LearningTask]) -> set[str]:
    """Return the options that only other tasks take."""
    return {name for kind in TASKS for name in task_class(kind).options} - set(task.options)


def refuse_foreign_options(
    task: type[LearningTask], options: TrainOptions | EvaluateOptions
) -> None:
    foreign = foreign_options(task)
    for field in fields(options):
        if field.name in foreign and _is_given(getattr(options, field.name), field.default):
            raise ValueError(f"{flag(field.name)} does not apply to {task.kind}")


def _is_given(value: object, default: object) -> bool:
    return value != default if isinstance(value, int) else value is not default


def read(folder: Path, name: str = DESCRIPTION) -> SavedModel:
    """Read the folder's model, for a caller that holds the folder or does not need the weights.

    `name` is that of the description, which for an earlier version is not `model.json`.
    """
    return descriptions.using(folder, lambda saved: saved, task_class, name)


def using(folder: Path, use: Callable[[SavedModel], Result]) -> Result:
    """Call `use` on the folder's model, and on the next if a save removes its files meanwhile."""
    return descriptions.using(folder, use, task_class)
