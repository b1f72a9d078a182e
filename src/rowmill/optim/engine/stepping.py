"""One parameter's part in an optimizer's steps."""

import math
from typing import Any

import torch
from torch import Tensor

from rowmill.kernels.jit.floats import row_noise
from rowmill.ops.gradient.deferred import DeferredGradient
from rowmill.ops.gradient.rows import RowGradient, TableSpec, first_nonfinite
from rowmill.ops.rounding import HALF_DTYPES
from rowmill.ops.state import decay, ledger
from rowmill.optim.engine import state as states
from rowmill.optim.engine.symbols import Tape
from rowmill.optim.engine.update import Updater


def row_shape(param: Tensor, vector_is_one_row: bool) -> tuple[int, int]:
    """A parameter's rows and their width."""
    shape = param.shape
    if len(shape) == 0 or (len(shape) == 1 and vector_is_one_row):
        return 1, param.numel()
    return shape[0], math.prod(shape[1:])


class Stepper:
    """`read` and `prepare` do all that can fail and change nothing; `write` does the rest."""

    def __init__(self, param: Tensor, vector_is_one_row: bool) -> None:
        self.param, self._ledger = param, ledger.of(param)
        self._vector_is_one_row = vector_is_one_row
        self._updater: Updater | None = None

    def _shape(self) -> tuple[int, int]:
        return row_shape(self.param, self._vector_is_one_row)

    def read(self) -> RowGradient | Tensor | None:
        """The parameter's gradient: some rows, a tensor that touches them all, or None."""
        param, gradient = self.param, self.param.grad
        if gradient is None or param.numel() == 0:
            return None
        if gradient.shape != param.shape:
            raise ValueError(
                f"a parameter of shape {list(param.shape)} has a gradient of {list(gradient.shape)}"
            )
        if type(gradient) is DeferredGradient:
            return gradient.resolve()
        if gradient.layout is torch.strided:
            return gradient.detach() if gradient.requires_grad else gradient
        if param.dim() == 0 or self._shape()[0] != len(param):
            return gradient.to_dense()
        return RowGradient.of_sparse(TableSpec(self._shape(), param.dtype, param.device), gradient)

    def first_nonfinite(self, gradient: RowGradient | Tensor) -> tuple[int, int, float] | None:
        if isinstance(gradient, RowGradient):
            return gradient.first_nonfinite()
        return first_nonfinite(gradient, self._shape())

    def prepare(
        self,
        gradient: RowGradient | Tensor | None,
        state: dict[str, Any],
        group: dict[str, Any],
        kinds: dict[str, str],
        tape: Tape | None,
        kept: float,
        turn: tuple[int, int],
    ) -> tuple[Any, ...]:
        """Returns the arguments of `write`.

        `kept` is what exact decay leaves of a row; `turn`, the parameter's and the step's number.
        """
        param, seed, decays, lazy, apply = self.param, None, False, False, None
        if param.dtype in HALF_DTYPES and group["stochastic_rounding"]:
            seed = row_noise(row_noise(group["seed"] % 2**32, turn[0]), turn[1])
        pending = self._ledger.decay and decay.pending(param)
        if group["decay"] == "exact" and not isinstance(gradient, Tensor):
            # Only rowmill's lookups apply pending decay, so only their tables may keep any.
            lazy = self._ledger.is_table
            decays = param.dim() == 2 and (kept != 1 or (lazy and pending is not None))
            if kept != 1 and not decays and gradient is not None:
                raise ValueError("exact decay with a sparse gradient needs a 2-D parameter")
        has_rows = isinstance(gradient, Tensor) or (gradient is not None and gradient.parts)
        if has_rows and gradient is not None and tape is not None:
            updater = self._updater
            if updater is None or not updater.still_fits(param, state, kinds):
                shape = self._shape()
                states.bind(state, param, shape[0], kinds)
                updater = self._updater = Updater(param, shape, state, kinds)
            apply = updater.prepare(gradient, tape, seed, decays)
        return apply, pending, seed, decays, lazy, kept if gradient is None or decays else 1

    def write(
        self, apply: Any, pending: Any, seed: int | None, decays: bool, lazy: bool, kept: float
    ) -> None:
        param, self._ledger.saved_decay = self.param, None
        if pending is not None and not (decays and pending.product > decay.SMALLEST_PRODUCT):
            decay.settle(param, seed and seed ^ 1)
            pending = None
        if not decays:
            if apply is not None:
                apply(None, 1.0)
            elif kept != 1:
                decay.shrink(param, self._shape(), kept, seed)
            return
        pending = pending or decay.begin(param)
        if apply is not None:
            apply(pending, pending.product * kept)
        pending.product *= kept
        if not lazy:
            decay.settle(param, seed and seed ^ 2)
