"""A model with its optimizers, and the record of its progress."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

import rowmill as rm
from rowmill.recipes.data.features.rows import EncodedRows
from rowmill.recipes.models.base import TableModel
from rowmill.recipes.ranks import RankGroup
from rowmill.recipes.settings import OPTIMIZERS, TrainOptions
from rowmill.recipes.tasks.base import LearningTask
from rowmill.recipes.tasks.supervised.scoring import FUSE_FROM_ROWS

_CURVE_POINTS = 10  # an epoch


def table_optimizer(model: TableModel, settings: TrainOptions) -> torch.optim.Optimizer:
    name, default_lr = OPTIMIZERS[settings.optimizer]
    kind = getattr(rm.optim, name)
    options = {} if settings.weight_decay is None else {"weight_decay": settings.weight_decay}
    if name == "Adagrad":
        options["eps"] = 1e-8  # as in the other rules; its rate was chosen with this
    return kind(model.tables.parameters(), lr=settings.lr or default_lr, **options)


def dense_optimizer(model: TableModel, settings: TrainOptions) -> torch.optim.Optimizer:
    """Always AdagradW: rules such as FTRL and CowClip are made for tables only."""
    dense = [p for name, p in model.named_parameters() if not name.startswith("tables.")]
    return rm.optim.AdagradW(dense, lr=settings.dense_lr or 0.002)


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
    misses: int = 0  # checks in a row without gain
    best: dict[str, Any] | None = None  # the best check's record
    history: list[dict[str, Any]] = field(default_factory=list)  # a record for each check
    curve: list[list[float]] = field(default_factory=list)  # [epoch, summed loss, rows]
    rows: int = 0
    seconds: float = 0.0

    def record(self, loss: float, rows: int, steps: int) -> None:
        """Note a step, of which an epoch has `steps`."""
        epoch = self.epoch + (self.step * _CURVE_POINTS // steps + 1) / _CURVE_POINTS
        if not self.curve or self.curve[-1][0] != epoch:
            self.curve.append([epoch, 0.0, 0])
        self.curve[-1][1] += loss * rows
        self.curve[-1][2] += rows
        self.step += 1
        self.rows += rows

    def epoch_loss(self) -> float:
        """The mean training loss of the current epoch so far."""
        own = [point for point in self.curve if point[0] > self.epoch]
        return sum(total for _, total, _ in own) / sum(rows for _, _, rows in own)


class Learner:
    """Takes training steps. `rows` is an epoch's number of them, which decides about fusing."""

    def __init__(
        self,
        model: TableModel,
        task: LearningTask,
        settings: TrainOptions,
        rows: int,
        team: RankGroup,
    ) -> None:
        assert settings.batch_size is not None
        self.model, self.task, self.settings, self.team = model, task, settings, team
        self.batch_size, self.progress = settings.batch_size, Progress()
        self.table_optimizer = table_optimizer(model, settings)
        self.dense_optimizer = dense_optimizer(model, settings)
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self.bf16 = uses_bf16(settings.precision, self.batch_size)
        # Fused, a CPU without bf16 products would compute in fp32, and so ignore the option.
        is_honoured = not self.bf16 or uses_bf16("auto", 1 << 30)
        self._is_fused = rows >= FUSE_FROM_ROWS and is_honoured
        if self._is_fused:
            rm.fuse(model)

    def set_training(self, training: bool) -> None:
        self.model.train(training)
        if self._is_fused and self.bf16:  # scores are always worked out in fp32
            rm.fuse(self.model, "bf16" if training else "fp32")

    def step(self, rows: EncodedRows) -> float:
        """Learn from a batch, and return its loss."""
        progress, team, start = self.progress, self.team, time.perf_counter()
        # Dropout depends on the step alone, so a resumed run draws what an unbroken one would.
        torch.default_generator.manual_seed(hash((self.settings.seed, progress.rows)) ^ team.rank)
        own = team.share(rows)
        with torch.autocast("cpu", torch.bfloat16, enabled=self.bf16 and not self._is_fused):
            outputs = self.model(*own.batch())
        loss = team.loss(self.task, outputs.float(), own, len(rows))
        team.backward(loss, self._parameters)
        for optimizer in (self.table_optimizer, self.dense_optimizer):
            optimizer.step()
            optimizer.zero_grad()
        progress.seconds += time.perf_counter() - start
        return sum(team.gather(loss.item())) / team.size

    def step_at(self, share: float, rows: EncodedRows) -> float:
        """`step`, at this share of the learning rates."""
        rates = [(group, group["lr"]) for group in self._groups()]
        self.scale_rates(share)
        try:
            return self.step(rows)
        finally:
            for group, rate in rates:
                group["lr"] = rate

    def scale_rates(self, factor: float) -> None:
        for group in self._groups():
            group["lr"] *= factor

    def _groups(self) -> list[dict[str, Any]]:
        return self.table_optimizer.param_groups + self.dense_optimizer.param_groups

    def save(self, folder: Path, **extra: Any) -> None:
        """The weights and both optimizers' state, from which training can go on."""
        extra["dense_optimizer"] = self.dense_optimizer.state_dict()
        rm.save(folder, self.model, self.table_optimizer, extra=extra)

    def load(self, folder: Path) -> dict[str, Any]:
        extra = rm.load(folder, self.model, self.table_optimizer)
        self.dense_optimizer.load_state_dict(extra["dense_optimizer"])
        return extra
