"""A task's metrics over any number of batches, with or without weights."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rowmill.recipes.data.features.rows import Targets

_MARGIN = 1.5  # standard errors, by which a model must beat the constant


class Measured(Protocol):
    """The part of a task that scoring needs."""

    @property
    def objective(self) -> str: ...

    def row_losses(self, outputs: Tensor, targets: Targets) -> Tensor: ...

    def reported(self, mean_loss: float) -> float: ...

    def measures(self, outputs: Tensor, targets: Targets) -> dict[str, np.ndarray]: ...


class Scores:
    """The metrics that are means over rows. A row of weight 2 counts as two rows would.

    `constant` has the outputs of a model that sees no column, with which the loss is compared.
    """

    def __init__(self, task: Measured, constant: Sequence[float] = ()) -> None:
        self._task, self._rows, self._weight, self._loss = task, 0, 0.0, 0.0
        self._sums: Counter[str] = Counter()
        self._constant = torch.tensor(constant, dtype=torch.float64)
        self._gain = self._squared_gain = 0.0  # over the constant, summed over the rows

    def add(self, outputs: Tensor, targets: Targets) -> None:
        outputs, weights = outputs.double(), targets.weights_or_ones()
        losses = self._task.row_losses(outputs, targets).numpy()
        self._rows += len(weights)
        self._weight += float(weights.sum())
        self._loss += float((losses * weights).sum())
        measures = self._task.measures(outputs, targets)
        self._sums.update({name: float((own * weights).sum()) for name, own in measures.items()})
        if len(self._constant):
            plain = self._task.row_losses(self._constant.expand_as(outputs), targets).numpy()
            gains = (plain - losses) * weights
            self._gain += float(gains.sum())
            self._squared_gain += float((gains * gains).sum())

    def result(self) -> dict[str, Any]:
        if not self._weight:
            raise ValueError(f"all {self._rows:,} rows to score have the weight 0")
        task = self._task
        result = {"rows": self._rows, task.objective: task.reported(self._loss / self._weight)}
        result |= {name: total / self._weight for name, total in self._sums.items()}
        if len(self._constant):
            error = math.sqrt(max(self._squared_gain - self._gain**2 / self._rows, 0))
            plain = max(self._loss + self._gain, 0) / self._weight
            result[f"constant_{task.objective}"] = task.reported(plain)
            result["beats_constant"] = self._gain > _MARGIN * error
        return result


class BinaryScores(Scores):
    """Adds the AUC, which needs memory: four bytes a row, or eight with weights."""

    def __init__(self, task: Measured, constant: Sequence[float] = ()) -> None:
        super().__init__(task, constant)
        self._logits: tuple[list[np.ndarray], ...] = ([], [])  # of each class
        self._weights: tuple[list[np.ndarray], ...] = ([], [])

    def add(self, outputs: Tensor, targets: Targets) -> None:
        super().add(outputs, targets)
        for label in (0, 1):
            own = targets.labels == label
            self._logits[label].append(outputs.numpy()[own, 0])
            if targets.weights is not None:
                self._weights[label].append(targets.weights[own])

    def result(self) -> dict[str, Any]:
        negatives, positives = map(np.concatenate, self._logits)
        weights = [np.concatenate(own) for own in reversed(self._weights) if own]
        means = super().result()
        first = {name: means[name] for name in ("rows", "logloss")}
        return first | {"auc": auc(positives, negatives, *weights)} | means


def auc(
    positives: np.ndarray,
    negatives: np.ndarray,
    positive_weights: np.ndarray | None = None,
    negative_weights: np.ndarray | None = None,
) -> float | None:
    """The chance that a positive outscores a negative, ties counting half; None without both."""
    if positive_weights is None or negative_weights is None:
        positives, negatives = np.sort(positives), np.sort(negatives)
        positive_weights, lower = np.ones(len(positives)), np.arange(len(negatives) + 1)
    else:
        order = np.argsort(negatives)
        negatives, lower = negatives[order], np.append(0, negative_weights[order].cumsum(0, float))
    if not (pairs := positive_weights.sum(dtype=float) * lower[-1]):
        return None
    below = lower[negatives.searchsorted(positives, "left")]
    not_above = lower[negatives.searchsorted(positives, "right")]
    return float(((below + not_above) * positive_weights).sum() / (2 * pairs))
