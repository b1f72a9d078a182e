from typing import ClassVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from rowmill.optim.engine import options
from rowmill.optim.engine.base import Names, Row, RowOptimizer
from rowmill.optim.keywords import SharedKeywords


class Lars(RowOptimizer):
    """This is momentum, with each row's rate in proportion to its norm.

        s = lr * eta * |w| / (|g| + weight_decay * |w|)
        m = momentum * m + s * (g + weight_decay * w)
        w = w - m

    A zero row counts as having norm 1 above the line, so that it can start to move, and s is 0
    where the divisor is. A 1-D parameter is one row.
    """

    _limits: ClassVar = {"eta": options.POSITIVE, "decay": options.one_of("l2")}
    _rule_decays = True
    _vector_is_one_row = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        momentum: float = 0.9,
        *,
        eta: float = 0.001,
        weight_decay: float = 0.0,
        decay: str = "l2",
        **shared: Unpack[SharedKeywords],
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "eta": eta}
        super().__init__(params, defaults, weight_decay=weight_decay, decay=decay, **shared)

    def steady(self, h: Names) -> bool:
        return True

    def declare_state(self, h: Names) -> dict[str, str]:
        return {"momentum_buffer": "vector"}

    def rule(self, w: Row, g: Row, state: Names, h: Names) -> Row:
        size = w.norm()
        divisor = g.norm() + h.weight_decay * size
        trust = torch.where(divisor > 0, torch.where(size > 0, size, 1) / divisor, 0)
        push = h.lr * h.eta * trust * (g + h.weight_decay * w)
        state.momentum_buffer = h.momentum * state.momentum_buffer + push
        return w - state.momentum_buffer
