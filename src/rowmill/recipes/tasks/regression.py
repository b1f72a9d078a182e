"""Predicting a number."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
import polars as pl

from rowmill.recipes.data.features.rows import Targets
from rowmill.recipes.data.names import shown
from rowmill.recipes.data.reading.chunk import Chunk
from rowmill.recipes.lazy import torch
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.tasks.quantities import numbers_of
from rowmill.recipes.tasks.supervised.label import LabelSurvey
from rowmill.recipes.tasks.supervised.plots import ErrorsPlot, Plot
from rowmill.recipes.tasks.supervised.task import SupervisedTask

if TYPE_CHECKING:
    from torch import Tensor

    from rowmill.recipes.tasks.supervised.gate import NumberGate

_FAR_DEVIATIONS = 0.2  # of the training labels, between the mean prediction and the mean label


@dataclass(frozen=True)
class Regression(SupervisedTask):
    """The model works in standard units, so one learning rate suits labels of any scale."""

    kind: ClassVar = "regression"
    objective: ClassVar = "rmse"
    options: ClassVar = (*SupervisedTask.options, "plot")

    centre: float  # the training labels' mean
    spread: float  # and their standard deviation

    @classmethod
    def survey(cls, sample: pl.Series, settings: TrainOptions) -> LabelSurvey:
        return RegressionSurvey(sample.name)

    @classmethod
    def example_labels(cls, signal: np.ndarray) -> list[float]:
        return (100 + 20 * signal).tolist()

    def describe(self) -> str:
        return f"mean {self.centre:.6g}, standard deviation {self.spread:.6g}"

    def gate(self) -> NumberGate:
        from rowmill.recipes.tasks.supervised.gate import NumberGate

        return NumberGate(self.centre, self.spread)

    def encode(self, chunk: Chunk) -> Targets:
        return self.standardised(numbers_of(chunk, self.name, "label"))

    def standardised(self, labels: np.ndarray) -> Targets:
        return Targets((labels - self.centre) / self.spread)

    def row_losses(self, outputs: Tensor, targets: Targets) -> Tensor:
        return (outputs[:, 0] - torch.from_numpy(targets.labels).to(outputs.dtype)).square() / 2

    def reported(self, mean_loss: float) -> float:
        return math.sqrt(2 * mean_loss) * self.spread

    def totals(self, targets: Targets) -> np.ndarray:
        return (targets.labels * targets.weights_or_ones()).sum(keepdims=True)

    def constant(self, totals: np.ndarray, weight: float) -> np.ndarray:
        return totals / weight

    def measures(self, outputs: Tensor, targets: Targets) -> dict[str, np.ndarray]:
        predicted = outputs[:, 0].numpy()
        return {
            "mae": abs(predicted - targets.labels) * self.spread,
            "mean_prediction": predicted * self.spread + self.centre,
            "mean_label": targets.labels * self.spread + self.centre,
        }

    def are_far_apart(self, mean_prediction: float, mean_label: float) -> bool:
        return abs(mean_prediction - mean_label) > _FAR_DEVIATIONS * self.spread

    def plot(self) -> Plot:
        return ErrorsPlot(self.centre, self.spread)

    def columns(self, outputs: np.ndarray, top: int | None = None) -> dict[str, np.ndarray]:
        if top is not None:
            raise ValueError("--top ranks classes, and this model predicts a number")
        return {"prediction": outputs[:, 0].astype(np.float64) * self.spread + self.centre}

    def estimates(self, outputs: Tensor) -> dict[str, Tensor]:
        spread, centre = torch.tensor([self.spread, self.centre], dtype=torch.float64)
        return {"prediction": outputs[:, 0].double() * spread + centre}


class _Moments(NamedTuple):
    rows: int
    weight: float
    mean: float
    deviation: float


class RegressionSurvey:
    """The scale is weighted as the loss is, so a placeholder of weight 0 cannot distort it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.chunks: list[_Moments] = []

    def add(self, chunk: Chunk, weights: np.ndarray | None = None) -> Targets:
        labels = numbers_of(chunk, self.name, "label")
        weights = np.ones(len(labels)) if weights is None else weights
        if (counted := weights > 0).any():
            moments = _moments(labels[counted], weights[counted], 0.0)
            self.chunks.append(_Moments(int(counted.sum()), float(weights.sum()), *moments))
        return Targets(labels)

    @classmethod
    def merged(cls, surveys: Sequence[RegressionSurvey]) -> RegressionSurvey:
        whole = cls(surveys[0].name)
        whole.chunks = [chunk for survey in surveys for chunk in survey.chunks]
        return whole

    def task(self, positive: str | None) -> Regression:
        if not self.chunks:
            raise ValueError("every row has the weight 0")
        rows, weights, means, deviations = np.array(self.chunks).T
        mean, deviation = _moments(means, weights, deviations)
        if deviation <= abs(mean) * 1e-15:
            raise ValueError(
                f"the label {shown(self.name)} is {mean:.6g} in all {int(rows.sum()):,} rows; "
                "training needs it to vary"
            )
        # Rounded, so that the way in which the data was cut into chunks does not show.
        spread = float(f"{deviation:.6g}")
        return Regression(self.name, round(mean, 6 - math.floor(math.log10(spread))), spread)

    def final(self, task: Regression, provisional: Targets) -> Targets:
        return task.standardised(provisional.labels)


def _moments(
    means: np.ndarray, weights: np.ndarray, deviations: np.ndarray | float
) -> tuple[float, float]:
    """The mean and standard deviation of groups of rows, without overflow at any scale."""
    unit = max(abs(means).max(), np.max(deviations)) or 1.0
    mean = np.average(means / unit, weights=weights)
    variance = np.average((means / unit - mean) ** 2 + (deviations / unit) ** 2, weights=weights)
    return float(mean * unit), float(math.sqrt(variance) * unit)
