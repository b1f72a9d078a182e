from typing import ClassVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from rowmill.optim.adam import Adam, AdamKeywords
from rowmill.optim.engine import options
from rowmill.optim.engine.base import Names, Row


class Lamb(Adam):
    """`Adam`'s direction, with a length in proportion to the row's.

        u = (Adam's direction) + weight_decay * w
        w = w - lr * (|w| / |u|) * u               the ratio is 1 where either norm is 0

    A 1-D parameter is one row: as a row of its own, a single number could never change sign.
    """

    _limits: ClassVar = {**Adam._limits, "decay": options.one_of("touched")}
    _rule_decays = True
    _vector_is_one_row = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decay: str = "touched",
        rowwise: bool = False,
        **others: Unpack[AdamKeywords],
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, decay=decay, rowwise=rowwise, **others
        )

    def rule(self, w: Row, g: Row, state: Names, h: Names) -> Row:
        u = self._direction(g, state, h, 1.0) + h.weight_decay * w
        size, length = w.norm(), u.norm()
        return w - h.lr * torch.where((size > 0) & (length > 0), size / length, 1) * u
