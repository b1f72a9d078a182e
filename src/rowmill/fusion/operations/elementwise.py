"""Element-wise operations: each is a `Primitive` with its derivative, or is written in those.

A derivative takes the result's gradient `g`, the result `y` and the operands.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from rowmill.fusion import graph
from rowmill.fusion.graph import Node, Noise, Primitive, Term
from rowmill.fusion.operations.catalogue import operation
from rowmill.fusion.refusal import UnfusableError
from rowmill.kernels.dense import functions
from rowmill.kernels.jit.code import F32, intrinsic, select


def _unary(names: str, emit: Callable[..., Any], slope: Callable[..., Node]) -> Primitive:
    primitive = Primitive(emit, lambda g, y, x: [slope(g, y, x)])
    operation(*names.split())(lambda input, inplace=False: primitive(input))
    return primitive


def _comparison(names: str, compare: Callable[..., Any]) -> Primitive:
    primitive = Primitive(lambda a, b: compare(a, b).to(F32))
    operation(*names.split(), gives_truth=True)(lambda input, other: primitive(input, other))
    return primitive


less = _comparison("lt less", lambda a, b: a < b)
greater = _comparison("gt greater", lambda a, b: a > b)
at_most = _comparison("le less_equal", lambda a, b: a <= b)
at_least = _comparison("ge greater_equal", lambda a, b: a >= b)
equal = _comparison("eq", lambda a, b: a == b)
unequal = _comparison("ne not_equal", lambda a, b: a != b)
both = _comparison("and logical_and", lambda a, b: (a != 0) & (b != 0))
either = _comparison("or logical_or", lambda a, b: (a != 0) | (b != 0))
_comparison("xor logical_xor", lambda a, b: (a != 0).to(F32) != (b != 0).to(F32))
operation("bool", gives_truth=True)(lambda input: unequal(input, 0))
operation("invert", "logical_not", gives_truth=True)(lambda input: equal(input, 0))
operation("isnan", gives_truth=True)(lambda input: unequal(input, input))

where: Primitive = Primitive(
    lambda mask, a, b: select(mask != 0, a, b),
    lambda g, y, mask, a, b: (None, where(mask, g, 0), where(mask, 0, g)),
)
operation("masked_fill")(lambda input, mask, value: where(mask, value, input))
operation("where")(lambda condition, input, other: where(condition, input, other))
operation("Tensor.where")(lambda input, condition, other: where(condition, input, other))

exp = _unary("exp", functions.exp, lambda g, y, x: g * y)
log = _unary("log", functions.log, lambda g, y, x: g / x)
log1p = _unary("log1p", functions.log1p, lambda g, y, x: g / (x + 1))
sqrt = _unary("sqrt", lambda x: intrinsic("sqrt", x), lambda g, y, x: g / (y + y))
square = _unary("square", lambda x: x * x, lambda g, y, x: g * (x + x))
sigmoid = _unary("sigmoid special_expit", functions.sigmoid, lambda g, y, x: g * y * (1 - y))
tanh = _unary("tanh", functions.tanh, lambda g, y, x: g * (1 - y * y))
erf = _unary("erf", functions.erf, lambda g, y, x: g * exp(-x * x) * (2 / math.sqrt(math.pi)))
sign = _unary("sign", lambda x: (x > 0).to(F32) - (x < 0).to(F32), lambda g, y, x: g * 0)
absolute = _unary("abs absolute", lambda x: intrinsic("fabs", x), lambda g, y, x: g * sign(x))
relu = _unary("relu", lambda x: select(x < 0, 0, x), lambda g, y, x: where(at_most(y, 0), 0, g))

operation("neg", "negative")(lambda input: -input)
operation("reciprocal")(lambda input: 1 / input)
operation("rsqrt")(lambda input: 1 / sqrt(input))
operation("silu")(lambda input, inplace=False: input * sigmoid(input))
operation("mul", "multiply", "rmul", gives_truth=True)(
    lambda input, other: graph.multiply(input, other)
)
operation("rdiv", "rtruediv")(lambda input, other: graph.divide(other, input))
operation("detach", "data", gives_truth=True)(lambda input: graph.detach(input))


def scaled(value: Term, factor: float) -> Term:
    return value if factor == 1 else value * factor


@operation("add", "radd")
def _add(input: Term, other: Term, *, alpha: float = 1) -> Node:
    return graph.add(input, scaled(other, alpha))


@operation("sub", "subtract")
def _subtract(input: Term, other: Term, *, alpha: float = 1) -> Node:
    return graph.subtract(input, scaled(other, alpha))


@operation("rsub")
def _subtract_from(input: Term, other: Term, *, alpha: float = 1) -> Node:
    return graph.subtract(other, scaled(input, alpha))


@operation("div", "divide", "true_divide", "truediv")
def _divide(input: Term, other: Term, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode is not None:
        raise UnfusableError("rounds")
    return graph.divide(input, other)


@operation("addcmul")
def _add_product(input: Node, tensor1: Node, tensor2: Node, *, value: float = 1) -> Node:
    return input + scaled(tensor1 * tensor2, value)


@operation("addcdiv")
def _add_quotient(input: Node, tensor1: Node, tensor2: Node, *, value: float = 1) -> Node:
    return input + scaled(tensor1 / tensor2, value)


@operation("lerp")
def _interpolate(input: Node, end: Node, weight: Term) -> Node:
    return input + (end - input) * weight


_real_power: Primitive = Primitive(
    lambda x, p: functions.exp(functions.log(x) * p),
    lambda g, y, x, p: (g * p * _real_power(x, p - 1), None),
)


@operation("pow")
def power(input: Term, exponent: Term) -> Node:
    if not isinstance(input, Node):
        if input <= 0:
            raise UnfusableError("has a base that is not positive")
        return exp(exponent * math.log(input))
    if isinstance(exponent, Node):
        raise UnfusableError("has tensors for both its base and its exponent")
    if not math.isfinite(exponent):
        raise UnfusableError("has an exponent that is not finite")
    if exponent != int(exponent):
        return sqrt(input) if exponent == 0.5 else _real_power(input, exponent)
    if exponent < 1:
        return 1 / power(input, -exponent) if exponent else where(equal(input, input), 1, 1)
    if exponent == 1:
        return input
    half = square(power(input, exponent // 2))
    return half * input if exponent % 2 else half


operation("rpow")(lambda input, other: power(other, input))


def _extreme(compare: Primitive, input: Term, other: Term) -> Node:
    """A tie shares the gradient, and a NaN wins, as in torch."""
    winner = where(either(compare(input, other), unequal(input, input)), input, other)
    return where(equal(input, other), graph.add(input, other) * 0.5, winner)


def _extreme_of_two(compare: Primitive, input: Node, other: Any = None, *_: Any, **__: Any) -> Node:
    if not isinstance(other, Node):
        raise UnfusableError("is fused only for two tensors; use amax or amin along a dimension")
    return _extreme(compare, input, other)


operation("maximum", "max")(functools.partial(_extreme_of_two, greater))
operation("minimum", "min")(functools.partial(_extreme_of_two, less))


@operation("clamp", "clip", "clamp_min")
def clamp(input: Node, min: Term | None = None, max: Term | None = None) -> Node:
    if min is not None:
        input = where(less(input, min), min, input)
    return input if max is None else where(greater(input, max), max, input)


operation("clamp_max")(lambda input, max: clamp(input, None, max))


@operation("leaky_relu")
def leaky_relu(input: Node, negative_slope: Term = 0.01, inplace: bool = False) -> Node:
    return where(greater(input, 0), input, input * negative_slope)


@operation("prelu", broadcasts=0)
def _prelu(input: Node, weight: Node) -> Node:
    channels = (weight.size, *[1] * (len(input.shape) - 2)) if weight.size > 1 else ()
    return leaky_relu(input, graph.reshape(weight, channels))


@operation("gelu")
def _gelu(input: Node, approximate: str = "none") -> Node:
    if approximate == "none":
        return input * (erf(input * math.sqrt(0.5)) * 0.5 + 0.5)
    return input * sigmoid(input * (square(input) * 0.044715 + 1) * math.sqrt(8 / math.pi))


@operation("softplus")
def _softplus(input: Node, beta: float = 1, threshold: float = 20) -> Node:
    steep = input * beta
    return where(greater(steep, threshold), input, log1p(exp(clamp(steep, max=threshold))) / beta)


def _dropped(input: Node, p: float, training: bool) -> Node:
    if not training or p == 0:
        return input
    if not input.sampled:
        raise UnfusableError("drops parts of a value that all samples share")
    return input * (at_least(Noise(input), p) * (1 / (1 - p) if p < 1 else 0))


@operation("dropout")
def _dropout(input: Node, p: float = 0.5, training: bool = True, inplace: bool = False) -> Node:
    return _dropped(input, p, training)


@operation("to", "type", "type_as", "float", "cpu", "contiguous", "clone", "positive", broadcasts=0)
def _unchanged(input: Node, *others: Any, **options: Any) -> Node:
    """The result's type and device are checked like those of any other operation."""
    return input


@operation("full_like")
def _filled(input: Node, fill_value: float, **options: Any) -> Node:
    return graph.as_sampled(graph.broadcast([input, fill_value])[1])


operation("zeros_like", gives_truth=True)(functools.partial(_filled, fill_value=0))
operation("ones_like", gives_truth=True)(functools.partial(_filled, fill_value=1))
