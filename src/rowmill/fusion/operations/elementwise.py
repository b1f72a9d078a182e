"""Element-wise operations: each is a `Primitive` with its derivative, or is written in those.

A derivative takes the result's gradient `g`, the result `y` and the operands.
"""

import functools
import math
from collections.abc import Callable

import torch

from rowmill.fusion import graph
from rowmill.fusion.graph import Node, Noise, Primitive, Term
from rowmill.fusion.operations.catalogue import CATALOGUE, Dtypes, operation
from rowmill.fusion.refusal import UnfusableError
from rowmill.kernels.dense import functions
from rowmill.kernels.jit.code import F32, Value, intrinsic, select


def _unary(names: str, emit: Callable[..., Value], slope: Callable[..., Node]) -> Primitive:
    primitive = Primitive(emit, lambda g, y, x: [slope(g, y, x)])
    operation(*names.split())(lambda input, inplace=False: primitive(input))
    return primitive


def _comparison(names: str, compare: Callable[..., Value]) -> Primitive:
    primitive = Primitive(lambda a, b: compare(a, b).to(F32))
    operation(*names.split(), gives_truth=True)(lambda input, other: primitive(input, other))
    return primitive


less = _comparison("lt less", lambda a, b: a < b)
greater = _comparison("gt greater", lambda a, b: a > b)
at_most = _comparison("le less_equal", lambda a, b: a <= b)
at_least = _comparison("ge greater_equal", lambda a, b: a >= b)
equal = _comparison("eq", lambda a, b: a == b)
unequal = _comparison("ne not_equal", lambda a, b: a != b)
both = _comparison("logical_and", lambda a, b: (a != 0) & (b != 0))
either = _comparison("logical_or", lambda a, b: (a != 0) | (b != 0))
_comparison("logical_xor", lambda a, b: (a != 0).to(F32) != (b != 0).to(F32))
for _name in ("and", "or", "xor"):
    # These work on the bits of integers too, but only a result that is a mask is taken.
    CATALOGUE.update(
        dict.fromkeys([_name, f"r{_name}", f"bitwise_{_name}"], CATALOGUE[f"logical_{_name}"])
    )
operation("invert", "logical_not", "bitwise_not", gives_truth=True)(lambda input: equal(input, 0))
operation("isnan", gives_truth=True)(lambda input: unequal(input, input))

where: Primitive = Primitive(
    lambda mask, a, b: select(mask != 0, a, b),
    lambda g, y, mask, a, b: (None, where(mask, g, 0), where(mask, 0, g)),
)
_choice = functools.partial(operation, gives_truth=True, gives_integers=True)
_choice("masked_fill")(lambda input, mask, value: where(mask, value, input))
_choice("where")(lambda condition, input, other: where(condition, input, other))
_choice("Tensor.where")(lambda input, condition, other: where(condition, input, other))

exp = _unary("exp", functions.exp, lambda g, y, x: g * y)
log = _unary("log", functions.log, lambda g, y, x: g / x)
log1p = _unary("log1p", functions.log1p, lambda g, y, x: g / (x + 1))
sqrt = _unary("sqrt", lambda x: intrinsic("sqrt", x), lambda g, y, x: g / (y + y))
rsqrt = _unary("rsqrt", lambda x: 1 / intrinsic("sqrt", x), lambda g, y, x: g * (y * y * y * -0.5))
square = _unary("square", lambda x: x * x, lambda g, y, x: g * (x + x))
sigmoid = _unary("sigmoid special_expit", functions.sigmoid, lambda g, y, x: g * y * (1 - y))
tanh = _unary("tanh", functions.tanh, lambda g, y, x: g * (1 - y * y))
erf = _unary("erf", functions.erf, lambda g, y, x: g * exp(-x * x) * (2 / math.sqrt(math.pi)))
sign = _unary("sign", lambda x: (x > 0).to(F32) - (x < 0).to(F32), lambda g, y, x: g * 0)
absolute = _unary("abs absolute", lambda x: intrinsic("fabs", x), lambda g, y, x: g * sign(x))
relu = _unary("relu", lambda x: select(x < 0, 0, x), lambda g, y, x: where(at_most(y, 0), 0, g))

expm1 = _unary("expm1", functions.expm1, lambda g, y, x: g * (y + 1))
sin: Primitive = _unary("sin", functions.sine, lambda g, y, x: g * cos(x))
cos: Primitive = _unary("cos", lambda x: functions.sine(x, 1), lambda g, y, x: -g * sin(x))
floor = _unary("floor", functions.floor, lambda g, y, x: g * 0)
truncate = _unary("trunc", functions.truncate, lambda g, y, x: g * 0)
_unary("round", functions.nearest, lambda g, y, x: g * 0)

operation("ceil")(lambda input: -floor(-input))
operation("log2")(lambda input: log(input) * (1 / math.log(2)))
operation("log10")(lambda input: log(input) * (1 / math.log(10)))
operation("neg", "negative", gives_integers=True)(lambda input: -input)
operation("softsign")(lambda input: input / (absolute(input) + 1))
operation("isfinite", gives_truth=True)(lambda input: less(absolute(input), math.inf))
operation("reciprocal")(lambda input: 1 / input)
operation("silu")(lambda input, inplace=False: input * sigmoid(input))
operation("mul", "multiply", "rmul", gives_truth=True)(
    lambda input, other: graph.multiply(input, other)
)
operation("rdiv", "rtruediv")(lambda input, other: graph.divide(other, input))
operation("detach", "data", gives_truth=True)(lambda input: graph.detach(input))


@operation("isinf", gives_truth=True)
def is_infinite(input: Node) -> Node:
    return equal(absolute(input), math.inf)


@operation("nan_to_num")
def _finite(
    input: Node, nan: float | None = 0, posinf: float | None = None, neginf: float | None = None
) -> Node:
    most = torch.finfo(torch.float32).max
    result = where(unequal(input, input), nan or 0, input)
    result = where(equal(input, math.inf), most if posinf is None else posinf, result)
    return where(equal(input, -math.inf), -most if neginf is None else neginf, result)


def scaled(value: Term, factor: float) -> Term:
    return value if factor == 1 else value * factor


@operation("add", "radd", gives_integers=True)
def _add(input: Term, other: Term, *, alpha: float = 1) -> Node:
    return graph.add(input, scaled(other, alpha))


@operation("sub", "subtract", gives_integers=True)
def _subtract(input: Term, other: Term, *, alpha: float = 1) -> Node:
    return graph.subtract(input, scaled(other, alpha))


@operation("rsub", gives_integers=True)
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


def extreme(compare: Primitive, input: Term, other: Term) -> Node:
    """A tie shares the gradient, and a NaN wins, as in torch."""
    winner = where(either(compare(input, other), unequal(input, input)), input, other)
    return where(equal(input, other), graph.add(input, other) * 0.5, winner)


operation("maximum")(functools.partial(extreme, greater))
operation("minimum")(functools.partial(extreme, less))


@operation("clamp", "clip", "clamp_min", gives_integers=True)
def clamp(input: Node, min: Term | None = None, max: Term | None = None) -> Node:
    if min is not None:
        input = where(less(input, min), min, input)
    return input if max is None else where(greater(input, max), max, input)


operation("clamp_max", gives_integers=True)(lambda input, max: clamp(input, None, max))


@operation("leaky_relu")
def leaky_relu(input: Node, negative_slope: Term = 0.01, inplace: bool = False) -> Node:
    return where(greater(input, 0), input, input * negative_slope)


@operation("prelu", broadcasts=0)
def _prelu(input: Node, weight: Node) -> Node:
    channels = (weight.size, *[1] * (len(input.shape) - 2)) if weight.size > 1 else ()
    return leaky_relu(input, graph.reshape(weight, channels))


@operation("gelu")
def gelu(input: Node, approximate: str = "none") -> Node:
    if approximate == "none":
        return input * (erf(input * math.sqrt(0.5)) * 0.5 + 0.5)
    return input * sigmoid(input * (square(input) * 0.044715 + 1) * math.sqrt(8 / math.pi))


@operation("softplus")
def softplus(input: Node, beta: float = 1, threshold: float = 20) -> Node:
    steep = input * beta
    return where(greater(steep, threshold), input, log1p(exp(clamp(steep, max=threshold))) / beta)


operation("mish")(lambda input, inplace=False: input * tanh(softplus(input)))


@operation("log_sigmoid", "logsigmoid")
def _log_sigmoid(input: Node) -> Node:
    return -softplus(-input)


@operation("elu")
def elu(input: Node, alpha: float = 1, inplace: bool = False) -> Node:
    return where(greater(input, 0), input, expm1(clamp(input, max=0)) * alpha)


operation("selu")(lambda input, inplace=False: elu(input, 1.6732632423543772) * 1.0507009873554805)
operation("celu")(lambda input, alpha=1.0, inplace=False: elu(input / alpha) * alpha)


@operation("hardtanh")
def hardtanh(input: Node, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Node:
    """Unlike `clamp`, it has no slope at its ends."""
    return where(at_most(input, min_val), min_val, where(at_least(input, max_val), max_val, input))


operation("relu6")(lambda input, inplace=False: hardtanh(input, 0, 6))
operation("hardsigmoid")(lambda input, inplace=False: hardtanh(input + 3, 0, 6) / 6)
operation("hardswish")(lambda input, inplace=False: input * hardtanh(input + 3, 0, 6) / 6)


@operation("dropout")
def dropout(input: Node, p: float = 0.5, training: bool = True, inplace: bool = False) -> Node:
    if not training or p == 0:
        return input
    if not input.sampled:
        raise UnfusableError("drops parts of a value that all samples share")
    return input * (at_least(Noise(input.shape), p) * (1 / (1 - p) if p < 1 else 0))


@_choice("to", "type", "type_as", "float", "long", "int", "bool", broadcasts=0)
@_choice("cpu", "contiguous", "clone", "positive", broadcasts=0)
def _cast(input: Node, *others: object, dtypes: Dtypes, **options: object) -> Node:
    """The result's device is checked like that of any other operation."""
    source, target = dtypes["input"], dtypes["result"]
    if target in (source, torch.float32) or (source, target) == (torch.int32, torch.int64):
        return input
    if target == torch.bool or source == torch.bool:
        mask = unequal(input, 0)
        mask.is_count = True
        return mask
    if source != torch.float32:
        raise UnfusableError(f"turns {source} into {target}")
    return graph.detach(truncate(input))


@_choice("full_like")
def _filled(input: Node, fill_value: float, *, dtypes: Dtypes, **options: object) -> Node:
    value = torch.tensor(fill_value, dtype=dtypes["result"], device="cpu").item()
    if isinstance(value, int) and abs(value) > graph.MAX_SIZE:
        raise UnfusableError("gives integers that may be too large for a float")
    filled = graph.broadcast([input, value])[1]
    filled.is_count = isinstance(value, int)
    return graph.as_sampled(filled) if input.sampled else filled


_choice("zeros_like")(functools.partial(_filled, fill_value=0))
_choice("ones_like")(functools.partial(_filled, fill_value=1))
