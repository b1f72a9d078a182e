"""The task of ranking a catalogue of items for each user."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from rowmill.recipes.data.reading import matrices
from rowmill.recipes.data.reading.dataset import Data
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.models.folder.record import Metrics
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.settings import EvaluateOptions, ReadOptions, TrainOptions
from rowmill.recipes.tasks.base import Answerer, TaskData, TrainingJob, Update, UpdateJob
from rowmill.recipes.tasks.retrieval.label import RetrievalLabel

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Retrieval(RetrievalLabel):
    options: ClassVar = (
        *("user", "item", "temperature", "split", "half_life", "seen", "neighbours"),
        *("dense_lr", "items", "top", "next"),
    )

    @classmethod
    def is_implied_by(cls, settings: TrainOptions) -> bool:
        return bool(settings.user or settings.item)

    @classmethod
    @contextmanager
    def prepare(cls, job: TrainingJob, earlier: Description | None) -> Iterator[TaskData]:
        from rowmill.recipes.tasks.retrieval import preparing
        from rowmill.recipes.tasks.retrieval.experiment import LogData

        if matrices.has_sparse(job.data):
            given = job.settings
            user, item = given.user or [matrices.USER], given.item or [matrices.ITEM]
            weight = given.weight or matrices.WEIGHT
            job = replace(job, settings=replace(given, user=user, item=item, weight=weight))
        yield LogData(job, preparing.prepare(cls, job, earlier), earlier)

    @classmethod
    def example(cls, rows: int, seed: int) -> tuple[dict[str, list[Any]], dict[str, Any]]:
        """Each user keeps to one of six genres."""
        rng = np.random.default_rng(seed)
        users = rng.integers(48, size=rows)
        items = rng.integers(20, size=rows) * 6 + users % 6
        columns = {"user": [f"u{n}" for n in users], "item": [f"i{n}" for n in items]}
        return columns, {"user": "user", "item": "item"}

    def evaluate(
        self,
        description: Description,
        module: nn.Module,
        data: Data,
        reading: ReadOptions,
        monitor: Monitor,
        options: EvaluateOptions | None = None,
    ) -> Metrics:
        from rowmill.recipes.tasks.retrieval.recommender import Recommender

        recommender = Recommender(description, module)
        return recommender.evaluate(data, options or EvaluateOptions(), monitor, reading)

    def scorer(self, description: Description, module: nn.Module, *, serves: bool) -> Answerer:
        from rowmill.recipes.tasks.retrieval.recommender import Recommender

        return Recommender(description, module, strict=serves)

    def update(self, job: UpdateJob) -> Update:
        from rowmill.recipes.tasks.retrieval.update import LogUpdate

        return LogUpdate(job)

    def vectors(
        self, description: Description, module: nn.Module, column: str
    ) -> tuple[list[str], Tensor] | None:
        from rowmill.recipes.tasks.retrieval.recommender import Recommender

        return Recommender(description, module).vectors(column)
