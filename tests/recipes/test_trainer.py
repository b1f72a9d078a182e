"""The trainer's steps, schedules and stopping rule, on a model of one weight."""

from types import SimpleNamespace

import pytest
import torch

from rowmill.recipes.models.base import Field, FieldModel
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.tasks.base import Feed
from rowmill.recipes.tasks.schedule import Decay, TrainingSchedule
from rowmill.recipes.training.trainer import Trainer

TASK = SimpleNamespace(cost=lambda check: check["cost"], training_metric=lambda x: ("cost", x))


class Rising(Feed):
    """A full batch of four rows raises the weight by the learning rate."""

    def __init__(self, sizes):
        self.sizes, self.rows, self.steps = sizes, sum(sizes), len(sizes)

    def batches(self, epoch):
        return (torch.zeros(size, 1, dtype=torch.int64) for size in self.sizes)

    def loss(self, model, batch):
        return -model.tables(batch).mean()


def weight(model):
    return model.tables.weight("a").item()


def fit(sizes, schedule, cost=None):
    model = FieldModel([Field("a", 1, 1)])
    with torch.no_grad():
        model.tables.weight("a").zero_()
    trainer = Trainer(model, TASK, TrainOptions(optimizer="sgd", lr=1.0, batch_size=4), Monitor())
    trainer.fit(Rising(sizes), schedule, cost and (lambda model: {"cost": cost(weight(model))}))
    return weight(model), trainer.progress


def test_a_row_weighs_the_same_in_a_short_batch():
    assert fit([4, 1], TrainingSchedule(1))[0] == 1.25


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (TrainingSchedule(1.5, rate=0.5), 3),
        (TrainingSchedule(2, Decay.EACH_EPOCH), 2 * (1 + 1 + 1 + 0.5)),
        (TrainingSchedule(2, Decay.LINEAR), sum(range(1, 9)) / 8),
        (TrainingSchedule(1, snapshots=2), 2 + (4 - 2) * 4 / 5),
    ],
)
def test_schedules(schedule, expected):
    assert fit([4] * 4, schedule)[0] == pytest.approx(expected)


def test_early_stopping_leaves_the_best_weights():
    schedule = TrainingSchedule(30, checks=2, patience=1)
    found, progress = fit([4] * 4, schedule, lambda weight: abs(weight - 6))
    assert (found, progress.best_at, progress.checked_at) == (6, 1.5, 2.5)


def test_a_worse_epoch_is_undone_and_slows_the_rates():
    schedule = TrainingSchedule(30, patience=2, slowdown=0.25)
    found, progress = fit([4] * 4, schedule, lambda weight: abs(weight - 5))
    assert [check["cost"] for check in progress.history] == [1, 3, 0, 1, 0.25]
    assert found == 5
