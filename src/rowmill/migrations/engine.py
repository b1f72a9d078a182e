"""Upgrades the tables, optimizers and checkpoints that earlier releases stored."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from rowmill.ops.state.table import state_of

# The options that each optimizer has gained since release 0.2, with the values that change nothing.
_NEW_OPTIONS: dict[str, dict[str, object]] = {
    "rowmill.optim.sgd.SGD": {"dampening": 0, "maximize": False},
    "rowmill.optim.adagrad.Adagrad": {
        "lr_decay": 0,
        "initial_accumulator_value": 0,
        "maximize": False,
    },
    "rowmill.optim.adam.Adam": {"amsgrad": False, "maximize": False},
}
_SAVED_DECAY = {"stored_weight", "decay_stamps", "decay_product"}


def upgrade_table(module: nn.Module) -> None:
    """Upgrade a module with a table that has just been unpickled.

    Release 0.1 pickled a weight without its pending decay applied, and the decay beside it.
    """
    vars(module).pop("_settles_copy", None)
    pending, weight = vars(module).pop("_pending_decay", None), module._parameters.get("weight")
    if pending is None or weight is None:
        return
    if state_of(weight).decay is None:  # A module that shares the weight may have come first.
        stamps, product = pending
        state_of(weight).resume_decay(stamps, product, unshared=True)


def upgrade_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Give an optimizer that has just been unpickled the options that its class has gained."""
    for kind in type(optimizer).__mro__:
        for name, value in _NEW_OPTIONS.get(f"{kind.__module__}.{kind.__name__}", {}).items():
            for options in (optimizer.defaults, *optimizer.param_groups):
                options.setdefault(name, value)


def upgrade_parameter_state(saved: Mapping[str, object]) -> dict[str, object]:
    """Return today's form of one parameter's entry in an optimizer's `state_dict`.

    Release 0.1 added a copy of the weight with its pending decay. The model's own `state_dict` has
    the decayed values, so the copy is dropped.
    """
    if not saved.keys() >= _SAVED_DECAY:
        return dict(saved)
    return {name: value for name, value in saved.items() if name not in _SAVED_DECAY}


def upgrade_manifest(content: dict[str, Any], plain_names: Mapping[str, str]) -> dict[str, Any]:
    """Return a checkpoint's manifest with no wrapper's level in any name.

    Release 0.1 left out only the level of a wrapper around the whole model.

    Args:
        plain_names: maps each name in the model that is being loaded to that name without wrappers.
    """
    current = set(plain_names.values())

    def rename(name: str) -> str:
        if name in current:
            return name
        uncompiled = ".".join(part for part in name.split(".") if part != "_orig_mod")
        return plain_names.get(name, uncompiled)

    model = {rename(name): entry for name, entry in content["model"].items()}
    if len(model) < len(content["model"]):
        return content
    if (optimizer := content["optimizer"]) is not None:
        optimizer = optimizer | {
            "groups": [g | {"params": list(map(rename, g["params"]))} for g in optimizer["groups"]],
            "state": {rename(name): state for name, state in optimizer["state"].items()},
        }
    return content | {"model": model, "optimizer": optimizer}
