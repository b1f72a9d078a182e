"""A model's first weights, and the check that it fits into memory."""

import os
import sys
from pathlib import Path

import torch
from torch import nn

from rowmill.recipes.data.names import shown
from rowmill.recipes.models import DCN, DLRM, DeepFM, Linear
from rowmill.recipes.models.base import TableModel
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.ranks import RankGroup
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.tasks.supervised.pretrained import Pretrained
from rowmill.recipes.tasks.supervised.scoring import SkipRandomInit

# Optimizers that keep this many numbers for each weight. The others keep a few for each row.
_STATE_PER_WEIGHT = {"adagrad": 1, "adam": 2, "adamw": 2, "lamb": 2, "lars": 1, "ftrl": 2}
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def output_layers(model: TableModel) -> list[nn.Linear]:
    """The layers whose results add up to the outputs. The first has a bias."""
    if isinstance(model, DeepFM):
        layers = [model.linear, model.pairs, model.deep[-1]]
    else:
        assert isinstance(model, DLRM | DCN | Linear)
        layers = [model.top[-1] if isinstance(model, DLRM) else model.output]
    return [layer for layer in layers if isinstance(layer, nn.Linear)]


@torch.no_grad()
def start(
    description: Description, seed: int, pretrained: Pretrained | None, team: RankGroup
) -> TableModel:
    """A model that predicts about the best constant, and in which an untrained row says little."""
    torch.default_generator.manual_seed(seed)
    model = team.build(description)
    # DLRM sees its fields only through their products, which would vanish.
    for field in () if isinstance(model, DLRM) else model.fields:
        if not field.text:
            model.tables.weight(field.name).mul_(0.1)
    first, *others = output_layers(model)
    first.bias.copy_(torch.tensor(description.constant))
    for layer in others:
        if layer.bias is not None:
            layer.bias.zero_()
    if isinstance(model, Linear) and first.out_features == 1:
        # Each row is then its value's weight in a plain linear model.
        first.weight[:, : model.text_start] = 1 / description.architecture.dim
        first.weight[:, model.width :] = 0
    if pretrained:
        pretrained.copy_into(model, description.schema, team)
    return model


def check_memory(description: Description, settings: TrainOptions, copies: int, ranks: int) -> None:
    """Refuse a model that cannot be trained with this many `copies` of its weights."""
    with torch.random.fork_rng(devices=[]), torch.device("meta"), SkipRandomInit():
        model = description.architecture.build(description.schema)
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    layer = max(layers, key=lambda layer: layer.weight.numel())
    field = max(model.fields, key=lambda field: field.rows * field.dim)
    per_weight = copies + _STATE_PER_WEIGHT.get(settings.optimizer, 0)
    tables = 4 * sum(f.rows * (f.dim * per_weight + 3) for f in model.fields) / ranks
    # Beside the weights are their gradient, and each layer's input with its gradient.
    dense = 4 * sum(layer.weight.numel() for layer in layers) * (copies + 1)
    batch = 12 * (settings.batch_size or 1) * sum(layer.in_features for layer in layers) / ranks
    if (needed := tables + dense + batch) <= (room := memory_limit()):
        return
    if tables >= max(dense, batch):
        cause = (
            f"its largest table, for {shown(field.name)}, has {field.rows:,} rows of {field.dim:,};"
            " lower --dim or raise --min-count"
        )
    else:
        cause = (
            f"{len(model.fields):,} columns give it a layer of {layer.in_features:,} by "
            f"{layer.out_features:,} weights; use --model linear, fewer columns, or a lower "
            "--hidden, --dim or --batch-size"
        )
    raise ValueError(
        f"training --model {description.architecture.model} needs about {needed / 1e9:,.1f} GB of "
        f"memory, and this process may have {room / 1e9:,.1f} GB: {cause}"
    )


def check_tables(description: Description, settings: TrainOptions, copies: int) -> None:
    """`check_memory` for a model that has nothing but tables."""
    rows = sum(len(feature.counts) for _, feature in description.schema.tables)
    dim, per_weight = description.architecture.dim, _STATE_PER_WEIGHT.get(settings.optimizer, 0)
    if (needed := 4 * rows * (dim * (copies + per_weight) + 3)) > (room := memory_limit()):
        raise ValueError(
            f"training needs about {needed / 1e9:,.1f} GB of memory, and this process may have "
            f"{room / 1e9:,.1f} GB: the tables have {rows:,} rows of {dim:,}; lower --dim"
        )


def memory_limit() -> float:
    """The least of the machine's memory, its container's and the process's limits, in bytes."""
    if sys.platform == "win32":
        return float("inf")
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    texts = (Path(path).read_text().strip() for path in _CGROUP_LIMITS if os.access(path, os.R_OK))
    limits += [int(text) for text in texts if text.isdecimal()]
    return min(limit for limit in limits if limit > 0)
