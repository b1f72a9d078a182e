from typing import Unpack

from torch.optim.optimizer import ParamsT

from rowmill.optim.engine.base import Names, Row, RowOptimizer
from rowmill.optim.engine.formulas import rowwise_rate
from rowmill.optim.keywords import StepKeywords


class RowwiseAdagrad(RowOptimizer):
    """This is Adagrad with one sum for each row.

    v = v + mean(g^2)
    w = w - lr * g / (sqrt(v) + eps)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decay: str = "touched",
        max_norm: float | None = None,
        **shared: Unpack[StepKeywords],
    ) -> None:
        defaults = {"lr": lr, "eps": eps}
        super().__init__(
            params, defaults, weight_decay=weight_decay, decay=decay, max_norm=max_norm, **shared
        )

    def steady(self, h: Names) -> bool:
        return True

    def declare_state(self, h: Names) -> dict[str, str]:
        return {"sum": "scalar"}

    def rule(self, w: Row, g: Row, state: Names, h: Names) -> Row:
        return w - rowwise_rate(g, state, h) * g
