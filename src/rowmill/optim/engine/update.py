"""Applying a rule's program to a parameter, on the kernels or in torch operations."""

import functools
import operator
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rowmill.kernels.jit.launch import Kernel, task_count
from rowmill.kernels.tables import update as kernels
from rowmill.kernels.tables.program import INPUTS, OPERATORS, Program, vector_steps
from rowmill.kernels.tables.rows import RowFormat
from rowmill.kernels.tables.segments import Sources
from rowmill.ops import backend, rounding
from rowmill.ops.gradient.rows import RowGradient
from rowmill.ops.state.decay import PendingDecay
from rowmill.optim.engine.symbols import Tape

Apply = Callable[[PendingDecay | None, float], None]  # given the pending decay and its new product


def _row_stride(tensor: Tensor, width: int) -> int | None:
    """The bytes from row to row, if each row is contiguous in memory and apart from the others."""
    if not backend.in_memory(tensor):
        return None
    if tensor.is_contiguous():
        return width * tensor.element_size()
    strides = tensor.stride()
    rows_apart = strides[0] >= width and (width == 1 or strides[1:] == (1,))
    return strides[0] * tensor.element_size() if rows_apart and len(tensor) > 1 else None


def _check_writable(tensor: Tensor) -> None:
    """Raise now what torch would raise when other parameters have already been updated."""
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        fault = "was made under inference_mode"
    elif any(size > 1 and not by for size, by in zip(tensor.shape, tensor.stride(), strict=True)):
        fault = "is expanded, so that its elements share memory"
    else:
        return
    raise ValueError(f"a parameter or state of shape {list(tensor.shape)} {fault}; clone it")


def _places(tensors: Sequence[Tensor]) -> list[Any]:
    places: list[Any] = []
    for tensor in tensors:
        places += tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return places


class Updater:
    """Updates one parameter and its state, for as long as they stay where they are."""

    def __init__(
        self,
        weight: Tensor,
        shape: tuple[int, int],
        state: Mapping[str, Any],
        kinds: dict[str, str],
    ) -> None:
        self._weight, self._shape, self._kinds = weight, shape, kinds
        self._states = [state[name] for name in kinds]
        tensors = [weight, *self._states]
        widths = [shape[1] if kind == "vector" else 1 for kind in ("vector", *kinds.values())]
        strides: list[Any] = list(map(_row_stride, tensors, widths))
        self._places, self._layout = [], array("q")
        if weight.dtype in backend.DTYPE_NAMES and None not in strides:
            self._places = _places(tensors)
            self._layout.extend((0, 0))  # the stamps and the seed
            for tensor, stride in zip(tensors, strides, strict=True):
                self._layout.extend((tensor.data_ptr(), stride))
        self._last: tuple[Any, Any] = (None, None)  # what chose the kernel, and the kernel

    def still_fits(self, weight: Tensor, state: Mapping[str, Any], kinds: dict[str, str]) -> bool:
        states = list(map(state.get, kinds))
        return (
            len(self._places) > 0
            and kinds is self._kinds
            and all(map(operator.is_, states, self._states))
            and _places([weight, *states]) == self._places  # type: ignore[list-item]
        )

    def _program(self, tape: Tape) -> Program:
        return Program(tuple(tape.steps), tuple(self._kinds.values()), tuple(tape.results))

    def _kernel(self, tape: Tape, dithers: bool, decays: bool, sources: Sources | None) -> Kernel:
        choice = (tape.steps, tape.results, dithers, decays, sources)
        if choice != self._last[0]:
            name, width = backend.DTYPE_NAMES[self._weight.dtype], self._shape[1]
            # Dense layers come in many widths, and all but the narrowest share one kernel.
            rows = RowFormat.of(name, width) if sources or width == 1 else RowFormat(name, 0)
            variant = kernels.UpdateVariant(rows, self._program(tape), dithers, decays)
            kernel = (
                kernels.update_rows(variant, sources) if sources else kernels.update_all(variant)
            )
            self._last = choice, kernel
        return self._last[1]

    def prepare(
        self, gradient: RowGradient | Tensor, tape: Tape, seed: int | None, decays: bool
    ) -> Apply:
        """Do all that can fail, and return what writes. A tensor as gradient touches every row."""
        weight, (rows, width), launch = self._weight, self._shape, None
        memory: Any
        if self._places and backend.kernels_allowed():
            if isinstance(gradient, RowGradient):
                if (grouped := gradient.grouped()) is not None:
                    tasks, sources = task_count(2 * grouped.lines), grouped.sources
                    launch, memory = grouped.arguments(tasks, gradient.scale)
            elif backend.in_memory(gradient) and gradient.dtype == weight.dtype:
                memory, sources = gradient.contiguous(), None
                launch = (task_count(rows * (1 + width // 8)), memory.data_ptr(), rows, width)
        if launch is None:
            if (
                device := (gradient.table if isinstance(gradient, RowGradient) else gradient).device
            ) != weight.device:
                raise ValueError(f"a parameter on {weight.device} has a gradient on {device}")
            for tensor in (weight, *self._states):
                _check_writable(tensor)
            program = (self._program(tape), list(tape.constants))
            return functools.partial(
                _apply_portably, weight, self._shape, gradient, *program, self._states, seed
            )
        kernel, layout = self._kernel(tape, seed is not None, decays, sources), self._layout
        numbers = array("d", (1.0, 1.0, *tape.constants))

        def apply(
            pending: PendingDecay | None, product: float, _: Any = (gradient, memory)
        ) -> None:
            layout[1] = seed or 0
            if pending is not None:
                layout[0] = pending.stamps.data_ptr()
                numbers[0], numbers[1] = pending.product, product
            kernel(*launch, layout.buffer_info()[0], numbers.buffer_info()[0])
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
def _apply_portably(
    weight: Tensor,
    shape: tuple[int, int],
    gradient: Any,
    program: Program,
    constants: list[float],
    states: Sequence[Tensor],
    seed: int | None,
    pending: PendingDecay | None,
    product: float,
) -> None:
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
