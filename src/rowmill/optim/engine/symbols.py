"""The values that an optimizer's rule computes with. They record what is done to them.

A rule runs on real hyperparameters and these stand-ins for a row, so it may branch on its
settings. Its trace is a `Program`, which either path carries out.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

_KEPT = "a value from an earlier step was kept; declare it as state"


class RuleError(TypeError):
    """A rule did something that cannot be done row by row in a kernel."""


class Tape:
    """These are the steps and results of a `Program`, and the values of its constants."""

    __slots__ = ("constants", "results", "steps")

    def __init__(self) -> None:
        self.results: list[int] = []
        self.steps: list[tuple[Any, ...]] = []
        self.constants: list[float] = []

    def add(self, step: tuple[Any, ...], wide: bool, kind: Any = None) -> Any:
        symbol = _new(kind or Symbol)
        symbol.tape, symbol.index, symbol.wide = self, len(self.steps), wide
        self.steps.append(step)
        return symbol

    def number(self, value: Any) -> "Symbol":
        """Return any operand as a symbol of this tape."""
        kind = type(value)
        if kind is Symbol:
            if value.tape is not self:
                raise RuleError(_KEPT)
            return value
        if kind is not float and kind is not int:
            if kind is Condition:
                return self.number(_where(value, 1, 0))
            if not isinstance(value, numbers.Real) and getattr(value, "ndim", None) != 0:
                raise RuleError(f"rows combine with rows and numbers, not with {kind.__name__}")
        self.constants.append(float(value))
        return self.add(("constant", len(self.constants) - 1), False)


_new = object.__new__


def _binary(name: str, reflected: bool = False, condition: bool = False) -> Callable[..., Any]:
    # This runs for most operations of every step, so it does its usual cases without calls.
    def apply(self: "_Expression", other: Any) -> Any:
        tape = self.tape
        steps = tape.steps
        if type(self) is not Symbol:
            self = tape.number(self)
        result = _new(Condition if condition else Symbol)
        if type(other) is float or type(other) is int:
            index, result.wide = len(steps), self.wide
            steps.append(("constant", len(tape.constants)))
            tape.constants.append(other)
        else:
            if type(other) is not Symbol or other.tape is not tape:
                other = tape.number(other)
            index, result.wide = other.index, self.wide or other.wide
        result.tape, result.index = tape, len(steps)
        steps.append((name, index, self.index) if reflected else (name, self.index, index))
        return result

    return apply


def _unary(name: str) -> Callable[..., "Symbol"]:
    return lambda self: self.tape.add((name, self.index), self.wide)


def _reduction(name: str) -> Callable[..., "Symbol"]:
    def apply(self: "Symbol", dim: int = -1, keepdim: bool = True) -> "Symbol":
        if dim not in (-1, 1):
            raise RuleError(f"a rule sees one row, so it cannot reduce over dim={dim}")
        return self.tape.add((name, self.index), False) if self.wide else self

    return apply


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise RuleError(message)

    return refuse


def _where(condition: "Condition", input: "Operand", other: "Operand") -> "Symbol":
    if type(condition) is not Condition:
        raise RuleError("torch.where needs a comparison of a row or its state first")
    tape = condition.tape
    then, otherwise = tape.number(input), tape.number(other)
    wide = condition.wide or then.wide or otherwise.wide
    return tape.add(("where", condition.index, then.index, otherwise.index), wide)


class _Expression:
    __slots__ = ("index", "tape", "wide")
    tape: Tape
    index: int
    wide: bool  # a whole row, not one number

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __truediv__, __rtruediv__ = _binary("truediv"), _binary("truediv", reflected=True)
    __lt__, __le__, __gt__, __ge__ = (_binary(n, condition=True) for n in ("lt", "le", "gt", "ge"))
    __eq__: Any = _binary("eq", condition=True)
    __ne__: Any = _binary("ne", condition=True)

    __bool__ = _refusal(
        "a row's values cannot steer `if`, `and`, `or`, min() or max(); "
        "use torch.where(condition, a, b), `&`, `|` or .clamp()"
    )
    __float__ = __int__ = __index__ = __array__ = _refusal(
        "a row's values cannot become Python or NumPy numbers; use methods such as .sqrt()"
    )
    __getitem__ = __setitem__ = __len__ = _refusal("a row is used whole, and cannot be indexed")
    __array_priority__ = 1000  # so that `numpy_number * row` comes here

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> object:
        if func is torch.where:
            return _where(*args, **(kwargs or {}))
        name = func.__name__.removeprefix("linalg_").removeprefix("vector_")
        first = next((value for value in args if isinstance(value, _Expression)), None)
        if first is None or name not in _TORCH_NAMES:
            raise RuleError(f"torch.{func.__name__} is not available; {_AVAILABLE}")
        method = getattr(first.tape.number(args[0]), _TORCH_NAMES[name])
        return method(*args[1:], **(kwargs or {}))


class Condition(_Expression):
    """This is the result of a comparison. In arithmetic it is 0 or 1."""

    __slots__ = ()

    def _join(self, name: str, other: object) -> "Condition":
        if type(other) is not Condition:
            raise RuleError("`&` and `|` join comparisons of a row or its state")
        if other.tape is not self.tape:
            raise RuleError(_KEPT)
        return self.tape.add((name, self.index, other.index), self.wide or other.wide, Condition)

    def __and__(self, other: object) -> "Condition":
        return self._join("and_", other)

    def __or__(self, other: object) -> "Condition":
        return self._join("or_", other)

    def __invert__(self) -> "Condition":
        return self.tape.add(("invert", self.index), self.wide, Condition)


class Symbol(_Expression):
    """This is a row, or one number that belongs to it. The methods mean what a tensor's do."""

    __slots__ = ()

    __neg__, sqrt, log, exp2 = (_unary(name) for name in ("neg", "sqrt", "log", "exp2"))
    __abs__ = abs = _unary("abs")
    sum, mean, amax = (_reduction(name) for name in ("sum", "mean", "amax"))
    minimum, maximum = _binary("minimum"), _binary("maximum")
    _pow, _rpow = _binary("pow"), _binary("pow", reflected=True)

    def square(self) -> "Symbol":
        return self * self

    def rsqrt(self) -> "Symbol":
        return 1 / self.sqrt()

    def exp(self) -> "Symbol":
        return (self * math.log2(math.e)).exp2()

    def sign(self) -> "Symbol":
        return (self > 0) - (self < 0)

    def norm(
        self, p: float | str = 2, dim: int | None = None, keepdim: bool = True, **others: object
    ) -> "Symbol":
        if p not in (2, "fro") or any(value not in (None, 2) for value in others.values()):
            raise RuleError("norm() is the 2-norm; build others from .abs(), .sum() and .amax()")
        return self.square().sum(-1 if dim is None else dim).sqrt()

    def clamp(self, min: "Operand | None" = None, max: "Operand | None" = None) -> "Symbol":
        result = self if min is None else self.maximum(min)
        return result if max is None else result.minimum(max)

    def where(self, condition: Condition, other: "Operand") -> "Symbol":
        return _where(condition, self, other)

    def pow(self, exponent: "Operand") -> "Symbol":
        if isinstance(exponent, numbers.Real) and exponent in _POWERS:
            return _POWERS[exponent](self)  # type: ignore[index]
        return self._pow(exponent)

    __pow__ = pow

    def __rpow__(self, base: float) -> "Symbol":
        return (self * math.log2(base)).exp2() if base > 0 else self._rpow(base)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise RuleError(f"a row has no .{name}; {_AVAILABLE}")


Operand = _Expression | float
_POWERS: dict[float, Callable[[Symbol], Symbol]] = {
    1: lambda x: x,
    2: Symbol.square,
    0.5: Symbol.sqrt,
    -0.5: Symbol.rsqrt,
}
_METHODS = sorted(name for name in vars(Symbol) if not name.startswith("_"))
_AVAILABLE = f"a rule can use arithmetic, comparisons and {', '.join(_METHODS)}, none in place"
_TORCH_NAMES = {name: name for name in _METHODS} | {
    "add": "__add__",
    "sub": "__sub__",
    "mul": "__mul__",
    "div": "__truediv__",
    "neg": "__neg__",
    "clip": "clamp",
}
