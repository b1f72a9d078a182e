"""Repeating a step whose parameters, state and kinds of gradient are those of an earlier one.

An ordinary step examines each parameter in Python, which can take longer than updating it. Here one
native call compares them all with what that step found.
"""

import itertools
import operator
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from rowmill.kernels.jit.checks import Argument, Checks, Probe
from rowmill.kernels.jit.interfaces import can_read_tensors
from rowmill.kernels.jit.launch import Kernel
from rowmill.kernels.tables import update as kernels
from rowmill.ops import backend, internals
from rowmill.ops.gradient.deferred import DeferredGradient, membership
from rowmill.ops.gradient.grouping import SortedGradient
from rowmill.ops.gradient.joined import JoinedGradient, JoinedTables
from rowmill.ops.gradient.rows import RowGradient
from rowmill.ops.rounding import HALF_DTYPES
from rowmill.ops.state.admissions import Admissions
from rowmill.ops.state.commit import Commit
from rowmill.optim.engine.options import Group
from rowmill.optim.engine.state import Counters, ParameterState
from rowmill.optim.engine.stepping import Stepper
from rowmill.optim.engine.symbols import Tape
from rowmill.optim.engine.tracing import HasRule, RuleTracer
from rowmill.optim.engine.update import DenseBatch, Updater, is_plain

# What is passed to the check: the groups, and then each gradient.
_GROUPS, _FIRST_GRADIENT = Argument(0), 1
_gradient_of = operator.attrgetter("grad")


def _contents(states: Mapping[Tensor, object]) -> list[object]:
    """List an optimizer's states with their keys, since hashing a tensor would run Python."""
    return [*states, *states.values()]


class UnusualStepError(Exception):
    """The step has a part that only an ordinary one sees to, such as exact decay."""


class _Stepping(HasRule, Protocol):
    """This says what a repeated step needs of its `RowOptimizer`."""

    _counters_read_rows: ClassVar[bool]
    _ranks: Any
    _steppers: dict[int, Stepper]
    param_groups: list[Group]
    state: defaultdict[Tensor, Any]

    def _params(self) -> Iterator[tuple[Tensor, Group]]: ...

    def _tracer(self, number: int, group: Group) -> RuleTracer: ...

    def _counters(self, state: ParameterState, group: Group, touched: bool) -> Counters: ...


class _JoinedUpdate(NamedTuple):
    """These are the tables of a group whose gradients are members of one `JoinedGradient`."""

    first: int  # the position of one of them among the group's sparse gradients
    tables: JoinedTables
    places: array  # for each of those tables its `Updater.places`, or 0 if it is not in the group
    updater: Updater  # one of theirs


# A sparse gradient that is checked and sorted, as the arguments of `Updater.plan_rows`.
_SparseUpdate = tuple[Updater, SortedGradient, float, array]


class _GroupStep:
    """This is a parameter group's part in the step. A *place* numbers the gradients passed."""

    def __init__(self, number: int, group: Group, tracer: RuleTracer) -> None:
        self.number, self.group, self.kinds = number, group, tracer.kinds
        self.dense: list[tuple[int, Updater]] = []
        self.sparse_places: list[int] = []
        self.sparse_updaters: list[Updater] = []
        self.states: list[ParameterState] = []  # of the parameters that have a gradient
        self.idle_states: list[ParameterState] = []
        self._program: object = None
        self._dense_batches: list[tuple[Kernel, DenseBatch]] = []
        self._memberships: object = None  # what the next two were worked out for
        self._joined: list[_JoinedUpdate] = []
        self._single: list[int] = []

    def _arrange(self, members: Sequence[tuple[JoinedGradient | None, int | None]]) -> None:
        """Divide the sparse gradients into members of joined gradients, and the others."""
        joined: dict[JoinedGradient, _JoinedUpdate] = {}
        self._single = []
        for position, (whole, number) in enumerate(members):
            updater = self.sparse_updaters[position]
            if whole is None or number is None or whole.tables.shapes[number] != updater.shape:
                self._single.append(position)
                continue
            if whole not in joined:
                places = array("q", bytes(8 * len(whole.tables.shapes)))
                joined[whole] = _JoinedUpdate(position, whole.tables, places, updater)
            if joined[whole].places[number]:  # two parameters were given the same gradient
                raise UnusualStepError
            joined[whole].places[number] = updater.places
        self._joined = list(joined.values())

    def sparse_work(self, given: Sequence[Any]) -> list[_SparseUpdate]:
        work: list[_SparseUpdate] = []
        if not self.sparse_places:
            return work
        gradients = list(map(given.__getitem__, self.sparse_places))
        members = list(map(membership, gradients))
        wholes, numbers = zip(*members, strict=True)
        tables = list(map(getattr, wholes, itertools.repeat("tables"), itertools.repeat(None)))
        if (memberships := (numbers, tables, list(map(wholes.index, wholes)))) != self._memberships:
            self._memberships = None
            self._arrange(members)
            self._memberships = memberships
        for update in self._joined:
            whole = wholes[update.first]
            scale, *others = set(itertools.compress(whole.scales, update.places))
            if others or (grouped := whole.grouped(scale)) is None:
                raise UnusualStepError
            work.append((update.updater, grouped, scale, update.places))
        for position in self._single:
            rows, updater = gradients[position].resolve(), self.sparse_updaters[position]
            if not (type(rows) is RowGradient and rows.table.shape == updater.shape):
                raise UnusualStepError
            if not rows.is_surely_finite() or (grouped := rows.grouped()) is None:
                raise UnusualStepError
            work.append((updater, grouped, rows.scale, updater.alone))
        return work

    def _choose_kernels(self, tape: Tape) -> None:
        members: dict[kernels.UpdateVariant, list[tuple[int, tuple[int, int], int]]] = {}
        for place, updater in self.dense:
            variant = updater.variant(tape, rounds_randomly=False, decays=False, dense=True)
            members.setdefault(variant, []).append((place, updater.shape, updater.places))
        self._dense_batches = [
            (kernels.update_dense(variant), DenseBatch(own)) for variant, own in members.items()
        ]
        self._program = tape.steps, tape.results

    def plan(self, commit: Commit, tape: Tape, work: list[_SparseUpdate], addresses: array) -> None:
        if (tape.steps, tape.results) != self._program:
            self._choose_kernels(tape)
        constants = array("d", tape.constants)
        for updater, grouped, scale, places in work:
            updater.plan_rows(commit, grouped, scale, places, tape, constants)
        for kernel, batch in self._dense_batches:
            commit.launch(batch.update(kernel, addresses, constants), (addresses, constants))

    def next_counters(self, optimizer: _Stepping, options: Group) -> Counters | None:
        """Return the counters after this step, which all parameters with a gradient must share."""
        if not self.states:
            return None
        counters = optimizer._counters(self.states[0], options, True)
        try:
            if optimizer._counters_read_rows:
                found = [optimizer._counters(state, options, True) for state in self.states]
            else:
                found = list(map(operator.itemgetter(*counters), self.states))
        except KeyError:
            raise UnusualStepError from None
        if found.count(found[0]) != len(found):
            raise UnusualStepError
        return counters


class RepeatedStep:
    """This is made straight after an ordinary step. It keeps no reference to its `RowOptimizer`."""

    def __init__(self, optimizer: _Stepping) -> None:
        if optimizer._ranks is not None or not (backend.kernels_allowed() and can_read_tensors()):
            raise UnusualStepError
        self._params = [param for param, _ in optimizer._params()]
        self._groups: list[_GroupStep] = []
        self._changed: list[Tensor] = []
        self._keyed: list[tuple[Admissions, Tensor, ParameterState]] = []  # tables with raw keys
        self._probes = [
            *backend.KERNEL_PROBES,
            (Probe.RESULT, operator.call, torch.get_num_threads),
        ]
        self._found: list[object] = []
        given, places = self._given(optimizer), itertools.count(_FIRST_GRADIENT)
        self._probes.append((Probe.LENGTH, _GROUPS, None))
        self._states = _contents(optimizer.state)
        for number, group in enumerate(optimizer.param_groups):
            if group["decay"] == "exact":
                raise UnusualStepError
            self._groups.append(own := _GroupStep(number, group, optimizer._tracer(number, group)))
            self._watch_item(_GROUPS, number, group)
            self._watch_item(group, "params", params := group["params"])
            self._probes.append((Probe.LENGTH, params, None))
            for index, (param, place) in enumerate(zip(params, places, strict=False)):
                self._watch_item(params, index, param)
                stepper, state = optimizer._steppers[id(param)], optimizer.state.get(param)
                self._add(own, stepper, state, given[place], Argument(place))
        dense = [member for group in self._groups for member in group.dense]
        self._all_dense = DenseBatch((place, own.shape, 0) for place, own in dense)
        self._compare = Checks(self._probes, self._found, given).compare

    def _given(self, optimizer: _Stepping) -> tuple[Any, ...]:
        return optimizer.param_groups, *map(_gradient_of, self._params)

    def _watch_item(self, holder: object, key: object, item: object) -> None:
        self._probes.append((Probe.ITEM, holder, key))
        self._found.append(item)

    def _add(
        self,
        group: _GroupStep,
        stepper: Stepper,
        state: ParameterState | None,
        gradient: Tensor | None,
        place: Argument,
    ) -> None:
        param, table, updater = stepper.param, stepper.table, stepper.updater
        for name in ("decay", "admissions"):
            if getattr(table, name) is not None and (name != "admissions" or gradient is None):
                raise UnusualStepError
            self._probes.append((Probe.ITEM, vars(table), name))
        self._probes += (Probe.TYPE, param, None), (Probe.TYPE, place, None)
        self._found += type(param), type(gradient)
        if gradient is None:
            self._probes.append((Probe.ATTRIBUTE, param, "requires_grad"))
            if not param.requires_grad:
                return
        if state is None or type(state.get("iter")) is not int:
            raise UnusualStepError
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
            group.sparse_places.append(int(place))
            group.sparse_updaters.append(updater)
        elif type(gradient) is Tensor and is_plain(gradient):
            self._probes += (Probe.TENSOR, place, None), (Probe.RESULT, Tensor.is_neg, place)
            group.dense.append((place, updater))
        else:
            raise UnusualStepError

    def run(self, optimizer: _Stepping) -> bool:
        """Make the step, or change nothing and return False."""
        given = self._given(optimizer)
        if (found := self._compare(given)) is None:
            return False
        states = _contents(optimizer.state)
        if len(states) != len(self._states) or not all(map(operator.is_, states, self._states)):
            return False
        addresses = array("q", found)
        if not self._all_dense.is_finite(addresses):
            return False

        prepared = []
        for group in self._groups:
            tracer = optimizer._tracer(group.number, group.group)
            if tracer.kinds is not group.kinds or tracer.options["decay"] == "exact":
                return False
            try:
                work, counters = (
                    group.sparse_work(given),
                    group.next_counters(optimizer, tracer.options),
                )
            except UnusualStepError:
                return False
            prepared.append((group, tracer, work, counters))

        # From here on the step is made or raises, so that a rule is never run twice for it.
        commit = Commit()
        for group, tracer, work, counters in prepared:
            for state in group.idle_states:
                commit.note(state.update, optimizer._counters(state, tracer.options, False))
            if counters is not None:
                group.plan(commit, tracer.tape(optimizer, counters), work, addresses)
                commit.note_each(dict.update, group.states, itertools.repeat(counters))
        for admissions, param, state in self._keyed:
            admissions.note_step(commit, optimizer, state, internals.version(param) + 1)
        commit.note(internals.increment_versions, self._changed)
        commit.run()
        return True
