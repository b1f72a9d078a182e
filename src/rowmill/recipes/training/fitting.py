"""Training without a search: early stopping and checkpoints, on any number of ranks."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import rowmill as rm
from rowmill.recipes.data.features.rows import EncodedRows
from rowmill.recipes.data.spool import Spool
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.tasks.supervised import feeding, planning
from rowmill.recipes.tasks.supervised.preparing import Prepared
from rowmill.recipes.training import interrupts
from rowmill.recipes.training.learner import Learner, Progress

CHECKPOINT_SECONDS = 120.0
_MIN_GAIN = 0.001  # of the validation loss
_SLOWDOWN = 0.3  # of the learning rates, after an epoch that gained less


class RunFolders(NamedTuple):
    weights: Path  # the best so far
    checkpoint: Path


class Fit:
    """Trains the learner's model, and keeps its best weights and a checkpoint in `folders`."""

    def __init__(
        self, learner: Learner, data: Prepared, folders: RunFolders, monitor: Monitor
    ) -> None:
        self.learner, self.data, self.folders, self.monitor = learner, data, folders, monitor
        self.saved_at = time.monotonic()

    def resume(self) -> None:
        self.learner.progress = Progress(**self.learner.load(self.folders.checkpoint)["progress"])

    def run(self) -> None:
        """Go on until validation stops improving, and leave the best weights in the model."""
        learner, progress, team = self.learner, self.learner.progress, self.learner.team
        steps = math.ceil(len(self.data.training) / learner.batch_size)
        with interrupts.deferred() as interrupted:
            while not self._is_over():
                self.monitor.stage(f"Epoch {progress.epoch + 1}")
                learner.set_training(True)
                batches = self._batches(self.data.training)
                for rows in itertools.islice(batches, progress.step, None):
                    progress.record(self._step(rows, progress.step / steps), len(rows), steps)
                    self.monitor.advance(len(rows), progress.step / steps)
                    due = time.monotonic() - self.saved_at > CHECKPOINT_SECONDS
                    stops, dues = zip(*team.gather([interrupted[:1], due]), strict=True)
                    if any(stops) or any(dues):
                        self._checkpoint()
                    if any(stops):
                        interrupted[:] = interrupted or max(stops)  # another rank's signal
                        return
                self._end_epoch()
                goes_on = not self._is_over() or self.data.plan.uses_all_rows
                if goes_on or any(team.gather(bool(interrupted))):
                    self._checkpoint()
        if progress.step:  # resumed with fewer epochs than were under way
            rm.load(self.folders.weights, learner.model)

    def learn_held_out(self, weights: Path) -> None:
        """One pass over the validation rows, for when they are the latest and so matter most."""
        learner, held, done = self.learner, self.data.validation, 0
        self.monitor.stage("Learning from the held-out rows")
        learner.set_training(True)
        # Ids that only these rows have get a few steps, so the tables return to their first rate.
        for group in learner.table_optimizer.param_groups:
            group["lr"] = learner.settings.lr
        for rows in self._batches(held):
            self._step(rows, done / len(held))
            learner.progress.rows += len(rows)
            self.monitor.advance(len(rows), (done := done + len(rows)) / len(held))
        learner.set_training(False)
        learner.save(weights)

    def _step(self, rows: EncodedRows, done: float) -> float:
        # A run that version 0.1 began hides no ids, and keeps its steady rates too.
        share = planning.rate_share(done) if self.data.plan.hides_ids else 1.0
        return self.learner.step_at(share, rows)

    def _is_over(self) -> bool:
        progress, settings = self.learner.progress, self.learner.settings
        assert settings.patience is not None
        return progress.epoch >= settings.epochs or progress.misses >= settings.patience

    def _batches(self, rows: Spool) -> Iterator[EncodedRows]:
        learner, schema = self.learner, self.data.description.schema
        place = learner.batch_size, learner.settings.seed, learner.progress.epoch
        return feeding.batches(rows, schema, *place, hides_ids=self.data.plan.hides_ids)

    def _end_epoch(self) -> None:
        """Keep the weights if they are the best yet, or return to those. Slow down without gain."""
        learner, progress, task = self.learner, self.learner.progress, self.learner.task
        description, loss = self.data.description, task.reported(progress.epoch_loss())
        progress.epoch, progress.step = progress.epoch + 1, 0
        record = {"epoch": progress.epoch, f"train_{task.objective}": loss}
        learner.set_training(False)
        held = self.data.held_out.for_model(description.schema)
        record |= learner.team.score(learner.model, description.scores(), held)
        progress.history.append(record)
        self.monitor.checked(record)
        loss, best = record[task.objective], (progress.best or {}).get(task.objective, math.inf)
        if loss < best:
            progress.best = record
            learner.save(self.folders.weights)
        else:
            rm.load(self.folders.weights, learner.model)
        progress.misses = 0 if loss < best * (1 - _MIN_GAIN) else progress.misses + 1
        if progress.misses:
            learner.scale_rates(_SLOWDOWN)

    def _checkpoint(self) -> None:
        self.learner.save(self.folders.checkpoint, progress=asdict(self.learner.progress))
        self.saved_at = time.monotonic()
