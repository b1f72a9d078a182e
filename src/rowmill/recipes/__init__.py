"""From a data file to a trained model and predictions: the command line's work, for Python.

torch and Polars load on first use, because the command line reads its defaults from this package.
"""

import dataclasses
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rowmill.recipes.data import parallel  # noqa: F401  (must see the cores before torch loads)
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.settings import ReadOptions, TrainOptions

if TYPE_CHECKING:
    from rowmill.recipes.data.features.table_files import Joins
    from rowmill.recipes.data.reading.dataset import Data, FilePath
    from rowmill.recipes.estimators import Classifier, Regressor
    from rowmill.recipes.serving.predictor import Predictor

__all__ = ["Classifier", "Regressor", "load", "rollback", "train", "update"]


def __getattr__(name: str) -> Any:
    if name in ("Classifier", "Regressor"):
        return getattr(importlib.import_module(f"{__name__}.estimators"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def train(
    data: "Data",
    *,
    out: "FilePath",
    valid: "Data | None" = None,
    test: "Data | None" = None,
    join: "Joins" = None,
    resume: bool = False,
    overwrite: bool = False,
    monitor: Monitor | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train a model into the folder `out`, and return what `rowmill train --json` prints.

    `data`, `valid` and `test` are each a path; a Polars, pandas or Arrow table; a lazy frame; a
    dict of columns; a list of dicts; for retrieval, a sparse matrix of users by items; or a list of
    any of these. `join` is a side table in such a form, `"FILE:KEY"`, a pair `(table, "KEY")`, or
    a list of these. `options` are the command's other flags, such as `label="clicked"`,
    `bag=["genres"]` or `min_count=5`.
    """
    from rowmill.recipes.ranks import RankGroup
    from rowmill.recipes.tasks.base import TrainingJob
    from rowmill.recipes.training.run import run

    names = options.keys() & {field.name for field in dataclasses.fields(TrainOptions)}
    settings = TrainOptions(**{name: options.pop(name) for name in names})
    reading, monitor = ReadOptions.of("train", options), monitor or Monitor()
    ranks = RankGroup.join()
    job = TrainingJob(data, valid, test, reading, settings, Path(out), monitor, ranks, join)
    return run(job, resume=resume, overwrite=overwrite)


def update(
    folder: "FilePath",
    data: "Data | None" = None,
    *,
    join: "Joins" = None,
    force: bool = False,
    dry_run: bool = False,
    check: "Data | None" = None,
    epochs: int | None = None,
    negative_rate: float | None = None,
    monitor: Monitor | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """Let a saved model learn from more rows, and return what `rowmill update --json` prints.

    Rows that were learnt already are skipped. A bad day's rows raise a `ValueError` with the
    evidence, and the model stays as it is.

    Args:
        folder: It holds the old model or the new one, whatever happens.
        data: Labelled rows, in any form that `train` takes.
        join: New and changed rows for the model's side tables, in the forms that `train` takes.
        force: Learn from all the rows, even if they look wrong or were learnt already.
        dry_run: Do everything but save.
        check: Labelled rows on which the new model must not do clearly worse, even with `force`.
        epochs: Passes over the rows. By default they go on for as long as held-out rows gain.
            A retrieval model makes 2 passes, over its whole log.
        negative_rate: The share of the negatives that these rows kept. By default, training's.
        reading: `columns`, `format`, `encoding`, `decimal` and `separator`.
    """
    from rowmill.recipes.training.updating.options import UpdateOptions

    how = ReadOptions.of("update", reading)
    options = UpdateOptions(epochs, force, dry_run, check, negative_rate, join)
    if data is None:
        options.require_tables_alone()
    from rowmill.recipes.training.updating import run as updating

    return updating.update(Path(folder), data, how, options, monitor or Monitor())


def rollback(folder: "FilePath") -> dict[str, Any]:
    """Undo a model's last update, and return what `rowmill rollback --json` prints.

    Args:
        folder: It keeps the three versions before its current one.
    """
    from rowmill.recipes.training.updating import versions

    return versions.rollback(Path(folder))


def load(path: "FilePath", *, mmap: bool = False) -> "Predictor":
    """The model in a folder, ready to `predict` and `evaluate`. `mmap` maps its tables."""
    from rowmill.recipes.serving.predictor import Predictor

    return Predictor.load(path, mmap=mmap)
