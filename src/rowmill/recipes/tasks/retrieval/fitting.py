"""One model's training on a log, which can stop after any step and go on from there."""

import copy
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import torch

from rowmill.recipes.models.towers import TwoTowers
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.tasks.retrieval import graph, planning
from rowmill.recipes.tasks.retrieval.feeding import PairFeed, loss_of, prior_of
from rowmill.recipes.tasks.retrieval.label import NDCG, RECALL
from rowmill.recipes.tasks.retrieval.log import InteractionLog
from rowmill.recipes.tasks.retrieval.ranking import Candidates, GroundTruth
from rowmill.recipes.training.learner import Progress, table_optimizer

_SAMPLES = 4  # of the weights in an epoch
_RECENCY = 3  # The n-th sample counts about as n to this power does.
_MIN_PATIENCE_STEPS = 40  # An epoch of fewer steps says too little about the next.
_SMOOTHING = 0.5
_PRIOR_FACTOR, _PRIOR_STEPS = 1.35, 4


def merit(record: dict[str, Any]) -> float:
    """Recall alone cannot tell models apart on a catalogue that has hardly more than 20 items."""
    return record[RECALL] + record[NDCG]


class TowerFit:
    """`pause` is called after each step, when `state` is all that is needed to go on."""

    def __init__(
        self,
        model: TwoTowers,
        memory: InteractionLog,
        settings: TrainOptions,
        monitor: Monitor,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        assert settings.temperature is not None
        self.model, self.memory, self.settings, self._monitor = model, memory, settings, monitor
        self.optimizer = optimizer or table_optimizer(model, settings)  # type: ignore[arg-type]
        self.progress = Progress()
        self.pause: Callable[[], None] = lambda: None
        self._temperature = settings.temperature
        self._copies: dict[str, torch.Tensor] = {}  # the weights' running average, and its best

    def state(self) -> dict[str, Any]:
        """Besides the model and the optimizer."""
        return {"progress": asdict(self.progress), "copies": self._copies}

    def restore(self, state: dict[str, Any]) -> None:
        self.progress, self._copies = Progress(**state["progress"]), dict(state["copies"])

    def validated(self, truth: GroundTruth) -> None:
        """Train until validation stops improving, and leave the best average in the model."""
        progress, feed, settings = (
            self.progress,
            PairFeed(self.memory, self.settings),
            self.settings,
        )
        assert settings.patience is not None
        patience = settings.patience * max(_MIN_PATIENCE_STEPS / feed.steps, 1)
        judged, gain = (
            copy.deepcopy(self.model),
            planning.least_gain(len(self.memory.interactions.items)),
        )
        while progress.epoch < settings.epochs and progress.misses < patience:
            self._averaging_epoch(feed, f"Epoch {progress.epoch + 1}")
            record = {"epoch": progress.epoch + 1, "train_logloss": progress.epoch_loss()}
            _weight(judged).copy_(self._copies["average"])
            record |= self._metrics(judged, truth, prior_of(self._temperature))
            progress.history.append(record)
            self._monitor.checked(record)
            best = merit(progress.best) if progress.best else -1.0
            if merit(record) > best:
                progress.best, self._copies["best"] = record, self._copies["average"].clone()
            progress.misses = 0 if merit(record) > best * (1 + gain) else progress.misses + 1
            progress.epoch, progress.step = progress.epoch + 1, 0
        _weight(self.model).copy_(self._copies["best"])

    def repeat(self, epochs: int) -> None:
        """Train for as long as an earlier run did best with, and leave the average in the model."""
        progress, feed = self.progress, PairFeed(self.memory, self.settings)
        while progress.epoch < epochs:
            self._averaging_epoch(feed, f"All rows, epoch {progress.epoch + 1}")
            progress.epoch, progress.step = progress.epoch + 1, 0
        _weight(self.model).copy_(self._copies["average"])

    def settle(self, epochs: int, title: str) -> None:
        """Go on from trained weights, at a rate that falls to zero."""
        progress, feed = self.progress, PairFeed(self.memory, self.settings)
        (group,) = self.optimizer.param_groups
        assert self.settings.lr is not None
        while progress.epoch < epochs:
            for _ in self._steps(feed, f"{title} {progress.epoch + 1}"):
                group["lr"] = self.settings.lr * (
                    1 - (progress.epoch + progress.step / feed.steps) / epochs
                )
                self.pause()
            progress.epoch, progress.step = progress.epoch + 1, 0
        group["lr"] = self.settings.lr

    def tuned(self, truth: GroundTruth) -> dict[str, Any]:
        """The `smoothing` and `prior` that suit the `validated` model, and its scores then."""
        self._monitor.stage("Tuning the scores")
        assert self.progress.best is not None
        prior, best, smoothing = prior_of(self._temperature), merit(self.progress.best), 0.0
        self.smooth(_SMOOTHING)
        if (found := merit(self._metrics(self.model, truth, prior))) > best:
            best, smoothing = found, _SMOOTHING
        else:
            _weight(self.model).copy_(self._copies["best"])
        for factor in (_PRIOR_FACTOR, 1 / _PRIOR_FACTOR):
            first = prior
            for other in (first * factor**step for step in range(1, _PRIOR_STEPS + 1)):
                if (found := merit(self._metrics(self.model, truth, other))) <= best:
                    break
                best, prior = found, other
            if prior != first:
                break
        report = Candidates(self.model, self.memory, prior).report(truth, Monitor())
        _weight(self.model).copy_(self._copies["best"])
        return {"smoothing": smoothing, "prior": round(prior, 6), "validation": report}

    @torch.no_grad()
    def smooth(self, share: float) -> None:
        """Move each item's vector towards its users'."""
        if share:
            step = graph.smoothing_step(self.model, self.memory)
            self.model.tables.weight(self.memory.items.side.name).add_(step, alpha=share)

    def _metrics(self, model: TwoTowers, truth: GroundTruth, prior: float) -> dict[str, float]:
        candidates = Candidates(model, self.memory, prior)
        return candidates.metrics(truth, candidates.for_users, Monitor())

    def _averaging_epoch(self, feed: PairFeed, title: str) -> None:
        progress, each = self.progress, min(_SAMPLES, feed.steps)
        for _ in self._steps(feed, title):
            if (taken := progress.step * each // feed.steps) > (
                progress.step - 1
            ) * each // feed.steps:
                share = (_RECENCY + 1) / (_RECENCY + progress.epoch * each + taken)
                if "average" not in self._copies:
                    self._copies["average"] = _weight(self.model).clone()
                self._copies["average"].lerp_(_weight(self.model), share)
            self.pause()

    def _steps(self, feed: PairFeed, title: str) -> Iterator[None]:
        """What is left of the current epoch."""
        progress, started = self.progress, time.perf_counter()
        self._monitor.stage(title)
        for batch in itertools.islice(feed.batches(progress.epoch), progress.step, None):
            loss = loss_of(self.model, self.memory, batch, self._temperature)
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            progress.record(loss.item(), len(batch.strengths), feed.steps)
            progress.seconds += time.perf_counter() - started
            self._monitor.advance(len(batch.strengths), progress.step / feed.steps)
            yield
            started = time.perf_counter()


def _weight(model: TwoTowers) -> torch.Tensor:
    """All the tables, which have one width and so one parameter."""
    (weight,) = model.parameters()
    return weight.detach()
