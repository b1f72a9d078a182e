"""The one loop that trains a model. It serves every task, a search's trials and `update`."""

import copy
import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

import rowmill as rm
from rowmill.cpu.sharing import fewer_threads
from rowmill.io.checkpoint.reader import Reader
from rowmill.ops import internals
from rowmill.recipes.models.base import FUSE_FROM_ROWS, FieldModel, fused
from rowmill.recipes.models.folder.record import Json, Metrics, Progress
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.ranks import ALONE, RankGroup
from rowmill.recipes.settings import DAMPED, OPTIMIZERS, TrainOptions
from rowmill.recipes.tasks.base import Batch, Feed, LearningTask
from rowmill.recipes.tasks.schedule import TrainingSchedule

Validate = Callable[[FieldModel], Metrics]

_RECENCY = 3  # In the running average, the n-th snapshot counts about as n to this power does.
# A step of less `Feed.step_work` is mostly Python, and more threads only wait for each other.
_THREADS_FROM_WORK = 10_000_000
_DAMPING = 6.0  # is added to the root of a row's summed squared gradients, in single rows' units


def uses_bf16(model: FieldModel, settings: TrainOptions) -> bool:
    """Left to choose, use bf16 where the CPU multiplies it and the batch repays the casts."""
    if settings.precision != "auto":
        return settings.precision == "bf16"
    is_large = (settings.batch_size or 0) >= 1024
    return is_large and model.gains_from_bf16 and internals.has_bfloat16_products()


class Trainer:
    """Trains a model. After any step, `state` and the weights are all that it needs to go on.

    Args:
        settings: They give the optimizer, the learning rates, the batch size and the seed.
        ranks: Each takes its part of every batch.

    Attributes:
        best_folder: If set, the best weights are kept there instead of in memory.
        after_step: Is called after each step. It may save a checkpoint, and raise an exception to
            stop training. It is told when a checkpoint is needed to keep up with `best_folder`.
    """

    def __init__(
        self,
        model: FieldModel,
        task: LearningTask,
        settings: TrainOptions,
        monitor: Monitor,
        ranks: RankGroup = ALONE,
    ) -> None:
        assert settings.batch_size is not None
        self.model, self.settings, self.progress = model, settings, Progress()
        self.best_folder: Path | None = None
        self.after_step: Callable[[Trainer, bool], None] | None = None
        self._task, self._monitor, self._ranks = task, monitor, ranks
        self._batch_size, self._bf16 = settings.batch_size, uses_bf16(model, settings)
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._average: FieldModel | None = None
        self._best: list[Tensor] = []
        self._holds_best = self._is_fused = False

        name, default_rate = OPTIMIZERS[settings.optimizer]
        self._table_rate = settings.lr or default_rate
        options = {} if settings.weight_decay is None else {"weight_decay": settings.weight_decay}
        if name == "Adagrad":
            options["eps"] = 1e-8  # The other rules have this, and its rate was chosen with it.
        if settings.optimizer == DAMPED:
            # A rare row takes plain gradient steps, and a common one Adagrad's.
            options |= {"eps": _DAMPING / self._batch_size, "warmup_cap": self._table_rate}
        tables = model.tables.parameters()
        self.table_optimizer = getattr(rm.optim, name)(tables, lr=self._table_rate, **options)
        self._optimizers = [self.table_optimizer]
        self.dense_optimizer = None
        if dense := model.dense_parameters():  # Rules such as FTRL are made for tables only.
            self.dense_optimizer = rm.optim.AdagradW(dense, lr=settings.dense_lr or 0.002)
            self._optimizers.append(self.dense_optimizer)

    def fit(
        self,
        feed: Feed[Batch],
        schedule: TrainingSchedule,
        validate: Validate | None = None,
        title: str = "Epoch",
    ) -> None:
        """Go on from `progress` until the schedule ends.

        The model is left with the weights that `validate` found best. Without validation it is
        left with the latest weights, or with their running average if the schedule has one.
        """
        with fewer_threads(1 if feed.step_work(self.model) < _THREADS_FROM_WORK else None):
            self._fit(feed, schedule, validate, title)

    def _fit(
        self, feed: Feed[Batch], schedule: TrainingSchedule, validate: Validate | None, title: str
    ) -> None:
        progress, steps = self.progress, feed.steps
        if schedule.snapshots and self._average is None:
            self._average = copy.deepcopy(self.model).eval()
        self._fuse_if_worthwhile(feed.rows)
        self._set_training(True)
        while not self._is_over(schedule, steps, validate):
            if progress.step >= steps:
                progress.epoch, progress.step = progress.epoch + 1, 0
            self._monitor.stage(f"{title} {progress.epoch + 1}")
            for batch in itertools.islice(feed.batches(progress.epoch), progress.step, None):
                self._step(feed, batch, schedule.rate_at(self._epochs_done(steps)))
                self._monitor.advance(len(batch), progress.step / steps)
                if self._is_due(schedule.snapshots, steps):
                    self._take_snapshot(min(schedule.snapshots, steps), steps)
                is_checked = False
                if validate and (is_checked := self._is_due(schedule.checks, steps)):
                    self._check(schedule, steps, validate)
                is_over = self._is_over(schedule, steps, validate)
                if self.after_step:
                    self.after_step(self, is_checked and bool(self.best_folder) and not is_over)
                if is_over:
                    break
        self._set_training(False)
        if validate:
            self.restore_best()
        elif self._average is not None:
            _assign(self.model, self._average.parameters())
        self._average, self._best = None, []

    def _epochs_done(self, steps: int) -> float:
        return self.progress.epoch + self.progress.step / steps

    def _is_due(self, times: int, steps: int) -> bool:
        """Return whether the latest step ended one of an epoch's `times` equal parts."""
        step = self.progress.step
        return step * times // steps > (step - 1) * times // steps

    def _is_over(self, schedule: TrainingSchedule, steps: int, validate: Validate | None) -> bool:
        progress = self.progress
        if validate:
            limit = min(progress.improved_at + schedule.patience, schedule.epochs)
            return progress.checked_at >= limit
        can_end_here = not schedule.snapshots or self._is_due(schedule.snapshots, steps)
        return can_end_here and self._epochs_done(steps) >= schedule.epochs

    def _step(self, feed: Feed[Batch], batch: Batch, rate: float) -> None:
        progress, ranks, started = self.progress, self._ranks, time.perf_counter()
        # Dropout depends on the step alone, so a resumed run draws what an unbroken one would.
        torch.default_generator.manual_seed(hash((self.settings.seed, progress.rows)) ^ ranks.rank)
        own = batch if ranks.size == 1 else feed.part(batch, ranks.share(len(batch)))
        with torch.autocast("cpu", torch.bfloat16, enabled=self._bf16 and not self._is_fused):
            loss = feed.loss(self.model, own)
        # A row counts the same in a short batch as in a full one. Ranks average their gradients.
        weight = len(own) * ranks.size / self._batch_size
        ranks.backward(loss if weight == 1 else loss * weight, self._parameters)
        for optimizer in self._optimizers:
            (group,) = optimizer.param_groups
            full_rate = group["lr"]
            group["lr"] = full_rate * rate
            optimizer.step()
            optimizer.zero_grad()
            group["lr"] = full_rate
        self._holds_best = False
        progress.seconds += time.perf_counter() - started
        summed_loss = sum(ranks.gather(loss.item() * len(own)))
        progress.add_step(summed_loss / len(batch), len(batch), feed.steps)

    @torch.no_grad()
    def _take_snapshot(self, each_epoch: int, steps: int) -> None:
        assert self._average is not None
        taken = self.progress.epoch * each_epoch + self.progress.step * each_epoch // steps
        pairs = zip(self._average.parameters(), self.model.parameters(), strict=True)
        for average, latest in pairs:
            average.lerp_(latest, (_RECENCY + 1) / (_RECENCY + taken))

    def _check(self, schedule: TrainingSchedule, steps: int, validate: Validate) -> None:
        """Validate, and keep the weights if they are the best yet."""
        progress, judged = self.progress, self._average or self.model
        name, loss = self._task.training_metric(progress.epoch_loss())
        self._set_training(False)
        check = {"epoch": self._epochs_done(steps), f"train_{name}": loss, **validate(judged)}
        progress.history.append(check)
        cost = self._task.cost(check)
        best = self._task.cost(progress.best) if progress.best else None
        if best is None or cost < best:
            progress.best, self._holds_best = check, judged is self.model
            if self.best_folder:
                self.save(self.best_folder)
            else:
                self._best = [parameter.detach().clone() for parameter in judged.parameters()]
        elif schedule.slowdown:
            self.restore_best()
        if best is None or cost < best - abs(best) * schedule.min_gain:
            progress.improved_at = check["epoch"]
        elif schedule.slowdown:
            for optimizer in self._optimizers:
                optimizer.param_groups[0]["lr"] *= schedule.slowdown
        if progress.step == steps or self._is_over(schedule, steps, validate):
            self._monitor.checked(check)
        self._set_training(True)

    def restore_best(self) -> None:
        if self._holds_best:
            return
        if self.best_folder:
            rm.load(self.best_folder, self.model)
        else:
            _assign(self.model, self._best)
        self._holds_best = True

    def restart(self) -> None:
        """Prepare for another `fit`. Ids that are new to it get few steps, so at the first rate."""
        self.progress = Progress()
        self.table_optimizer.param_groups[0]["lr"] = self._table_rate

    def _fuse_if_worthwhile(self, rows: int) -> None:
        # Fused, a CPU without bf16 products would compute in fp32, and so ignore the option.
        honours_precision = not self._bf16 or internals.has_bfloat16_products()
        is_worthwhile = rows >= FUSE_FROM_ROWS and self.dense_optimizer is not None
        if is_worthwhile and honours_precision and not self._is_fused:
            self._is_fused = True
            fused(self.model)

    def _set_training(self, training: bool) -> None:
        self.model.train(training)
        if self._is_fused and self._bf16:  # Scores are always worked out in fp32.
            fused(self.model, "bf16" if training else "fp32")

    def state(self) -> Json:
        """Return what a checkpoint needs besides the weights and the optimizers."""
        average = [p.detach() for p in self._average.parameters()] if self._average else []
        return {"progress": asdict(self.progress), "average": average, "best": self._best}

    def restore(self, state: Json) -> None:
        self.progress, self._best = Progress(**state["progress"]), state["best"]
        if state["average"]:
            self._average = copy.deepcopy(self.model).eval()
            _assign(self._average, state["average"])

    def save(self, folder: Path, extra: Json | None = None, *, incremental: bool = False) -> None:
        """Save the weights and the optimizers' state."""
        dense = self.dense_optimizer and self.dense_optimizer.state_dict()
        extra = {"dense_optimizer": dense, **(extra or {})}
        rm.save(folder, self.model, self.table_optimizer, extra=extra, incremental=incremental)

    def load(self, folder: Path, *, grow: bool = False) -> Json:
        """Load what `save` wrote and return its `extra`. `Predictor.save` writes only weights."""
        with Reader(folder) as reader:
            optimizer = None if reader.content["optimizer"] is None else self.table_optimizer
        extra = rm.load(folder, self.model, optimizer, grow=grow)
        if optimizer and self.dense_optimizer:
            self.dense_optimizer.load_state_dict(extra["dense_optimizer"])
        return extra


@torch.no_grad()
def _assign(model: FieldModel, values: Iterable[Tensor]) -> None:
    for parameter, value in zip(model.parameters(), values, strict=True):
        parameter.copy_(value)
