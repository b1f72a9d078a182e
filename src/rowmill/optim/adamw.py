from typing import Any

from rowmill.optim.adam import Adam


class AdamW(Adam):
    """`Adam` with decoupled weight decay.

    w = (1 - lr * weight_decay) * w - lr * (Adam's direction)
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        decay: str = "touched",
        rowwise: bool = False,
        **others: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, decay, rowwise, **others)
