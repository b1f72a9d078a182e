"""A column's learnt vectors, with their tokens."""

from pathlib import Path
from typing import cast

import torch

import rowmill as rm
from rowmill.nn.packed_rows import plain
from rowmill.ops.lookup import packed
from rowmill.recipes.data.names import key, listed, shown
from rowmill.recipes.models.base import TableModel
from rowmill.recipes.serving.predictor import Predictor
from rowmill.recipes.tasks.base import task_of


def table_of(model: Predictor, name: str) -> torch.Tensor:
    """Return a table's rows in float32, even if they are quantised, and without spare ones."""
    module = cast(TableModel, model.module)
    dim = next(field.dim for field in module.fields if field.name == name)
    count = len(dict(model.description.schema.tables)[name].counts)
    rows = plain(module.tables.weight(name)).detach()[:count]
    return packed.unpack(rows, dim, bits) if (bits := model.description.bits) else rows


def export_vectors(model: Predictor, column: str, path: Path) -> int:
    """Write the vectors of all but rare and empty values, and return how many there are."""
    if found := task_of(model.description.schema).vectors(model.description, model.module, column):
        rm.write_vectors(path, *found)
        return len(found[0])
    features = {key(feature.column.name): feature for feature in model.description.schema.tokens}
    if (feature := features.get(key(column))) is None:
        names = listed(feature.column.name for feature in features.values()) or "none"
        raise ValueError(
            f"the model has no categorical, bag or text column {shown(column)}; it has {names}"
        )
    tokens = feature.vocabulary.tokens
    is_wanted = tokens != ""
    if feature.column.bigrams and not model.description.training.settings.bigrams:
        # The search added pairs of words, whose spaces most formats cannot hold.
        is_wanted &= ~tokens.str.contains(" ", literal=True)
    rows = torch.from_numpy(is_wanted.arg_true().to_numpy().astype("int64") + 1)
    rm.write_vectors(
        path, tokens.filter(is_wanted).to_list(), table_of(model, feature.column.table)[rows]
    )
    return len(rows)
