from typing import ClassVar, Unpack

from torch.optim.optimizer import ParamsT

from rowmill.optim.engine import options
from rowmill.optim.engine.base import Names, Row
from rowmill.optim.engine.state import Counters, ParameterState
from rowmill.optim.keywords import SharedKeywords, TorchNamesake


class SGD(TorchNamesake):
    """This is gradient descent with optional momentum, with the arguments and defaults of torch's.

        m = momentum * m + (1 - dampening) * g       the parameter's first step is not dampened
        w = w - lr * m                               Nesterov: w - lr * (g + momentum * m)

    A row without a gradient keeps its momentum and does not move.
    """

    _limits: ClassVar = {
        "dampening": options.NOT_NEGATIVE,
        "nesterov": options.FLAG,
        "maximize": options.FLAG,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        decay: str = "l2",
        **shared: Unpack[SharedKeywords],
    ) -> None:
        self._refuse(differentiable=differentiable)
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening}
        defaults |= {"nesterov": nesterov, "maximize": maximize}
        super().__init__(params, defaults, weight_decay=weight_decay, decay=decay, **shared)

    def _check_group(self, h: Names) -> None:
        if h.nesterov and (h.dampening or not h.momentum):
            raise ValueError("nesterov needs a momentum above 0, and no dampening")

    def _counters(self, state: ParameterState, group: options.Group, touched: bool) -> Counters:
        counters = super()._counters(state, group, touched)
        if group["dampening"]:
            # Torch's state has no count, but it has a buffer once the first step is over.
            steps = int(state.get("step", 1 if "momentum_buffer" in state else 0))
            counters["step"] = steps + 1 if touched else steps
        return counters

    def steady(self, h: Names) -> bool:
        return not h.dampening

    def declare_state(self, h: Names) -> dict[str, str]:
        return {"momentum_buffer": "vector"} if h.momentum else {}

    def rule(self, w: Row, g: Row, state: Names, h: Names) -> Row:
        if not h.momentum:
            return w - h.lr * g
        push = (1 - h.dampening) * g if h.dampening and h.step > 1 else g
        m = state.momentum_buffer = h.momentum * state.momentum_buffer + push
        return w - h.lr * (g + h.momentum * m if h.nesterov else m)
