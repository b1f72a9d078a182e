"""A task's metrics over any number of batches, with or without weights."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from rowmill.recipes.data.features.rows import Targets
from rowmill.recipes.lazy import torch
from rowmill.recipes.models.folder.record import Metrics
from rowmill.recipes.tasks.gate import SURE
from rowmill.recipes.tasks.supervised.ranking_metrics import RocCurve, SortedScores

if TYPE_CHECKING:
    from torch import Tensor

_MARGIN = 1.5  # standard errors, by which a model must beat the constant


class Measured(Protocol):
    """The part of a task that scoring needs."""

    @property
    def objective(self) -> str: ...

    def unthinned(self, targets: Targets) -> Targets: ...

    def row_losses(self, outputs: Tensor, targets: Targets) -> Tensor: ...

    def reported(self, mean_loss: float) -> float: ...

    def measures(self, outputs: Tensor, targets: Targets) -> dict[str, np.ndarray]: ...

    def are_far_apart(self, mean_prediction: float, mean_label: float) -> bool: ...


class _Difference:
    """The sum of a difference between paired values, with its standard error."""

    def __init__(self) -> None:
        self.total, self._rows = 0.0, 0
        self._deviation = 0.0  # the root of the summed squares, which cannot overflow

    def add(self, values: np.ndarray) -> None:
        self._rows += len(values)
        self.total += float(values.sum())
        unit = float(np.abs(values).max(initial=0)) or 1.0
        own = unit * math.sqrt(np.square(values / unit).sum())
        self._deviation = math.hypot(self._deviation, own)

    @property
    def error(self) -> float:
        explained = (self.total / (self._deviation or 1)) ** 2 / self._rows
        return self._deviation * math.sqrt(max(1 - explained, 0))


class Scores:
    """The metrics that are means over rows. A row of weight 2 counts as two rows would.

    Args:
        constant: The outputs of a model that sees no column, with which the loss is compared.
    """

    def __init__(self, task: Measured, constant: Sequence[float] = ()) -> None:
        self._task, self.rows, self.weight, self._loss = task, 0, 0.0, 0.0
        self._sums: Counter[str] = Counter()
        self._constant = torch.tensor(constant, dtype=torch.float64)
        self._gain = _Difference()  # in the loss, over the constant
        self._bias = _Difference()  # of the predictions from the labels

    def add(self, outputs: Tensor, targets: Targets) -> None:
        targets = self._task.unthinned(targets)
        self._collect(outputs.numpy(), targets)
        outputs, weights = outputs.double(), targets.weights_or_ones()
        losses = self._task.row_losses(outputs, targets).numpy()
        self.rows += len(weights)
        self.weight += float(weights.sum())
        self._loss += float((losses * weights).sum())
        measures = self._task.measures(outputs, targets)
        self._sums.update({name: float((own * weights).sum()) for name, own in measures.items()})
        if {"mean_prediction", "mean_label"} <= measures.keys():
            self._bias.add((measures["mean_prediction"] - measures["mean_label"]) * weights)
        if len(self._constant):
            plain = self._task.row_losses(self._constant.expand_as(outputs), targets).numpy()
            self._gain.add((plain - losses) * weights)

    def _collect(self, outputs: np.ndarray, targets: Targets) -> None:
        """Keep what a subclass needs for the metrics that are not means over rows."""

    def result(self) -> Metrics:
        if not self.weight:
            raise ValueError(f"all {self.rows:,} rows to score have the weight 0")
        task = self._task
        result: Metrics = {"rows": self.rows}
        result[task.objective] = task.reported(self._loss / self.weight)
        result |= {name: total / self.weight for name, total in self._sums.items()}
        if {"mean_prediction", "mean_label"} <= result.keys():
            is_sure = abs(self._bias.total) > SURE * self._bias.error
            is_far = task.are_far_apart(result["mean_prediction"], result["mean_label"])
            result["means_agree"] = not (is_sure and is_far)
        if len(self._constant):
            plain = max(self._loss + self._gain.total, 0) / self.weight
            result[f"constant_{task.objective}"] = task.reported(plain)
            result["beats_constant"] = self._gain.total > _MARGIN * self._gain.error
        return result

    def tables(self) -> Metrics:
        """Return what only `evaluate` reports, because it is long."""
        return {}


class BinaryScores(Scores):
    """Adds the AUC and the average precision, which keep four bytes a row, and any weights."""

    def __init__(self, task: Measured, constant: Sequence[float] = ()) -> None:
        super().__init__(task, constant)
        self._logits: tuple[list[np.ndarray], ...] = ([], [])  # of each class
        self._weights: tuple[list[np.ndarray], ...] = ([], [])

    def _collect(self, outputs: np.ndarray, targets: Targets) -> None:
        for label in (0, 1):
            own = targets.labels == label
            self._logits[label].append(outputs[own, 0])
            if targets.weights is not None:
                self._weights[label].append(targets.weights[own])

    def _curve(self) -> RocCurve:
        classes = (
            SortedScores(np.concatenate(logits), np.concatenate(weights) if weights else None)
            for logits, weights in zip(self._logits, self._weights, strict=True)
        )
        return RocCurve(*classes)

    def result(self) -> Metrics:
        means, curve = super().result(), self._curve()
        first = {name: means[name] for name in ("rows", "logloss")}
        return first | {"auc": curve.auc(), "average_precision": curve.average_precision()} | means


class Decisions(NamedTuple):
    """Pairs of a row and a class, each as the two arrays of their numbers."""

    true: tuple[np.ndarray, np.ndarray]
    predicted: tuple[np.ndarray, np.ndarray]
    are_right: np.ndarray  # for each of the true pairs, whether it is predicted too


class Classifying(Measured, Protocol):
    @property
    def classes(self) -> Sequence[str]: ...

    def decisions(self, outputs: np.ndarray, targets: Targets) -> Decisions: ...


class ClassScores(Scores):
    """Adds the precision, recall and F1 of each class that is true or predicted in some row."""

    def __init__(self, task: Classifying, constant: Sequence[float] = ()) -> None:
        super().__init__(task, constant)
        self._classes, self._decide = task.classes, task.decisions
        self._class_rows = np.zeros(len(task.classes), int)
        self._true, self._predicted, self._right = np.zeros((3, len(task.classes)))

    def _collect(self, outputs: np.ndarray, targets: Targets) -> None:
        (rows, true), (predicted_rows, predicted), are_right = self._decide(outputs, targets)
        weights, count = targets.weights_or_ones(), len(self._classes)
        self._class_rows += np.bincount(true, minlength=count)
        self._true += np.bincount(true, weights[rows], count)
        self._right += np.bincount(true[are_right], weights[rows[are_right]], count)
        self._predicted += np.bincount(predicted, weights[predicted_rows], count)

    def _f1(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the classes that occur, and their F1."""
        sums = self._true + self._predicted
        present = np.flatnonzero(sums)
        return present, 2 * self._right[present] / sums[present]

    def result(self) -> Metrics:
        _, f1 = self._f1()
        return super().result() | {"macro_f1": float(f1.mean()) if len(f1) else None}

    def tables(self) -> Metrics:
        classes = [
            {
                "class": self._classes[number],
                "rows": int(self._class_rows[number]),
                "precision": float(self._right[number] / (self._predicted[number] or 1)),
                "recall": float(self._right[number] / (self._true[number] or 1)),
                "f1": float(f1),
            }
            for number, f1 in zip(*self._f1(), strict=True)
        ]
        return {"classes": classes}
