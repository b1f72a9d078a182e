"""The record of how a model was trained. Prediction needs none of it, and resuming needs all."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

from rowmill.recipes.settings import TrainOptions

Json = dict[str, Any]
Metrics = dict[str, Any]  # by name. Counts are integers, and an undefined metric is None.
Choices = dict[str, Any]  # what a trial chose: options by name, and a task's own switches
Tuning = dict[str, Any]  # what a task fitted to the validation rows after training

_CURVE_POINTS = 10  # in an epoch


@dataclass(frozen=True)
class RunPlan:
    """What is decided before the rows are encoded. An unfinished run keeps its own."""

    trials: int = 0  # the most settings to try; 0 for a single run without a search
    share: float = 0.0  # of the rows, held out for validation
    uses_all_rows: bool = False  # whether the saved model learns from the held-out rows too


@dataclass
class Progress:
    """Where the trainer stands. With the weights and the optimizers, it lets training go on."""

    epoch: int = 0  # the current one, from 0
    step: int = 0  # finished in the current epoch
    improved_at: float = 0.0  # the epochs done at the latest improvement
    best: Metrics | None = None  # the best check, with its `epoch`
    history: list[Metrics] = field(default_factory=list)  # every check
    curve: list[list[float]] = field(default_factory=list)  # [epoch, summed loss, rows]
    rows: int = 0
    seconds: float = 0.0

    def add_step(self, loss: float, rows: int, steps: int) -> None:
        """Note a step with this mean loss. An epoch has `steps` of them."""
        epoch = self.epoch + (self.step * _CURVE_POINTS // steps + 1) / _CURVE_POINTS
        if not self.curve or self.curve[-1][0] != epoch:
            self.curve.append([epoch, 0.0, 0])
        self.curve[-1][1] += loss * rows
        self.curve[-1][2] += rows
        self.step += 1
        self.rows += rows

    def epoch_loss(self) -> float:
        """Return the mean training loss of the current epoch so far."""
        own = [point for point in self.curve if point[0] > self.epoch]
        return sum(total for _, total, _ in own) / sum(rows for _, _, rows in own)

    @property
    def checked_at(self) -> float:
        return self.history[-1]["epoch"] if self.history else 0.0

    @property
    def best_at(self) -> float:
        return self.best["epoch"] if self.best else math.inf


@dataclass(frozen=True)
class SearchTrial:
    chosen: Choices
    validation: Metrics  # empty if the trial diverged
    tuning: Tuning
    progress: Progress

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        progress = Progress(**stored["progress"])
        return cls(stored["chosen"], stored["validation"], stored["tuning"], progress)


@dataclass(frozen=True)
class Summary:
    """What `train` reports of a finished run."""

    validation: Metrics
    train_rows: int
    learnt_rows: int
    epochs: int
    best_epoch: int
    rows_per_second: int
    precision: str
    chosen: Choices
    trials: list[Metrics]  # each one's choices and validation metrics


@dataclass(frozen=True)
class Updates:
    count: int = 0
    rows: int = 0


@dataclass(frozen=True)
class RunRecord:
    settings: TrainOptions = field(default_factory=TrainOptions)  # as the user gave them
    filled_in: tuple[str, ...] = ()  # the settings that the user may have left out instead
    data: tuple[str, ...] = ()  # the digests of the encoded rows
    plan: RunPlan = RunPlan()
    trials: tuple[SearchTrial, ...] = ()  # that are finished, while the run is not
    summary: Summary | None = None  # once the run is finished
    history: tuple[Metrics, ...] = ()  # the checks of the chosen trial
    updates: Updates = Updates()

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        parts: Json = {
            "settings": TrainOptions(**stored["settings"]),
            "plan": RunPlan(**stored["plan"]),
            "trials": tuple(map(SearchTrial.from_json, stored["trials"])),
            "summary": stored["summary"] and Summary(**stored["summary"]),
            "updates": Updates(**stored["updates"]),
        }
        lists: Json = {name: tuple(v) for name, v in stored.items() if isinstance(v, list)}
        return cls(**stored | lists | parts)

    def chosen_settings(self) -> TrainOptions:
        """Return the settings with which the finished model was trained."""
        assert self.summary is not None
        return self.settings.choosing(self.summary.chosen)
