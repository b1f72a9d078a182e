"""One parameter's part in an optimizer's steps."""

import math
from array import array
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rowmill.kernels.jit.floats import row_noise
from rowmill.kernels.jit.launch import Launch, task_count
from rowmill.kernels.tables.backward import check_finite
from rowmill.ops import backend
from rowmill.ops.gradient.deferred import DeferredGradient
from rowmill.ops.gradient.rows import RowGradient, TableSpec, first_nonfinite
from rowmill.ops.rounding import HALF_DTYPES
from rowmill.ops.state.commit import Commit
from rowmill.ops.state.decay import SMALLEST_PRODUCT, DecayStep
from rowmill.ops.state.table import TableState, state_of
from rowmill.optim.engine import portable
from rowmill.optim.engine import state as states
from rowmill.optim.engine.symbols import Tape
from rowmill.optim.engine.update import Updater


def row_shape(param: Tensor, vector_is_one_row: bool) -> tuple[int, int]:
    """A parameter's rows and their width."""
    shape = param.shape
    if len(shape) == 0 or (len(shape) == 1 and vector_is_one_row):
        return 1, param.numel()
    return shape[0], math.prod(shape[1:])


@dataclass(slots=True)
class Turn:
    """What a step is for the parameters of a group that have taken the same steps before."""

    options: dict[str, Any]
    kinds: dict[str, str]
    tallies: dict[str, Any]
    kept: float  # what exact decay leaves of a row
    tape: Tape | None = None  # recorded once a parameter has a gradient
    constants: array = field(default_factory=lambda: array("d"))  # a copy of the tape's


@dataclass(slots=True)
class StepWrites:
    """All that a step will change."""

    commit: Commit = field(default_factory=Commit)
    weights: list[Tensor] = field(default_factory=list)  # whose values change
    decays: bool = False
    unsettled: list[TableState] = field(default_factory=list)  # which may keep no decay pending


class Stepper:
    """Reads a parameter's gradient and plans its update. Neither changes a value."""

    def __init__(self, param: Tensor, vector_is_one_row: bool) -> None:
        self.param, self.table = param, state_of(param)
        self._vector_is_one_row = vector_is_one_row
        self._updater: Updater | None = None

    def _shape(self) -> tuple[int, int]:
        return row_shape(self.param, self._vector_is_one_row)

    def read(self) -> RowGradient | Tensor | None:
        """The parameter's gradient: some rows, a tensor that touches them all, or None."""
        param, gradient = self.param, self.param.grad
        if (decay := self.table.decay) is not None:
            param = decay.stored  # whose attributes are quicker to read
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

    def finite_check(self, gradient: RowGradient | Tensor) -> Launch | None:
        """A launch that fails unless a dense gradient is finite, if a kernel can tell."""
        if (
            type(gradient) is Tensor
            and backend.suits_kernels(gradient)
            and gradient.is_contiguous()
        ):
            kernel, count = check_finite(backend.DTYPE_NAMES[gradient.dtype]), gradient.numel()
            return kernel.prepare(task_count(count // 16), gradient.data_ptr(), count)
        return None

    def plan(
        self,
        writes: StepWrites,
        gradient: RowGradient | Tensor | None,
        state: dict[str, Any],
        turn: Turn,
        position: int,
    ) -> bool:
        """Returns whether the parameter will change. `position` numbers it, from 1."""
        table, options, seed, decay = self.table, turn.options, None, None
        weight = self.param if (pending := table.decay) is None else pending.stored
        if weight.dtype in HALF_DTYPES and options["stochastic_rounding"]:
            seed = row_noise(row_noise(options["seed"] % 2**32, position), turn.tallies["iter"])
        # A dense gradient touches every row, and then the rule sees to the decay.
        decays = options["decay"] == "exact" and not isinstance(gradient, Tensor)
        if pending is not None and not (decays and pending.product > SMALLEST_PRODUCT):
            table.settle()
            weight, pending = self.param, None
        if decays and (turn.kept != 1 or pending is not None):
            if weight.dim() != 2:
                if gradient is not None:
                    raise ValueError("exact decay with a sparse gradient needs a 2-D parameter")
                portable.plan_shrinking(writes.commit, weight, self._shape(), turn.kept, seed)
                return True
            decay = self._plan_decay(writes, turn.kept, seed)
            weight = decay.pending.stored

        if gradient is None or (isinstance(gradient, RowGradient) and not gradient.parts):
            return decay is not None
        updater = self._updater
        if updater is None or not updater.still_fits(weight, state, turn.kinds):
            shape = self._shape()
            states.bind(state, weight, shape[0], turn.kinds)
            updater = self._updater = Updater(weight, shape, state, turn.kinds)
        assert turn.tape is not None
        updater.plan(writes.commit, weight, gradient, turn.tape, turn.constants, seed, decay)
        return True

    def _plan_decay(self, writes: StepWrites, kept: float, seed: int | None) -> DecayStep:
        table, lasting = self.table, self.table.can_defer()
        pending = table.decay or table.new_decay()
        product = pending.product * kept
        table.plan_decay(writes.commit, pending, lasting)
        # Settling has noise of its own, unlike that of the update.
        writes.commit.update(pending, product=product, seed=seed and seed ^ 2)
        writes.decays = True
        if not lasting:
            writes.unsettled.append(table)
        return DecayStep(pending, product)
