from typing import Any, ClassVar

from rowmill.optim.engine import options
from rowmill.optim.engine.base import Names, Row, RowOptimizer


class SGD(RowOptimizer):
    """Gradient descent, with optional momentum.

        m = momentum * m + g
        w = w - lr * m                     (Nesterov: w - lr * (g + momentum * m))

    A row without a gradient keeps its momentum and does not move.
    """

    _limits: ClassVar = {"nesterov": options.FLAG}

    def __init__(
        self,
        params: Any,
        lr: float = 0.01,
        momentum: float = 0.0,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        decay: str = "l2",
        **shared: Any,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "nesterov": nesterov}
        super().__init__(params, defaults, weight_decay=weight_decay, decay=decay, **shared)

    def _check_group(self, h: Names) -> None:
        if h.nesterov and not h.momentum:
            raise ValueError("nesterov needs a momentum above 0")

    def steady(self, h: Names) -> bool:
        return True

    def declare_state(self, h: Names) -> dict[str, str]:
        return {"momentum_buffer": "vector"} if h.momentum else {}

    def rule(self, w: Row, g: Row, state: Names, h: Names) -> Row:
        if not h.momentum:
            return w - h.lr * g
        m = state.momentum_buffer = h.momentum * state.momentum_buffer + g
        return w - h.lr * (g + h.momentum * m if h.nesterov else m)
