from typing import ClassVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from rowmill.optim.engine import formulas, options
from rowmill.optim.engine.base import Names, Row, RowOptimizer
from rowmill.optim.engine.state import Counters, ParameterState
from rowmill.optim.keywords import DecayKeywords


class CounterAdagrad(RowOptimizer):
    """This is row-wise Adagrad whose rate and decay follow how often each row is seen.

        c = 1 + 2^(-idle steps / halflife) * c       halflife=None: c + 1;  halflife=0: 1
        v = v + mean(g^2);  mu = lr / (sqrt(v) + eps)
        w = r * w - a * g

    a is mu, except in rows with c above `tail_threshold` (times M, if `tail_is_ratio`):

        lr_mode="increase"     a = mu * clamp((M / (c + 1))^adjustment, 1, 10)
        lr_mode="decrease"     a = mu * clamp(((c + 1) / M)^adjustment, 0.1, 1)
        lr_mode="sgd"          a = lr / (sqrt(adjustment * c) + eps)

    M is 1 plus the parameter's largest c, read every `max_counter_every` steps. With f =
    halflife / c, or 1 / c without a half-life:

        decay="touched"        r = 1 - f * weight_decay * lr
        decay="l2"             r = 1 - f * weight_decay * mu, and v takes g + weight_decay * w
        decay="lazy"           as in `AdagradW`

    Up to and including step `start_step`, a = mu and r = 1.
    """

    _limits: ClassVar = {
        "decay": options.one_of("touched", "l2", "lazy"),
        "halflife": options.optional(options.NOT_NEGATIVE),
        "lr_mode": options.one_of("equal", "increase", "decrease", "sgd"),
        "adjustment": options.POSITIVE,
        "tail_threshold": options.NOT_NEGATIVE,
        "tail_is_ratio": options.FLAG,
        "max_counter_every": (lambda x: options.WHOLE[0](x) and x > 0, "an integer above 0"),
        "start_step": options.WHOLE,
    }
    _rule_decays = True

    _counters_read_rows = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        *,
        eps: float = 1e-8,
        halflife: float | None = None,
        lr_mode: str = "equal",
        adjustment: float = 1.0,
        tail_threshold: float = 0,
        tail_is_ratio: bool = False,
        max_counter_every: int = 1000,
        start_step: int = 0,
        **shared: Unpack[DecayKeywords],
    ) -> None:
        defaults = {
            "lr": lr,
            "eps": eps,
            "halflife": halflife,
            "lr_mode": lr_mode,
            "adjustment": adjustment,
            "tail_threshold": tail_threshold,
            "tail_is_ratio": tail_is_ratio,
            "max_counter_every": max_counter_every,
            "start_step": start_step,
        }
        super().__init__(params, defaults, **shared)

    def _check_group(self, h: Names) -> None:
        if h.halflife == 0 and h.weight_decay and h.decay != "lazy":
            raise ValueError(f"with halflife=0, decay={h.decay!r} would have no effect")
        if h.lr_mode == "equal" and (h.adjustment != 1 or h.tail_threshold or h.tail_is_ratio):
            raise ValueError("adjustment and the tail options have no effect with lr_mode='equal'")

    def _counters(self, state: ParameterState, group: options.Group, touched: bool) -> Counters:
        counters = super()._counters(state, group, touched)
        if group["lr_mode"] != "equal":
            counters["max_counter"] = float(state.get("max_counter", 1))
            if counters["iter"] % group["max_counter_every"] == 0:
                largest = float(state["row_counter"].max()) if "row_counter" in state else 0.0
                counters["max_counter"] = 1 + (self._ranks.max(largest) if self._ranks else largest)
        return counters

    def declare_state(self, h: Names) -> dict[str, str]:
        return formulas.counter_state(h.halflife)

    def _rate(self, mu: Row, count: Row, h: Names) -> Row:
        if h.lr_mode == "equal":
            return mu
        if h.lr_mode == "increase":
            rate = mu * ((h.max_counter / (count + 1)) ** h.adjustment).clamp(1, 10)
        elif h.lr_mode == "decrease":
            rate = mu * (((count + 1) / h.max_counter) ** h.adjustment).clamp(0.1, 1)
        else:
            rate = h.lr / formulas.root(h.adjustment * count, h)
        threshold = int(h.tail_threshold * h.max_counter) if h.tail_is_ratio else h.tail_threshold
        return torch.where(count > threshold, rate, mu)

    def rule(self, w: Row, g: Row, state: Names, h: Names) -> Row:
        gap = formulas.steps_since_touch(state, h)
        count = formulas.count_touch(state, gap, h.halflife)
        mu = formulas.rowwise_rate(g + h.weight_decay * w if h.decay == "l2" else g, state, h)
        if h.iter <= h.start_step:
            return w - mu * g
        change = self._rate(mu, count, h) * g
        if h.decay == "lazy":
            return formulas.catch_up(w, change, gap, h)
        rarity = (1 if h.halflife is None else h.halflife) / count
        return (1 - rarity * h.weight_decay * (mu if h.decay == "l2" else h.lr)) * w - change
