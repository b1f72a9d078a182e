"""One update: score the new rows, give new ids rows, learn from the whole log, and commit."""

from dataclasses import replace
from typing import Any

import torch

import rowmill as rm
from rowmill.io.checkpoint.reader import Reader
from rowmill.recipes.data.names import listed
from rowmill.recipes.data.reading.dataset import Data
from rowmill.recipes.models.folder.description import CURVE, SavedModel
from rowmill.recipes.monitor import Monitor, log
from rowmill.recipes.serving.predictor import module_of
from rowmill.recipes.settings import ReadOptions, TrainOptions
from rowmill.recipes.tasks.retrieval import graph, requests
from rowmill.recipes.tasks.retrieval.fitting import TowerFit
from rowmill.recipes.tasks.retrieval.log import InteractionLog, learn
from rowmill.recipes.tasks.retrieval.planning import CHOICES
from rowmill.recipes.tasks.retrieval.ranking import Candidates
from rowmill.recipes.tasks.retrieval.run import SETTLING_EPOCHS, publish
from rowmill.recipes.tasks.retrieval.sides import sides_of, task_of


def update(
    saved: SavedModel, data: Data, reading: ReadOptions, epochs: int | None, monitor: Monitor
) -> dict[str, Any]:
    """The caller is `commit.writing`. Learning from the new pairs alone would undo the old ones."""
    before, record = saved.description, saved.description.training
    done, chosen = record.get("updates", {"count": 0, "rows": 0}), record["summary"]["chosen"]
    settings = TrainOptions(**record["settings"] | {name: chosen[name] for name in CHOICES})
    settings.seed = (settings.seed + 1 + done["count"]) % (1 << 32)
    monitor.stage("Reading")
    rows = requests.read_log(before, data, reading, monitor, settings.time)

    monitor.stage("Scoring the new rows")
    served: Any = module_of(saved, mmap=False)
    old = InteractionLog.of(before.schema, served)
    truth = requests.truth_in(rows, old)
    result: dict[str, Any] = truth.counts | {"users": 0}
    if len(truth.users):
        result = Candidates(served, old, task_of(before.schema).prior).report(truth, monitor)
    del served

    columns = [side.columns for side in sides_of(before.schema)]
    given = {column.name for side in rows.sides for column in side.describing}
    if absent := {column.name for own in columns for column in own[1:]} - given:
        log.warning(f"the new rows lack {listed(sorted(absent))}, so new ids go undescribed there")
    schema, memory, _, _ = learn(before.schema, old, columns, rows, settings.min_count)
    model: Any = before.architecture.build(schema)
    fit = TowerFit(model, memory, settings, monitor)
    with torch.no_grad():
        next(model.parameters()).zero_()
    with Reader(saved.weights) as reader:
        has_state = reader.content["optimizer"] is not None
    rm.load(saved.weights, model, fit.optimizer if has_state else None, grow=True)
    torch.default_generator.manual_seed(settings.seed)
    graph.start_newcomers(model, memory)
    fit.settle(epochs := epochs or SETTLING_EPOCHS, "Epoch")
    fit.smooth(chosen["smoothing"])

    monitor.stage("Saving")
    done = {"count": done["count"] + 1, "rows": done["rows"] + result["rows"]}
    after = replace(before, schema=schema, training=record | {"updates": done})
    picture = saved.folder / CURVE
    publish(saved.folder, after, fit, picture.read_bytes() if picture.exists() else b"")
    sizes = [sum(len(feature.counts) for feature in own.tokens) for own in (before.schema, schema)]
    return result | {"new_ids": sizes[1] - sizes[0], "epochs": epochs, "updates": done["count"]}
