from typing import ClassVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from rowmill.optim.engine import formulas, options
from rowmill.optim.engine.base import Names, Row, RowOptimizer
from rowmill.optim.keywords import DecayKeywords


class CowClip(RowOptimizer):
    """This is row-wise Adagrad that clips each row's gradient by its norm and how often it is seen.

        v = v + mean(g^2);  c as in `CounterAdagrad`
        limit = c * max(weight_norm_coefficient * |w|, lower_bound)
        w = w - lr / (sqrt(v) + eps) * min(1, limit / |g|) * g

    `lower_bound` lets a zero row move.
    """

    _limits: ClassVar = {
        "halflife": options.optional(options.NOT_NEGATIVE),
        "weight_norm_coefficient": options.NOT_NEGATIVE,
        "lower_bound": options.NOT_NEGATIVE,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        *,
        eps: float = 1e-8,
        halflife: float | None = None,
        weight_norm_coefficient: float = 1.0,
        lower_bound: float = 1e-3,
        **shared: Unpack[DecayKeywords],
    ) -> None:
        defaults = {"lr": lr, "eps": eps, "halflife": halflife, "lower_bound": lower_bound}
        defaults["weight_norm_coefficient"] = weight_norm_coefficient
        super().__init__(params, defaults, **shared)

    def _check_group(self, h: Names) -> None:
        if not (h.weight_norm_coefficient or h.lower_bound):
            raise ValueError(
                "with weight_norm_coefficient and lower_bound both 0, nothing is learnt"
            )

    def declare_state(self, h: Names) -> dict[str, str]:
        return formulas.counter_state(h.halflife)

    def rule(self, w: Row, g: Row, state: Names, h: Names) -> Row:
        count = formulas.count_touch(state, formulas.steps_since_touch(state, h), h.halflife)
        limit = count * (h.weight_norm_coefficient * w.norm()).clamp(min=h.lower_bound)
        length = g.norm()
        clip = torch.where(length > limit, limit / length, 1)
        return w - formulas.rowwise_rate(g, state, h) * clip * g
