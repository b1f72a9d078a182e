"""One update: score the new rows, give new values rows, learn, and commit what changed."""

import sys
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import rowmill as rm
from rowmill.io.checkpoint.reader import Reader
from rowmill.recipes.data import parallel
from rowmill.recipes.data.features.rows import EncodedRows, Targets
from rowmill.recipes.data.names import shown
from rowmill.recipes.data.reading.chunk import Chunk
from rowmill.recipes.data.reading.dataset import Data, rereadable
from rowmill.recipes.data.spool import Spool
from rowmill.recipes.models.folder import commit
from rowmill.recipes.models.folder import description as descriptions
from rowmill.recipes.models.folder.description import Description, SavedModel
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.ranks import RankGroup
from rowmill.recipes.serving.predictor import module_of
from rowmill.recipes.settings import ReadOptions, TrainOptions, check_range
from rowmill.recipes.tasks.regression import Regression
from rowmill.recipes.tasks.retrieval.label import Retrieval
from rowmill.recipes.tasks.supervised import feeding, planning, scoring
from rowmill.recipes.tasks.supervised.new_data import labelled_rows
from rowmill.recipes.training.learner import Learner
from rowmill.recipes.training.updating import growth, retrieval, waiting

# Of training's options, those that hold for an update too.
_LASTING = (
    *("optimizer", "lr", "dense_lr", "weight_decay"),
    *("batch_size", "precision", "seed", "min_count"),
)
_MOST_EPOCHS = 3  # by default: the longer a model sees only new rows, the more it forgets
# In training's standard deviations: for any one label, and for the median of enough of them.
_FAR_ALONE, _FAR_TOGETHER, _ENOUGH_LABELS = 100, 10, 20


def update(
    folder: Path, data: Data, reading: ReadOptions, epochs: int | None, monitor: Monitor
) -> dict[str, Any]:
    check_range("epochs", epochs, 1, 1 << 30)
    if not (folder / descriptions.DESCRIPTION).is_file():
        descriptions.read(folder)  # which says why this is no model
    with commit.writing(folder), torch.random.fork_rng(devices=[]), parallel.unpinned():
        saved, data = descriptions.read(folder), rereadable(data, reading)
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
            learner = _restored(saved, after, settings, len(rows))
            result["new_ids"] = growth.start_new_rows(learner.model, before.schema, schema)
            best_epoch = before.training.get("summary", {}).get("best_epoch", 1)
            result["epochs"] = epochs or min(best_epoch, _MOST_EPOCHS)
            _learn(learner, rows, after, result["epochs"], monitor)

        monitor.stage("Saving")
        done = before.training.get("updates", {"count": 0, "rows": 0})
        done = {"count": done["count"] + 1, "rows": done["rows"] + result["rows"]}
        after = replace(after, training=before.training | {"updates": done})
        weights = commit.adopt(folder, saved.weights)
        extra = {"dense_optimizer": learner.dense_optimizer.state_dict()}
        optimizer = learner.table_optimizer
        rm.save(folder / weights, learner.model, optimizer, extra=extra, incremental=True)
        commit.publish_update(saved, after, weights, {waiting.ROLE: room.save()})
    return result | {"updates": done["count"]}


def _settings_of(saved: SavedModel) -> TrainOptions:
    record = saved.description.training
    if bits := saved.description.bits:
        raise ValueError(
            f"{saved.folder} is quantised to {bits} bits and cannot learn; update its original, "
            "and quantise that again"
        )
    if "summary" not in record:
        raise ValueError(
            f"the training of {saved.folder} is unfinished; finish it with `rowmill train --resume`"
        )
    stored = record["settings"] | record["summary"].get("chosen", {})
    settings = TrainOptions(**{name: stored[name] for name in _LASTING if name in stored})
    return planning.as_released(settings, record["summary"]["train_rows"])


def _score(
    model: torch.nn.Module,
    description: Description,
    parts: Iterable[tuple[Chunk, EncodedRows]],
    counter: growth.Growth,
) -> dict[str, Any]:
    """The metrics of the model as it is, as `evaluate` gives them. The values are counted too."""
    scorer, scores = scoring.Scorer(model), description.scores()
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
        scores.add(scorer(rows, chunk.done), rows.targets)
        counter.count(chunk, rows)
    return scores.result()


def _refuse_far_labels(description: Description, chunk: Chunk, targets: Targets) -> None:
    """A placeholder such as 999999, or labels in another unit, would ruin the model in place.

    None of n labels can lie more than the root of n standard deviations from their mean.
    """
    rows = description.training["summary"]["train_rows"]
    counted = np.flatnonzero(targets.weights_or_ones() > 0)
    distances = np.abs(targets.labels[counted])
    far = distances > max(_FAR_ALONE, rows**0.5)
    if len(counted) >= _ENOUGH_LABELS and np.median(distances) > _FAR_TOGETHER:
        far = distances > _FAR_TOGETHER
    if far.any():
        row, task = int(counted[far.argmax()]), description.schema.label
        raise ValueError(
            f"{chunk.where(row)}: the label {shown(task.name)} is "
            f"{shown(chunk.text(task.name)[row])}, far from training's {task.describe()}; correct "
            "it if it is a placeholder or in another unit, and otherwise train anew"
        )


def _restored(saved: SavedModel, grown: Description, settings: TrainOptions, rows: int) -> Learner:
    """A folder from version 0.1, or from `Predictor.save`, has no optimizers' state."""
    torch.default_generator.manual_seed(settings.seed)
    model = grown.architecture.build(grown.schema)
    learner = Learner(model, grown.schema.label, settings, rows, RankGroup())
    with Reader(saved.weights) as reader:
        has_state = reader.content["optimizer"] is not None
    extra = rm.load(saved.weights, model, learner.table_optimizer if has_state else None, grow=True)
    if has_state:
        learner.dense_optimizer.load_state_dict(extra["dense_optimizer"])
    return learner


def _learn(
    learner: Learner, rows: Spool, description: Description, epochs: int, monitor: Monitor
) -> None:
    """No rows are held out to stop by, so the rates fall to zero and the weights settle."""
    seed = learner.settings.seed + description.training.get("updates", {}).get("count", 0)
    progress = learner.progress
    learner.set_training(True)
    for epoch in range(epochs):
        monitor.stage(f"Epoch {epoch + 1}")
        for batch in feeding.batches(rows, description.schema, learner.batch_size, seed, epoch):
            learner.step_at(1 - progress.rows / (epochs * len(rows)), batch)
            progress.rows += len(batch)
            monitor.advance(len(batch), progress.rows / len(rows) - epoch)
