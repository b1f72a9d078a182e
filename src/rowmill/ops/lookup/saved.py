"""What a compiled lookup keeps for its backward pass."""

import torch
from torch import Tensor

from rowmill.kernels.jit.memory import Scratch
from rowmill.ops.layout import StackLayout


class SavedLookup:
    """This keeps what a backward pass needs of the input, where the caller cannot refill it."""

    sample_weights: Tensor | None = None
    inverse_counts: Tensor | None = None  # 1 / each id's frequency

    def __init__(self, count: int, features: int, bags: int) -> None:
        self.count = count  # of ids
        self.memory = Scratch(8 * (count + features + 1) + 4 * bags)
        self.entries = self.memory.address
        self.bounds = self.entries + 8 * count
        self.factors = self.bounds + 8 * (features + 1)
        self.winners: dict[StackLayout, Scratch] = {}

    def view(self, address: int, count: int, dtype: torch.dtype) -> Tensor:
        start = address - self.memory.address
        part = self.memory.block[start : start + count * dtype.itemsize]
        return torch.from_numpy(part).view(dtype)
