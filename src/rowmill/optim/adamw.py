from typing import Unpack

from torch.optim.optimizer import ParamsT

from rowmill.optim.adam import Adam, AdamKeywords


class AdamW(Adam):
    """`Adam` with decoupled weight decay, with the arguments and defaults of torch's.

    w = (1 - lr * weight_decay) * w - lr * (Adam's direction)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        decay: str = "touched",
        rowwise: bool = False,
        **others: Unpack[AdamKeywords],
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decay=decay, rowwise=rowwise, **others
        )
