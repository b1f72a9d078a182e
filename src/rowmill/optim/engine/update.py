"""Applying a rule's program to a parameter, on the kernels where they can take it."""

import operator
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from rowmill.kernels.jit.launch import Launch, address_of, task_count
from rowmill.kernels.tables import update as kernels
from rowmill.kernels.tables.program import Program
from rowmill.kernels.tables.rows import RowFormat
from rowmill.kernels.tables.segments import Sources
from rowmill.ops import backend
from rowmill.ops.gradient.grouping import Grouped
from rowmill.ops.gradient.rows import RowGradient
from rowmill.ops.state.commit import Commit
from rowmill.ops.state.decay import DecayStep
from rowmill.optim.engine import portable
from rowmill.optim.engine.symbols import Tape


def _row_stride(tensor: Tensor, width: int) -> int | None:
    """The bytes from row to row, if each row is contiguous in memory and apart from the others."""
    if not backend.in_memory(tensor):
        return None
    if tensor.is_contiguous():
        return width * tensor.element_size()
    strides = tensor.stride()
    rows_apart = strides[0] >= width and (width == 1 or strides[1:] == (1,))
    return strides[0] * tensor.element_size() if rows_apart and len(tensor) > 1 else None


def _forms(tensors: Sequence[Tensor]) -> list[Any]:
    forms: list[Any] = []
    for tensor in tensors:
        forms += tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return forms


class Updater:
    """Updates one parameter and its state, for as long as they stay where they are.

    A `weight` here is the parameter's stored rows, which nothing guards.
    """

    def __init__(
        self,
        weight: Tensor,
        shape: tuple[int, int],
        state: Mapping[str, Any],
        kinds: dict[str, str],
    ) -> None:
        self._dtype, self.shape, self._kinds = weight.dtype, shape, kinds
        self._states = [state[name] for name in kinds]
        tensors = [weight, *self._states]
        widths = [shape[1] if kind == "vector" else 1 for kind in ("vector", *kinds.values())]
        strides: list[Any] = list(map(_row_stride, tensors, widths))
        self._forms, self._places = [], array("q")
        if weight.dtype in backend.DTYPE_NAMES and None not in strides:
            self._forms = _forms(tensors)
            for tensor, stride in zip(tensors, strides, strict=True):
                self._places.extend((tensor.data_ptr(), stride))
        self._address = address_of(self._places)
        self._choice: Any = None  # what chose the last kernel

    def still_fits(self, weight: Tensor, state: Mapping[str, Any], kinds: dict[str, str]) -> bool:
        return (
            kinds is self._kinds
            and all(map(operator.is_, map(state.get, kinds), self._states))
            and len(self._forms) > 0
            and _forms([weight, *self._states]) == self._forms
        )

    def _program(self, tape: Tape) -> Program:
        return Program(tuple(tape.steps), tuple(self._kinds.values()), tuple(tape.results))

    def _kernel(
        self, tape: Tape, dithers: bool, decays: bool, sources: Sources | None
    ) -> Callable[..., Launch]:
        """`sources` is None for a dense gradient."""
        choice = (tape.steps, tape.results, dithers, decays, sources)
        if choice != self._choice:
            name, (count, width) = backend.DTYPE_NAMES[self._dtype], self.shape
            # Dense layers come in many widths, and all but the narrowest share one kernel.
            rows = RowFormat.of(name, width) if sources or width == 1 else RowFormat(name, 0)
            variant = kernels.UpdateVariant(rows, self._program(tape), dithers, decays)
            if sources:
                self._prepare = kernels.update_rows(variant, sources).prepare
            else:
                self._prepare = kernels.update_all(variant).bind(
                    row_count=count, width=width, places=self._address, stamps=0, before=0, after=0
                )
            self._choice = choice
        return self._prepare

    def dense_kernel(
        self, tape: Tape, seed: int | None = None
    ) -> tuple[Callable[..., Launch], int]:
        """What prepares the launch for a contiguous gradient, and its number of tasks."""
        count, width = self.shape
        return self._kernel(tape, seed is not None, False, None), task_count(
            count * (1 + width // 8)
        )

    def plan_rows(
        self,
        commit: Commit,
        grouped: Grouped,
        scale: float,
        tape: Tape,
        constants: array,
        seed: int | None,
        decay: DecayStep | None,
    ) -> None:
        tasks = task_count(2 * grouped.lines)
        launch = self._kernel(tape, seed is not None, decay is not None, grouped.sources)(
            tasks,
            *grouped.walk(tasks, scale),
            places=self._address,
            constants=address_of(constants),
            seed=seed or 0,
            stamps=0 if decay is None else decay.pending.stamps.data_ptr(),
            before=0 if decay is None else backend.float64_bits(decay.pending.product),
            after=0 if decay is None else backend.float64_bits(decay.product),
        )
        commit.launch(launch, (self, grouped, constants))

    def plan(
        self,
        commit: Commit,
        weight: Tensor,
        gradient: RowGradient | Tensor,
        tape: Tape,
        constants: array,
        seed: int | None,
        decay: DecayStep | None,
    ) -> None:
        """Do all that can fail, and leave the writes to `commit`. A tensor touches every row."""
        compiled = self._forms and backend.kernels_allowed()
        if isinstance(gradient, RowGradient):
            if compiled and (grouped := gradient.grouped()) is not None:
                return self.plan_rows(commit, grouped, gradient.scale, tape, constants, seed, decay)
        elif compiled and gradient.dtype is self._dtype and backend.in_memory(gradient):
            gradient, (prepare, tasks) = gradient.contiguous(), self.dense_kernel(tape, seed)
            launch = prepare(
                tasks,
                gradients=gradient.data_ptr(),
                constants=address_of(constants),
                seed=seed or 0,
            )
            return commit.launch(launch, (self, gradient, constants))
        return portable.plan_update(
            commit,
            weight,
            shape=self.shape,
            states=self._states,
            gradient=gradient,
            program=self._program(tape),
            constants=constants,
            seed=seed,
            decay=decay,
        )
