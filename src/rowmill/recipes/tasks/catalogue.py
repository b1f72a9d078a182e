"""The tasks by name: how each is chosen for the training data, stored and read back."""

from dataclasses import asdict
from typing import Any

import polars as pl

from rowmill.recipes.data.names import shown
from rowmill.recipes.data.values import lists
from rowmill.recipes.monitor import log
from rowmill.recipes.tasks.base import LearningTask, TaskSurvey
from rowmill.recipes.tasks.classification import Classification, ClassSurvey
from rowmill.recipes.tasks.multilabel import Multilabel, MultilabelSurvey
from rowmill.recipes.tasks.regression import Regression, RegressionSurvey
from rowmill.recipes.tasks.retrieval.label import Retrieval

_TASKS: dict[str, Any] = {t.kind: t for t in (Classification, Regression, Multilabel, Retrieval)}


def survey_for(kind: str | None, sample: pl.Series, positive: str | None) -> TaskSurvey:
    """For a label with these first cells. Without a `kind`, lists of several mean multilabel."""
    if kind is None and sample.dtype == pl.List and (sample.list.len() > 1).any():
        kind = Multilabel.kind
    if positive is not None and kind not in (None, Classification.kind):
        raise ValueError(f"--positive names one of two classes, and does not apply to {kind}")
    if kind == Multilabel.kind:
        if (marks := lists.choose_marks(sample)).startswith(" "):
            _warn_of_spaces(sample)
        return MultilabelSurvey(sample.name, marks)
    return RegressionSurvey(sample.name) if kind == Regression.kind else ClassSurvey(sample.name)


def _warn_of_spaces(sample: pl.Series) -> None:
    if sample.dtype == pl.String and len(cut := sample.filter(sample.str.contains(" "))):
        log.warning(
            f"the label {shown(sample.name)} is cut at spaces, so {shown(cut[0])} is several "
            "labels; if a label has spaces in it, join the labels with | or store them as lists"
        )


def survey_like(task: LearningTask, name: str) -> TaskSurvey:
    """For more data of a known task, in which the label's column is spelled `name`."""
    if isinstance(task, Multilabel):
        return MultilabelSurvey(name, task.marks)
    return RegressionSurvey(name) if isinstance(task, Regression) else ClassSurvey(name)


def stored(task: LearningTask) -> dict[str, Any]:
    return {"task": task.kind} | asdict(task)


def restored(stored: dict[str, Any]) -> LearningTask:
    """Version 1 folders name no task."""
    fields: dict[str, Any] = {
        name: tuple(v) if isinstance(v, list) else v for name, v in stored.items()
    }
    return _TASKS[fields.pop("task", Classification.kind)](**fields)
