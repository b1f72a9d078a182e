"""Building a model to train, and checking first that it fits into memory."""

import os
import sys
from pathlib import Path

import torch
from torch import nn

import rowmill as rm
from rowmill.recipes.data.names import shown
from rowmill.recipes.models.base import INITIAL_SCALE, FieldModel
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.ranks import RankGroup
from rowmill.recipes.tasks.base import Experiment

# Optimizers that keep this many numbers for each weight. The others keep a few for each row.
_STATE_PER_WEIGHT = {"adagrad": 1, "adam": 2, "adamw": 2, "lamb": 2, "lars": 1, "ftrl": 2}
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@torch.no_grad()
def build(description: Description, ranks: RankGroup) -> FieldModel:
    """Each rank makes only its own rows, whose values do not depend on the number of ranks."""
    if ranks.size == 1:
        return description.architecture.build(description.schema)
    model = description.architecture.build_empty(description.schema)
    for layer in _linear_layers(model):
        layer.to_empty(device="cpu").reset_parameters()
    rm.distribute(model, placement="auto", find_unused_parameters=False)
    for stack in model.tables.parameters():
        stack.mul_(INITIAL_SCALE)
    return model


def _linear_layers(model: FieldModel) -> list[nn.Linear]:
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear)]


def check_memory(experiment: Experiment, ranks: int) -> None:
    """Refuse a model whose training would not fit."""
    description, settings = experiment.description, experiment.settings
    # With averaging there are the latest weights, their average, its best, and the best trial's.
    copies = 4 if experiment.schedule.snapshots else 1
    model = description.architecture.build_empty(description.schema)
    layers = _linear_layers(model)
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
        layer = max(layers, key=lambda layer: layer.weight.numel())
        cause = (
            f"{len(model.fields):,} columns give it a layer of {layer.in_features:,} by "
            f"{layer.out_features:,} weights; use --model linear, fewer columns, or a lower "
            "--hidden, --dim or --batch-size"
        )
    raise ValueError(
        f"training this {description.architecture.model} model needs about {needed / 1e9:,.1f} GB "
        f"of memory, and this process may have {room / 1e9:,.1f} GB: {cause}"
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
