from typing import Any

from rowmill.optim.engine.base import Names, Row, RowOptimizer
from rowmill.optim.engine.formulas import root


class Adagrad(RowOptimizer):
    """Adagrad, with a sum for each element.

    v = v + g^2
    w = w - lr * g / (sqrt(v) + eps)
    """

    def __init__(
        self,
        params: Any,
        lr: float = 0.01,
        *,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decay: str = "l2",
        **shared: Any,
    ) -> None:
        defaults = {"lr": lr, "eps": eps}
        super().__init__(params, defaults, weight_decay=weight_decay, decay=decay, **shared)

    def steady(self, h: Names) -> bool:
        return True

    def declare_state(self, h: Names) -> dict[str, str]:
        return {"sum": "vector"}

    def rule(self, w: Row, g: Row, state: Names, h: Names) -> Row:
        state.sum += g * g
        return w - h.lr * g / root(state.sum, h)
