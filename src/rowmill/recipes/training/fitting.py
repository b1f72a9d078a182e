"""The training loop, with early stopping and checkpoints."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import rowmill as rm
from rowmill.recipes import parallel
from rowmill.recipes.features.rows import EncodedRows, regroup
from rowmill.recipes.models.base import TableModel
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.serving.scoring import FUSE_FROM_ROWS
from rowmill.recipes.settings import OPTIMIZERS, TrainOptions
from rowmill.recipes.training import interrupts
from rowmill.recipes.training.preparing import Prepared
from rowmill.recipes.training.team import Team

CHECKPOINT_SECONDS = 120.0
_MIN_GAIN = 0.001  # of the validation loss
_SLOWDOWN = 0.3  # of the learning rates, after an epoch that gained less
_CURVE_POINTS = 10  # an epoch


def table_optimizer(model: TableModel, settings: TrainOptions) -> torch.optim.Optimizer:
    name, default_lr = OPTIMIZERS[settings.optimizer]
    kind = getattr(rm.optim, name)
    options = {} if settings.weight_decay is None else {"weight_decay": settings.weight_decay}
    return kind(model.tables.parameters(), lr=settings.lr or default_lr, **options)


def dense_optimizer(model: TableModel, settings: TrainOptions) -> torch.optim.Optimizer:
    """Always AdagradW: rules such as FTRL and CowClip are made for tables only."""
    dense = [p for name, p in model.named_parameters() if not name.startswith("tables.")]
    return rm.optim.AdagradW(dense, lr=settings.dense_lr)


def default_batch_size(rows: int) -> int:
    """A power of two that leaves an epoch a few hundred steps."""
    return min(max(2 ** int(math.log2(max(rows / 128, 1))), 16), 4096)


def uses_bf16(precision: str, batch_size: int) -> bool:
    """Left to choose, use bf16 where the CPU multiplies it and the batch repays the casts."""
    if precision != "auto":
        return precision == "bf16"
    return batch_size >= 1024 and torch.cpu._is_avx512_bf16_supported()


@dataclass
class Progress:
    """Where a run stands. With the model and the optimizers, it is all that resuming needs."""

    epoch: int = 0  # finished ones
    step: int = 0  # finished in the current epoch
    misses: int = 0  # epochs in a row without gain
    best: dict[str, Any] | None = None  # the best epoch's record
    history: list[dict[str, Any]] = field(default_factory=list)  # a record for each epoch
    curve: list[list[float]] = field(default_factory=list)  # [epoch, summed loss, rows]
    rows: int = 0
    seconds: float = 0.0


class RunFolders(NamedTuple):
    weights: Path  # the best so far
    checkpoint: Path


class Fit:
    """Trains `model`, and keeps its best weights and a checkpoint in `folders`."""

    def __init__(
        self,
        model: TableModel,
        data: Prepared,
        settings: TrainOptions,
        folders: RunFolders,
        monitor: Monitor,
        team: Team,
    ) -> None:
        self.model, self.task = model, data.description.schema.label
        self.training, self.validation = data.training, data.validation
        self.settings, self.folders, self.monitor, self.team = settings, folders, monitor, team
        self.table_optimizer = table_optimizer(model, settings)
        self.dense_optimizer = dense_optimizer(model, settings)
        self.batch_size = settings.batch_size or default_batch_size(len(self.training))
        self.steps = math.ceil(len(self.training) / self.batch_size)
        self.bf16 = uses_bf16(settings.precision, self.batch_size)
        # Fused, a CPU without bf16 products would compute in fp32, and so ignore the option.
        is_honoured = not self.bf16 or uses_bf16("auto", 1 << 30)
        self.is_fused = len(self.training) >= FUSE_FROM_ROWS and is_honoured
        if self.is_fused:
            rm.fuse(model)
        self.progress = Progress()
        self.saved_at = time.monotonic()

    def resume(self) -> None:
        extra = rm.load(self.folders.checkpoint, self.model, self.table_optimizer)
        self.dense_optimizer.load_state_dict(extra["dense_optimizer"])
        self.progress = Progress(**extra["progress"])

    def run(self) -> None:
        """Go on until validation stops improving, and leave the best weights in the model."""
        progress = self.progress
        with interrupts.deferred() as interrupted:
            while not self._is_over():
                self.monitor.stage(f"Epoch {progress.epoch + 1}")
                self._set_training(True)
                for rows in self._batches():
                    self._step(rows)
                    due = time.monotonic() - self.saved_at > CHECKPOINT_SECONDS
                    stops, dues = zip(*self.team.gather([interrupted[:1], due]), strict=True)
                    if any(stops) or any(dues):
                        self._checkpoint()
                    if any(stops):
                        interrupted[:] = interrupted or max(stops)  # another rank's signal
                        return
                self._end_epoch()
                if not self._is_over() or any(self.team.gather(bool(interrupted))):
                    self._checkpoint()
        if progress.step:  # resumed with fewer epochs than were under way
            rm.load(self.folders.weights, self.model)

    def _set_training(self, training: bool) -> None:
        self.model.train(training)
        if self.is_fused and self.bf16:  # scores are always worked out in fp32
            rm.fuse(self.model, "bf16" if training else "fp32")

    def _is_over(self) -> bool:
        progress, settings = self.progress, self.settings
        return progress.epoch >= settings.epochs or progress.misses >= settings.patience

    def _batches(self) -> Iterator[EncodedRows]:
        """What is left of the current epoch."""
        rng = np.random.default_rng([self.settings.seed, self.progress.epoch])
        batches = regroup(parallel.ahead(self.training.shuffled(rng)), self.batch_size)
        return itertools.islice(batches, self.progress.step, None)

    def _step(self, rows: EncodedRows) -> None:
        progress, team, start = self.progress, self.team, time.perf_counter()
        # Dropout depends on the step alone, so a resumed run draws what an unbroken one would.
        torch.default_generator.manual_seed(hash((self.settings.seed, progress.rows)) ^ team.rank)
        own = team.share(rows)
        with torch.autocast("cpu", torch.bfloat16, enabled=self.bf16 and not self.is_fused):
            outputs = self.model(*own.batch())
        loss = team.loss(self.task, outputs.float(), own, len(rows))
        loss.backward()
        for optimizer in (self.table_optimizer, self.dense_optimizer):
            optimizer.step()
            optimizer.zero_grad()
        self._record(sum(team.gather(loss.item())) / team.size, len(rows))
        progress.seconds += time.perf_counter() - start
        self.monitor.advance(len(rows), progress.step / self.steps)

    def _record(self, loss: float, rows: int) -> None:
        progress = self.progress
        stretch = progress.step * _CURVE_POINTS // self.steps + 1
        epoch = progress.epoch + stretch / _CURVE_POINTS
        if not progress.curve or progress.curve[-1][0] != epoch:
            progress.curve.append([epoch, 0.0, 0])
        progress.curve[-1][1] += loss * rows
        progress.curve[-1][2] += rows
        progress.step += 1
        progress.rows += rows

    def _end_epoch(self) -> None:
        """Keep the weights if they are the best yet, or return to those. Slow down without gain."""
        progress = self.progress
        loss = sum(total for epoch, total, _ in progress.curve if epoch > progress.epoch)
        progress.epoch, progress.step = progress.epoch + 1, 0
        record = {"epoch": progress.epoch, "train_logloss": loss / len(self.training)}
        self._set_training(False)
        record |= self.team.score(self.model, self.task, self.validation.in_order())
        progress.history.append(record)
        self.monitor.checked(record)
        best = progress.best["logloss"] if progress.best else math.inf
        if record["logloss"] < best:
            progress.best = record
            rm.save(self.folders.weights, self.model)
        else:
            rm.load(self.folders.weights, self.model)
        progress.misses = 0 if record["logloss"] < best * (1 - _MIN_GAIN) else progress.misses + 1
        if progress.misses:
            for group in self.table_optimizer.param_groups + self.dense_optimizer.param_groups:
                group["lr"] *= _SLOWDOWN

    def _checkpoint(self) -> None:
        extra = {
            "progress": asdict(self.progress),
            "dense_optimizer": self.dense_optimizer.state_dict(),
        }
        rm.save(self.folders.checkpoint, self.model, self.table_optimizer, extra=extra)
        self.saved_at = time.monotonic()
