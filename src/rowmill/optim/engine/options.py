"""Checks of hyperparameters. A name has the same limits in every optimizer."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

Group = dict[str, Any]  # a parameter group, with its hyperparameters
Limit = tuple[Callable[[Any], bool], str]


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)


def one_of(*choices: object) -> Limit:
    return (lambda value: value in choices), f"one of {', '.join(map(repr, choices))}"


def optional(limit: Limit) -> Limit:
    return (lambda value: value is None or limit[0](value)), f"None or {limit[1]}"


NOT_NEGATIVE: Limit = (lambda x: _is_number(x) and 0 <= x < math.inf), "a finite number, 0 or more"
POSITIVE: Limit = (lambda x: _is_number(x) and 0 < x < math.inf), "a finite number above 0"
FRACTION: Limit = (lambda x: _is_number(x) and 0 <= x < 1), "at least 0 and below 1"
WHOLE: Limit = (lambda x: isinstance(x, numbers.Integral) and int(x) >= 0), "an integer, 0 or more"
FLAG = one_of(False, True)
BETAS: Limit = (
    lambda x: isinstance(x, tuple | list) and len(x) == 2 and all(map(FRACTION[0], x)),
    "two numbers, each at least 0 and below 1",
)

COMMON: dict[str, Limit] = {
    "lr": NOT_NEGATIVE,
    "eps": NOT_NEGATIVE,
    "weight_decay": NOT_NEGATIVE,
    "momentum": NOT_NEGATIVE,
    "betas": BETAS,
    "decay": one_of("l2", "touched", "exact"),
    "max_norm": optional(POSITIVE),
    "nonfinite": one_of("raise", "skip", "ignore"),
    "stochastic_rounding": FLAG,
    "seed": WHOLE,
}

# Torch lets a parameter group carry any key. These would look like settings that have an effect.
_FOREIGN = frozenset(
    {
        *("alpha", "amsgrad", "centered", "dampening", "differentiable", "learning_rate"),
        *("initial_accumulator_value", "lr_decay", "maximize", "nesterov", "rowwise", "start_step"),
        *("adjustment", "ar_alpha", "beta", "eta", "halflife", "l1", "l2", "lower_bound"),
        *("lr_mode", "max_counter_every", "min_shrinkage", "row_bias_correction", "tail_is_ratio"),
        *("tail_threshold", "warmup_cap", "weight_norm_coefficient", *COMMON),
    }
)


def rounded(group: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the group, with a rate of 0 where a schedule down to 0 has ended a rounding error
    below.
    """
    lr, initial = group.get("lr"), group.get("initial_lr")
    if _is_number(lr) and _is_number(initial) and -1e-6 * initial <= lr < 0:  # type: ignore[operator]
        return {**group, "lr": 0.0}
    return group


def check(
    owner: str, group: Mapping[str, Any], defaults: Mapping[str, Any], limits: Mapping[str, Limit]
) -> None:
    for name, value in group.items():
        if name not in defaults:
            if name in _FOREIGN and value:
                raise ValueError(f"{owner} has no option {name!r}")
        elif (limit := limits.get(name) or COMMON.get(name)) and not limit[0](value):
            raise ValueError(f"{owner}'s {name} must be {limit[1]}, not {value!r}")
