"""The engine under every optimizer: gradients, state, clocks, decay, rounding and checks."""

import contextlib
import inspect
import operator
import os
from array import array
from collections.abc import Callable, Iterator, Mapping
from itertools import repeat
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from rowmill.migrations.engine import upgrade_optimizer, upgrade_parameter_state
from rowmill.ops import internals
from rowmill.ops.gradient.rows import RowGradient
from rowmill.ops.keys.optimizers import search_hook, stop_watching
from rowmill.ops.state.table import state_of, stored_rows
from rowmill.ops.state.tripwire import wrap_dlpack
from rowmill.ops.zero import zero_grad
from rowmill.optim.engine import options
from rowmill.optim.engine import state as states
from rowmill.optim.engine.options import Group
from rowmill.optim.engine.repeat import RepeatedStep, UnusualStepError
from rowmill.optim.engine.state import Counters, ParameterState
from rowmill.optim.engine.stepping import StepCommit, Stepper, StepSettings, row_shape
from rowmill.optim.engine.tracing import RuleTracer, hyperparameters
from rowmill.optim.engine.update import all_finite, is_plain

Row = Any  # a whole row, or one number that belongs to it; see `RowOptimizer.rule`
Names = SimpleNamespace
# For each group its tracer, and each of its parameters with its gradient.
Gradients = list[tuple[RuleTracer, list[tuple[Stepper, RowGradient | Tensor | None]]]]

_UNCHECKED = RuleTracer({}, {})
_STEPS_BETWEEN_TRIES = 16  # to prepare a step for repeating, which costs as much as a few steps

# Torch wraps these so that its compiler skips them, and the wrappers take seconds to import it.
_add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
_state_dict = inspect.unwrap(torch.optim.Optimizer.state_dict)
_load_state_dict = inspect.unwrap(torch.optim.Optimizer.load_state_dict)


class RowOptimizer(torch.optim.Optimizer):
    """This is an optimizer made of declared state and a rule for one row.

    A sparse gradient updates only its rows, each once; a dense one updates them all. A parameter's
    rows are its slices along the first dimension. A subclass passes its hyperparameters as
    `defaults`, and overrides `declare_state` and `rule`. Its constructor should pass on these:

    - `weight_decay` and `decay`. "l2" adds `weight_decay * w` to the gradient. "touched" takes
      `lr * weight_decay * w` from the rows that have a gradient, and "exact" from every row.
    - `max_norm`: after its update, a row is scaled down to at most this 2-norm.
    - `nonfinite`: on a gradient with NaN or infinity, "raise" or "skip" the whole step, with
      nothing changed; or "ignore" it and do not check.
    - `stochastic_rounding` and `seed`, for 16-bit weights. The default seed is torch's initial
      one, or 0 among several ranks, whose copies of a parameter must round alike.
    """

    _limits: ClassVar[Mapping[str, options.Limit]] = {}
    _rule_decays: ClassVar[bool] = False  # the rule sees to all weight decay but the exact kind
    _vector_is_one_row: ClassVar[bool] = False
    _counters_read_rows: ClassVar[bool] = False  # and not only their own last values
    _ranks: Any = None  # set once it trains a distributed table
    _repeated: RepeatedStep | None = None
    _ordinary_steps = 0

    def __init__(
        self,
        params: ParamsT,
        defaults: Mapping[str, Any],
        *,
        weight_decay: float = 0.0,
        decay: str = "touched",
        max_norm: float | None = None,
        nonfinite: str = "raise",
        stochastic_rounding: bool = True,
        seed: int | None = None,
    ) -> None:
        shared = {
            "weight_decay": weight_decay,
            "decay": decay,
            "max_norm": max_norm,
            "nonfinite": nonfinite,
            "stochastic_rounding": stochastic_rounding,
            "seed": _default_seed() if seed is None else seed,
        }
        if "lr" not in defaults:
            raise ValueError(f"the defaults of {type(self).__name__} must include 'lr'")
        self.skipped_steps = 0
        self._tracers: dict[int, RuleTracer] = {}
        self._steppers: dict[int, Stepper] = {}
        super().__init__(params, shared | dict(defaults))

    def declare_state(self, h: Names) -> Mapping[str, str]:
        """Name what each row keeps, all starting at zero, given the group's hyperparameters.

        The kinds are "vector" (a float for each column), "scalar" (one float), and "count" (int64).
        """
        return {}

    def rule(self, w: Row, g: Row, state: Names, h: Names) -> Row:
        """Return a row's new value from its value `w` and summed gradient `g`; assign new `state`.

        `h` holds the group's hyperparameters and `h.iter`, the number of this step from 1. Those
        are Python values. The rest supports arithmetic, comparisons, `torch.where`, and methods
        such as `sqrt` and `clamp`; `sum`, `mean`, `norm` and `amax` reduce over the row.
        """
        raise NotImplementedError(f"{type(self).__name__} must define rule(w, g, state, h)")

    def steady(self, h: Names) -> bool:
        """Return True to have `rule` run only when it or the group's options change.

        It must then read nothing but its arguments, and treat `h.iter` like a row's own number.
        This counts only in the class that defines the rule.
        """
        return False

    # What built-in optimizers may override besides.

    def _check_group(self, h: Names) -> None:
        """Refuse combinations of options."""

    def _gradient(self, g: Row, h: Names) -> Row:
        """Return the gradient to descend along, before any weight decay joins it."""
        return g

    def _decay_rate(self, h: Names) -> float:
        """Return the part of a row that "touched" and "exact" decay take in this step."""
        return h.lr * h.weight_decay

    def _counters(self, state: ParameterState, group: Group, touched: bool) -> Counters:
        """Return new values of the numbers that a whole parameter keeps.

        The rule finds them in `h`.
        """
        return {"iter": int(state.get("iter", 0)) + 1}

    # Parameters and their state.

    def _check(self, group: Group) -> None:
        options.check(type(self).__name__, options.rounded(group), self.defaults, self._limits)
        self._check_group(hyperparameters(group))

    def _claim(self, param: Tensor) -> None:
        state_of(param).optimizers.add(self)
        stop_watching(state_of(param))

    @internals.never_compiled
    def add_param_group(self, param_group: Group) -> None:
        _add_param_group(self, param_group)
        try:
            self._check(param_group)
            for param in param_group["params"]:
                if param.dtype == torch.uint8:
                    raise TypeError("a quantised table cannot be trained; train its original")
                if param.is_complex():
                    raise TypeError(f"{type(self).__name__} cannot train {param.dtype} parameters")
            if len(set(param_group["params"])) != len(param_group["params"]):
                raise ValueError("a parameter appears twice in a group, and would move twice")
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        for param in param_group["params"]:
            self._claim(param)
        if param_group["decay"] == "exact":
            wrap_dlpack()

    def __setstate__(self, state: ParameterState) -> None:
        had = "differentiable" in state.get("defaults", self.__dict__.get("defaults", {}))
        super().__setstate__(state)
        if not had:
            del self.defaults["differentiable"]  # which torch adds, and which is not honoured here
        upgrade_optimizer(self)
        self._tracers, self._steppers, self._repeated = {}, {}, None
        for param, _ in self._params():
            self._claim(param)

    def __getstate__(self) -> dict[str, Any]:
        # Torch leaves out a subclass's own attributes, which a rule may read.
        own = {key: value for key, value in vars(self).items() if key[0] != "_" and key != "step"}
        return own | super().__getstate__()

    def _params(self) -> Iterator[tuple[Tensor, Group]]:
        return ((param, group) for group in self.param_groups for param in group["params"])

    def _rows(self, param: Tensor) -> int:
        return row_shape(param, self._vector_is_one_row)[0]

    def _kinds(self, h: Names) -> Mapping[str, str]:
        kinds = self.declare_state(h)
        for name, kind in kinds.items():
            if kind not in states.KINDS or name in states.RESERVED:
                raise ValueError(
                    f"{type(self).__name__} cannot declare {name!r} as {kind!r}: the kinds are "
                    f"{states.KINDS}, and the names {states.RESERVED} are taken"
                )
        return kinds

    def _allocate_state(self, param: Tensor, group: Group) -> dict[str, Tensor]:
        """Return fresh per-row state for a parameter, in the layout that a step is quickest on."""
        kinds = self._kinds(hyperparameters(group))
        return states.allocate(stored_rows(param), self._rows(param), kinds)

    @internals.never_compiled
    def state_dict(self) -> dict[str, Any]:
        """Return all that a resumed run needs beside the model's own `state_dict`."""
        result = _state_dict(self)
        for key in (key for group in result["param_groups"] for key in group["params"]):
            if key in result["state"]:
                result["state"][key] = states.save(result["state"][key])
        return result

    @internals.never_compiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike torch's, this keeps the state's own types, and changes nothing if it fails."""
        loaded: dict[Tensor, ParameterState] = {}

        def take_state(_: object, given: dict[str, Any]) -> dict[str, Any]:
            groups = [self.defaults | group for group in given["param_groups"]]
            if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
                raise ValueError("the saved parameter groups differ from this optimizer's")
            for saved_group, group in zip(groups, self.param_groups, strict=True):
                self._check(saved_group)
                for key, param in zip(saved_group["params"], group["params"], strict=True):
                    if saved := upgrade_parameter_state(given["state"].get(key) or {}):
                        kinds = self._kinds(hyperparameters(saved_group))
                        rows = self._rows(param)
                        loaded[param] = states.load(saved, stored_rows(param), rows, kinds)
            return {"state": {}, "param_groups": groups}

        def put_state(_: object) -> None:
            self.state.update(loaded)

        # As the innermost hooks, these leave the user's own hooks seeing the whole state.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
        ):
            _load_state_dict(self, state_dict)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            return zero_grad(param for param, _ in self._params())
        with internals.ignoring_subclasses():  # a guarded weight's attributes are slow to set
            for group in self.param_groups:
                list(map(setattr, group["params"], repeat("grad"), repeat(None)))
        return None

    def settle(self) -> None:
        """Write pending exact decay into every row now. Reading a weight does so by itself."""
        for param, _ in self._params():
            state_of(param).settle()

    def share_memory(self) -> None:
        """Move all state to shared memory, for processes that train one shared model (Hogwild).

        Call it after `model.share_memory()` and any `load_state_dict`, and before they start.
        """
        self._repeated = None
        for param, group in self._params():
            state, settings = self.state[param], hyperparameters(group)
            for name, value in self._counters(state, vars(settings), touched=False).items():
                state.setdefault(name, 0 if name == "iter" else value)
            if param.requires_grad:
                states.bind(state, stored_rows(param), self._rows(param), self._kinds(settings))
            states.share(state)

    # The step.

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. If this raises, nothing has changed."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(RowOptimizer.step)(self, closure)
        # Torch's wrapper for hooks and the profiler costs as much as a small step, so it is only
        # entered when they are in use. It is already around any subclass's own `step`.
        if internals.is_observed(self, search_hook) and type(self).step is RowOptimizer.step:
            observed = self.profile_hook_step(RowOptimizer._step)
            return observed(self) if closure is None else observed(self, closure)
        return self._step(closure)

    step.hooked = True  # type: ignore[attr-defined]

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._ranks is None:
            if self._repeated is not None and self._repeated.run(self):
                return loss
            self._repeated = None
            gradients = self._finite_gradients()
        else:
            gradients = self._ranks.agree(self._finite_gradients)
        if gradients is None:
            self.skipped_steps += 1
            return loss
        self._plan(gradients).run()
        self._ordinary_steps += 1
        if self._ordinary_steps % _STEPS_BETWEEN_TRIES == 2:
            with contextlib.suppress(UnusualStepError, LookupError):
                self._repeated = RepeatedStep(self)
        return loss

    def _finite_gradients(self) -> Gradients | None:
        """Return all the gradients, or None if one is not finite and the step is skipped."""
        gradients: Gradients = []
        plain: list[Tensor] = []  # the usual dense gradients, which one launch checks
        faulty = False
        for number, group in enumerate(self.param_groups):
            gradients.append((self._tracer(number, group), own := []))
            checked = group["nonfinite"] != "ignore"
            for param in group["params"]:
                stepper = self._steppers.get(id(param))
                if stepper is None:
                    stepper = self._steppers[id(param)] = Stepper(param, self._vector_is_one_row)
                own.append((stepper, gradient := stepper.read()))
                if checked and gradient is not None:
                    if type(gradient) is Tensor and is_plain(gradient):
                        plain.append(gradient)
                    elif stepper.first_nonfinite(gradient):
                        faulty = True
        if not faulty and all_finite(plain):
            return gradients
        for number, group in enumerate(self.param_groups):
            for stepper, gradient in () if group["nonfinite"] == "ignore" else gradients[number][1]:
                if gradient is not None and (found := stepper.first_nonfinite(gradient)):
                    if group["nonfinite"] == "skip":
                        return None
                    raise FloatingPointError(stepper.describe_nonfinite(group, number, *found))
        return gradients

    def _plan(self, gradients: Gradients) -> StepCommit:
        commit, position, changed = StepCommit(), 0, []
        new_states: dict[Tensor, ParameterState] = {}
        for tracer, own in gradients:
            settings, shared = tracer.options, None
            for stepper, gradient in own:
                position += 1
                param, table = stepper.param, stepper.table
                if gradient is None and not param.requires_grad:
                    continue
                if (state := self.state.get(param)) is None:
                    state = new_states[param] = {}
                counters = self._counters(state, settings, gradient is not None)
                if shared is None or counters != shared.counters:
                    factor = self._decay_factor(settings, counters)
                    shared = StepSettings(settings, tracer.kinds, counters, factor)
                if shared.tape is None and gradient is not None:
                    shared.tape = tracer.tape(self, counters)
                    shared.constants = array("d", shared.tape.constants)
                if changes := stepper.plan(commit, gradient, state, shared, position):
                    changed.append(param)
                if type(state.get("iter", 0)) is Tensor:  # in shared memory
                    for name, value in counters.items():
                        commit.note(state.setdefault(name, torch.tensor(value)).fill_, value)
                else:
                    commit.note(state.update, counters)
                if table.admissions is not None:
                    version = internals.version(param) + (1 if changes else 0)
                    table.admissions.note_step(commit, self, state, version)
        if new_states:
            commit.note(self.state.update, new_states)
        commit.note(internals.increment_versions, changed)
        return commit

    def _decay_factor(self, settings: Group, counters: Counters) -> float:
        """Return what exact decay leaves of a row in this step."""
        if settings["decay"] != "exact":
            return 1
        if (rate := self._decay_rate(Names(**settings | counters))) >= 1:
            raise ValueError(f"exact decay needs lr * weight_decay below 1, not {rate}")
        return 1 - rate

    def _tracer(self, number: int, group: Group) -> RuleTracer:
        """Schedulers and users edit groups. A change is checked, and gets a new tracer."""
        tracer = self._tracers.get(number, _UNCHECKED)
        last, kinds = tracer.group, tracer.kinds
        if len(last) == len(group) and all(map(operator.is_, last.values(), group.values())):
            return tracer
        changed = {key: value for key, value in group.items() if last.get(key, last) is not value}
        if "lr" in changed:
            changed["lr"] = options.rounded(group)["lr"]
        options.check(type(self).__name__, changed, self.defaults, self._limits)
        tracer = RuleTracer(group, kinds)
        h = Names(**tracer.options)
        self._check_group(h)
        if list((declared := self._kinds(h)).items()) != list(kinds.items()):
            tracer.kinds = dict(declared)
        self._tracers[number] = tracer
        return tracer


def _default_seed() -> int:
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    return 0 if joined or os.environ.get("WORLD_SIZE", "1") != "1" else torch.initial_seed() % 2**32
