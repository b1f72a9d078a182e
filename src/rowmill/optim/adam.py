from typing import Any, ClassVar

from rowmill.optim.engine import options
from rowmill.optim.engine.base import Group, Names, Row, RowOptimizer
from rowmill.optim.engine.formulas import root


class Adam(RowOptimizer):
    """Adam on the rows that have a gradient. The others keep their moments and do not move.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2                `rowwise`: one v a row, from mean(g^2)
        w = w - lr * (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)

    t counts the steps in which the parameter had a gradient or, with `row_bias_correction`, those
    in which the row had one.
    """

    _limits: ClassVar = {"rowwise": options.FLAG, "row_bias_correction": options.FLAG}

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decay: str = "l2",
        rowwise: bool = False,
        *,
        row_bias_correction: bool = False,
        **shared: Any,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps}
        defaults |= {"rowwise": rowwise, "row_bias_correction": row_bias_correction}
        super().__init__(params, defaults, weight_decay=weight_decay, decay=decay, **shared)

    def _check_group(self, h: Names) -> None:
        decoupled = h.decay != "l2"  # the saved groups of torch's Adam and AdamW say which they are
        if h.weight_decay and getattr(h, "decoupled_weight_decay", decoupled) != decoupled:
            raise ValueError(
                f"decoupled_weight_decay={h.decoupled_weight_decay} contradicts decay={h.decay!r}"
            )

    def _tallies(self, state: dict[str, Any], group: Group, touched: bool) -> dict[str, Any]:
        return super()._tallies(state, group, touched) | {
            "step": int(state.get("step", 0)) + touched
        }

    def declare_state(self, h: Names) -> dict[str, str]:
        moments = {"exp_avg": "vector", "exp_avg_sq": "scalar" if h.rowwise else "vector"}
        return moments | ({"row_counter": "count"} if h.row_bias_correction else {})

    def _direction(self, g: Row, state: Names, h: Names, scale: float) -> Row:
        """Update the moments, and return `scale` times the corrected m / (sqrt(v) + eps)."""
        beta1, beta2 = map(float, h.betas)
        t = h.step
        if h.row_bias_correction:
            t = state.row_counter = state.row_counter + 1
        m = state.exp_avg = beta1 * state.exp_avg + (1 - beta1) * g
        square = (g * g).mean() if h.rowwise else g * g
        v = state.exp_avg_sq = beta2 * state.exp_avg_sq + (1 - beta2) * square
        size, divisor = scale / (1 - beta1**t), root(v * (1 / (1 - beta2**t)), h)
        return size / divisor * m if h.rowwise else size * m / divisor

    def rule(self, w: Row, g: Row, state: Names, h: Names) -> Row:
        return w - self._direction(g, state, h, h.lr)
