"""One parameter's part in an optimizer's steps."""

import math
from array import array
from dataclasses import dataclass

import torch
from torch import Tensor

from rowmill.kernels.jit.floats import row_noise
from rowmill.ops import internals
from rowmill.ops.gradient.deferred import DeferredGradient
from rowmill.ops.gradient.rows import RowGradient, TableSpec, first_nonfinite
from rowmill.ops.rounding import HALF_DTYPES
from rowmill.ops.state.commit import Commit
from rowmill.ops.state.decay import SMALLEST_PRODUCT, DecayStep, PendingDecay
from rowmill.ops.state.table import TableState, decay_lock, state_of
from rowmill.optim.engine import portable
from rowmill.optim.engine import state as states
from rowmill.optim.engine.options import Group
from rowmill.optim.engine.state import Counters, ParameterState
from rowmill.optim.engine.symbols import Tape
from rowmill.optim.engine.update import Updater


def row_shape(param: Tensor, vector_is_one_row: bool) -> tuple[int, int]:
    """Return a parameter's rows and their width."""
    shape = param.shape
    if len(shape) == 0 or (len(shape) == 1 and vector_is_one_row):
        return 1, param.numel()
    return shape[0], math.prod(shape[1:])


@dataclass(slots=True)
class StepSettings:
    """This holds what one step is for those parameters of a group whose counters agree."""

    options: Group
    kinds: dict[str, str]
    counters: Counters
    decay_factor: float  # what exact decay leaves of a row
    tape: Tape | None = None  # traced once a parameter has a gradient
    constants: array | None = None  # a copy of the tape's


class StepCommit(Commit):
    """This is all that a step will change."""

    __slots__ = ("decays",)

    def __init__(self) -> None:
        super().__init__()
        # The tables that will have this decay pending, and whether they may keep it so.
        self.decays: list[tuple[TableState, PendingDecay, bool]] = []

    def run(self) -> None:
        if not self.decays:
            return super().run()
        with decay_lock, internals.ignoring_subclasses():
            for table, pending, lasting in self.decays:
                # It is new; or a signal's handler or another thread has settled it meanwhile.
                if table.decay is not pending:
                    table.plan_decay(self, pending, lasting)
            super().run()
        for table, _, lasting in self.decays:
            if not lasting:
                table.settle()
        return None


class Stepper:
    """This reads a parameter's gradient and plans its update. Neither changes a value."""

    def __init__(self, param: Tensor, vector_is_one_row: bool) -> None:
        self.param, self.table = param, state_of(param)
        self._vector_is_one_row = vector_is_one_row
        self.updater: Updater | None = None

    def _shape(self) -> tuple[int, int]:
        return row_shape(self.param, self._vector_is_one_row)

    def read(self) -> RowGradient | Tensor | None:
        """Return the parameter's gradient: some rows, a tensor that touches them all, or None."""
        if (decay := self.table.decay) is None:
            param, gradient = self.param, self.param.grad
        else:  # a guarded tensor's attributes are slow to read
            with internals.ignoring_subclasses():
                param, gradient = decay.stored, self.param.grad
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

    def describe_nonfinite(
        self, group: Group, number: int, row: int, column: int, value: float
    ) -> str:
        """Return the error's message. The parameter is in this group, which has this number."""
        param, stack = self.param, self.table.stack
        if stack is not None and stack.shape == param.shape:
            place = stack.describe_row(row)
        else:
            index = next(i for i, other in enumerate(group["params"]) if other is param)
            names = group.get("param_names")
            name = repr(names[index]) if names else f"{index} in group {number}"
            place = f"row {row} of parameter {name}, of shape {list(param.shape)}"
        return f"the gradient is {value} in column {column} of {place}; nothing was updated"

    def plan(
        self,
        commit: StepCommit,
        gradient: RowGradient | Tensor | None,
        state: ParameterState,
        shared: StepSettings,
        position: int,
    ) -> bool:
        """Return whether the parameter will change. `position` numbers it, from 1."""
        table, options, seed, decay = self.table, shared.options, None, None
        weight = self.param if (pending := table.decay) is None else pending.stored
        if weight.dtype in HALF_DTYPES and options["stochastic_rounding"]:
            seed = row_noise(row_noise(options["seed"] % 2**32, position), shared.counters["iter"])
        # A dense gradient touches every row, and then the rule sees to the decay.
        decays = options["decay"] == "exact" and not isinstance(gradient, Tensor)
        if pending is not None and not (decays and pending.product > SMALLEST_PRODUCT):
            table.settle()
            weight, pending = self.param, None
        if decays and (shared.decay_factor != 1 or pending is not None):
            if weight.dim() != 2:
                if gradient is not None:
                    raise ValueError("exact decay with a sparse gradient needs a 2-D parameter")
                portable.plan_shrinking(commit, weight, self._shape(), shared.decay_factor, seed)
                return True
            decay = self._plan_decay(commit, shared.decay_factor, seed)
            weight = decay.pending.stored

        if gradient is None or (isinstance(gradient, RowGradient) and not gradient.parts):
            return decay is not None
        updater = self.updater
        if updater is None or not updater.still_fits(weight, state, shared.kinds):
            shape = self._shape()
            states.bind(state, weight, shape[0], shared.kinds)
            updater = self.updater = Updater(weight, shape, state, shared.kinds)
        assert shared.tape is not None
        assert shared.constants is not None
        updater.plan(commit, weight, gradient, shared.tape, shared.constants, seed, decay)
        return True

    def _plan_decay(self, commit: StepCommit, kept: float, seed: int | None) -> DecayStep:
        table, lasting = self.table, self.table.can_defer()
        pending = table.decay or table.new_decay()
        commit.decays.append((table, pending, lasting))
        # Settling has noise of its own, unlike that of the update.
        commit.update(pending, product=pending.product * kept, seed=seed and seed ^ 2)
        return DecayStep(pending, pending.product * kept)
