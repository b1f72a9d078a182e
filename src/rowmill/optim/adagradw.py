from typing import ClassVar, Unpack

from torch.optim.optimizer import ParamsT

from rowmill.optim.engine import formulas, options
from rowmill.optim.engine.base import Names, Row, RowOptimizer
from rowmill.optim.keywords import SharedKeywords


class AdagradW(RowOptimizer):
    """This is row-wise Adagrad that scales by each row's own number of steps, with decoupled decay.

        v = v + mean(g^2);  c = c + 1
        a = lr * sqrt(c) / (sqrt(v) + eps)     or min(lr * c, warmup_cap) / (sqrt(v) + eps)
        r = 1 - lr * weight_decay
        w = r^(missed steps) * (r * w - a * g)                                   decay="lazy"
        w = r * w - a * g, and w = r * w for every other row                     decay="exact"

    "lazy" is FBGEMM's rule. Up to and including step `start_step` this is plain row-wise Adagrad,
    without decay.
    """

    _limits: ClassVar = {
        "decay": options.one_of("lazy", "exact"),
        "start_step": options.WHOLE,
        "warmup_cap": options.optional(options.POSITIVE),
    }
    _rule_decays = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        decay: str = "lazy",
        start_step: int = 0,
        warmup_cap: float | None = None,
        **shared: Unpack[SharedKeywords],
    ) -> None:
        defaults = {"lr": lr, "eps": eps, "start_step": start_step, "warmup_cap": warmup_cap}
        super().__init__(params, defaults, weight_decay=weight_decay, decay=decay, **shared)

    def _decay_rate(self, h: Names) -> float:
        return 0.0 if h.start_step and h.iter <= h.start_step else h.lr * h.weight_decay

    def steady(self, h: Names) -> bool:
        return not h.start_step

    def declare_state(self, h: Names) -> dict[str, str]:
        return formulas.counter_state(halflife=None)

    def rule(self, w: Row, g: Row, state: Names, h: Names) -> Row:
        gap = formulas.steps_since_touch(state, h)
        count = formulas.count_touch(state, gap, halflife=None)
        state.sum += (g * g).mean()
        if h.start_step and h.iter <= h.start_step:
            return w - h.lr / formulas.root(state.sum, h) * g
        rate = (
            h.lr * count.sqrt() if h.warmup_cap is None else (h.lr * count).clamp(max=h.warmup_cap)
        )
        change = rate / formulas.root(state.sum, h) * g
        return formulas.catch_up(w, change, gap, h) if h.decay == "lazy" else w - change
