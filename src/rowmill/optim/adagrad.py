from typing import ClassVar, Unpack

from torch.optim.optimizer import ParamsT

from rowmill.optim.engine import options
from rowmill.optim.engine.base import Names, Row
from rowmill.optim.engine.formulas import root
from rowmill.optim.engine.state import Counters, ParameterState
from rowmill.optim.keywords import SharedKeywords, TorchNamesake


class Adagrad(TorchNamesake):
    """This is Adagrad with a sum for each element, with the arguments and defaults of torch's.

        v = v + g^2                                  v starts at `initial_accumulator_value`
        w = w - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(v) + eps)

    t counts the steps in which the parameter had a gradient.
    """

    _limits: ClassVar = {
        "lr_decay": options.NOT_NEGATIVE,
        "initial_accumulator_value": options.NOT_NEGATIVE,
        "maximize": options.FLAG,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decay: str = "l2",
        **shared: Unpack[SharedKeywords],
    ) -> None:
        self._refuse(differentiable=differentiable)
        defaults = {"lr": lr, "lr_decay": lr_decay, "eps": eps, "maximize": maximize}
        defaults["initial_accumulator_value"] = initial_accumulator_value
        super().__init__(params, defaults, weight_decay=weight_decay, decay=decay, **shared)

    def _counters(self, state: ParameterState, group: options.Group, touched: bool) -> Counters:
        counters = super()._counters(state, group, touched)
        if group["lr_decay"]:
            steps = int(state["step"] if "step" in state else state.get("iter", 0))
            counters["step"] = steps + 1 if touched else steps
        return counters

    def steady(self, h: Names) -> bool:
        return not h.lr_decay

    def declare_state(self, h: Names) -> dict[str, str]:
        return {"sum": "vector"}

    def rule(self, w: Row, g: Row, state: Names, h: Names) -> Row:
        if h.initial_accumulator_value:  # State starts at zero, so that idle rows take no memory.
            state.sum = state.sum.clamp(min=h.initial_accumulator_value)
        state.sum += g * g
        lr = h.lr / (1 + (h.step - 1) * h.lr_decay) if h.lr_decay else h.lr
        return w - lr * g / root(state.sum, h)
