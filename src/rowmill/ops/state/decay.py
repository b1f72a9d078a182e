"""Exact weight decay, kept pending so that a step costs only the rows that it touches.

A weight carries the product of all its steps' decay factors, and each row is stamped with that
product when it is written. The row's true value is `stored * product / stamp`.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rowmill.ops import backend, rounding
from rowmill.ops.state import ledger

# Below this the product is folded into the rows and starts again, well before it would underflow.
SMALLEST_PRODUCT = 1e-200
_CHUNK = 1 << 20

_stored = contextvars.ContextVar("stored_values", default=False)
own_hooks: set[int] = set()  # among those that torch runs before every optimizer's step


@dataclass
class PendingDecay:
    stamps: Tensor  # float64, contiguous, one for each row
    product: float

    def __post_init__(self) -> None:
        if not own_hooks:
            own_hooks.add(register_optimizer_step_pre_hook(_settle_for_others).id)

    def factors(self, rows: Tensor | slice, dtype: torch.dtype) -> Tensor:
        """What the stored values of these rows are to be multiplied by, as a column."""
        stamps = self.stamps[rows]
        return (torch.full_like(stamps, self.product) / stamps).to(dtype)[:, None]


class SavedDecay(NamedTuple):
    stored: Tensor
    decay: PendingDecay


def pending(weight: Tensor) -> PendingDecay | None:
    found = ledger.find(weight)
    if found is None or found.decay is None:
        return None
    if found.decay.stamps.shape[0] != weight.shape[0]:
        raise ValueError(
            f"a table was resized from {len(found.decay.stamps)} to {len(weight)} rows while exact "
            "decay was pending; call optimizer.settle() before resizing it"
        )
    if found.decay.stamps.device != weight.device:
        found.decay.stamps = found.decay.stamps.to(weight.device)
    return found.decay


def begin(weight: Tensor) -> PendingDecay:
    """Give a weight a fresh record, with nothing pending yet. Any earlier one is dropped."""
    with torch.inference_mode(False):
        stamps = torch.empty(len(weight), dtype=torch.float64, device=weight.device)
    backend.use_huge_pages(stamps, populated=False)
    ledger.of(weight).decay = decay = PendingDecay(stamps.fill_(1), 1.0)
    return decay


def _chunks(weight: Tensor) -> Iterator[slice]:
    step = max(1, _CHUNK // max(1, weight.shape[1]))
    return (slice(first, min(first + step, len(weight))) for first in range(0, len(weight), step))


def _true_rows(stored: Tensor, decay: PendingDecay, rows: slice) -> Tensor:
    dtype = backend.compute_dtype(stored.dtype)
    return stored[rows].detach().to(dtype) * decay.factors(rows, dtype)


def true_values(weight: Tensor) -> Tensor:
    """The weight itself if nothing is pending; otherwise a decayed copy."""
    if (decay := pending(weight)) is None:
        return weight
    result = torch.empty_like(weight, memory_format=torch.contiguous_format)
    for rows in _chunks(weight):
        result[rows] = _true_rows(weight, decay, rows)
    return result


@contextlib.contextmanager
def stored_values() -> Iterator[None]:
    """Within this, a module's `state_dict` gives live stored values, without pending decay."""
    token = _stored.set(True)
    try:
        yield
    finally:
        _stored.reset(token)


def for_state_dict(weight: Tensor) -> Tensor:
    return weight if _stored.get() else true_values(weight)


@torch.no_grad()
def settle(weight: Tensor, seed: int | None = None) -> None:
    """Write all pending decay into the rows. With a seed, 16-bit rows round stochastically."""
    if (decay := pending(weight)) is None:
        return
    for rows in _chunks(weight):
        numbers = torch.arange(rows.start, rows.stop, device=weight.device)
        weight[rows] = rounding.narrow(_true_rows(weight, decay, rows), weight.dtype, numbers, seed)
    ledger.of(weight).decay = None


def settle_unnoticed(weight: Tensor) -> None:
    """As `settle`, without telling autograd of the write: no true value changes."""
    with torch.autograd._unsafe_preserve_version_counter(weight):
        settle(weight)


def _settle_for_others(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """An optimizer that is not rowmill's takes a table's stored values for the true ones."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_settle_for_others)(optimizer)
    for weight in ledger.decaying():
        params = (param for group in optimizer.param_groups for param in group["params"])
        if optimizer not in ledger.of(weight).optimizers and any(p is weight for p in params):
            settle(weight)
    return None


@torch.no_grad()
def shrink(weight: Tensor, shape: tuple[int, int], kept: float, seed: int | None) -> None:
    """Decay a parameter at once. `shape` is that of its rows, and `seed` is as in `settle`."""
    values = weight.reshape(shape).to(backend.compute_dtype(weight.dtype)) * kept
    numbers = torch.arange(shape[0], device=weight.device)
    weight.copy_(rounding.narrow(values, weight.dtype, numbers, seed).reshape(weight.shape))


@torch.no_grad()
def restore_saved(weight: Tensor) -> None:
    """Split rows again into the stored value and stamp that a loaded optimizer remembers.

    A model's `state_dict` holds decayed values, and going on from those would round once more than
    unbroken training does. Only rows that still hold exactly those values are split, so what a
    lookup sees does not change.
    """
    found = ledger.find(weight)
    if found is None or found.saved_decay is None:
        return
    stored, saved = found.saved_decay
    if (stored.shape, stored.dtype, stored.device) != (weight.shape, weight.dtype, weight.device):
        return
    current, stamps = pending(weight), saved.stamps.clone()
    for rows in _chunks(weight):
        now = (
            weight[rows] if current is None else _true_rows(weight, current, rows).to(weight.dtype)
        )
        same = (_true_rows(stored, saved, rows).to(weight.dtype) == now).all(1)
        weight[rows] = torch.where(same[:, None], stored[rows], now)
        stamps[rows].masked_fill_(~same, saved.product)
    found.decay = PendingDecay(stamps, saved.product)
