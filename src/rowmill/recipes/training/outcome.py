"""What a run leaves, with or without a search: its working folder, its model and its report."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rowmill.recipes.models.base import TableModel
from rowmill.recipes.models.folder import commit
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.training.learner import Progress, uses_bf16

# The options that may be left to the data.
_CHOICES = ("model", "dim", "lr", "dense_lr", "batch_size", "patience")


def chosen_of(settings: TrainOptions, pairs: bool = False) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in _CHOICES} | {"pairs": pairs}


def begin(work: Path, description: Description, weights: str) -> None:
    """Make the working folder anew, for a model whose weights will have this name."""
    commit.discard(work)
    work.mkdir()
    commit.publish(work, description, weights)


def diverged(epoch: int, cause: object) -> FloatingPointError:
    return FloatingPointError(
        f"training diverged in epoch {epoch}; try a lower --lr or --dense-lr ({cause})"
    )


@dataclass(frozen=True)
class Trained:
    description: Description
    model: TableModel
    weights: Path  # where they are saved
    chosen: dict[str, Any]
    progress: Progress  # of the run that was validated
    validation: dict[str, Any]
    trials: Sequence[dict[str, Any]] = ()

    def summary(self, rows: int, held_out_learnt: int, precision: str) -> dict[str, Any]:
        progress = self.progress
        assert progress.best is not None
        return {
            "validation": self.validation,
            "train_rows": rows,
            "learnt_rows": rows + held_out_learnt,
            "epochs": math.ceil(progress.history[-1]["epoch"]),
            "best_epoch": math.ceil(progress.best["epoch"]),
            "rows_per_second": round(progress.rows / progress.seconds),
            "precision": "bf16" if uses_bf16(precision, self.chosen["batch_size"]) else "fp32",
            "chosen": self.chosen | {"dim": self.description.architecture.dim},
            "trials": list(self.trials),
        }
