"""The base class of the tasks that predict a label for each row."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from rowmill.recipes.data.reading.dataset import Data
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.models.folder.record import Metrics
from rowmill.recipes.monitor import Monitor, log
from rowmill.recipes.settings import EvaluateOptions, ReadOptions
from rowmill.recipes.tasks.base import Answerer, TaskData, TrainingJob, Update, UpdateJob
from rowmill.recipes.tasks.supervised import preparing
from rowmill.recipes.tasks.supervised.label import RowLabel, with_label
from rowmill.recipes.tasks.supervised.plots import Plot

if TYPE_CHECKING:
    from torch import nn

    from rowmill.recipes.tasks.supervised.gate import LabelGate


@dataclass(frozen=True)
class SupervisedTask(RowLabel):
    """Trains, evaluates and serves any `RowLabel`, whose abstract methods a subclass supplies."""

    options: ClassVar[tuple[str, ...]] = (
        *("label", "features", "model", "hidden", "dense_lr", "vectors", "freeze"),
        *("importance", "by"),
    )

    @classmethod
    @contextmanager
    def prepare(cls, job: TrainingJob, earlier: Description | None) -> Iterator[TaskData]:
        with ExitStack() as stack:
            rows = preparing.prepare(cls, job, earlier, stack)  # which needs no torch
            from rowmill.recipes.tasks.supervised.experiment import RowData

            yield RowData(job, rows, stack)

    @classmethod
    def example(cls, rows: int, seed: int) -> tuple[dict[str, list[Any]], dict[str, Any]]:
        rng = np.random.default_rng(seed)
        shop, price = rng.integers(12, size=rows), rng.normal(size=rows).round(2)
        signal = shop % 3 - 1 + price / 2 + rng.normal(0, 0.3, rows)
        columns = {"shop": [f"s{number}" for number in shop], "price": price.tolist()}
        return columns | {"y": cls.example_labels(signal)}, {"label": "y"}

    def evaluate(
        self,
        description: Description,
        module: nn.Module,
        data: Data,
        reading: ReadOptions,
        monitor: Monitor,
        options: EvaluateOptions | None = None,
    ) -> Metrics:
        from rowmill.recipes.tasks.supervised import evaluation

        monitor.stage("Evaluating")
        self.check(options := options or EvaluateOptions())
        plot = self.plot() if options.plot else None
        description = with_label(description, self.thinned(options.negative_rate or 1.0))
        return evaluation.evaluate(description, module, data, reading, monitor, options, plot)

    def check(self, options: EvaluateOptions) -> None:
        """Refuse an option that the task takes, but that this model of it cannot honour."""

    def plot(self) -> Plot:
        """Return what collects and draws the picture, if "plot" is among the task's `options`."""
        raise NotImplementedError

    def warn_if_useless(self, metrics: Metrics, split: str = "") -> None:
        rows, name = f"{split} rows".strip(), self.objective
        # After validation, the saved model may still be calibrated, or learn from those rows.
        if metrics.get("means_agree") is False and split != "validation":
            log.warning(
                f"the mean prediction, {metrics['mean_prediction']:.4g}, is far from the mean "
                f"label, {metrics['mean_label']:.4g}, on the {metrics['rows']:,} {rows}; "
                + self.cause_of_bias(metrics)
            )
        if metrics.get("beats_constant") is False:
            log.warning(
                f"the model does not clearly beat a constant prediction on the {metrics['rows']:,} "
                f"{rows}: its {name} is {metrics[name]:.4g}, and the constant's is "
                f"{metrics[f'constant_{name}']:.4g}"
            )

    def cause_of_bias(self, metrics: Metrics) -> str:
        """Suggest why the mean prediction is far from the mean label."""
        return "do they differ from the training rows?"

    def update(self, job: UpdateJob) -> Update:
        from rowmill.recipes.tasks.supervised.update import RowUpdate

        return RowUpdate(job, self.gate())

    def gate(self) -> LabelGate:
        """Return what refuses an update's bad labels. This one suits any task."""
        from rowmill.recipes.tasks.supervised.gate import LabelGate

        return LabelGate()

    def scorer(self, description: Description, module: nn.Module, *, serves: bool) -> Answerer:
        from rowmill.recipes.tasks.records.candidates import CandidateScorer, JoiningScorer

        kind = JoiningScorer if description.schema.side_tables else CandidateScorer
        return kind(description.schema, module, is_ours=serves)
