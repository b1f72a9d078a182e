"""NumPy's `unique` for tensors, usable under autograd."""

import math
import secrets
from array import array
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rowmill.kernels.jit.launch import address_of, task_count, threads
from rowmill.kernels.jit.memory import Scratch
from rowmill.kernels.tables import unique as kernels
from rowmill.ops import backend, internals
from rowmill.ops.lookup import inputs
from rowmill.ops.unused import skipped_if_unused

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ORDERED_AS_KEYS = (*_INTEGER_OF_SIZE.values(), torch.bool, torch.uint8, torch.uint16)
# So that no input is slow in every process. Results do not depend on it.
_SALT = secrets.randbits(63)
_WORDS_PER_KEY = 4  # a bitmap any emptier than this is slower than hashing
_MAX_MARKERS = 8  # each has a bitmap and tallies of its own

Numbering = tuple[Tensor, Tensor, Tensor]  # first positions, inverse, counts


def _as_keys(values: Tensor) -> Tensor:
    """Return int32 or int64 keys that are equal where the values are; NaNs count as equal."""
    if values.is_floating_point():
        values = values if values.element_size() > 2 else values.float()
        values = torch.where(values.isnan(), math.nan, values + 0.0)  # -0.0 + 0.0 is 0.0
    if values.element_size() < 4:
        return values.int()
    return values.view(_INTEGER_OF_SIZE[values.element_size()])


def _new_numbers(count: int) -> Tensor:
    numbers = torch.empty(count, dtype=torch.int64, device=backend.CPU)
    backend.use_huge_pages(numbers, populated=False)
    return numbers


def _mark_keys(keys: Tensor) -> Numbering | None:
    """Number the keys in ascending order, unless they lie too far apart for a bitmap."""
    count, size = len(keys), keys.element_size()
    low, high = map(int, keys.aminmax())
    words = (high - low) // 32 + 1
    if words > _WORDS_PER_KEY * count or count > kernels.MAX_MARKED:
        return None
    tasks = min(task_count(count // 8), threads(), _MAX_MARKERS)
    given = (keys.data_ptr(), count, low, words)
    maps, index = Scratch(4 * tasks * words), Scratch(8 * words)
    kernels.mark_keys(size)(tasks, *given, maps.address)
    found = kernels.join_marks()(1, maps.address, tasks, words, index.address)
    firsts, inverse, counts = map(_new_numbers, (found, count, found))
    tallies = Scratch(8 * tasks * found)
    kernels.rank_keys(size)(
        tasks, *given, index.address, found, inverse.data_ptr(), tallies.address
    )
    kernels.join_tallies()(
        task_count(found // 4), tallies.address, tasks, found, firsts.data_ptr(), counts.data_ptr()
    )
    return firsts, inverse, counts


def _hash_keys(keys: Tensor) -> Numbering:
    """Number the keys in order of first appearance."""
    count, inverse = len(keys), _new_numbers(len(keys))
    firsts, counts = Scratch(8 * count + 8), Scratch(8 * count + 8)
    progress, bits = array("q", (0, 0)), min(count.bit_length() + 2, 16)
    while True:
        slots = Scratch((kernels.SLOT_SIZE << bits) - 1)
        kernels.number_keys(keys.element_size())(
            1,
            keys=keys.data_ptr(),
            count=count,
            progress=address_of(progress),
            slots=slots.address,
            bits=bits,
            salt=_SALT,
            inverse=inverse.data_ptr(),
            firsts=firsts.address,
            counts=counts.address,
        )
        read, found = progress
        if read == count:
            break
        # New keys usually grow rarer, so room for half of today's rate is likely to be enough.
        bits = max(bits + 1, (2 * found * count // read).bit_length())
    first_copy, count_copy = (
        torch.from_numpy(part.block[: 8 * found].view(np.int64).copy()) for part in (firsts, counts)
    )
    return first_copy, inverse, count_copy


def _on_kernels(values: Tensor) -> bool:
    return (
        backend.in_memory(values) and backend.kernels_allowed() and not internals.is_transformed()
    )


def _select(values: Tensor, dim: int, index: Tensor, reuse_index: bool = False) -> Tensor:
    """`index_select` for an index made here. Torch's lacks the wider unsigned types."""
    size, count = values.element_size(), len(index)
    if size >= 4 and values.stride() == (1,) and _on_kernels(values):
        out = index if reuse_index else values.new_empty(count)
        places = (values.data_ptr(), index.data_ptr(), count, out.data_ptr())
        kernels.gather(size)(task_count(count // 4), *places)
        return out
    bits = values.resolve_neg().view(_INTEGER_OF_SIZE[size])
    return bits.index_select(dim, index).view(values.dtype)


def _reorder(numbering: Numbering, order: Tensor) -> Numbering:
    firsts, inverse, counts = numbering
    ranks = torch.empty_like(order).scatter_(
        0, order, torch.arange(len(order), device=order.device)
    )
    inverse = _select(ranks, 0, inverse, reuse_index=True)
    return _select(firsts, 0, order), inverse, _select(counts, 0, order)


def _argsort(values: Tensor) -> Tensor:
    if values.is_floating_point() and values.itemsize < 4:
        values = values.float()
    return values.argsort(stable=True)


def number_values(values: Tensor, ascending: bool = False) -> Numbering:
    """Number the distinct values of a flat tensor, ascending or in order of first appearance."""
    keys = _as_keys(values.resolve_neg()).contiguous()
    if _on_kernels(keys) and len(keys):
        if ascending and values.dtype in _ORDERED_AS_KEYS and (marked := _mark_keys(keys)):
            return marked
        numbering = _hash_keys(keys)
    else:
        _, inverse, counts = keys.unique(return_inverse=True, return_counts=True)
        positions = torch.arange(len(keys), device=keys.device)
        firsts = torch.empty_like(counts).scatter_reduce_(
            0, inverse, positions, "amin", include_self=False
        )
        numbering = firsts, inverse, counts
        if not ascending:
            return _reorder(numbering, firsts.argsort())
    return (
        _reorder(numbering, _argsort(_select(values, 0, numbering[0]))) if ascending else numbering
    )


def _number_slices(slices: Tensor, ascending: bool) -> Numbering:
    """Number the rows of a matrix, by folding the ranks of its columns into one key."""
    count = len(slices)
    firsts, ranks, _ = number_values(slices.reshape(-1), ascending)
    columns = [(column, len(firsts)) for column in ranks.view(slices.shape).unbind(1)]
    if slices.is_floating_point():  # as in NumPy, a slice that holds NaN equals no other
        columns.append((torch.arange(count, device=slices.device) * slices.isnan().any(1), count))
    key, size = ranks.new_zeros(count), 1
    for column, base in columns:
        if size * base >= 2**63:
            distinct, key, _ = number_values(key, ascending)
            if (size := len(distinct)) == count:
                break
        key, size = key * base + column, size * base
    return number_values(key, ascending)


@skipped_if_unused
class _Values(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: internals.Context, x: Tensor, dim: int, grad: str, *numbering: Tensor
    ) -> Tensor:
        ctx.save_for_backward(*(part.clone() for part in numbering if grad != "zero"))
        ctx.shape, ctx.dim, ctx.grad = x.shape, dim, grad
        return x.index_select(dim, numbering[0])

    @staticmethod
    def backward(ctx: internals.Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        result = gradient.new_zeros(ctx.shape)
        if ctx.grad == "first":
            result = result.index_copy(ctx.dim, ctx.saved_tensors[0], gradient)
        elif ctx.grad == "mean":
            _, inverse, counts = ctx.saved_tensors
            shared = gradient / counts.view(-1, *[1] * (gradient.dim() - 1 - ctx.dim))
            result = shared.index_select(ctx.dim, inverse)
        return result, None, None, None, None, None


def unique(
    x: Tensor,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
    sorted: bool = True,
    grad: str = "zero",
) -> Any:
    """Return the distinct values of `x`, or its distinct slices along `dim`, as NumPy does.

    Returns the values, or a tuple with what is asked for after them: each value's first position,
    the inverse that rebuilds `x`, and the counts. `sorted=False` gives the order of first
    appearance. `grad` is what flows back through the values: nothing ("zero"), all to each one's
    first occurrence ("first"), or an equal part to every occurrence ("mean").
    """
    inputs.check_dense("x", x)
    if not isinstance(x, Tensor) or x.is_complex():
        kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"x must be a dense tensor of integers or floats, not {kind}")
    if grad not in ("zero", "first", "mean"):
        raise ValueError(f"grad must be 'zero', 'first' or 'mean', not {grad!r}")
    if dim is not None and not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim {dim} is outside a tensor of {x.dim()} dimensions")
    if torch.compiler.is_compiling():  # the result's size depends on the values
        options = (return_index, return_inverse, return_counts, dim, sorted, grad)
        return torch.compiler.disable(unique)(x, *options)
    if not backend.has_values(x):
        raise ValueError(f"x is on {x.device} and has no values to compare")

    if dim is None or x.dim() == 1:
        source, axis = x.reshape(-1), 0
        firsts, inverse, counts = numbering = number_values(source.detach(), sorted)
        inverse = inverse.view(x.shape)
    else:
        source, axis = x, dim % x.dim()
        slices = x.detach().movedim(axis, 0).flatten(1)
        firsts, inverse, counts = numbering = _number_slices(slices, sorted)
    if x.requires_grad and torch.is_grad_enabled():
        values = _Values.apply(source, axis, grad, *numbering)
    else:
        values = _select(source.detach(), axis, firsts)
    wanted = ((return_index, firsts), (return_inverse, inverse), (return_counts, counts))
    extras = [part for asked, part in wanted if asked]
    return (values, *extras) if extras else values
