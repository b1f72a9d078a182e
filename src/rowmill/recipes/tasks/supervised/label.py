"""What a task with a label in each row defines: its reading, loss, metrics and predictions."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np
import polars as pl

from rowmill.recipes.data.features.rows import EncodedRows, Targets
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.limits import MAX_CLASSES
from rowmill.recipes.data.reading.chunk import Chunk
from rowmill.recipes.lazy import torch
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.monitor import log
from rowmill.recipes.settings import TrainOptions, check_range
from rowmill.recipes.tasks.base import LearningTask, task_of
from rowmill.recipes.tasks.supervised.metrics import Scores

if TYPE_CHECKING:
    from torch import Tensor

_FAR_RATIO = 1.25


@dataclass(frozen=True)
class RowLabel(LearningTask):
    """A new task subclasses `SupervisedTask`, and writes the abstract methods of this class."""

    objective: ClassVar[str] = "logloss"

    @classmethod
    def survey(cls, sample: pl.Series, settings: TrainOptions) -> LabelSurvey:
        """Return what fits the task to the training labels, of which these are the first.

        By default nothing is fitted, and the task's only field is the label's `name`.
        """
        return KnownLabel(cls(sample.name))

    @classmethod
    @abstractmethod
    def example_labels(cls, signal: np.ndarray) -> list[Any]:
        """Make labels that follow the `signal`, which is about standard normal, for `example`."""

    @abstractmethod
    def encode(self, chunk: Chunk) -> Targets:
        """Read the chunk's labels."""

    @abstractmethod
    def row_losses(self, outputs: Tensor, targets: Targets) -> Tensor:
        """Return one loss for each row, without its weight."""

    def thinned(self, negative_rate: float) -> Self:
        """Return the task for rows among which only this share of the negatives was kept."""
        if negative_rate != 1:
            raise ValueError(f"--negative-rate does not apply to {self.kind}")
        return self

    def thinned_as(self, rows: Iterable[EncodedRows], constant: Sequence[float]) -> Self:
        """Return the task for rows that are either whole, or thinned as this task's own are."""
        return self

    def as_logged(self, outputs: Tensor) -> Tensor:
        """Return the outputs that hold among thinned rows. A model's own hold among all rows."""
        return outputs

    def unthinned(self, targets: Targets) -> Targets:
        """Return thinned rows' targets, with weights that make them stand for all rows."""
        return targets

    def loss(self, outputs: Tensor, targets: Targets) -> Tensor:
        """Return the mean of the rows' losses times their weights."""
        losses = self.row_losses(self.as_logged(outputs), targets)
        if targets.weights is not None:
            losses = losses * torch.from_numpy(targets.weights)
        return losses.mean()

    def reported(self, mean_loss: float) -> float:
        """Return the `objective` of rows with this mean loss."""
        return mean_loss

    def training_metric(self, mean_loss: float) -> tuple[str, float]:
        return self.objective, self.reported(mean_loss)

    @abstractmethod
    def totals(self, targets: Targets) -> np.ndarray:
        """Return the labels' weighted sum for each output, from which `constant` starts."""

    @abstractmethod
    def constant(self, totals: np.ndarray, weight: float) -> np.ndarray:
        """Return the best outputs without any column, for rows of this summed weight."""

    @abstractmethod
    def measures(self, outputs: Tensor, targets: Targets) -> dict[str, np.ndarray]:
        """Return each further metric's value for every row. Their mean is reported."""

    def are_far_apart(self, mean_prediction: float, mean_label: float) -> bool:
        """Return whether these two `measures` differ by enough to warn of."""
        lower, higher = sorted(map(abs, (mean_prediction, mean_label)))
        return higher > _FAR_RATIO * lower

    def scores(self, constant: Sequence[float] = ()) -> Scores:
        """Return a collector of the metrics over any number of batches."""
        return Scores(self, constant)

    @abstractmethod
    def columns(self, outputs: np.ndarray, top: int | None = None) -> dict[str, np.ndarray]:
        """Turn float32 outputs [rows, outputs] into the predictions' columns, in NumPy alone."""

    def answer(self, outputs: list[float], top: int | None = None) -> dict[str, Any]:
        """Return one row of `columns`, as Python values."""
        check_range("top", top, 1, MAX_CLASSES)
        columns = self.columns(np.array([outputs], np.float32), top)
        return {name: values.item(0) for name, values in columns.items()}

    def answers(self, outputs: np.ndarray, top: int | None = None) -> list[dict[str, Any]]:
        """Return `answer` for each row of float32 outputs."""
        check_range("top", top, 1, MAX_CLASSES)
        (first, values), *others = self.columns(outputs, top).items()
        answers = [{first: value} for value in values.tolist()]
        for name, values in others:
            for answer, value in zip(answers, values.tolist(), strict=True):
                answer[name] = value
        return answers

    @abstractmethod
    def estimates(self, outputs: Tensor) -> dict[str, Tensor]:
        """Compute `columns` with torch operations that ONNX has. A `label` is a class's number."""

    def predictions(self, outputs: Tensor, top: int | None = None) -> pl.DataFrame:
        columns = self.columns(outputs.numpy(), top)
        return pl.DataFrame(
            pl.Series(name, values, pl.String if values.dtype == object else None)
            for name, values in columns.items()
        )


class LabelSurvey(Protocol):
    """Collects what defines a task during the one pass over the training data."""

    name: str

    def add(self, chunk: Chunk, weights: np.ndarray | None = None) -> Targets:
        """Read the labels in a provisional form, which `final` turns into the task's."""

    @classmethod
    def merged(cls, surveys: Sequence[Self]) -> Self:
        """Combine what several ranks found."""

    def task(self, positive: str | None) -> RowLabel: ...

    def final(self, task: Any, provisional: Targets) -> Targets: ...


class KnownLabel:
    """The survey of a label of which nothing remains to be learnt."""

    def __init__(self, label: RowLabel) -> None:
        self.name, self._label = label.name, label

    def add(self, chunk: Chunk, weights: np.ndarray | None = None) -> Targets:
        return self._label.encode(chunk)

    @classmethod
    def merged(cls, surveys: Sequence[Self]) -> Self:
        return surveys[0]

    def task(self, positive: str | None) -> RowLabel:
        return self._label

    def final(self, task: RowLabel, provisional: Targets) -> Targets:
        return provisional


def row_label(schema: Schema, wanted: str = "prediction for a row") -> RowLabel:
    """Return the schema's task, or say that the model has no `wanted` thing."""
    if not isinstance(label := schema.label, RowLabel):
        raise ValueError(
            f"this model was trained for {label.kind}, and has no {wanted}; {task_of(schema).usage}"
        )
    return label


def thinned_or_whole(
    description: Description, rows: Iterable[EncodedRows], option: str
) -> RowLabel:
    """Return the task for the rows of an `option` such as `--test`, which may be unthinned."""
    label = row_label(description.schema)
    if (own := label.thinned_as(rows, description.constant)) is not label:
        log.warning(
            f"--negative-rate is not applied to the rows of {option}: their share of positives "
            "shows that they have all their negatives"
        )
    return own


def with_label(description: Description, label: RowLabel) -> Description:
    """Return the description for rows that are thinned as the `label` says."""
    if label == description.schema.label:
        return description
    return replace(description, schema=replace(description.schema, label=label))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def ranked(
    classes: np.ndarray, outputs: np.ndarray, chances: np.ndarray, top: int | None
) -> dict[str, np.ndarray]:
    """Return each row's likeliest class, or numbered columns for the `top` likeliest."""
    rows = np.arange(len(outputs))
    columns: dict[str, np.ndarray] = {}
    for place, best in enumerate(best_of(outputs, top or 1).T, 1):
        suffix = "" if top is None else f"_{place}"
        columns |= {f"label{suffix}": classes[best], f"probability{suffix}": chances[rows, best]}
    return columns


def likeliest(outputs: Tensor, chances: Tensor) -> dict[str, Tensor]:
    """Return the estimates of a task with several classes."""
    best = outputs.argmax(1)
    probability = chances.gather(1, best[:, None])[:, 0]
    return {"label": best, "probability": probability, "probabilities": chances}


def best_of(outputs: np.ndarray, count: int) -> np.ndarray:
    """Return the places of each row's `count` highest outputs, the first of equals first."""
    if count == 1:
        return outputs.argmax(1)[:, None]
    if count > 16:
        return np.argsort(-outputs, axis=1, kind="stable")[:, :count]
    left, places = outputs.copy(), []
    for _ in range(min(count, outputs.shape[1])):
        places.append(left.argmax(1))
        left[np.arange(len(left)), places[-1]] = -np.inf
    return np.stack(places, axis=1)
