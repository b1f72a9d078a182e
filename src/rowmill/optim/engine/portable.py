"""A rule's program in torch operations: the twin of the update kernels, for any tensor."""

import functools
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rowmill.kernels.tables.program import INPUTS, OPERATORS, Program, vector_steps
from rowmill.ops import backend, rounding
from rowmill.ops.gradient.rows import RowGradient
from rowmill.ops.state.commit import Commit
from rowmill.ops.state.decay import DecayStep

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


def _check_writable(tensor: Tensor) -> None:
    """Raise now what torch would raise when other parameters have already been updated."""
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        fault = "was made under inference_mode"
    elif any(size > 1 and not by for size, by in zip(tensor.shape, tensor.stride(), strict=True)):
        fault = "is expanded, so that its elements share memory"
    else:
        return
    raise ValueError(f"a parameter or state of shape {list(tensor.shape)} {fault}; clone it")


@torch.no_grad()
def plan_update(
    commit: Commit,
    weight: Tensor,
    *,
    shape: tuple[int, int],
    states: Sequence[Tensor],
    gradient: RowGradient | Tensor,
    program: Program,
    constants: Sequence[float],
    seed: int | None,
    decay: DecayStep | None,
) -> None:
    """Work out the new values now, and have `commit` write them. `shape` is that of the rows."""
    device = (gradient.table if isinstance(gradient, RowGradient) else gradient).device
    if device != weight.device:
        raise ValueError(f"a parameter on {weight.device} has a gradient on {device}")
    for tensor in (weight, *states):
        _check_writable(tensor)
    dtype = backend.compute_dtype(weight.dtype)
    touched: Tensor | slice = slice(None)
    if isinstance(gradient, RowGradient):
        touched, values = gradient.coalesce()
        numbers = touched
    else:
        numbers, values = torch.arange(shape[0], device=weight.device), gradient

    def rows_of(tensor: Tensor) -> Tensor:
        return tensor.reshape(shape[0], -1)[touched]

    old = rows_of(weight).to(dtype) if decay is None else decay.pending.true_rows(touched)

    def read(name: str, number: int) -> Tensor:
        if name == "constant":
            wide = torch.float32 if old.is_mps else torch.float64
            return torch.full((), constants[number], dtype=wide, device=old.device)
        if name in ("weight", "gradient"):
            return old if name == "weight" else values.reshape(old.shape)
        return rows_of(states[number])

    new, *new_states = _evaluate(program, read, old)
    new = rounding.narrow(new.to(dtype).expand_as(old).contiguous(), weight.dtype, numbers, seed)
    # A result may be another state's old value, so each is copied.
    writes = [(weight.data, new.clone())]
    for kind, state, value in zip(program.kinds, states, new_states, strict=True):
        size = old.shape if kind == "vector" else (len(old), 1)
        writes.append((state.data, value.expand(size).to(state.dtype, copy=True)))
    for target, value in writes:
        if isinstance(touched, slice):
            commit.call(target.copy_, value.reshape(target.shape))
        else:
            commit.call(operator.setitem, target, touched, value.reshape(-1, *target.shape[1:]))
    if decay is not None:
        commit.call(operator.setitem, decay.pending.stamps, touched, decay.product)


@torch.no_grad()
def plan_shrinking(
    commit: Commit, weight: Tensor, shape: tuple[int, int], kept: float, seed: int | None
) -> None:
    """Have `commit` decay a whole parameter that is no matrix."""
    _check_writable(weight)
    values = weight.reshape(shape).to(backend.compute_dtype(weight.dtype)) * kept
    numbers = torch.arange(shape[0], device=weight.device)
    values = rounding.narrow(values, weight.dtype, numbers, seed)
    commit.call(weight.data.copy_, values.reshape(weight.shape))
