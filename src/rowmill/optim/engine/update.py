"""Applying a rule's program to a parameter, on the kernels where they can take it."""

import operator
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rowmill.kernels.jit.launch import Kernel, Launch, address_of, task_count
from rowmill.kernels.tables import update as kernels
from rowmill.kernels.tables.program import Program
from rowmill.kernels.tables.rows import RowFormat
from rowmill.kernels.tables.segments import Sources
from rowmill.ops import backend
from rowmill.ops.gradient.grouping import SortedGradient
from rowmill.ops.gradient.rows import RowGradient
from rowmill.ops.state.commit import Commit
from rowmill.ops.state.decay import DecayStep
from rowmill.optim.engine import portable
from rowmill.optim.engine.symbols import Tape


def _row_stride(tensor: Tensor, width: int) -> int | None:
    """Return the bytes from row to row, if each row is contiguous in memory and apart from the
    others.
    """
    if not backend.in_memory(tensor):
        return None
    if tensor.is_contiguous():
        return width * tensor.element_size()
    strides = tensor.stride()
    rows_apart = strides[0] >= width and (width == 1 or strides[1:] == (1,))
    return strides[0] * tensor.element_size() if rows_apart and len(tensor) > 1 else None


def _forms(tensors: Sequence[Tensor]) -> list[object]:
    forms: list[object] = []
    for tensor in tensors:
        forms += tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return forms


class DenseBatch:
    """These are parameters with dense gradients that one launch checks, or updates.

    Args:
        members: for each, the position of its gradient among the addresses that a launch is given,
            its rows and their width, and its `Updater.places` if it is to be updated.
    """

    def __init__(self, members: Iterable[tuple[int, tuple[int, int], int]]) -> None:
        self._records, self._count, self._total, self._lines = array("q"), 0, 0, 0
        for gradient, (rows, width), places in members:
            self._records.extend(kernels.DenseRecord(gradient, rows, width, places))
            self._count += 1
            self._total += rows * width
            self._lines += rows * (1 + width // 8)
        self._arguments = address_of(self._records), self._count, self._total

    def is_finite(self, addresses: array) -> bool:
        """Return whether all the gradients, which must be float32, are finite."""
        if self._count == 0:
            return True
        tasks = task_count(self._total // 16)
        return not kernels.check_finite()(tasks, *self._arguments, address_of(addresses))

    def update(self, kernel: Kernel, addresses: array, constants: array, seed: int = 0) -> Launch:
        listed = address_of(addresses), address_of(constants)
        return kernel.prepare(task_count(self._lines), *self._arguments, *listed, seed)


def is_plain(gradient: Tensor) -> bool:
    """Return whether a `DenseBatch` can check this gradient."""
    is_float = gradient.dtype is torch.float32
    return is_float and backend.suits_kernels(gradient) and gradient.is_contiguous()


def all_finite(gradients: Sequence[Tensor]) -> bool:
    """Return whether some plain gradients are finite."""
    batch = DenseBatch((n, (gradient.numel(), 1), 0) for n, gradient in enumerate(gradients))
    return batch.is_finite(array("q", map(Tensor.data_ptr, gradients)))


class Updater:
    """This updates one parameter and its state, for as long as they stay where they are.

    A `weight` here is the parameter's stored rows, which nothing guards.
    """

    def __init__(
        self,
        weight: Tensor,
        shape: tuple[int, int],
        state: Mapping[str, Tensor],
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
        self.places = address_of(self._places)
        self.alone = array("q", [self.places])  # for `plan_rows` to update only this parameter
        self._dense = DenseBatch([(0, shape, self.places)])
        self._choice: object = None  # what chose the last kernel

    def still_fits(
        self, weight: Tensor, state: Mapping[str, Tensor], kinds: dict[str, str]
    ) -> bool:
        return (
            kinds is self._kinds
            and all(map(operator.is_, map(state.get, kinds), self._states))
            and len(self._forms) > 0
            and _forms([weight, *self._states]) == self._forms
        )

    def variant(
        self, tape: Tape, rounds_randomly: bool, decays: bool, dense: bool
    ) -> kernels.UpdateVariant:
        name, width = backend.DTYPE_NAMES[self._dtype], self.shape[1]
        # Dense layers come in many widths, and all but the narrowest share one kernel.
        rows = RowFormat(name, 0) if dense and width > 1 else RowFormat.of(name, width)
        return kernels.UpdateVariant(rows, self._program(tape), rounds_randomly, decays)

    def _program(self, tape: Tape) -> Program:
        return Program(tuple(tape.steps), tuple(self._kinds.values()), tuple(tape.results))

    def _kernel(
        self, tape: Tape, rounds_randomly: bool, decays: bool, sources: Sources | None
    ) -> Kernel:
        """`sources` is None for a dense gradient."""
        choice = (tape.steps, tape.results, rounds_randomly, decays, sources)
        if choice != self._choice:
            variant = self.variant(tape, rounds_randomly, decays, sources is None)
            if sources is None:
                self._chosen = kernels.update_dense(variant)
            else:
                self._chosen = kernels.update_rows(variant, sources)
            self._choice = choice
        return self._chosen

    def plan_rows(
        self,
        commit: Commit,
        grouped: SortedGradient,
        scale: float,
        places: array,
        tape: Tape,
        constants: array,
        seed: int | None = None,
        decay: DecayStep | None = None,
    ) -> None:
        """Plan a sparse update. `places` has those of each table, all of them like this one."""
        tasks = task_count(2 * grouped.lines)
        launch = self._kernel(tape, seed is not None, decay is not None, grouped.sources).prepare(
            tasks,
            *grouped.arguments(tasks, scale, len(places)),
            places=address_of(places),
            constants=address_of(constants),
            seed=seed or 0,
            stamps=0 if decay is None else decay.pending.stamps.data_ptr(),
            before=0 if decay is None else backend.float64_bits(decay.pending.product),
            after=0 if decay is None else backend.float64_bits(decay.product),
        )
        commit.launch(launch, (self, grouped, places, constants))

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
                return self.plan_rows(
                    commit, grouped, gradient.scale, self.alone, tape, constants, seed, decay
                )
        elif compiled and gradient.dtype is self._dtype and backend.in_memory(gradient):
            gradient = gradient.contiguous()
            addresses = array("q", [gradient.data_ptr()])
            kernel = self._kernel(tape, seed is not None, False, None)
            launch = self._dense.update(kernel, addresses, constants, seed or 0)
            return commit.launch(launch, (self, gradient, addresses, constants))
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
