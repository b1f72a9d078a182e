"""The interface of a task, which is all that training and serving know of one."""

from __future__ import annotations

import enum
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from rowmill.recipes.data.features.fingerprints import Source
from rowmill.recipes.data.features.schema import Label, Schema
from rowmill.recipes.data.features.side_tables import SideTable
from rowmill.recipes.data.features.table_files import Joins, TableFile, join_requests
from rowmill.recipes.data.names import find, key, listed
from rowmill.recipes.data.reading.dataset import Data, Dataset
from rowmill.recipes.data.reading.layout import Expected
from rowmill.recipes.models.folder.description import Description, Files, SavedModel
from rowmill.recipes.models.folder.record import (
    Choices,
    Metrics,
    RunPlan,
    SearchTrial,
    Summary,
    Tuning,
)
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.ranks import RankGroup
from rowmill.recipes.settings import EvaluateOptions, ReadOptions, TrainOptions
from rowmill.recipes.tasks.schedule import TrainingSchedule

if TYPE_CHECKING:
    from torch import Tensor, nn

    from rowmill.recipes.models.base import FieldModel

Batch = TypeVar("Batch", bound=Sized)
Record = Mapping[str, Any]  # one row's raw values, by column
Answer = dict[str, Any]


@dataclass
class TrainingJob:
    """All that a task is given to prepare a training run."""

    data: Data
    valid: Data | None
    test: Data | None
    reading: ReadOptions
    settings: TrainOptions
    out: Path  # the model's folder, which also takes temporary files
    monitor: Monitor
    ranks: RankGroup
    join: Joins = None
    draws_curve: bool = True

    def __post_init__(self) -> None:
        if self.valid is not None and self.settings.valid_fraction is not None:
            raise ValueError("pass either --valid or --valid-fraction, not both")

    def require_files(self) -> None:
        for data in (self.data, self.valid, self.test):
            for item in data if isinstance(data, list | tuple) else [data]:
                if isinstance(item, str | os.PathLike) and not os.path.exists(item):
                    raise FileNotFoundError(f"{Path(item)}: no such file")

    def open(self, needed: Sequence[str], log_columns: Sequence[str] = ()) -> Dataset:
        """Open the training data, whose header is known by the `needed` columns.

        With `log_columns` for its rows, columns and values, a sparse matrix is read as a log.
        """
        names = self.reading.names
        expected = Expected(names or needed, [names] if names else [], log_columns=log_columns)
        source = Dataset(self.data, self.reading, expected)
        if names and {*map(key, names), *map(key, source.partitions)} != {*map(key, source.names)}:
            raise ValueError(
                f"{source.origin}: the file names its own columns, {listed(source.names)}; "
                f"leave out --{'format' if self.reading.format else 'columns'}"
            )
        return source

    def table_files(self, source: Dataset, roles: Sequence[str | None]) -> list[TableFile]:
        """Open the side tables of the training data, whose label, weight and time are `roles`."""
        named = [name for name in roles if name]
        return [TableFile(own, source, self.reading, named) for own in join_requests(self.join)]

    def weight_and_time(self, source: Dataset) -> list[str | None]:
        """Return the columns that have these roles, as the source spells them."""
        names = self.settings.weight, self.settings.time
        return [name and find(name, source.names, source.origin) for name in names]


class Feed(ABC, Generic[Batch]):
    """A feed makes batches of `rows` rows in all, in `steps` steps an epoch."""

    rows: int
    steps: int

    @abstractmethod
    def batches(self, epoch: int) -> Iterator[Batch]:
        """Yield an epoch's batches, which must be the same whenever it is asked for again."""

    @abstractmethod
    def loss(self, model: FieldModel, batch: Batch) -> Tensor:
        """Return the mean loss of the batch's rows."""

    def step_work(self, model: FieldModel) -> float:
        """Estimate the multiplications in a step's forward pass, or what costs as much."""
        return math.inf

    def part(self, batch: Batch, rows: slice) -> Batch:
        """Return one rank's rows of a batch. Only a task that trains on several ranks needs it."""
        raise NotImplementedError


class Stage(enum.Enum):
    TRIAL = enum.auto()  # A new model learns from the training rows, and is validated.
    REFIT = enum.auto()  # After a search, a new model learns from all rows.
    FINE_TUNE = enum.auto()  # Without a search, the trial's model goes on with the held-out rows.
    REHEARSAL = enum.auto()  # As that, but with half of them, so that the others can validate it.


class Experiment(ABC):
    """One model's training, with nothing left to choose."""

    description: Description
    settings: TrainOptions
    feed: Feed[Any]
    schedule: TrainingSchedule

    @abstractmethod
    def initialize(self, model: FieldModel) -> None:
        """Set the weights with which the stage begins."""

    @abstractmethod
    def validate(self, model: FieldModel) -> Metrics:
        """Score the model on the validation rows."""

    @abstractmethod
    def tune(self, model: FieldModel, best: Metrics) -> tuple[Tuning, Metrics]:
        """Choose on the validation rows what `finish` is to apply, and give the metrics with it.

        The model has the weights of the `best` check, and is left as it is.
        """

    @abstractmethod
    def finish(self, model: FieldModel, tuning: Tuning) -> Description:
        """Make the model ready to be served, with a `tuning` that may be empty, and describe it."""

    def confirms(self, model: FieldModel, trial: Metrics) -> bool:
        """Return whether a finished refit may replace the trial that had these metrics."""
        return True


class TrainedModel(NamedTuple):
    """A finished model, with the experiment that made it."""

    experiment: Experiment
    model: FieldModel


class TaskData(ABC):
    """A run's data, read and split."""

    description: Description  # with the columns as they were fitted
    plan: RunPlan
    digests: tuple[str, ...]  # by which a resumed run knows that the data is the same
    sources: list[Source]  # by which an update knows the rows that were learnt already
    train_rows: int
    learnt_rows: int  # by the saved model, which may learn from the held-out rows too
    can_blend = False  # If it is set, `shares` and `blend` are needed.

    @abstractmethod
    def candidates(self, best: SearchTrial | None) -> Iterator[Choices]:
        """Yield the settings to try, in order. Those that were tried already are passed over."""

    @abstractmethod
    def experiment(self, chosen: Choices, stage: Stage) -> Experiment: ...

    def rehearsal(self, chosen: Choices) -> Experiment | None:
        """Return the experiment by which the rate of `Stage.FINE_TUNE` is chosen, if any is."""
        return None

    def shares(self, trials: Iterable[TrainedModel]) -> list[float]:
        """Return each trial's share in the blend that validates best. The best trial is first."""
        raise NotImplementedError

    def blend(self, members: Sequence[TrainedModel], shares: Sequence[float]) -> TrainedModel:
        """Join models of one stage into one, which is yet to be tuned and finished."""
        raise NotImplementedError

    @abstractmethod
    def test(self, description: Description, model: FieldModel) -> Metrics:
        """Score the finished model on the test data, which the job must have."""


@dataclass
class UpdateJob:
    """All that a task is given to update a model."""

    saved: SavedModel
    settings: TrainOptions  # those that the model was trained with, and a seed for this update
    reading: ReadOptions
    monitor: Monitor
    stack: ExitStack  # is closed when the update ends

    @property
    def summary(self) -> Summary:
        assert self.saved.description.training.summary is not None
        return self.saved.description.training.summary


class Measurement(NamedTuple):
    """How a model did on the rows of `--check`."""

    metrics: Metrics
    losses: np.ndarray  # of each row times its weight; empty if the task's metrics are not by row


Fit = Callable[[Feed[Any], TrainingSchedule], None]  # has the trainer go on with the model


class Update(ABC):
    """A task's part in one update. Its methods are first called in the order below."""

    changes_few_rows: ClassVar[bool] = True  # If so, only the changed rows are written.
    # Whether side tables alone change the weights. If so, `read` may be given None for its data.
    grows_with_tables: ClassVar[bool] = False

    def __init__(self, job: UpdateJob) -> None:
        self.job = job
        self.description = job.saved.description  # It gains the new ids in `read`.
        self.rows_recur = False  # whether equal rows are the rule among those that were learnt

    @abstractmethod
    def open(self, data: Data) -> Dataset:
        """Open labelled rows as the model reads them."""

    @abstractmethod
    def measure(self, module: nn.Module, data: Data) -> Measurement:
        """Score a module that fits `description`, before the update or after it."""

    def score_learnt(self, module: nn.Module, data: Data) -> Metrics:
        """Score rows that were all learnt already, so that a retry's report has the usual keys."""
        return self.measure(module, data).metrics

    def take_tables(self, tables: tuple[SideTable, ...]) -> None:
        """Use these side tables from now on."""
        schema = replace(self.description.schema, side_tables=tables)
        self.description = replace(self.description, schema=schema)

    @abstractmethod
    def read(self, module: nn.Module, data: Data) -> Metrics:
        """Score the new rows with the saved module, warn as `evaluate` does, and admit new ids."""

    def build(self) -> FieldModel:
        """Build the grown model, into which the saved weights are then loaded."""
        return self.description.architecture.build(self.description.schema)

    @abstractmethod
    def start(self, model: FieldModel) -> None:
        """Give the new ids their first weights."""

    @abstractmethod
    def objection(self) -> str | None:
        """Return the evidence that the new rows are a bad day's, as a question or a statement."""

    @abstractmethod
    def learn(self, model: FieldModel, fit: Fit, epochs: int | None) -> int:
        """Train the model, make it ready to be served, and return the number of passes."""

    @abstractmethod
    def is_clearly_worse(self, before: Measurement, after: Measurement) -> bool:
        """Return whether the difference is too large to ignore, and too sure to be chance."""

    def write_files(self) -> Files:
        """Write what else the next update needs, and return the files' names by role."""
        return {}


class Answerer(Protocol):
    """Answers records one at a time or together, in any number of threads."""

    module: nn.Module

    def one(self, record: Record, top: int | None = None) -> Answer: ...

    def many(self, records: Sequence[Record], top: int | None = None) -> list[Answer]: ...

    def in_context(
        self, records: Sequence[Record], context: Record, top: int | None = None
    ) -> list[Answer]:
        """Answer records that share the `context`'s values, but for the keys that they have."""

    def warmed(self) -> Record:
        """Build what the first request would wait for, and return a record to try."""


@dataclass(frozen=True)
class LearningTask(Label, ABC):
    """The class prepares a training run, and an instance belongs to one trained model."""

    objective: ClassVar[str]  # the metric by which models are compared
    options: ClassVar[tuple[str, ...]]  # that it takes, of those that some other task refuses
    usage: ClassVar[str] = "use `predict`"  # for a user who asks a model for what it cannot do

    @classmethod
    def is_implied_by(cls, settings: TrainOptions) -> bool:
        """Return whether these settings mean this task even without `--task`."""
        return False

    @classmethod
    @abstractmethod
    def prepare(
        cls, job: TrainingJob, earlier: Description | None
    ) -> AbstractContextManager[TaskData]:
        """Read everything, the test data too, so that no fault in it shows only after training.

        A resumed run keeps the columns and the plan of its `earlier` description.
        """

    @classmethod
    @abstractmethod
    def example(cls, rows: int, seed: int) -> tuple[dict[str, list[Any]], dict[str, Any]]:
        """Make columns that are easy to learn, and `train`'s options, for the contract tests."""

    @abstractmethod
    def describe(self) -> str:
        """Say in a few words what the label holds."""

    def cost(self, metrics: Metrics) -> float:
        """Return the number that early stopping and the search make as low as they can."""
        return metrics[self.objective]

    @abstractmethod
    def training_metric(self, mean_loss: float) -> tuple[str, float]:
        """Return the name and the value under which a mean training loss is reported."""

    @abstractmethod
    def evaluate(
        self,
        description: Description,
        module: nn.Module,
        data: Data,
        reading: ReadOptions,
        monitor: Monitor,
        options: EvaluateOptions | None = None,
    ) -> Metrics: ...

    @abstractmethod
    def warn_if_useless(self, metrics: Metrics, split: str = "") -> None:
        """Warn if the model did not beat the task's baseline on the `split`, such as "test"."""

    @abstractmethod
    def scorer(self, description: Description, module: nn.Module, *, serves: bool) -> Answerer:
        """Build what answers records. One that `serves` has the module to itself."""

    @abstractmethod
    def update(self, job: UpdateJob) -> Update:
        """Begin an update of a model of this task."""

    def vectors(
        self, description: Description, module: nn.Module, column: str
    ) -> tuple[list[str], Tensor] | None:
        """Return the column's tokens and vectors, if those are not simply its table's rows."""
        return None


def task_of(schema: Schema) -> LearningTask:
    assert isinstance(schema.label, LearningTask)
    return schema.label
