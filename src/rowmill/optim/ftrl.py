from typing import ClassVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from rowmill.optim.engine import options
from rowmill.optim.engine.base import Names, Row, RowOptimizer
from rowmill.optim.keywords import DecayKeywords


class Ftrl(RowOptimizer):
    """This is FTRL-Proximal, whose `l1` makes weights exactly zero. For each element:

        d = beta + sqrt(n), or 0 before the first gradient
        n = n + g^2
        z = z + lr * g - (beta + sqrt(n) - d) * w
        w = -sign(z) * max(|z| - lr * l1, 0) / (beta + sqrt(n) + lr * l2)

    From zero weights and at a fixed rate this is the published rule, with z kept times lr. In this
    form other initial weights are the starting point rather than forgotten, and a schedule changes
    the size of steps rather than of the weights. A weight follows from z and n alone, so decay and
    `max_norm` are refused.
    """

    _limits: ClassVar = {
        **dict.fromkeys(("beta", "l1", "l2"), options.NOT_NEGATIVE),
        "weight_decay": (lambda value: value == 0, "0 (use l2)"),
        "decay": options.one_of("touched"),
        "max_norm": options.one_of(None),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.1,
        *,
        beta: float = 0.0,
        l1: float = 0.0,
        l2: float = 0.0,
        **shared: Unpack[DecayKeywords],
    ) -> None:
        super().__init__(params, {"lr": lr, "beta": beta, "l1": l1, "l2": l2}, **shared)

    def steady(self, h: Names) -> bool:
        return True

    def declare_state(self, h: Names) -> dict[str, str]:
        return {"z": "vector", "n": "vector"}

    def rule(self, w: Row, g: Row, state: Names, h: Names) -> Row:
        before = torch.where(state.n > 0, h.beta + state.n.sqrt(), 0)
        state.n += g * g
        seen, after = state.n > 0, h.beta + state.n.sqrt()
        z = state.z = torch.where(seen, state.z + h.lr * g - (after - before) * w, 0)
        shrunk = z.clamp(-h.lr * h.l1, h.lr * h.l1) - z
        return torch.where(seen, shrunk / (after + h.lr * h.l2), w)
