"""One update: score the new rows, give new values rows, learn, and commit what changed."""

import sys
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rowmill.recipes.data import parallel
from rowmill.recipes.data.features.rows import EncodedRows, Targets
from rowmill.recipes.data.names import shown
from rowmill.recipes.data.reading.chunk import Chunk
from rowmill.recipes.data.reading.dataset import Data, rereadable
from rowmill.recipes.data.spool import Spool
from rowmill.recipes.models.folder import commit
from rowmill.recipes.models.folder import description as descriptions
from rowmill.recipes.models.folder.description import Description, SavedModel, module_of
from rowmill.recipes.models.folder.record import Updates
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.settings import ReadOptions, TrainOptions, check_range
from rowmill.recipes.tasks import catalogue
from rowmill.recipes.tasks.base import task_of
from rowmill.recipes.tasks.regression import Regression
from rowmill.recipes.tasks.retrieval.task import Retrieval
from rowmill.recipes.tasks.schedule import Decay, TrainingSchedule
from rowmill.recipes.tasks.supervised import scoring
from rowmill.recipes.tasks.supervised.feeding import RowFeed
from rowmill.recipes.tasks.supervised.label import row_label
from rowmill.recipes.tasks.supervised.new_data import labelled_rows
from rowmill.recipes.training.trainer import Trainer
from rowmill.recipes.training.updating import growth, retrieval, waiting

_MOST_EPOCHS = 3  # by default: the longer a model sees only new rows, the more it forgets
# In training's standard deviations: for any one label, and for the median of enough of them.
_FAR_ALONE, _FAR_TOGETHER, _ENOUGH_LABELS = 100, 10, 20


def update(
    folder: Path, data: Data, reading: ReadOptions, epochs: int | None, monitor: Monitor
) -> dict[str, Any]:
    check_range("epochs", epochs, 1, 1 << 30)
    if not (folder / descriptions.DESCRIPTION).is_file():
        catalogue.read(folder)  # which says why this is no model
    with commit.writing(folder), torch.random.fork_rng(devices=[]), parallel.unpinned():
        saved, data = catalogue.read(folder), rereadable(data, reading)
        before, settings = saved.description, _settings_of(saved)
        if isinstance(before.schema.label, Retrieval):
            return retrieval.update(saved, data, reading, epochs, monitor)
        room = waiting.WaitingRoom(folder, saved.files.get(waiting.ROLE, ()))
        counter = growth.Growth(
            before.schema, before.architecture.freeze_text, settings.min_count, room
        )
        served: Any = module_of(saved, mmap=sys.platform != "win32")
        monitor.stage("Scoring the new rows")
        result = _score(served, before, labelled_rows(before, data, reading, monitor), counter)

        monitor.stage("Encoding")
        after = replace(before, schema=counter.with_tokens())
        with closing(Spool(folder)) as rows:
            for _, part in labelled_rows(after, data, reading, monitor, warns=False):
                rows.append(part)
            rows.finish()
            schema = counter.with_pairs(after.schema, rows.in_order())
            shape = growth.with_room(before.architecture, served, schema)
            after = replace(before, schema=schema, architecture=shape)
            del served
            torch.default_generator.manual_seed(settings.seed)
            model: Any = shape.build(schema)
            trainer = Trainer(model, task_of(schema), settings, monitor)
            trainer.load(saved.weights, grow=True)
            result["new_ids"] = growth.start_new_rows(model, before.schema, schema)
            assert before.training.summary is not None
            result["epochs"] = epochs or min(before.training.summary.best_epoch, _MOST_EPOCHS)
            trainer.fit(
                RowFeed(rows, schema, settings), TrainingSchedule(result["epochs"], Decay.LINEAR)
            )

        monitor.stage("Saving")
        done = before.training.updates
        done = Updates(done.count + 1, done.rows + result["rows"])
        after = replace(after, training=replace(before.training, updates=done))
        weights = commit.adopt(folder, saved.weights)
        trainer.save(folder / weights, incremental=True)
        commit.publish_update(saved, after, weights, {waiting.ROLE: room.save()})
    return result | {"updates": done.count}


def _settings_of(saved: SavedModel) -> TrainOptions:
    record = saved.description.training
    if bits := saved.description.bits:
        raise ValueError(
            f"{saved.folder} is quantised to {bits} bits and cannot learn; update its original, "
            "and quantise that again"
        )
    if record.summary is None:
        raise ValueError(
            f"the training of {saved.folder} is unfinished; finish it with `rowmill train --resume`"
        )
    seed = (record.settings.seed + record.updates.count) % (1 << 32)
    return replace(record.chosen_settings(), seed=seed)


def _score(
    model: torch.nn.Module,
    description: Description,
    parts: Iterable[tuple[Chunk, EncodedRows]],
    counter: growth.Growth,
) -> dict[str, Any]:
    """The metrics of the model as it is, as `evaluate` gives them. The values are counted too."""
    label = row_label(description.schema)
    scorer, scores = scoring.Scorer(model, label), label.scores(description.constant)
    for chunk, rows in parts:
        labels, known, _ = rows.targets
        # A classifier has refused an unknown class already. Scoring several labels lets it pass.
        if known is not None and (unknown := labels > known.lengths).any():
            row = int(unknown.argmax())
            cell = chunk.text(description.schema.label.name)[row]
            raise ValueError(
                f"{chunk.where(row)}: a label among {shown(cell)} is not one of the model's "
                "classes, and an update cannot add one; train anew"
            )
        if isinstance(description.schema.label, Regression):
            _refuse_far_labels(description, chunk, rows.targets)
        for piece, outputs in scorer(rows, chunk.done):
            scores.add(outputs, rows.targets.take(piece))
        counter.count(chunk, rows)
    return scores.result()


def _refuse_far_labels(description: Description, chunk: Chunk, targets: Targets) -> None:
    """A placeholder such as 999999, or labels in another unit, would ruin the model in place.

    None of n labels can lie more than the root of n standard deviations from their mean.
    """
    assert description.training.summary is not None
    rows = description.training.summary.train_rows
    counted = np.flatnonzero(targets.weights_or_ones() > 0)
    distances = np.abs(targets.labels[counted])
    far = distances > max(_FAR_ALONE, rows**0.5)
    if len(counted) >= _ENOUGH_LABELS and np.median(distances) > _FAR_TOGETHER:
        far = distances > _FAR_TOGETHER
    if far.any():
        row, task = int(counted[far.argmax()]), row_label(description.schema)
        raise ValueError(
            f"{chunk.where(row)}: the label {shown(task.name)} is "
            f"{shown(chunk.text(task.name)[row])}, far from training's {task.describe()}; correct "
            "it if it is a placeholder or in another unit, and otherwise train anew"
        )
