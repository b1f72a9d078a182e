"""The engine under every optimizer: gradients, state, clocks, decay, rounding and checks."""

import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

from rowmill.kernels.floats import row_noise
from rowmill.kernels.program import Program
from rowmill.ops import decay, ledger
from rowmill.ops.deferred import DeferredGradient
from rowmill.ops.gradient import RowGradient, Table, first_nonfinite
from rowmill.ops.rounding import HALF_DTYPES
from rowmill.ops.symbols import RuleError, Tape
from rowmill.ops.update import Update
from rowmill.ops.zero import zero_grad
from rowmill.optim import options
from rowmill.optim import state as states

Row = Any  # a whole row, or one number that belongs to it; see `RowOptimizer.rule`
Names = SimpleNamespace
Group = dict[str, Any]

_CLOCKS = ("iter", "step")
_SAVED_DECAY = ("stored_weight", "decay_stamps", "decay_product")


class RowOptimizer(torch.optim.Optimizer):
    """An optimizer made of declared state and a rule for one row.

    A sparse gradient updates only its rows, each once; a dense one updates them all. A parameter's
    rows are its slices along the first dimension. A subclass passes its hyperparameters as
    `defaults`, and overrides `declare_state` and `rule`. Its constructor should pass on these:

    - `weight_decay` and `decay`. "l2" adds `weight_decay * w` to the gradient. "touched" takes
      `lr * weight_decay * w` from the rows that have a gradient, and "exact" from every row.
    - `max_norm`: after its update, a row is scaled down to at most this 2-norm.
    - `nonfinite`: on a gradient with NaN or infinity, "raise" or "skip" the whole step, with
      nothing changed; or "ignore" it and do not check.
    - `stochastic_rounding` and `seed`, for 16-bit weights. The default seed is torch's initial one.
    """

    _limits: ClassVar[Mapping[str, options.Limit]] = {}
    _rule_decays: ClassVar[bool] = False  # the rule sees to all weight decay but the exact kind
    _vector_is_one_row: ClassVar[bool] = False

    def __init__(
        self,
        params: Any,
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
            "seed": torch.initial_seed() % 2**32 if seed is None else seed,
        }
        if "lr" not in defaults:
            raise ValueError(f"the defaults of {type(self).__name__} must include 'lr'")
        self.skipped_steps = 0
        self._checked: dict[int, Group] = {}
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

    # What built-in optimizers may override besides.

    def _check_group(self, h: Names) -> None:
        """Refuse combinations of options."""

    def _decay_rate(self, h: Names) -> float:
        """The part of a row that "touched" and "exact" decay take in this step."""
        return h.lr * h.weight_decay

    def _tallies(self, state: dict[str, Any], group: Group, touched: bool) -> dict[str, Any]:
        """New values of the numbers that a whole parameter keeps. The rule finds them in `h`."""
        return {"iter": int(state.get("iter", 0)) + 1}

    # Parameters and their state.

    def _check(self, group: Group) -> None:
        options.check(type(self).__name__, group, self.defaults, self._limits)
        self._check_group(_hyperparameters(group))

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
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
            ledger.of(param).optimizers.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        had = "differentiable" in state.get("defaults", self.__dict__.get("defaults", {}))
        super().__setstate__(state)
        if not had:
            del self.defaults["differentiable"]  # which torch adds, and which is not honoured here
        self._checked = {}
        for param, _ in self._params():
            ledger.of(param).optimizers.add(self)

    def __getstate__(self) -> dict[str, Any]:
        # Torch leaves out a subclass's own attributes, which a rule may read.
        own = {key: value for key, value in vars(self).items() if key[0] != "_" and key != "step"}
        return own | super().__getstate__()

    def _params(self) -> Iterator[tuple[Tensor, Group]]:
        return ((param, group) for group in self.param_groups for param in group["params"])

    def _shape(self, param: Tensor) -> tuple[int, int]:
        """A parameter's rows and their width."""
        shape = param.shape
        if len(shape) == 2:
            return shape[0], shape[1]
        if len(shape) == 0 or (len(shape) == 1 and self._vector_is_one_row):
            return 1, param.numel()
        return shape[0], math.prod(shape[1:])

    def _kinds(self, h: Names) -> Mapping[str, str]:
        kinds = self.declare_state(h)
        for name, kind in kinds.items():
            if kind not in states.KINDS or name == "iter" or name in _SAVED_DECAY:
                raise ValueError(
                    f"{type(self).__name__} cannot declare {name!r} as {kind!r}: the kinds are "
                    f"{states.KINDS}, and the names {('iter', *_SAVED_DECAY)} are taken"
                )
        return kinds

    def _allocate_state(self, param: Tensor, group: Group) -> dict[str, Tensor]:
        """Fresh per-row state for a parameter, in the layout that a step is quickest on."""
        return states.allocate(param, self._shape(param)[0], self._kinds(_hyperparameters(group)))

    def state_dict(self) -> dict[str, Any]:
        """All that a resumed run needs beside the model's own `state_dict`."""
        result = super().state_dict()
        keys = (key for group in result["param_groups"] for key in group["params"])
        for key, (param, _) in zip(keys, self._params(), strict=False):
            if key in result["state"]:
                result["state"][key] = saved = {
                    name: value.contiguous() if isinstance(value, Tensor) else value
                    for name, value in result["state"][key].items()
                }
                if (pending := decay.pending(param)) is not None:
                    values = (param.detach(), pending.stamps, states.as_tally(pending.product))
                    saved.update(zip(_SAVED_DECAY, values, strict=True))
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike torch's, this keeps the state's own types, and changes nothing if it fails."""
        loaded: dict[Tensor, dict[str, Any]] = {}

        def take_state(_: Any, given: dict[str, Any]) -> dict[str, Any]:
            groups = [self.defaults | group for group in given["param_groups"]]
            if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
                raise ValueError("the saved parameter groups differ from this optimizer's")
            for saved_group, group in zip(groups, self.param_groups, strict=True):
                self._check(saved_group)
                for key, param in zip(saved_group["params"], group["params"], strict=True):
                    if saved := given["state"].get(key):
                        loaded[param] = self._copy_state(saved, param, saved_group)
            return {"state": {}, "param_groups": groups}

        def put_state(_: Any) -> None:
            for param, _ in self._params():
                ledger.of(param).saved_decay = None
            for param, state in loaded.items():
                self.state[param] = state
                if _SAVED_DECAY[0] in state:
                    stored, stamps, product = (state.pop(name) for name in _SAVED_DECAY)
                    pending = decay.PendingDecay(stamps.to(param.device), float(product))
                    ledger.of(param).saved_decay = decay.SavedDecay(
                        stored.to(param.device), pending
                    )
                    decay.restore_saved(param)

        # As the innermost hooks, these leave the user's own hooks seeing the whole state.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _copy_state(self, saved: dict[str, Any], param: Tensor, group: Group) -> dict[str, Any]:
        rows, kinds = self._shape(param)[0], self._kinds(_hyperparameters(group))
        missing = kinds.keys() - saved.keys()
        if (
            missing
            and any(getattr(value, "ndim", 0) and value.numel() > 1 for value in saved.values())
            and not saved.keys() & set(_SAVED_DECAY)
        ):
            raise ValueError(f"the saved state lacks {sorted(missing)}; is it another optimizer's?")
        if _SAVED_DECAY[0] in saved:
            stamps = saved["decay_stamps"]
            if stamps.shape != (rows,) or stamps.dtype != torch.float64:
                raise ValueError(f"the saved 'decay_stamps' must be {rows} float64 numbers")
        state = states.load(saved, param, rows, kinds)
        for name in _CLOCKS:
            if name in state and name not in kinds:
                state[name] = states.as_tally(int(state[name]))
        return state

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            return zero_grad(param for param, _ in self._params())
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None
        return None

    def settle(self) -> None:
        """Write pending exact decay into the weights, so that reading them directly shows it."""
        for param, _ in self._params():
            decay.settle(param)

    # The step.

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. If this raises, nothing has changed."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(RowOptimizer._step)(self, closure)
        return self._step(closure)

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        writes, position = [], 0
        for number, group in enumerate(self.param_groups):
            self._check_if_changed(number, group)
            traces: dict[Any, Any] = {}
            for param in group["params"]:
                position += 1
                gradient = self._gradient(param)
                if gradient is None and not param.requires_grad:
                    continue
                checked = gradient is not None and group["nonfinite"] != "ignore"
                if checked and not self._is_finite(param, gradient, group):
                    self.skipped_steps += 1
                    return loss
                writes.append(self._prepare(param, gradient, group, position, traces))
        for write in writes:
            write()
        return loss

    def _check_if_changed(self, number: int, group: Group) -> None:
        """Schedulers and users edit groups between steps."""
        last = self._checked.get(number, {})
        changed = {
            name: value for name, value in group.items() if last.get(name, last) is not value
        }
        if changed:
            options.check(type(self).__name__, changed, self.defaults, self._limits)
            self._check_group(_hyperparameters(group))
            self._checked[number] = dict(group)

    def _gradient(self, param: Tensor) -> RowGradient | Tensor | None:
        gradient = param.grad
        if gradient is None or param.numel() == 0:
            return None
        if gradient.shape != param.shape or gradient.device != param.device:
            raise ValueError(
                f"a parameter of shape {list(param.shape)} on {param.device} has a gradient "
                f"of shape {list(gradient.shape)} on {gradient.device}"
            )
        if isinstance(gradient, DeferredGradient):
            return gradient.resolve()
        if gradient.layout is torch.strided:
            return gradient.detach() if gradient.requires_grad else gradient
        shape = self._shape(param)
        if param.dim() == 0 or shape[0] != len(param):
            return gradient.to_dense()
        return RowGradient.of_sparse(Table(shape, param.dtype, param.device), gradient)

    def _is_finite(self, param: Tensor, gradient: Any, group: Group) -> bool:
        if isinstance(gradient, RowGradient):
            found = gradient.first_nonfinite()
        else:
            found = first_nonfinite(gradient, self._shape(param))
        if found is None or group["nonfinite"] == "skip":
            return found is None
        row, column, value = found
        if (stack := ledger.of(param).stack) is not None and stack.shape == param.shape:
            place = stack.describe_row(row)
        else:
            place = (
                f"row {row} of parameter {self._name(param, group)}, of shape {list(param.shape)}"
            )
        raise FloatingPointError(
            f"the gradient is {value} in column {column} of {place}; nothing was updated"
        )

    def _name(self, param: Tensor, group: Group) -> str:
        index = next(i for i, other in enumerate(group["params"]) if other is param)
        if "param_names" in group:
            return repr(group["param_names"][index])
        return f"{index} in group {next(i for i, g in enumerate(self.param_groups) if g is group)}"

    def _prepare(
        self, param: Tensor, gradient: Any, group: Group, position: int, traces: dict[Any, Any]
    ) -> Callable[[], None]:
        """Do all of a parameter's step that can fail, and return the part that writes."""
        state = self.state.get(param) or {}
        tallies = self._tallies(state, group, gradient is not None)
        h = _hyperparameters(group, tallies)
        kept = 1 - self._decay_rate(h) if h.decay == "exact" else 1
        if kept <= 0:
            raise ValueError(f"exact decay needs lr * weight_decay below 1, not {1 - kept}")
        seed = None
        if h.stochastic_rounding and param.dtype in HALF_DTYPES:
            seed = row_noise(row_noise(h.seed % 2**32, position), h.iter)

        found, apply = ledger.of(param), None
        # Only rowmill's lookups apply pending decay, so only their tables may keep any.
        sparse = not isinstance(gradient, Tensor)
        lazy = sparse and h.decay == "exact" and (found.stack or found.decay) is not None
        decays = sparse and param.dim() == 2 and (kept != 1 or (lazy and found.decay is not None))
        if gradient is not None and not (sparse and not gradient.parts):
            key = tuple(tallies.values())
            if key not in traces:
                traces[key] = self._trace(h)
            kinds, program, constants = traces[key]
            shape = self._shape(param)
            tensors = states.bind(state, param, shape[0], kinds)
            update = Update(param, shape, gradient, program, constants, tensors, seed, decays)
            apply = update.prepare()
        if kept != 1 and sparse and not decays and gradient is not None:
            raise ValueError("exact decay with a sparse gradient needs a 2-D parameter")

        def write() -> None:
            found.saved_decay = None
            pending = found.decay and decay.pending(param)
            if pending and not (decays and pending.product > decay.SMALLEST_PRODUCT):
                pending = decay.settle(param, seed and seed ^ 1)
            if decays:
                pending = pending or decay.begin(param)
            product = pending.product * kept if pending else 1.0
            if apply is not None:
                apply(pending, product)
            if pending:
                pending.product = product
                if not lazy:
                    decay.settle(param, seed and seed ^ 2)
            elif gradient is None and kept != 1:
                param.detach().mul_(kept)
            for name, value in tallies.items():
                if isinstance(state.get(name), Tensor):
                    state[name].fill_(value)
                else:
                    state[name] = states.as_tally(value)
            self.state[param] = state

        return write

    def _trace(self, h: Names) -> tuple[Mapping[str, str], Program, list[float]]:
        """Run the rule, with decay and `max_norm` around it, on stand-ins for a row."""
        kinds, tape = self._kinds(h), Tape()
        w, g = tape.add(("weight", 0), True), tape.add(("gradient", 0), True)
        state = Names()
        for number, (name, kind) in enumerate(kinds.items()):
            setattr(state, name, tape.add((kind, number), kind == "vector"))
        decays = h.weight_decay and (h.decay == "exact" or not self._rule_decays)
        try:
            new = self.rule(
                w, g + h.weight_decay * w if decays and h.decay == "l2" else g, state, h
            )
            if new is None:
                raise RuleError("it must return the row's new value")
            if len(vars(state)) != len(kinds):
                raise RuleError(f"it sets undeclared state {sorted(vars(state).keys() - kinds)}")
            results = [tape.number(new), *(tape.number(getattr(state, name)) for name in kinds)]
            for (name, kind), result in zip(kinds.items(), results[1:], strict=True):
                if result.wide and kind != "vector":
                    raise RuleError(f"{name!r} is a {kind}, but gets a whole row; try .mean()")
        except (TypeError, AttributeError) as error:
            raise TypeError(_explain(type(self).__name__, error)) from error
        if decays and h.decay != "l2":
            results[0] = results[0] - self._decay_rate(h) * w
        if h.max_norm is not None:
            new = results[0] if results[0].wide else results[0] + 0 * w
            results[0] = new * (h.max_norm / new.norm()).clamp(max=1)
        indices = tuple([result.index for result in results])
        return kinds, Program(tuple(tape.steps), tuple(kinds.values()), indices), tape.constants


def _hyperparameters(group: Group, tallies: Mapping[str, Any] | None = None) -> Names:
    h = Names(**group)
    vars(h).update(tallies or {})
    h.lr = float(h.lr)  # schedulers may keep it in a tensor
    return h


def _explain(owner: str, error: Exception) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "rule"]
    place = (
        f" ({frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line})" if frames else ""
    )
    return f"{owner}.rule cannot be compiled: {error}{place}"
