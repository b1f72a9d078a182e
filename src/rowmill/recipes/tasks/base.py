"""The interface of a task, which is all that training and serving know of one."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from torch import Tensor, nn

from rowmill.recipes.data.features.fingerprints import Source
from rowmill.recipes.data.features.schema import Label, Schema
from rowmill.recipes.data.names import find, key, listed
from rowmill.recipes.data.reading.dataset import Data, Dataset
from rowmill.recipes.data.reading.layout import Expected
from rowmill.recipes.models.base import FieldModel
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.models.folder.record import Choices, Metrics, RunPlan, SearchTrial, Tuning
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.ranks import RankGroup
from rowmill.recipes.settings import EvaluateOptions, ReadOptions, TrainOptions
from rowmill.recipes.tasks.schedule import TrainingSchedule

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

    def __post_init__(self) -> None:
        if self.valid is not None and self.settings.valid_fraction is not None:
            raise ValueError("pass either --valid or --valid-fraction, not both")

    def open(self, needed: Sequence[str]) -> Dataset:
        """Open the training data, whose header is known by the `needed` columns."""
        names = self.reading.names
        source = Dataset(
            self.data, self.reading, Expected(names or needed, [names] if names else [])
        )
        if names and {*map(key, names), *map(key, source.partitions)} != {*map(key, source.names)}:
            raise ValueError(
                f"{source.origin}: the file names its own columns, {listed(source.names)}; "
                f"leave out --{'format' if self.reading.format else 'columns'}"
            )
        return source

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

    def part(self, batch: Batch, rows: slice) -> Batch:
        """Return one rank's rows of a batch. Only a task that trains on several ranks needs it."""
        raise NotImplementedError


class Stage(enum.Enum):
    TRIAL = enum.auto()  # A new model learns from the training rows, and is validated.
    REFIT = enum.auto()  # After a search, a new model learns from all rows.
    FINE_TUNE = enum.auto()  # Without a search, the trial's model goes on with the held-out rows.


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


class TaskData(ABC):
    """A run's data, read and split."""

    description: Description  # with the columns as they were fitted
    plan: RunPlan
    digests: tuple[str, ...]  # by which a resumed run knows that the data is the same
    sources: list[Source]  # by which an update knows the rows that were learnt already
    train_rows: int
    learnt_rows: int  # by the saved model, which may learn from the held-out rows too

    @abstractmethod
    def candidates(self, best: SearchTrial | None) -> Iterator[Choices]:
        """Yield the settings to try, in order. Those that were tried already are passed over."""

    @abstractmethod
    def experiment(self, chosen: Choices, stage: Stage) -> Experiment: ...

    @abstractmethod
    def test(self, description: Description, model: FieldModel) -> Metrics:
        """Score the finished model on the test data, which the job must have."""


class Answerer(Protocol):
    """Answers records one at a time or together, in any number of threads."""

    module: nn.Module

    def one(self, record: Record, top: int | None = None) -> Answer: ...

    def many(self, records: Sequence[Record], top: int | None = None) -> list[Answer]: ...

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

    def vectors(
        self, description: Description, module: nn.Module, column: str
    ) -> tuple[list[str], Tensor] | None:
        """Return the column's tokens and vectors, if those are not simply its table's rows."""
        return None


def task_of(schema: Schema) -> LearningTask:
    assert isinstance(schema.label, LearningTask)
    return schema.label
