from typing import ClassVar, Unpack

from torch.optim.optimizer import ParamsT

from rowmill.optim.engine import options
from rowmill.optim.engine.base import Names, Row
from rowmill.optim.engine.formulas import root
from rowmill.optim.engine.state import Counters, ParameterState
from rowmill.optim.keywords import SharedKeywords, TorchNamesake


class AdamKeywords(SharedKeywords, total=False):
    """`Adam`'s subclasses pass these on to it."""

    foreach: bool | None
    maximize: bool
    capturable: bool
    differentiable: bool
    fused: bool | None
    row_bias_correction: bool


class Adam(TorchNamesake):
    """This is Adam on the rows that have a gradient, with the arguments and defaults of torch's.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2            `amsgrad` divides by the largest v so far
        w = w - lr * (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)

    t counts the steps in which the parameter had a gradient. Other rows keep their moments and do
    not move.

    Args:
        decay: by default "l2", or "touched" with `decoupled_weight_decay`.
        rowwise: keep one v for each row, from mean(g^2).
        row_bias_correction: let t count the steps in which the row had a gradient.
    """

    _limits: ClassVar = dict.fromkeys(
        ("amsgrad", "maximize", "rowwise", "row_bias_correction"), options.FLAG
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        decay: str | None = None,
        rowwise: bool = False,
        row_bias_correction: bool = False,
        **shared: Unpack[SharedKeywords],
    ) -> None:
        self._refuse(capturable=capturable, differentiable=differentiable)
        if decay is None:
            decay = "touched" if decoupled_weight_decay else "l2"
        elif decay == "l2" and decoupled_weight_decay:
            raise ValueError("decoupled_weight_decay=True contradicts decay='l2'")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "amsgrad": amsgrad, "maximize": maximize}
        defaults |= {"rowwise": rowwise, "row_bias_correction": row_bias_correction}
        super().__init__(params, defaults, weight_decay=weight_decay, decay=decay, **shared)

    def _check_group(self, h: Names) -> None:
        decoupled = h.decay != "l2"  # the saved groups of torch's Adam and AdamW say which they are
        if h.weight_decay and getattr(h, "decoupled_weight_decay", decoupled) != decoupled:
            raise ValueError(
                f"decoupled_weight_decay={h.decoupled_weight_decay} contradicts decay={h.decay!r}"
            )

    def _counters(self, state: ParameterState, group: options.Group, touched: bool) -> Counters:
        steps = int(state.get("step", 0))
        return super()._counters(state, group, touched) | {"step": steps + 1 if touched else steps}

    def declare_state(self, h: Names) -> dict[str, str]:
        kinds = {"exp_avg": "vector", "exp_avg_sq": "scalar" if h.rowwise else "vector"}
        if h.amsgrad:
            kinds["max_exp_avg_sq"] = kinds["exp_avg_sq"]
        if h.row_bias_correction:
            kinds["row_counter"] = "count"
        return kinds

    def _direction(self, g: Row, state: Names, h: Names, scale: float) -> Row:
        """Update the moments, and return `scale` times the corrected m / (sqrt(v) + eps)."""
        beta1, beta2 = map(float, h.betas)
        t = h.step
        if h.row_bias_correction:
            t = state.row_counter = state.row_counter + 1
        m = state.exp_avg = beta1 * state.exp_avg + (1 - beta1) * g
        square = (g * g).mean() if h.rowwise else g * g
        v = state.exp_avg_sq = beta2 * state.exp_avg_sq + (1 - beta2) * square
        if h.amsgrad:
            v = state.max_exp_avg_sq = state.max_exp_avg_sq.maximum(v)
        size, divisor = scale / (1 - beta1**t), root(v * (1 / (1 - beta2**t)), h)
        return size / divisor * m if h.rowwise else size * m / divisor

    def rule(self, w: Row, g: Row, state: Names, h: Names) -> Row:
        return w - self._direction(g, state, h, h.lr)
