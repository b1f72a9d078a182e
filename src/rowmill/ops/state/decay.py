"""Exact weight decay, kept pending so that a step costs only the rows that it touches.

A table carries the product of all its steps' decay factors, and each row is stamped with that
product when it is written. The row's true value is `stored * product / stamp`.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rowmill.kernels.jit.launch import task_count
from rowmill.kernels.tables import decay as kernels
from rowmill.kernels.tables.rows import RowFormat
from rowmill.ops import backend, internals, rounding
from rowmill.ops.state.commit import Commit

# Below this the product is folded into the rows and starts again, well before it would underflow.
SMALLEST_PRODUCT = 1e-200
_CHUNK = 1 << 20


@dataclass(eq=False)
class PendingDecay:
    stored: Tensor  # the rows as they lie in memory: an alias of the weight that nothing guards
    stamps: Tensor  # float64, contiguous, one for each row
    product: float
    seed: int | None = None  # with one, 16-bit rows round stochastically when they are settled

    @functools.cached_property
    def form(self) -> tuple[object, ...]:
        """Return the form of the stored rows, which cannot change while decay is pending."""
        return self.stored.dtype, self.stored.device, self.stored.shape, self.stored.stride()

    def factors(self, rows: Tensor | slice, dtype: torch.dtype) -> Tensor:
        """Return what the stored values of these rows are to be multiplied by, as a column."""
        stamps = self.stamps[rows]
        return (torch.full_like(stamps, self.product) / stamps).to(dtype)[:, None]

    def true_rows(self, rows: Tensor | slice) -> Tensor:
        """Return some rows with their decay applied, in float32 or wider."""
        dtype = backend.compute_dtype(self.stored.dtype)
        return self.stored[rows].to(dtype) * self.factors(rows, dtype)

    def true_values(self) -> Tensor:
        """Return a copy of the whole table, rounded to nearest."""
        result = torch.empty_like(self.stored, memory_format=torch.contiguous_format)
        for rows in chunks(self.stored):
            result[rows] = self.true_rows(rows)
        return result

    def write_out(self) -> None:
        """Bring every row up to date. Stopped at any point, it has changed no true value."""
        stored, seed = self.stored, self.seed if self.stored.dtype in rounding.HALF_DTYPES else None
        if backend.kernels_allowed() and backend.is_table(stored):
            count, width = stored.shape
            rows = RowFormat.of(backend.DTYPE_NAMES[stored.dtype], width)
            kernels.settle(rows, seed is not None)(
                task_count(count * (1 + width // 16)),
                weight=stored.data_ptr(),
                row_stride=stored.stride(0) * stored.element_size(),
                row_count=count,
                width=width,
                stamps=self.stamps.data_ptr(),
                product=backend.float64_bits(self.product),
                seed=seed or 0,
            )
            return
        for part in chunks(stored):
            numbers, commit = torch.arange(part.start, part.stop, device=stored.device), Commit()
            values = rounding.narrow(self.true_rows(part), stored.dtype, numbers, seed)
            commit.call(stored[part].copy_, values)
            commit.call(self.stamps[part].fill_, self.product)
            with internals.inference_mode(stored.is_inference() or self.stamps.is_inference()):
                commit.run()


class DecayStep(NamedTuple):
    """This is the decay that is pending before a step, and its product after."""

    pending: PendingDecay
    product: float


def new_stamps(like: Tensor, product: float) -> Tensor:
    """Return stamps that say that every row of `like` is up to date."""
    with internals.inference_mode(False):
        stamps = torch.empty(len(like), dtype=torch.float64, device=like.device)
    backend.use_huge_pages(stamps, populated=False)
    return stamps.fill_(product)


def chunks(table: Tensor) -> Iterator[slice]:
    step = max(1, _CHUNK // max(1, table.shape[1]))
    return (slice(first, min(first + step, len(table))) for first in range(0, len(table), step))
