"""Predicting one of a label's classes."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import polars as pl

from rowmill.recipes.data.features.columns import DistinctCells
from rowmill.recipes.data.features.rows import EncodedRows, Targets
from rowmill.recipes.data.limits import MAX_CLASSES
from rowmill.recipes.data.names import listed, shown
from rowmill.recipes.data.reading.chunk import Chunk
from rowmill.recipes.data.values.identity import class_name, identity
from rowmill.recipes.data.values.lists import PRINTED
from rowmill.recipes.data.values.numbers import MISSING, is_number
from rowmill.recipes.lazy import torch
from rowmill.recipes.models.folder.record import Metrics
from rowmill.recipes.monitor import log
from rowmill.recipes.settings import EvaluateOptions, TrainOptions, flag
from rowmill.recipes.tasks.multilabel import Multilabel
from rowmill.recipes.tasks.supervised.label import (
    LabelSurvey,
    likeliest,
    ranked,
    sigmoid,
)
from rowmill.recipes.tasks.supervised.metrics import BinaryScores, ClassScores, Decisions, Scores
from rowmill.recipes.tasks.supervised.plots import ConfusionPlot, CurvesPlot, Plot
from rowmill.recipes.tasks.supervised.task import SupervisedTask

if TYPE_CHECKING:
    from torch import Tensor

    from rowmill.recipes.tasks.supervised.gate import ClassGate

_TRUE = ("1", "true", "yes", "y", "t")
_FALSE = ("0", "-1", "false", "no", "n", "f")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?")


@dataclass(frozen=True)
class Classification(SupervisedTask):
    kind: ClassVar = "classification"
    options: ClassVar = (*SupervisedTask.options, "positive", "negative_rate", "group", "plot")

    classes: tuple[str, ...]  # of two, the second is the positive one
    negative_rate: float = 1.0  # the share of the negatives that the log kept

    @classmethod
    def survey(cls, sample: pl.Series, settings: TrainOptions) -> LabelSurvey:
        """Without `--task`, labels that are lists of several values mean multilabel."""
        if settings.task or sample.dtype != pl.List or not (sample.list.len() > 1).any():
            return ClassSurvey(sample.name, settings.negative_rate or 1.0)
        for name in ("positive", "negative_rate"):
            if getattr(settings, name) is not None:
                raise ValueError(f"{flag(name)} does not apply to multilabel")
        return Multilabel.survey(sample, settings)

    @classmethod
    def example_labels(cls, signal: np.ndarray) -> list[str]:
        return np.where(signal > 0, "yes", "no").tolist()

    @property
    def is_binary(self) -> bool:
        return len(self.classes) == 2

    @property
    def outputs(self) -> int:
        """Two classes have one logit, that of the second."""
        return 1 if self.is_binary else len(self.classes)

    def describe(self) -> str:
        if not self.is_binary:
            return f"{len(self.classes):,} classes"
        both = f"{shown(self.classes[1])} (positive) or {shown(self.classes[0])}"
        return both if self.negative_rate == 1 else f"{both} (thinned to {self.negative_rate:g})"

    def gate(self) -> ClassGate:
        from rowmill.recipes.tasks.supervised.gate import ClassGate

        return ClassGate(self.classes)

    def check(self, options: EvaluateOptions) -> None:
        for name in ("group", "negative_rate"):
            if getattr(options, name) is not None:
                self._require_two_classes(name)

    def _require_two_classes(self, option: str) -> None:
        if not self.is_binary:
            raise ValueError(
                f"{flag(option)} needs two classes, and the label {shown(self.name)} has "
                f"{len(self.classes):,}"
            )

    def thinned(self, negative_rate: float) -> Self:
        if negative_rate == self.negative_rate:
            return self
        self._require_two_classes("negative_rate")
        return replace(self, negative_rate=negative_rate)

    def thinned_as(self, rows: Iterable[EncodedRows], constant: Sequence[float]) -> Self:
        """The rows are whole if their odds of a positive are nearer the true than the thinned."""
        if self.negative_rate == 1 or not constant:
            return self
        totals, weight = np.zeros(1), 0.0
        for part in rows:
            totals += self.totals(part.targets)
            weight += part.targets.weights_or_ones().sum()
        whole = self.thinned(1.0)
        distances = [abs(own.constant(totals, weight)[0] - constant[0]) for own in (whole, self)]
        return whole if distances[0] < distances[1] else self

    def as_logged(self, outputs: Tensor) -> Tensor:
        """Keeping a tenth of the negatives multiplies every row's odds by ten."""
        return outputs if self.negative_rate == 1 else outputs - math.log(self.negative_rate)

    def unthinned(self, targets: Targets) -> Targets:
        if self.negative_rate == 1:
            return targets
        factors = np.where(targets.labels, 1, 1 / self.negative_rate)
        return targets._replace(weights=targets.weights_or_ones() * factors)

    def training_metric(self, mean_loss: float) -> tuple[str, float]:
        return ("logloss" if self.negative_rate == 1 else "thinned_logloss"), mean_loss

    def encode(self, chunk: Chunk) -> Targets:
        (values, firsts, places), numbers = _cells(chunk, self.name), self._spellings
        found = []
        for value, row in zip(values, firsts, strict=True):
            name = class_name(value)
            found.append(numbers.get(name, numbers.get(identity(name).casefold())))
            if found[-1] is None:
                _refuse_empty(value, where := chunk.where(row), self.name)
                raise ValueError(
                    f"{where}: the label {shown(value)} is not one of the model's classes, which "
                    f"are {listed(self.classes)}"
                )
        return Targets(np.array(found, np.int32).take(places))

    def row_losses(self, outputs: Tensor, targets: Targets) -> Tensor:
        labels = torch.from_numpy(targets.labels)
        if not self.is_binary:
            return torch.nn.functional.cross_entropy(outputs, labels.long(), reduction="none")
        truth = labels.to(outputs.dtype)
        return torch.nn.functional.binary_cross_entropy_with_logits(
            outputs[:, 0], truth, reduction="none"
        )

    def totals(self, targets: Targets) -> np.ndarray:
        totals = np.bincount(targets.labels, targets.weights_or_ones(), len(self.classes))
        return totals[-self.outputs :]

    def constant(self, totals: np.ndarray, weight: float) -> np.ndarray:
        others = max(weight - totals[0], 0) if self.is_binary else totals.mean()
        return np.log((totals + 0.5) / (others + 0.5)) + math.log(self.negative_rate)

    def measures(self, outputs: Tensor, targets: Targets) -> dict[str, np.ndarray]:
        if not self.is_binary:
            return {"accuracy": outputs.numpy().argmax(1) == targets.labels}
        return {
            "accuracy": (outputs[:, 0].numpy() > 0) == targets.labels,
            "mean_prediction": outputs[:, 0].sigmoid().numpy(),
            "mean_label": targets.labels,
        }

    def scores(self, constant: Sequence[float] = ()) -> Scores:
        return (BinaryScores if self.is_binary else ClassScores)(self, constant)

    def decisions(self, outputs: np.ndarray, targets: Targets) -> Decisions:
        rows, predicted = np.arange(len(outputs)), outputs.argmax(1)
        return Decisions((rows, targets.labels), (rows, predicted), predicted == targets.labels)

    def are_far_apart(self, mean_prediction: float, mean_label: float) -> bool:
        is_far = super().are_far_apart
        return is_far(mean_prediction, mean_label) or is_far(1 - mean_prediction, 1 - mean_label)

    def cause_of_bias(self, metrics: Metrics) -> str:
        if metrics["mean_label"] > metrics["mean_prediction"]:
            return "if these rows have only a share of their negatives, give it as --negative-rate"
        if self.negative_rate < 1:
            return (
                f"is --negative-rate right, both for these rows and for training's, where it was "
                f"{self.negative_rate:g}?"
            )
        return "if training had only a share of the negatives, train with --negative-rate"

    def plot(self) -> Plot:
        if self.is_binary:
            return CurvesPlot(lambda targets: targets.labels[:, None])
        return ConfusionPlot(self.classes)

    def columns(self, outputs: np.ndarray, top: int | None = None) -> dict[str, np.ndarray]:
        if self.is_binary:
            if top is None:
                return {"probability": sigmoid(outputs[:, 0])}
            outputs = np.hstack([np.zeros_like(outputs), outputs])
        powers = np.exp(outputs - outputs.max(1, keepdims=True))
        return ranked(self._names, outputs, powers / powers.sum(1, keepdims=True), top)

    def answer(self, outputs: list[float], top: int | None = None) -> dict[str, Any]:
        if top is None and len(outputs) == 1:  # NumPy would take as long as the model does
            return {"probability": 1 / (1 + math.exp(min(-outputs[0], 700)))}
        return super().answer(outputs, top)

    def estimates(self, outputs: Tensor) -> dict[str, Tensor]:
        if self.is_binary:
            return {"probability": outputs[:, 0].sigmoid()}
        return likeliest(outputs, outputs.softmax(1))

    @cached_property
    def _names(self) -> np.ndarray:
        return np.array(self.classes, object)

    @cached_property
    def _spellings(self) -> dict[str, int]:
        """Each class by its name, and by looser spellings that can mean no other."""
        folded = [identity(name).casefold() for name in self.classes]
        counts = Counter(folded)
        numbers = {name: number for number, name in enumerate(folded) if counts[name] == 1}
        if self.is_binary:
            for false, true in (self.classes, self.classes[::-1]):
                if false.casefold() in _FALSE and true.casefold() in _TRUE:
                    numbers |= dict.fromkeys(("0", "false", "no"), self.classes.index(false))
                    numbers |= dict.fromkeys(("1", "true", "yes"), self.classes.index(true))
        return numbers | {name: number for number, name in enumerate(self.classes)}


def _cells(chunk: Chunk, name: str) -> DistinctCells:
    if chunk.holds_lists(name) and (several := chunk.cells[name].list.len() > 1).any():
        raise ValueError(
            f"{chunk.where(several.arg_true()[0])}: the label {shown(name)} has several values, "
            "and a classifier learns one for each row; train with --task multilabel"
        )
    return DistinctCells.of(chunk, name)


def _refuse_empty(value: str, where: str, name: str) -> None:
    if not value:
        raise ValueError(f"{where}: the label {shown(name)} is empty")


class ClassSurvey:
    """Collects the classes, and refuses a column that cannot be a label as soon as that shows."""

    def __init__(self, name: str, negative_rate: float) -> None:
        self.name, self.negative_rate = name, negative_rate
        self.counts: Counter[str] = Counter()
        self.first_seen: dict[str, str] = {}
        self._numbers: dict[str, int] = {}

    def add(self, chunk: Chunk, weights: np.ndarray | None = None) -> Targets:
        (values, firsts, places), found = _cells(chunk, self.name), []
        for value, row, count in zip(values, firsts, np.bincount(places).tolist(), strict=True):
            name = class_name(value)
            _refuse_empty(value, chunk.where(row), self.name)
            self.counts[name] += count
            self.first_seen.setdefault(name, chunk.where(row))
            found.append(self._numbers.setdefault(name, len(self._numbers)))
            if len(self.counts) > MAX_CLASSES:
                raise ValueError(
                    f"{chunk.where(row)}: the label {shown(self.name)} has more than "
                    f"{MAX_CLASSES:,} classes, which is the limit; is it an id or a measurement?"
                    + _regression_hint(list(self.counts))
                )
        return Targets(np.array(found, np.int32).take(places))

    def final(self, task: Classification, provisional: Targets) -> Targets:
        classes = {name: number for number, name in enumerate(task.classes)}
        if unknown := [name for name in self._numbers if name not in classes]:
            raise ValueError(
                f"{self.first_seen[unknown[0]]}: the label {shown(unknown[0])} is not one of the "
                f"model's classes, which are {listed(task.classes)}"
            )
        numbers = np.array([classes[name] for name in self._numbers], np.int32)
        return Targets(numbers[provisional.labels])

    @classmethod
    def merged(cls, surveys: Sequence[ClassSurvey]) -> ClassSurvey:
        whole = cls(surveys[0].name, surveys[0].negative_rate)
        for survey in surveys:
            whole.counts += survey.counts
            whole.first_seen = survey.first_seen | whole.first_seen
        return whole

    def task(self, positive: str | None) -> Classification:
        classes = sorted(self.counts)
        if all(map(_NUMBER.fullmatch, classes)):
            classes.sort(key=lambda name: float(name.replace(",", ".")))
        self._check(classes)
        if positive is not None:
            if len(classes) != 2 or class_name(positive) not in classes:
                raise ValueError(
                    f"--positive must name one of two classes, and the label has {listed(classes)}"
                )
            classes.sort(key=lambda name: name == class_name(positive))
        elif len(classes) == 2 and _negates(classes[1].casefold(), classes[0].casefold()):
            classes.reverse()
        return Classification(self.name, tuple(classes)).thinned(self.negative_rate)

    def _check(self, classes: list[str]) -> None:
        name, rows = shown(self.name), self.counts.total()
        if len(classes) == 1:
            raise ValueError(
                f"{self.first_seen[classes[0]]} onward: the label {name} has a single class, "
                f"{shown(classes[0])}, in all {rows:,} rows; training needs two or more"
            )
        if len(classes) > max(20, rows / 2):
            raise ValueError(
                f"the label {name} has {len(classes):,} different values in {rows:,} rows; "
                "it must be a class, not an id or a measurement" + _regression_hint(classes)
            )
        words = [c for c in classes if not _NUMBER.fullmatch(c) and c not in ("true", "false")]
        if len(words) == 1 and len(classes) > 2 and words[0].lower() in MISSING:
            raise ValueError(
                f"{self.first_seen[words[0]]}: the label {name} is missing ({shown(words[0])})"
            )
        if _are_lists(classes):
            log.warning(
                f"the label {name} holds lists, and each whole list is taken for one class; "
                "to predict their items, pass --task multilabel"
            )
        if len({c.casefold() for c in classes}) < len(classes):
            log.warning(f"the label {name} has classes that differ only in case; they stay apart")
        if lone := [c for c in classes if self.counts[c] == 1 and rows > 20 * len(classes)]:
            log.warning(
                f"{self.first_seen[lone[0]]}: the only row of the class {shown(lone[0])}"
                + (f"; {len(lone) - 1:,} more classes have a single row" if lone[1:] else "")
            )


def _are_lists(classes: list[str]) -> bool:
    """Whether they are printed lists, or some join other classes with bars."""
    if pl.Series(classes).str.contains(PRINTED).all():
        return any("," in name for name in classes)
    known = set(classes)
    return any("|" in name and known.intersection(name.split("|")) for name in classes)


def _regression_hint(classes: list[str]) -> str:
    are_numbers = is_number(pl.Series(classes)).all()
    return " (to predict a number, pass --task regression)" if are_numbers else ""


def _negates(name: str, other: str) -> bool:
    """Whether `name` is the negative of the two, as `not_clicked` and `unpaid` are."""
    pattern = rf"(not|non|no|un|dis|in)[\W_]?{re.escape(other)}|(not|non|no)([\W_].*)?|negative"
    return name in _FALSE[2:] or bool(re.fullmatch(pattern, name))
