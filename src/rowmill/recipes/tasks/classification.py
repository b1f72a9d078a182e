"""Predicting one of a label's classes."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import polars as pl
from torch import Tensor

from rowmill.recipes.limits import MAX_CLASSES
from rowmill.recipes.monitor import log
from rowmill.recipes.names import listed, shown
from rowmill.recipes.reading.chunk import Chunk
from rowmill.recipes.reading.numbers import MISSING
from rowmill.recipes.tasks import metrics

_TRUE = ("1", "true", "yes", "y", "t")
_FALSE = ("0", "-1", "false", "no", "n", "f")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?")


def canonical(label: str) -> str:
    """One spelling for `1`, `+1`, `1.0` and `1e+00`; `yes` and `Yes`; `>50K` and `>50K.`."""
    if re.fullmatch(r"[+-]?[0-9](?:\.[0-9]+)?[eE]\+0[0-9]", label):  # as `numpy.savetxt` writes
        label = f"{Decimal(label):f}"
    if whole := re.fullmatch(r"\+?(-?[0-9]+)(?:[.,]0*)?", label):
        return whole[1]
    if re.search(r"\w\.$", label):
        label = label[:-1]
    return label.lower() if label.lower() in ("true", "false", "yes", "no") else label


@dataclass(frozen=True)
class Classification:
    """The task: all that depends on what the label is. The rest only passes its arrays on."""

    name: str
    classes: tuple[str, ...]  # of two, the second is the positive one

    @property
    def is_binary(self) -> bool:
        return len(self.classes) == 2

    @property
    def outputs(self) -> int:
        """Two classes have one logit, that of the second."""
        return 1 if self.is_binary else len(self.classes)

    def describe(self) -> str:
        if self.is_binary:
            return f"{shown(self.classes[1])} (positive) or {shown(self.classes[0])}"
        return f"{len(self.classes):,} classes"

    def encode(self, chunk: Chunk) -> np.ndarray:
        cells, numbers = _cells(chunk, self.name), self._spellings()
        found = {}
        for value in cells.unique(maintain_order=True):
            found[value] = numbers.get(canonical(value), numbers.get(canonical(value).casefold()))
            if found[value] is None:
                where = chunk.where((cells == value).arg_true()[0])
                _refuse_empty(value, where, self.name)
                raise ValueError(
                    f"{where}: the label {shown(value)} is not one of the model's classes, which "
                    f"are {listed(self.classes)}"
                )
        return cells.replace_strict(found, return_dtype=pl.Int32).to_numpy()

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return metrics.loss(outputs, labels)

    def scores(self) -> metrics.Scores:
        return metrics.Scores()

    def predictions(self, outputs: Tensor) -> pl.DataFrame:
        if self.is_binary:
            return pl.DataFrame({"probability": outputs[:, 0].sigmoid().numpy()})
        probability, best = outputs.softmax(1).max(1)
        label = pl.Series(self.classes).gather(best.numpy())
        return pl.DataFrame({"label": label, "probability": probability.numpy()})

    def _spellings(self) -> dict[str, int]:
        """Each class by its name, and by looser spellings that can mean no other."""
        folded = Counter(name.casefold() for name in self.classes)
        numbers = {c.casefold(): i for i, c in enumerate(self.classes) if folded[c.casefold()] == 1}
        if self.is_binary:
            for false, true in (self.classes, self.classes[::-1]):
                if false.casefold() in _FALSE and true.casefold() in _TRUE:
                    numbers |= dict.fromkeys(("0", "false", "no"), self.classes.index(false))
                    numbers |= dict.fromkeys(("1", "true", "yes"), self.classes.index(true))
        return numbers | {name: number for number, name in enumerate(self.classes)}


def _cells(chunk: Chunk, name: str) -> pl.Series:
    cells = chunk.cells[name]
    if cells.dtype == pl.List and (several := cells.list.len() > 1).any():
        raise ValueError(
            f"{chunk.where(several.arg_true()[0])}: the label {shown(name)} has several values, "
            "and a classifier learns one for each row"
        )
    return chunk.text(name)


def _refuse_empty(value: str, where: str, name: str) -> None:
    if not value:
        raise ValueError(f"{where}: the label {shown(name)} is empty")


class LabelSurvey:
    """Collects the classes, and refuses a column that cannot be a label as soon as that shows."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.counts: Counter[str] = Counter()
        self.first_seen: dict[str, str] = {}
        self._numbers: dict[str, int] = {}

    def add(self, chunk: Chunk) -> np.ndarray:
        """Provisional class numbers for the chunk's rows, which `renumbering` makes final."""
        cells, found = _cells(chunk, self.name), {}
        numbered = pl.DataFrame({"value": cells}).with_row_index("row")
        groups = numbered.group_by("value", maintain_order=True).agg(pl.first("row"), pl.len())
        for value, row, count in groups.iter_rows():
            name = canonical(value)
            _refuse_empty(value, chunk.where(row), self.name)
            self.counts[name] += count
            self.first_seen.setdefault(name, chunk.where(row))
            found[value] = self._numbers.setdefault(name, len(self._numbers))
            if len(self.counts) > MAX_CLASSES:
                raise ValueError(
                    f"{chunk.where(row)}: the label {shown(self.name)} has more than "
                    f"{MAX_CLASSES:,} classes, which is the limit; is it an id or a measurement?"
                )
        return cells.replace_strict(found, return_dtype=pl.Int32).to_numpy()

    def renumbering(self, task: Classification) -> np.ndarray:
        """The task's class for each provisional number."""
        classes = {name: number for number, name in enumerate(task.classes)}
        if unknown := [name for name in self._numbers if name not in classes]:
            raise ValueError(
                f"{self.first_seen[unknown[0]]}: the label {shown(unknown[0])} is not one of the "
                f"model's classes, which are {listed(task.classes)}"
            )
        return np.array([classes[name] for name in self._numbers], np.int32)

    @classmethod
    def merged(cls, surveys: Sequence["LabelSurvey"]) -> "LabelSurvey":
        """What several ranks found together."""
        whole = cls(surveys[0].name)
        for survey in surveys:
            whole.counts += survey.counts
            whole.first_seen = survey.first_seen | whole.first_seen
        return whole

    def label(self, positive: str | None) -> Classification:
        classes = sorted(self.counts)
        if all(map(_NUMBER.fullmatch, classes)):
            classes.sort(key=lambda name: float(name.replace(",", ".")))
        self._check(classes)
        if positive is not None:
            if len(classes) != 2 or canonical(positive) not in classes:
                raise ValueError(
                    f"--positive must name one of two classes, and the label has {listed(classes)}"
                )
            classes.sort(key=lambda name: name == canonical(positive))
        elif len(classes) == 2 and _negates(classes[1].casefold(), classes[0].casefold()):
            classes.reverse()
        return Classification(self.name, tuple(classes))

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
                "it must be a class, not an id or a measurement"
            )
        words = [c for c in classes if not _NUMBER.fullmatch(c) and c not in ("true", "false")]
        if len(words) == 1 and len(classes) > 2 and words[0].lower() in MISSING:
            raise ValueError(
                f"{self.first_seen[words[0]]}: the label {name} is missing ({shown(words[0])})"
            )
        if len({c.casefold() for c in classes}) < len(classes):
            log.warning(f"the label {name} has classes that differ only in case; they stay apart")
        if lone := [c for c in classes if self.counts[c] == 1 and rows > 20 * len(classes)]:
            log.warning(
                f"{self.first_seen[lone[0]]}: the only row of the class {shown(lone[0])}"
                + (f"; {len(lone) - 1:,} more classes have a single row" if lone[1:] else "")
            )


def _negates(name: str, other: str) -> bool:
    """Whether `name` is the negative of the two, as `not_clicked` and `unpaid` are."""
    pattern = rf"(not|non|no|un|dis|in)[\W_]?{re.escape(other)}|(not|non|no)([\W_].*)?|negative"
    return name in _FALSE[2:] or bool(re.fullmatch(pattern, name))
