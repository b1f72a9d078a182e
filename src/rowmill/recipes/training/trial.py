"""One run of a search. What is validated and kept is a running average of the weights."""

import copy
import math
from collections.abc import Iterator

import torch

from rowmill.recipes.data.spool import Spool
from rowmill.recipes.models.base import TableModel
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.ranks import RankGroup
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.tasks.supervised import feeding, scoring
from rowmill.recipes.tasks.supervised.feeding import ValidationRows
from rowmill.recipes.training.learner import Learner

_SAMPLES = 16  # of the weights in an epoch
_RECENCY = 3  # The n-th sample counts about as n to this power does.
_MIN_GAIN = 0.0005  # of the validation loss
_MIN_PATIENCE_STEPS = 40  # An epoch of fewer steps says too little about the next.


class AveragedRun:
    """The average needs no schedule of rates, so a run can stop, and be repeated, at any point."""

    def __init__(
        self,
        model: TableModel,
        description: Description,
        settings: TrainOptions,
        rows: Spool,
        monitor: Monitor,
    ) -> None:
        self.description, self._rows, self._monitor = description, rows, monitor
        self._average = copy.deepcopy(model).eval()
        self._best: list[torch.Tensor] = []
        self.learner = Learner(model, description.schema.label, settings, len(rows), RankGroup())
        self._steps = math.ceil(len(rows) / self.learner.batch_size)

    def run(self, held: ValidationRows) -> None:
        """Train until validation stops improving, and leave the best average in the model."""
        progress, task, settings = self.learner.progress, self.learner.task, self.learner.settings
        assert settings.patience is not None
        patience = settings.patience * max(_MIN_PATIENCE_STEPS / self._steps, 1)
        checks = 4 if task.outputs <= 20 else 1  # in an epoch
        checked = gained = 0.0
        for epoch in self._train("Epoch"):
            if int(epoch * checks) == int(checked * checks):
                continue
            checked, parts = epoch, held.for_model(self.description.schema)
            record = {
                "epoch": epoch,
                f"train_{task.objective}": task.reported(progress.epoch_loss()),
            }
            record |= scoring.score(self._average, task.scores(), parts)
            progress.history.append(record)
            loss, best = record[task.objective], (progress.best or {}).get(task.objective, math.inf)
            if loss < best:
                progress.best, self._best = record, self._averaged()
            gained = epoch if loss < best * (1 - _MIN_GAIN) else gained
            is_over = epoch >= min(gained + patience, settings.epochs)
            if is_over or epoch.is_integer():
                self._monitor.checked(record)
            if is_over:
                break
        self.keep_best()

    def repeat(self, epochs: float) -> None:
        """Train for as long as an earlier run did best with, and leave the average in the model."""
        next(epoch for epoch in self._train("All rows, epoch") if epoch >= epochs)
        self._best = self._averaged()
        self.keep_best()

    @torch.no_grad()
    def keep_best(self) -> None:
        self.learner.set_training(False)
        for parameter, best in zip(self.learner.model.parameters(), self._best, strict=True):
            parameter.copy_(best)

    def _averaged(self) -> list[torch.Tensor]:
        return [parameter.detach().clone() for parameter in self._average.parameters()]

    def _train(self, title: str) -> Iterator[float]:
        """Take steps without end, and give the epochs so far whenever the average has changed."""
        learner, progress, steps, samples = self.learner, self.learner.progress, self._steps, 0
        learner.set_training(True)
        while True:
            self._monitor.stage(f"{title} {progress.epoch + 1}")
            place = learner.batch_size, learner.settings.seed, progress.epoch
            for rows in feeding.batches(self._rows, self.description.schema, *place):
                progress.record(learner.step(rows), len(rows), steps)
                self._monitor.advance(len(rows), progress.step / steps)
                if progress.step * _SAMPLES // steps > (progress.step - 1) * _SAMPLES // steps:
                    self._blend((_RECENCY + 1) / (_RECENCY + (samples := samples + 1)))
                    yield progress.epoch + progress.step / steps
            progress.epoch, progress.step = progress.epoch + 1, 0

    @torch.no_grad()
    def _blend(self, share: float) -> None:
        pairs = zip(self._average.parameters(), self.learner.model.parameters(), strict=True)
        for average, latest in pairs:
            average.lerp_(latest, share)
