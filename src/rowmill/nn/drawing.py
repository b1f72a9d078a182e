"""A table's initial values, of which any range of rows can be made without the others."""

import torch
from torch import Tensor

from rowmill.ops import backend
from rowmill.ops.layout import Feature

_BLOCK = 1 << 18  # numbers drawn from one seed


def new_seeds(count: int) -> list[int]:
    """Draw seeds from torch's generator, so that `torch.manual_seed` decides them."""
    seeds = torch.randint(2**32, (count,), device="cpu")
    return seeds.tolist() if backend.has_values(seeds) else [0] * count


def fill(rows: Tensor, table: Feature, origin: Tensor | int, first: int = 0) -> None:
    """Make `rows` the table's rows from `first` on: those of a tensor, or N(0, 1) from a seed."""
    if isinstance(origin, Tensor):
        rows.copy_(origin[first : first + len(rows)])
    elif table.allows_absent:  # each raw key draws its own
        rows.zero_()
    elif backend.has_values(rows):
        _draw(rows, table, origin, first)
        if table.padding is not None and 0 <= table.padding - first < len(rows):
            rows[table.padding - first] = 0


def _draw(rows: Tensor, table: Feature, seed: int, first: int) -> None:
    step, end, generator = max(1, _BLOCK // table.width), first + len(rows), torch.Generator()
    for start in range(first - first % step, end, step):
        generator.manual_seed((seed + start // step) % 2**32)
        shape = (min(step, table.rows - start), table.width)
        block = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        low, high = max(start, first), min(start + step, end)
        rows[low - first : high - first] = block[low - start : high - start]
