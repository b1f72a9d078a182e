"""The base class of the tasks that predict a label for each row."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import nn

from rowmill.recipes.data.reading.dataset import Data
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.models.folder.record import Metrics
from rowmill.recipes.monitor import Monitor, log
from rowmill.recipes.settings import EvaluateOptions, ReadOptions
from rowmill.recipes.tasks.base import Answerer, TaskData, TrainingJob, Update, UpdateJob
from rowmill.recipes.tasks.records.scorer import RecordScorer
from rowmill.recipes.tasks.supervised import preparing, scoring
from rowmill.recipes.tasks.supervised.experiment import RowData
from rowmill.recipes.tasks.supervised.gate import LabelGate
from rowmill.recipes.tasks.supervised.importance import Importance
from rowmill.recipes.tasks.supervised.label import RowLabel
from rowmill.recipes.tasks.supervised.new_data import labelled_rows
from rowmill.recipes.tasks.supervised.update import RowUpdate


@dataclass(frozen=True)
class SupervisedTask(RowLabel):
    """Trains, evaluates and serves any `RowLabel`, whose abstract methods a subclass supplies."""

    options: ClassVar[tuple[str, ...]] = (
        *("label", "features", "model", "hidden", "dense_lr", "vectors", "freeze"),
        "importance",
    )

    @classmethod
    @contextmanager
    def prepare(cls, job: TrainingJob, earlier: Description | None) -> Iterator[TaskData]:
        with ExitStack() as stack:
            yield RowData(job, preparing.prepare(cls, job, earlier, stack), stack)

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
        monitor.stage("Evaluating")
        scorer, scores = scoring.Scorer(module, self), self.scores(description.constant)
        sample = Importance(description) if options and options.importance else None
        for chunk, rows in labelled_rows(description, data, reading, monitor):
            for piece, outputs in scorer(rows, chunk.done):
                scores.add(outputs, rows.targets.take(piece))
            if sample:
                sample.add(rows)
        return scores.result() | ({"importance": sample.result(module)} if sample else {})

    def warn_if_useless(self, metrics: Metrics, split: str = "") -> None:
        if metrics.get("beats_constant") is False:
            rows, name = f"{split} rows".strip(), self.objective
            log.warning(
                f"the model does not clearly beat a constant prediction on the {metrics['rows']:,} "
                f"{rows}: its {name} is {metrics[name]:.4g}, and the constant's is "
                f"{metrics[f'constant_{name}']:.4g}"
            )

    def update(self, job: UpdateJob) -> Update:
        return RowUpdate(job, self.gate())

    def gate(self) -> LabelGate:
        """Return what refuses an update's bad labels. This one suits any task."""
        return LabelGate()

    def scorer(self, description: Description, module: nn.Module, *, serves: bool) -> Answerer:
        return RecordScorer(description.schema, module, is_ours=serves)
