from typing import ClassVar, Unpack

from torch.optim.optimizer import ParamsT

from rowmill.optim.engine import formulas, options
from rowmill.optim.engine.base import Names, Row, RowOptimizer
from rowmill.optim.keywords import DecayKeywords


class RowwiseRMSprop(RowOptimizer):
    """This is RMSprop with one average for each row. It can shrink rows that were long idle.

    v = beta * v + (1 - beta) * mean(g^2)
    s = max(min_shrinkage, 1 - lr * ar_alpha * (steps since the row's last gradient))
    w = s * w - lr * g / (sqrt(v) + eps)
    """

    _limits: ClassVar = {
        "beta": options.FRACTION,
        "ar_alpha": options.NOT_NEGATIVE,
        "min_shrinkage": options.FRACTION,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        *,
        beta: float = 0.99,
        eps: float = 1e-8,
        ar_alpha: float = 0.0,
        min_shrinkage: float = 0.1,
        **shared: Unpack[DecayKeywords],
    ) -> None:
        defaults = {"lr": lr, "beta": beta, "eps": eps}
        defaults |= {"ar_alpha": ar_alpha, "min_shrinkage": min_shrinkage}
        super().__init__(params, defaults, **shared)

    def steady(self, h: Names) -> bool:
        return True

    def declare_state(self, h: Names) -> dict[str, str]:
        return {"sum": "scalar"} | ({"prev_iter": "count"} if h.ar_alpha else {})

    def rule(self, w: Row, g: Row, state: Names, h: Names) -> Row:
        state.sum = h.beta * state.sum + (1 - h.beta) * (g * g).mean()
        if h.ar_alpha:
            gap = formulas.steps_since_touch(state, h)
            w = (1 - h.lr * h.ar_alpha * gap).clamp(min=h.min_shrinkage) * w
        return w - h.lr / formulas.root(state.sum, h) * g
