"""Max pooling in plain torch operations, with the gradient that the kernels give."""

import torch
from torch import Tensor


def pool_maximum(vectors: Tensor, sources: Tensor, used: Tensor, bags: int) -> Tensor:
    """Return each column's largest value, from the earliest id that has it."""
    count, width = vectors.shape
    index, values = sources[:, None].expand(-1, width), vectors.detach()
    values = values.masked_fill(~used[:, None], float("-inf"))
    best = values.new_full((bags, width), float("-inf")).scatter_reduce(0, index, values, "amax")
    wins = ((values == best[sources]) | values.isnan()) & used[:, None]
    places = torch.where(wins, torch.arange(count, device=vectors.device)[:, None], count)
    winners = places.new_full((bags, width), count).scatter_reduce(0, index, places, "amin")
    return torch.cat([vectors, vectors.new_zeros(1, width)]).gather(0, winners)
