"""Sizes and other numbers that a recorded function reads, and that differ from call to call.

They pose as torch's symbolic numbers, which torch's functions accept in place of Python's.
Arithmetic on them is recorded. Whatever else Python does with one pins it to its present value.
"""

import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch

from rowmill.fusion.calls import Traced


class NumberRecorder(Protocol):
    def compute(self, function: Callable[..., Any], *operands: Any) -> Any: ...

    def pin(self, number: Traced) -> Any: ...


class StandIn:
    """The base of the two classes below."""

    def __init__(self, recorder: NumberRecorder, traced: Traced) -> None:
        self.recorder, self.traced = recorder, traced

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(size, int)` is true, as it is for the real number."""
        return type(self.traced.example)

    def __repr__(self) -> str:
        return repr(self.traced.example)

    def __format__(self, form: str) -> str:
        return format(self.traced.example, form)


def _recorded(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: StandIn, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = (*others, self) if is_reflected else (self, *others)
        return self.recorder.compute(function, *operands)

    return method


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self.recorder.pin(self.traced), *others)


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow"):
    setattr(StandIn, f"__{_name}__", _recorded(getattr(operator, _name)))
    setattr(StandIn, f"__r{_name}__", _recorded(getattr(operator, _name), is_reflected=True))
for _name in ("neg", "abs", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(StandIn, f"__{_name}__", _recorded(getattr(operator, _name)))
for _function in (int, float, hash, round, operator.index):
    setattr(StandIn, f"__{_function.__name__}__", _pinning(_function))
StandIn.__bool__ = _recorded(bool)  # type: ignore[attr-defined]


class IntStandIn(StandIn, torch.SymInt):
    pass


class FloatStandIn(StandIn, torch.SymFloat):
    pass


def stand_in_for(recorder: NumberRecorder, number: Traced) -> Any:
    """A truth value has no stand-in, so it is pinned."""
    kind = {int: IntStandIn, float: FloatStandIn}.get(type(number.example))
    return recorder.pin(number) if kind is None else kind(recorder, number)
