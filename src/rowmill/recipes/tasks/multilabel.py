"""Predicting any number of a row's labels, each with a probability of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import polars as pl

from rowmill.recipes.data.features.rows import Ragged, Targets
from rowmill.recipes.data.limits import MAX_CLASSES
from rowmill.recipes.data.names import shown
from rowmill.recipes.data.reading.chunk import Chunk
from rowmill.recipes.data.values import lists
from rowmill.recipes.data.values.identity import class_name
from rowmill.recipes.lazy import torch
from rowmill.recipes.monitor import log
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.tasks.supervised.label import (
    LabelSurvey,
    best_of,
    likeliest,
    ranked,
    sigmoid,
)
from rowmill.recipes.tasks.supervised.metrics import ClassScores, Decisions, Scores
from rowmill.recipes.tasks.supervised.plots import CurvesPlot, Plot
from rowmill.recipes.tasks.supervised.task import SupervisedTask

if TYPE_CHECKING:
    from torch import Tensor

    from rowmill.recipes.tasks.supervised.gate import ClassGate


@dataclass(frozen=True)
class Multilabel(SupervisedTask):
    """`Targets.lists` has a row's known labels. `Targets.labels` counts the unknown ones too."""

    kind: ClassVar = "multilabel"
    options: ClassVar = (*SupervisedTask.options, "plot")

    classes: tuple[str, ...]
    marks: str  # that may join the labels in a cell

    @classmethod
    def survey(cls, sample: pl.Series, settings: TrainOptions) -> LabelSurvey:
        marks = lists.choose_marks(sample)
        is_cut_at_spaces = marks.startswith(" ") and sample.dtype == pl.String
        if is_cut_at_spaces and len(cut := sample.filter(sample.str.contains(" "))):
            log.warning(
                f"the label {shown(sample.name)} is cut at spaces, so {shown(cut[0])} is several "
                "labels; if a label has spaces in it, join the labels with | or store them as lists"
            )
        return MultilabelSurvey(sample.name, marks)

    @classmethod
    def example_labels(cls, signal: np.ndarray) -> list[str]:
        return np.select([signal < -0.5, signal < 0.5], ["low", "low|high"], "high").tolist()

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def describe(self) -> str:
        return f"any of {len(self.classes):,} labels"

    def gate(self) -> ClassGate:
        from rowmill.recipes.tasks.supervised.gate import ClassGate

        return ClassGate(self.classes)

    def encode(self, chunk: Chunk) -> Targets:
        numbers = dict(self._numbers)
        found = _numbered(chunk, self.name, self.marks, numbers)
        ids, rows = _pairs(found)
        known = ids < self.outputs
        lengths = np.bincount(rows[known], minlength=len(chunk))
        return Targets(found.labels, Ragged.of(ids[known], lengths))

    def row_losses(self, outputs: Tensor, targets: Targets) -> Tensor:
        truth = torch.from_numpy(self._truth(targets)).to(outputs.dtype)
        return torch.nn.functional.binary_cross_entropy_with_logits(
            outputs, truth, reduction="none"
        ).sum(1)

    def totals(self, targets: Targets) -> np.ndarray:
        ids, rows = _pairs(targets)
        return np.bincount(ids, targets.weights_or_ones()[rows], self.outputs)

    def constant(self, totals: np.ndarray, weight: float) -> np.ndarray:
        return np.log((totals + 0.5) / (np.maximum(weight - totals, 0) + 0.5))

    def measures(self, outputs: Tensor, targets: Targets) -> dict[str, np.ndarray]:
        hits = np.take_along_axis(self._truth(targets), best_of(outputs.numpy(), 5), 1)
        found = hits.sum(1, dtype=float)
        return {
            "precision@1": hits[:, 0],
            "precision@5": found / hits.shape[1],
            # A row without labels has none to miss.
            "recall@5": np.where(targets.labels, found / np.maximum(targets.labels, 1), 1),
            "mean_prediction": outputs.sigmoid().sum(1).numpy(),
            "mean_label": targets.labels,
        }

    def scores(self, constant: Sequence[float] = ()) -> Scores:
        return ClassScores(self, constant)

    def decisions(self, outputs: np.ndarray, targets: Targets) -> Decisions:
        """A label is predicted where its probability is over a half."""
        ids, rows = _pairs(targets)
        predicted_rows, predicted = np.divmod(np.flatnonzero(outputs > 0), self.outputs)
        return Decisions((rows, ids), (predicted_rows, predicted), outputs[rows, ids] > 0)

    def plot(self) -> Plot:
        return CurvesPlot(self._truth)

    def columns(self, outputs: np.ndarray, top: int | None = None) -> dict[str, np.ndarray]:
        return ranked(self._names, outputs, sigmoid(outputs), top)

    def estimates(self, outputs: Tensor) -> dict[str, Tensor]:
        return likeliest(outputs, outputs.sigmoid())

    def _truth(self, targets: Targets) -> np.ndarray:
        ids, rows = _pairs(targets)
        truth = np.zeros((len(targets.labels), self.outputs), np.float32)
        truth[rows, ids] = 1
        return truth

    @cached_property
    def _names(self) -> np.ndarray:
        return np.array(self.classes, object)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes)}


def _pairs(targets: Targets) -> tuple[np.ndarray, np.ndarray]:
    """Every label, and its row."""
    assert targets.lists is not None
    return targets.lists.ids, np.arange(len(targets.labels)).repeat(targets.lists.lengths)


def _numbered(chunk: Chunk, name: str, marks: str, numbers: dict[str, int]) -> Targets:
    """Each row's distinct labels by their `numbers`, to which new ones are added."""
    items, rows = chunk.items(name, marks)
    distinct = items.unique(maintain_order=True)
    found = {item: numbers.setdefault(class_name(item), len(numbers)) for item in distinct}
    ids = items.replace_strict(found, return_dtype=pl.Int64).to_numpy() if found else rows
    rows, ids = np.divmod(np.unique(rows * len(numbers) + ids), max(len(numbers), 1))
    lengths = np.bincount(rows, minlength=len(chunk))
    return Targets(lengths.astype(np.int32), Ragged.of(ids.astype(np.int32), lengths))


class MultilabelSurvey:
    def __init__(self, name: str, marks: str) -> None:
        self.name, self.marks = name, marks
        self.numbers: dict[str, int] = {}

    def add(self, chunk: Chunk, weights: np.ndarray | None = None) -> Targets:
        targets = _numbered(chunk, self.name, self.marks, self.numbers)
        if len(self.numbers) > MAX_CLASSES:
            raise ValueError(
                f"{chunk.where(len(chunk) - 1)} and before: the label {shown(self.name)} has more "
                f"than {MAX_CLASSES:,} different values, which is the limit"
            )
        return targets

    @classmethod
    def merged(cls, surveys: Sequence[MultilabelSurvey]) -> MultilabelSurvey:
        whole = cls(surveys[0].name, surveys[0].marks)
        whole.numbers = {name: 0 for survey in surveys for name in survey.numbers}
        return whole

    def task(self, positive: str | None) -> Multilabel:
        if not self.numbers:
            raise ValueError(f"the label {shown(self.name)} is empty in every row")
        return Multilabel(self.name, tuple(sorted(self.numbers)), self.marks)

    def final(self, task: Multilabel, provisional: Targets) -> Targets:
        known = {name: number for number, name in enumerate(task.classes)}
        numbers = np.array([known.get(name, -1) for name in self.numbers], np.int32)
        ids, rows = _pairs(provisional)
        ids = numbers[ids]
        # In one order within a row, whatever the order in which the labels were first met.
        order = np.lexsort((ids, rows))
        order = order[ids[order] >= 0]
        lengths = np.bincount(rows[order], minlength=len(provisional.labels))
        return Targets(provisional.labels, Ragged.of(ids[order], lengths))
