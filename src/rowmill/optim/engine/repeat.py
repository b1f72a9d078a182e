"""Repeating a step whose parameters, state and kinds of gradient are those of an earlier one.

An ordinary step examines each parameter in Python, which can take longer than updating it. Here one
native call compares them all with what that step found.
"""

import itertools
import operator
from array import array
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rowmill.kernels.jit import launch
from rowmill.kernels.jit.checks import Argument, Checks, Probe
from rowmill.kernels.jit.interfaces import can_read_tensors
from rowmill.ops import backend, internals
from rowmill.ops.gradient.deferred import DeferredGradient
from rowmill.ops.gradient.rows import RowGradient
from rowmill.ops.rounding import HALF_DTYPES
from rowmill.ops.state.admissions import Admissions
from rowmill.ops.state.commit import Commit
from rowmill.optim.engine.recording import Recorder
from rowmill.optim.engine.stepping import Stepper
from rowmill.optim.engine.symbols import Tape
from rowmill.optim.engine.update import Updater

# What is passed to the check: the groups, the optimizer's state, and then each gradient.
_GROUPS, _STATES, _FIRST_GRADIENT = Argument(0), Argument(1), 2
_gradient_of = operator.attrgetter("grad")


class UnusualStepError(Exception):
    """The step has a part that only an ordinary one sees to, such as exact decay."""


class _GroupStep:
    """A parameter group's part in the step. A *place* is a gradient's, among those passed."""

    def __init__(self, number: int, group: dict[str, Any], recorder: Recorder) -> None:
        self.number, self.group, self.kinds = number, group, recorder.kinds
        self.dense: list[tuple[int, Updater]] = []
        self.sparse: list[tuple[int, Updater]] = []
        self.states: list[dict[str, Any]] = []  # of the parameters that have a gradient
        self.idle_states: list[dict[str, Any]] = []
        self._program: Any = None
        self._dense_kernels: list[tuple[int, Callable[..., launch.Launch], int]] = []

    def dense_updates(self, tape: Tape, addresses: array, constants: int) -> launch.Launch:
        if (tape.steps, tape.results) != self._program:
            self._dense_kernels = [(place, *own.dense_kernel(tape)) for place, own in self.dense]
            self._program = tape.steps, tape.results
        return b"".join(
            [
                prepare(tasks, gradients=addresses[place], constants=constants, seed=0)
                for place, prepare, tasks in self._dense_kernels
            ]
        )


class RepeatedStep:
    """Made straight after an ordinary step. It keeps no reference to its `RowOptimizer`."""

    def __init__(self, optimizer: Any) -> None:
        if optimizer._ranks is not None or not (backend.kernels_allowed() and can_read_tensors()):
            raise UnusualStepError
        self._params = [param for param, _ in optimizer._params()]
        self._groups: list[_GroupStep] = []
        self._changed: list[Tensor] = []
        self._keyed: list[tuple[Admissions, Tensor, dict[str, Any]]] = []  # tables with raw keys
        self._finite_checks: list[tuple[int, Callable[[int], launch.Launch]]] = []
        self._probes = [
            *backend.KERNEL_PROBES,
            (Probe.RESULT, operator.call, torch.get_num_threads),
        ]
        self._found: list[Any] = []
        given, places = self._given(optimizer), itertools.count(_FIRST_GRADIENT)
        self._probes += (Probe.LENGTH, _GROUPS, None), (Probe.LENGTH, _STATES, None)
        for number, group in enumerate(optimizer.param_groups):
            if group["decay"] == "exact":
                raise UnusualStepError
            self._groups.append(
                own := _GroupStep(number, group, optimizer._recorder(number, group))
            )
            self._watch_item(_GROUPS, number, group)
            self._watch_item(group, "params", params := group["params"])
            self._probes.append((Probe.LENGTH, params, None))
            for index, (param, place) in enumerate(zip(params, places, strict=False)):
                self._watch_item(params, index, param)
                stepper, state = optimizer._steppers[id(param)], optimizer.state.get(param)
                self._add(own, stepper, state, given[place], Argument(place))
        self._compare = Checks(self._probes, self._found, given).compare

    def _given(self, optimizer: Any) -> tuple[Any, ...]:
        return optimizer.param_groups, optimizer.state, *map(_gradient_of, self._params)

    def _watch_item(self, holder: Any, key: Any, item: Any) -> None:
        self._probes.append((Probe.ITEM, holder, key))
        self._found.append(item)

    def _add(
        self, group: _GroupStep, stepper: Stepper, state: Any, gradient: Any, place: Argument
    ) -> None:
        param, table, updater = stepper.param, stepper.table, stepper.updater
        for name in ("decay", "saved_decay", "admissions"):
            if getattr(table, name) is not None and (name != "admissions" or gradient is None):
                raise UnusualStepError
            self._probes.append((Probe.ATTRIBUTE, table, name))
        self._probes += (Probe.TYPE, param, None), (Probe.TYPE, place, None)
        self._found += type(param), type(gradient)
        if gradient is None:
            self._probes.append((Probe.ATTRIBUTE, param, "requires_grad"))
            if not param.requires_grad:
                return
        if state is None or type(state.get("iter")) is not int:
            raise UnusualStepError
        self._watch_item(_STATES, param, state)
        if gradient is None:
            group.idle_states.append(state)
            return

        fits = updater is not None and updater.still_fits(param, state, group.kinds)
        if updater is None or not fits or param.dtype in HALF_DTYPES:
            raise UnusualStepError
        self._probes.append((Probe.TENSOR, param, None))
        for name in group.kinds:
            self._watch_item(state, name, state[name])
            self._probes.append((Probe.TENSOR, state[name], None))
        group.states.append(state)
        self._changed.append(param)
        if table.admissions is not None:
            self._keyed.append((table.admissions, param, state))
        if type(gradient) is DeferredGradient:
            group.sparse.append((place, updater))
        elif gradient.dtype is param.dtype and (check := stepper.finite_check(gradient)):
            self._probes += (Probe.TENSOR, place, None), (Probe.RESULT, Tensor.is_neg, place)
            self._finite_checks.append((place, check))
            group.dense.append((place, updater))
        else:
            raise UnusualStepError

    def run(self, optimizer: Any) -> bool:
        """Make the step, or change nothing and return False."""
        given = self._given(optimizer)
        if (found := self._compare(given)) is None:
            return False
        addresses = array("q", found)
        if self._finite_checks and launch.run(
            b"".join([check(addresses[place]) for place, check in self._finite_checks])
        ):
            return False

        turns = []
        for group in self._groups:
            recorder = optimizer._recorder(group.number, group.group)
            options, tables = recorder.options, []
            if recorder.kinds is not group.kinds or options["decay"] == "exact":
                return False
            for place, updater in group.sparse:
                rows = given[place].resolve()
                if not (type(rows) is RowGradient and rows.table.shape == updater.shape):
                    return False
                if not rows.is_surely_finite() or (grouped := rows.grouped()) is None:
                    return False
                tables.append((updater, grouped, rows.scale))
            tallies = [optimizer._tallies(state, options, True) for state in group.states]
            if tallies and tallies.count(tallies[0]) != len(tallies):
                return False
            turns.append((group, recorder, tables, tallies))

        # From here on the step is made or raises, so that a rule is never run twice for it.
        commit = Commit()
        for group, recorder, tables, tallies in turns:
            for state in group.idle_states:
                commit.note(state.update, optimizer._tallies(state, recorder.options, False))
            if not tallies:
                continue
            tape = recorder.tape(optimizer, tallies[0])
            constants = array("d", tape.constants)
            for updater, grouped, scale in tables:
                updater.plan_rows(commit, grouped, scale, tape, constants, None, None)
            if group.dense:
                updates = group.dense_updates(tape, addresses, launch.address_of(constants))
                commit.launch(updates, constants)
            commit.note_each(dict.update, group.states, tallies)
        for admissions, param, state in self._keyed:
            admissions.note_step(commit, optimizer, state, internals.version(param) + 1)
        commit.note(internals.increment_versions, self._changed)
        commit.run()
        return True
