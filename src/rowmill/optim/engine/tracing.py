"""Running an optimizer's rule on stand-ins for a row, with decay and `max_norm` around it."""

import traceback
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, ClassVar, Protocol

import numpy as np
from torch import Tensor

from rowmill.optim.engine.options import rounded
from rowmill.optim.engine.state import Counters
from rowmill.optim.engine.symbols import RuleError, Tape

_FIXED = frozenset({float, int, bool, str, type(None)})


class HasRule(Protocol):
    """This says what tracing needs of a `RowOptimizer`."""

    _rule_decays: ClassVar[bool]

    def rule(self, w: Any, g: Any, state: SimpleNamespace, h: SimpleNamespace) -> Any: ...

    def steady(self, h: SimpleNamespace) -> bool: ...

    def _gradient(self, g: Any, h: SimpleNamespace) -> Any: ...

    def _decay_rate(self, h: SimpleNamespace) -> float: ...


def _plain(value: object) -> object:
    """Return Python's number for torch's or NumPy's, whose arithmetic may be narrower."""
    if isinstance(value, np.generic) or (isinstance(value, Tensor) and value.numel() == 1):
        return value.item()
    return value


def _is_fixed(value: object) -> bool:
    """Return whether a value cannot change in place."""
    if isinstance(value, tuple):
        return all(map(_is_fixed, value))
    return type(value) in _FIXED or isinstance(value, np.generic)


def hyperparameters(group: Mapping[str, Any]) -> SimpleNamespace:
    return SimpleNamespace(**{name: _plain(value) for name, value in group.items()})


class RuleTracer:
    """This gives each step's tape, for as long as a group's options stay what they are.

    A rule runs at every step, because it may read anything. A steady one runs once, with the clock
    as a constant that later steps fill in.
    """

    def __init__(self, group: Mapping[str, Any], kinds: dict[str, str]) -> None:
        self.group, self.options, self.kinds = dict(group), dict(rounded(group)), kinds
        for name, value in self.options.items():
            if type(group[name]) not in _FIXED and name not in ("params", "param_names"):
                self.options[name] = _plain(value)
                if not _is_fixed(group[name]):
                    self.group[name] = ...  # so that every step finds it changed
        self._code: object = ...  # of the rule whose tape is kept
        self._tape = Tape()

    def tape(self, optimizer: HasRule, counters: Counters) -> Tape:
        if (code := getattr(optimizer.rule, "__code__", None)) is not self._code:
            h, tape = SimpleNamespace(**self.options | counters), Tape()
            if code is None or not _is_steady(optimizer, h):
                return _trace(tape, optimizer, self.kinds, h)
            h.iter = tape.number(0)
            self._tape, self._code = _trace(tape, optimizer, self.kinds, h), code
        self._tape.constants[0] = counters["iter"]
        return self._tape


def _is_steady(optimizer: HasRule, h: SimpleNamespace) -> bool:
    """A class vouches only for the rule that it defines itself, not for a subclass's."""
    owner = next(kind for kind in (optimizer, *type(optimizer).__mro__) if "rule" in vars(kind))
    return "steady" in vars(owner) and optimizer.steady(h)


def _trace(tape: Tape, optimizer: HasRule, kinds: Mapping[str, str], h: SimpleNamespace) -> Tape:
    state = SimpleNamespace()
    w, g = tape.add(("weight", 0), True), tape.add(("gradient", 0), True)
    for number, (name, kind) in enumerate(kinds.items()):
        setattr(state, name, tape.add((kind, number), kind == "vector"))
    decays = h.weight_decay and (h.decay == "exact" or not optimizer._rule_decays)
    g = optimizer._gradient(g, h)
    try:
        new = optimizer.rule(
            w, g + h.weight_decay * w if decays and h.decay == "l2" else g, state, h
        )
        if new is None:
            raise RuleError("it must return the row's new value")
        if len(vars(state)) != len(kinds):
            raise RuleError(f"it sets undeclared state {sorted(vars(state).keys() - kinds)}")
        new = tape.number(new)
        if decays and h.decay != "l2":
            new = new - optimizer._decay_rate(h) * w
        if h.max_norm is not None:
            new = new if new.wide else new + 0 * w
            new = new * (h.max_norm / new.norm()).clamp(max=1)
        tape.results.append(new.index)
        for name, kind in kinds.items():
            result = tape.number(getattr(state, name))
            if result.wide and kind != "vector":
                raise RuleError(f"{name!r} is a {kind}, but gets a whole row; try .mean()")
            tape.results.append(result.index)
    except (TypeError, AttributeError) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "rule"]
        place = "".join(f" ({f.filename}, line {f.lineno}: {f.line})" for f in frames[-1:])
        name = type(optimizer).__name__
        raise TypeError(f"{name}.rule cannot be compiled: {error}{place}") from error
    return tape
