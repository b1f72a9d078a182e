"""Applying a rule's program to a parameter, on the kernels or in torch operations."""

import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rowmill.kernels import update as kernels
from rowmill.kernels.launch import address_of, task_count
from rowmill.kernels.program import INPUTS, OPERATORS, Program, vector_steps
from rowmill.kernels.rows import RowFormat
from rowmill.ops import backend, rounding
from rowmill.ops.decay import PendingDecay
from rowmill.ops.gradient import RowGradient


class Update(NamedTuple):
    """One parameter's part of a step."""

    weight: Tensor
    shape: tuple[int, int]  # as rows and width
    gradient: RowGradient | Tensor  # a tensor touches every row
    program: Program
    constants: list[float]
    states: Sequence[Tensor]
    seed: int | None  # for stochastic rounding
    decays: bool  # `apply` will be given pending decay

    def prepare(self) -> Callable[[PendingDecay | None, float], None]:
        """Do all that can fail. The result writes, given the pending decay and its new product."""
        return _prepare_compiled(self) or functools.partial(_apply_portably, self)


def _row_stride(tensor: Tensor, width: int) -> int | None:
    """The bytes from row to row, if each row is contiguous in memory and apart from the others."""
    if not backend.in_memory(tensor):
        return None
    if tensor.is_contiguous():
        return width * tensor.element_size()
    strides = tensor.stride()
    rows_apart = strides[0] >= width and (width == 1 or strides[1:] == (1,))
    return strides[0] * tensor.element_size() if rows_apart and len(tensor) > 1 else None


def _prepare_compiled(update: Update) -> Callable[[PendingDecay | None, float], None] | None:
    weight, (rows, width), gradient, program, constants, states, seed, decays = update
    stride = _row_stride(weight, width)
    if weight.dtype not in backend.DTYPE_NAMES or not backend.kernels_allowed() or stride is None:
        return None
    layout = array("q", (weight.data_ptr(), stride, 0, seed or 0))
    for kind, state in zip(program.kinds, states, strict=True):
        if (stride := _row_stride(state, width if kind == "vector" else 1)) is None:
            return None
        layout.extend((state.data_ptr(), stride))
    numbers = array("d", (1.0, 1.0, *constants))

    name = backend.DTYPE_NAMES[weight.dtype]
    if isinstance(gradient, RowGradient):
        if (grouped := gradient.grouped()) is None:
            return None
        variant = kernels.Variant(RowFormat.of(name, width), program, seed is not None, decays)
        kernel, tasks = kernels.update_rows(variant, grouped.sources), task_count(2 * grouped.lines)
        memory: Any = grouped.workspace(tasks)
        arguments = grouped.arguments(gradient.scale, memory)
    else:
        memory = gradient.contiguous()
        if not backend.in_memory(memory) or memory.dtype != weight.dtype:
            return None
        # Dense layers come in many widths, and all but the narrowest share one kernel.
        general = RowFormat(name, 1 if width == 1 else 0)
        kernel = kernels.update_all(kernels.Variant(general, program, seed is not None, decays))
        tasks, arguments = task_count(rows * (1 + width // 8)), (memory.data_ptr(), rows, width)

    def apply(pending: PendingDecay | None, product: float, alive: Any = (update, memory)) -> None:
        if pending is not None:
            layout[2], numbers[0], numbers[1] = pending.stamps.data_ptr(), pending.product, product
        kernel(tasks, *arguments, address_of(layout), address_of(numbers))
        torch._C._increment_version([weight])

    return apply


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **OPERATORS,
    **{
        name: getattr(torch, name)
        for name in ("neg", "where", "minimum", "maximum", "abs", "exp2", "sqrt", "log", "pow")
    },
    **{
        name: functools.partial(getattr(torch, name), dim=1, keepdim=True)
        for name in ("sum", "mean", "amax")
    },
}


def _evaluate(program: Program, read: Callable[[str, int], Tensor], like: Tensor) -> list[Tensor]:
    """Run a program on [rows, width] tensors, with each row's scalars as a float64 column."""
    scalar_dtype = torch.float32 if like.is_mps else torch.float64
    values: list[Tensor] = []
    for (name, *operands), wide in zip(program.steps, vector_steps(program), strict=True):
        dtype = like.dtype if wide else scalar_dtype
        if name in INPUTS:
            value = read(name, operands[0])
        else:
            given = [values[operand] for operand in operands]
            if wide:
                given = [v if v.dtype == torch.bool else v.to(dtype) for v in given]
            value = _FUNCTIONS[name](*given)
        values.append(value if value.dtype == torch.bool else value.to(dtype))
    return [values[index] for index in program.results]


@torch.no_grad()
def _apply_portably(update: Update, pending: PendingDecay | None, product: float) -> None:
    weight, shape, gradient, program, constants, states, seed, _ = update
    dtype = backend.compute_dtype(weight.dtype)
    touched: Any = slice(None)
    if isinstance(gradient, RowGradient):
        touched, gradient = gradient.coalesce()
        numbers = touched
    else:
        numbers = torch.arange(shape[0], device=weight.device)

    def rows_of(tensor: Tensor) -> Tensor:
        return tensor.reshape(shape[0], -1)[touched]

    old = rows_of(weight).to(dtype)
    if pending is not None:
        old = old * pending.factors(touched, dtype)

    def read(name: str, number: int) -> Tensor:
        if name == "constant":
            wide = torch.float32 if old.is_mps else torch.float64
            return torch.full((), constants[number], dtype=wide, device=old.device)
        if name in ("weight", "gradient"):
            return old if name == "weight" else gradient.reshape(old.shape)
        return rows_of(states[number])

    new, *new_states = _evaluate(program, read, old)
    new = rounding.narrow(new.to(dtype).expand_as(old).contiguous(), weight.dtype, numbers, seed)
    # A result may be another state's old value, so all are copied before any is written.
    writes = [(weight, new.clone())]
    for kind, state, value in zip(program.kinds, states, new_states, strict=True):
        size = old.shape if kind == "vector" else (len(old), 1)
        writes.append((state, value.expand(size).to(state.dtype, copy=True)))
    for target, value in writes:
        if isinstance(touched, slice):
            target.copy_(value.reshape(target.shape))
        else:
            target[touched] = value.reshape(len(touched), *target.shape[1:])
    if pending is not None:
        pending.stamps[touched] = product
