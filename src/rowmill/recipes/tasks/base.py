"""The interface of a task, which is all that the rest of `recipes` knows of a label."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import polars as pl
import torch
from torch import Tensor

from rowmill.recipes.data.features.rows import Targets
from rowmill.recipes.data.limits import MAX_CLASSES
from rowmill.recipes.data.reading.chunk import Chunk
from rowmill.recipes.settings import check_range
from rowmill.recipes.tasks.metrics import Scores


@dataclass(frozen=True)
class LearningTask(ABC):
    """Reads a label, and gives the model's outputs their loss, metrics and predictions.

    A model folder stores `kind` and the fields, which must suit JSON.
    """

    kind: ClassVar[str]  # as `--task` names it
    objective: ClassVar[str] = "logloss"  # the metric that training lowers

    name: str  # of the label's column

    @property
    @abstractmethod
    def outputs(self) -> int:
        """How many numbers the model gives for each row."""

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def encode(self, chunk: Chunk) -> Targets:
        """The chunk's labels."""

    @abstractmethod
    def row_losses(self, outputs: Tensor, targets: Targets) -> Tensor:
        """One loss for each row, without its weight."""

    def loss(self, outputs: Tensor, targets: Targets) -> Tensor:
        """What a training step lowers: the mean of the rows' losses times their weights."""
        losses = self.row_losses(outputs, targets)
        if targets.weights is not None:
            losses = losses * torch.from_numpy(targets.weights)
        return losses.mean()

    def reported(self, mean_loss: float) -> float:
        """The `objective` of rows with this mean loss."""
        return mean_loss

    @abstractmethod
    def totals(self, targets: Targets) -> np.ndarray:
        """The weighted sum of the labels for each output, from which `constant` starts."""

    @abstractmethod
    def constant(self, totals: np.ndarray, weight: float) -> np.ndarray:
        """The best outputs for a model that sees no column, given rows of this summed weight."""

    @abstractmethod
    def measures(self, outputs: Tensor, targets: Targets) -> dict[str, np.ndarray]:
        """For each metric besides the objective, the rows' values, whose mean it is."""

    def scores(self, constant: Sequence[float] = ()) -> Scores:
        """A collector of the metrics over any number of batches."""
        return Scores(self, constant)

    @abstractmethod
    def columns(self, outputs: np.ndarray, top: int | None = None) -> dict[str, np.ndarray]:
        """From float32 outputs [rows, outputs] to the predictions' columns, in NumPy alone."""

    def answer(self, outputs: list[float], top: int | None = None) -> dict[str, Any]:
        """One row of `columns`, as Python values."""
        check_range("top", top, 1, MAX_CLASSES)
        columns = self.columns(np.array([outputs], np.float32), top)
        return {name: values.item(0) for name, values in columns.items()}

    @abstractmethod
    def estimates(self, outputs: Tensor) -> dict[str, Tensor]:
        """`columns` in torch operations that ONNX has. A `label` is the number of its class."""

    def predictions(self, outputs: Tensor, top: int | None = None) -> pl.DataFrame:
        columns = self.columns(outputs.numpy(), top)
        return pl.DataFrame(
            pl.Series(name, values, pl.String if values.dtype == object else None)
            for name, values in columns.items()
        )


class TaskSurvey(Protocol):
    """Collects what defines a task during the one pass over the training data."""

    name: str

    def add(self, chunk: Chunk, weights: np.ndarray | None = None) -> Targets:
        """The chunk's labels in a provisional form, which `final` turns into the task's."""

    @classmethod
    def merged(cls, surveys: Sequence[Self]) -> Self:
        """What several ranks found together."""

    def task(self, positive: str | None) -> LearningTask: ...

    def final(self, task: Any, provisional: Targets) -> Targets: ...


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def ranked(
    classes: np.ndarray, outputs: np.ndarray, chances: np.ndarray, top: int | None
) -> dict[str, np.ndarray]:
    """The likeliest class of each row, or numbered columns for the `top` likeliest."""
    rows = np.arange(len(outputs))
    columns: dict[str, np.ndarray] = {}
    for place, best in enumerate(best_of(outputs, top or 1).T, 1):
        suffix = "" if top is None else f"_{place}"
        columns |= {f"label{suffix}": classes[best], f"probability{suffix}": chances[rows, best]}
    return columns


def likeliest(outputs: Tensor, chances: Tensor) -> dict[str, Tensor]:
    """The estimates of a task with several classes."""
    best = outputs.argmax(1)
    probability = chances.gather(1, best[:, None])[:, 0]
    return {"label": best, "probability": probability, "probabilities": chances}


def best_of(outputs: np.ndarray, count: int) -> np.ndarray:
    """The places of each row's `count` highest outputs. Of equal ones the first comes first."""
    if count == 1:
        return outputs.argmax(1)[:, None]
    if count > 16:
        return np.argsort(-outputs, axis=1, kind="stable")[:, :count]
    left, places = outputs.copy(), []
    for _ in range(min(count, outputs.shape[1])):
        places.append(left.argmax(1))
        left[np.arange(len(left)), places[-1]] = -np.inf
    return np.stack(places, axis=1)
