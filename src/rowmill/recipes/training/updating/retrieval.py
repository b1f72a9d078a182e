"""One update: score the new rows, give new ids rows, learn from the whole log, and commit."""

from dataclasses import replace
from typing import Any

import torch

from rowmill.recipes.data.names import listed
from rowmill.recipes.data.reading.dataset import Data
from rowmill.recipes.models.folder import commit
from rowmill.recipes.models.folder.description import CURVE, SavedModel, module_of
from rowmill.recipes.models.folder.record import Updates
from rowmill.recipes.monitor import Monitor, log
from rowmill.recipes.settings import ReadOptions
from rowmill.recipes.tasks.retrieval import graph, requests
from rowmill.recipes.tasks.retrieval.experiment import FINE_TUNING_EPOCHS, with_log
from rowmill.recipes.tasks.retrieval.feeding import PairFeed
from rowmill.recipes.tasks.retrieval.label import retrieval_label
from rowmill.recipes.tasks.retrieval.log import InteractionLog, learn
from rowmill.recipes.tasks.retrieval.ranking import Candidates
from rowmill.recipes.tasks.retrieval.sides import sides_of
from rowmill.recipes.tasks.schedule import Decay, TrainingSchedule
from rowmill.recipes.training.trainer import Trainer


def update(
    saved: SavedModel, data: Data, reading: ReadOptions, epochs: int | None, monitor: Monitor
) -> dict[str, Any]:
    """The caller is `commit.writing`. Learning from the new pairs alone would undo the old ones."""
    before, record = saved.description, saved.description.training
    assert record.summary is not None
    done, chosen, settings = record.updates, record.summary.chosen, record.chosen_settings()
    settings.seed = (settings.seed + 1 + done.count) % (1 << 32)
    monitor.stage("Reading")
    rows = requests.read_log(before, data, reading, monitor, settings.time)

    monitor.stage("Scoring the new rows")
    served: Any = module_of(saved, mmap=False)
    old = InteractionLog.of(before.schema, served)
    truth = requests.truth_in(rows, old)
    result: dict[str, Any] = truth.counts | {"users": 0}
    if len(truth.users):
        result = Candidates(served, old, retrieval_label(before.schema).prior).report(
            truth, monitor
        )
    del served

    columns = [side.columns for side in sides_of(before.schema)]
    given = {column.name for side in rows.sides for column in side.describing}
    if absent := {column.name for own in columns for column in own[1:]} - given:
        log.warning(f"the new rows lack {listed(sorted(absent))}, so new ids go undescribed there")
    schema, memory, _, _ = learn(before.schema, old, columns, rows, settings.min_count)
    model: Any = before.architecture.build(schema)
    trainer = Trainer(model, retrieval_label(schema), settings, monitor)
    with torch.no_grad():
        next(model.parameters()).zero_()
    trainer.load(saved.weights, grow=True)
    torch.default_generator.manual_seed(settings.seed)
    graph.start_newcomers(model, memory)
    epochs = epochs or FINE_TUNING_EPOCHS
    trainer.fit(PairFeed(memory, settings), TrainingSchedule(epochs, Decay.LINEAR))
    graph.smooth(model, memory, chosen["smoothing"])

    monitor.stage("Saving")
    done = Updates(done.count + 1, done.rows + result["rows"])
    after = replace(before, schema=schema, training=replace(record, updates=done))
    after, picture = with_log(after, model, memory), saved.folder / CURVE
    trainer.save(saved.folder / (weights := commit.fresh_name("weights")))
    commit.publish(saved.folder, after, weights, picture.read_bytes() if picture.exists() else b"")
    sizes = [sum(len(feature.counts) for feature in own.tokens) for own in (before.schema, schema)]
    return result | {"new_ids": sizes[1] - sizes[0], "epochs": epochs, "updates": done.count}
