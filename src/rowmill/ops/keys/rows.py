"""The life of a keyed row: how it starts afresh, and for how long its gradient is pending."""

import functools
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import optimizer as torch_optimizers

from rowmill.kernels.jit.launch import task_count
from rowmill.kernels.keys import rows as kernels
from rowmill.ops import backend
from rowmill.ops.gradient.deferred import DeferredGradient
from rowmill.ops.gradient.rows import RowGradient
from rowmill.ops.state import decay, ledger

# Those that take sparse gradients. Adagrad's sum starts at its `initial_accumulator_value`.
_TORCH_OPTIMIZERS = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)


def mix(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's one-to-one scrambling of int64, as uint64. Checkpoints depend on it."""
    mixed = numbers.view(np.uint64) + np.uint64(kernels.MIX_START)
    for shift, factor in kernels.MIX_ROUNDS:
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


@functools.cache
def _normal_quantiles() -> Tensor:
    levels = (torch.arange(2**16, dtype=torch.float64, device="cpu") + 0.5) / 2**16
    return torch.special.ndtri(levels).float()


def initial_values(keys: np.ndarray, seeds: np.ndarray, width: int) -> np.ndarray:
    """N(0, 1) in float32, from nothing but each key and its seed."""
    count, quantiles = -(-width // 4), _normal_quantiles().numpy()
    if backend.forced_portable:
        words = mix((mix(keys) ^ mix(seeds))[:, None] + np.arange(count, dtype=np.uint64))
        return quantiles.take(words.view(np.uint16)[:, :width])
    keys, seeds = (np.ascontiguousarray(numbers, np.int64) for numbers in (keys, seeds))
    values = np.empty((len(keys), 4 * count), np.float32)
    kernels.draw()(
        *(task_count(values.size // 16), keys.ctypes.data, seeds.ctypes.data, len(keys), count),
        *(quantiles.ctypes.data, values.ctypes.data),
    )
    return values[:, :width]


def put_rows(target: Tensor, rows: Tensor, values: Tensor) -> None:
    """`target[rows] = values`, for distinct int64 rows. `values` may be one row for all."""
    values = values.to(target.device, target.dtype).expand(len(rows), *target.shape[1:])
    compiled = not backend.forced_portable and backend.in_memory(target) and values.numel()
    if not (compiled and target[0].is_contiguous() and values[0].is_contiguous()):
        target.index_copy_(0, rows.to(target.device), values)
        return
    rows, size, item = rows.contiguous(), values[0].nbytes, target.element_size()
    if (last := int(rows.numpy().view(np.uint64).max())) >= len(target):
        raise IndexError(f"cannot write row {last} of a tensor that has {len(target)} rows")
    kernels.put_rows(math.gcd(size, 64))(
        task_count(len(rows) * (2 + size // 64)),
        *(target.data_ptr(), target.stride(0) * item, rows.data_ptr(), len(rows)),
        *(values.data_ptr(), values.stride(0) * item, size),
    )


class Guard:
    """Knows from which date on the rows of a weight may still receive a gradient."""

    def __init__(self) -> None:
        self.open: weakref.WeakSet[Ticket] = weakref.WeakSet()  # lookups that may yet go backward
        self.owed: int | None = None  # the earliest lookup whose gradient is in `weight.grad`
        self.graphless: list[Ticket] = []  # lookups that activation checkpointing will run again
        self.renewed: list[Tensor] = []  # rows whose state torch's optimizers have yet to clear

    @staticmethod
    def of(weight: Tensor) -> "Guard":
        found = ledger.of(weight)
        if found.guard is None:
            _watch_optimizers()
            found.guard = Guard()
        return found.guard

    def notice_clearing(self, weight: Tensor) -> None:
        if self.owed is not None and _is_empty(weight.grad):
            self.owed = None

    def floor(self, weight: Tensor, now: int) -> int:
        self.notice_clearing(weight)
        return min(now, now if self.owed is None else self.owed, *(t.date for t in self.open))


class Ticket:
    """One training lookup. While it lives and has not been redeemed, its rows stay."""

    def __init__(self, weights: Sequence[Tensor], date: int, batch: Any) -> None:
        self.weights, self.date, self.batch = weights, date, batch
        for weight in weights:
            Guard.of(weight).open.add(self)

    def follow(self, out: Tensor) -> None:
        """Live as long as the graph of `out`, and be redeemed by its backward pass."""
        if out.grad_fn is not None:
            keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
            out.grad_fn.register_prehook(lambda _: self.redeem(keeps_graph()))
        else:
            self.hold()

    def hold(self) -> None:
        for weight in self.weights:
            Guard.of(weight).graphless.append(self)

    def redeem(self, again: bool) -> None:
        """Call this just before the gradient is added to `weight.grad`."""
        for weight in self.weights:
            guard = Guard.of(weight)
            guard.notice_clearing(weight)
            guard.owed = self.date if guard.owed is None else min(guard.owed, self.date)
            if not again:
                guard.open.discard(self)
                guard.graphless = [ticket for ticket in guard.graphless if ticket is not self]
        if not again:
            self.batch = None


def _is_empty(gradient: Tensor | None) -> bool:
    if isinstance(gradient, DeferredGradient):
        rows = gradient.resolve()
        return isinstance(rows, RowGradient) and not rows.parts
    return gradient is None or (gradient.is_sparse and gradient._nnz() == 0)


def renew(weight: Tensor, rows: Tensor, values: Tensor) -> None:
    """Give rows new values and no history. No pending backward pass reads them."""
    found = ledger.of(weight)
    put_rows(weight.data, rows, values)
    if (pending := decay.pending(weight)) is not None:
        put_rows(pending.stamps, rows, pending.stamps.new_full((), pending.product))
    for optimizer in found.optimizers:
        for _, state in _row_states(optimizer, weight):
            put_rows(state, rows, state.new_zeros(state.shape[1:]))
    renewed = Guard.of(weight).renewed
    renewed.append(rows.to(weight.device))
    if len(renewed) > 64:  # perhaps no optimizer ever steps
        renewed[:] = [torch.cat(renewed).unique()]


def _row_states(optimizer: Any, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
    for name, state in optimizer.state.get(weight, {}).items():
        if isinstance(state, Tensor) and state.dim() and len(state) == len(weight):
            yield name, state


def _guarded(optimizer: Any) -> Iterator[tuple[Tensor, dict[str, Any], Guard]]:
    for group in optimizer.param_groups:
        for param in group["params"]:
            if (found := ledger.find(param)) is not None and found.guard is not None:
                yield param, group, found.guard


@torch.no_grad()
def _clear_foreign_state(optimizer: Any, weight: Tensor, group: Any, rows: Tensor) -> None:
    for name, state in _row_states(optimizer, weight):
        if not isinstance(optimizer, _TORCH_OPTIMIZERS):
            raise TypeError(
                f"{type(optimizer).__name__} keeps {name!r} for each row of a table with raw keys, "
                "and rowmill cannot know what a new key's should be; use one of rm.optim, or "
                "torch's SGD, Adagrad or SparseAdam"
            )
        if state.is_sparse:
            state._values()[torch.isin(state._indices()[0], rows)] = 0
        else:
            state.index_fill_(0, rows, group.get("initial_accumulator_value", 0))


def _clear_renewed(optimizer: Any) -> None:
    for weight, group, guard in _guarded(optimizer):
        # A wrapper, such as Lightning's, shares its state with the optimizer inside.
        ours = any(own.state is optimizer.state for own in ledger.of(weight).optimizers)
        if guard.renewed and not ours:
            _clear_foreign_state(optimizer, weight, group, torch.cat(guard.renewed))
        guard.renewed = []


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A closure's lookups come after this hook, so with one the clearing has to follow them."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return _clear_renewed(optimizer)

    def closure_then_clear() -> Any:
        loss = closure()
        _clear_renewed(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], closure_then_clear, *args[2:]), kwargs
    return args, kwargs | {"closure": closure_then_clear}


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    for _, _, guard in _guarded(optimizer):
        guard.owed, guard.graphless = None, []


@functools.cache
def _watch_optimizers() -> None:
    """Torch's optimizers cannot be found from a weight, so all of them are asked as they step."""
    torch_optimizers.register_optimizer_step_pre_hook(_before_step)
    torch_optimizers.register_optimizer_step_post_hook(_after_step)
