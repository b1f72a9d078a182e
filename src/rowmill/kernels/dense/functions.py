"""Elementary functions of float32 scalars or vectors, to a few units in the last place.

LLVM's own would call the C library once for each lane.
"""

import math
from collections.abc import Sequence

from rowmill.kernels.jit.code import (
    F32,
    F64,
    I32,
    I64,
    Value,
    as_value,
    intrinsic,
    maximum,
    minimum,
    select,
)

_LN2_HIGH = 0.693359375  # has so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
# Those of the second to sixth powers, fitted by least squares for |x| <= log(2) / 2.
_EXP_TERMS = (0.499999886, 0.166665184, 0.0416695342, 0.00836892448, 0.00137513886)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The lowest power comes first."""
    result = as_value(coefficients[-1], x.type)
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def _split_exp(x: Value) -> tuple[Value, Value]:
    """A number near 2, and an int32 `n`, such that their product with 2 ** (n - 1) is `exp(x)`."""
    shifter = 1.5 * 2.0**23  # adding it rounds to an integer, which lands in the low bits
    shifted = x * (1 / math.log(2)) + shifter
    whole = shifted - shifter
    rest = x - whole * _LN2_HIGH - whole * _LN2_LOW
    # The terms are paired, because one long chain would leave the processor waiting.
    square, (second, third, fourth, fifth, sixth) = rest * rest, [2 * c for c in _EXP_TERMS]
    higher = (square * sixth + (rest * fifth + fourth)) * square + (rest * third + second)
    near_two = higher * square + (rest * 2 + 2)
    return near_two, shifted.view(I32) - as_value(shifter, F32).view(I32)


def exp(x: Value) -> Value:
    near_two, exponent = _split_exp(minimum(maximum(x, -105), 89))
    # Two factors, because the whole power of two may be too large or small for a float.
    biased = exponent + 253
    half = biased >> 1
    # Masked scores are common, and some processors are slow to underflow to their zeros.
    scale = select(x < -104, 0, (half << 23).view(F32))
    return near_two * scale * ((biased - half) << 23).view(F32)


def _exp_plus_one(x: Value) -> Value:
    """Very small powers are lost in the sum, so this needs no care for them."""
    near_two, exponent = _split_exp(minimum(maximum(x, -80), 89))
    return near_two * ((exponent + 126) << 23).view(F32) + 1


def log(x: Value) -> Value:
    subnormal = x < 2.0**-126
    # Counting from the square root of a half leaves a mantissa between that and twice that.
    root = as_value(math.sqrt(0.5), F32).view(I32)
    bits = select(subnormal, x * 2.0**24, x).view(I32) - root + (127 << 23)
    mantissa = ((bits & 0x7FFFFF) + root).view(F32)
    whole = ((bits >> 23) - 127).to(F32) - subnormal.to(F32) * 24
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / odd for odd in (1, 3, 5, 7, 9)])
    result = select(x < math.inf, whole * _LN2_HIGH + (series + whole * _LN2_LOW), x)
    return select(x == 0, -math.inf, select(x < 0, math.nan, result))


def log1p(x: Value) -> Value:
    rounded = x + 1  # the quotient below undoes this sum's rounding
    return select((rounded == 1) | (x == math.inf), x, log(rounded) * (x / (rounded - 1)))


def sigmoid(x: Value) -> Value:
    return 1 / _exp_plus_one(0 - x)


def tanh(x: Value) -> Value:
    size = intrinsic("fabs", x)
    series = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return select(size < 0.25, series, intrinsic("copysign", 1 - 2 / _exp_plus_one(size * 2), x))


def erf(x: Value) -> Value:
    """The series near zero, and elsewhere Abramowitz and Stegun's 7.1.26, good to 1.5e-7."""
    size, scale = intrinsic("fabs", x), 2 / math.sqrt(math.pi)
    terms = [scale * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    fitted = [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]
    tail = _polynomial(1 / (size * 0.3275911 + 1), fitted) * exp(0 - x * x)
    return select(size < 0.5, x * _polynomial(x * x, terms), intrinsic("copysign", 1 - tail, x))


def expm1(x: Value) -> Value:
    series = x * _polynomial(x, [1 / math.factorial(power) for power in range(1, 9)])
    return select(intrinsic("fabs", x) < 0.5, series, exp(x) - 1)


def nearest(x: Value) -> Value:
    """The nearest whole number, with ties to the even one. Adding 2 ** 23 drops any fraction."""
    size = intrinsic("fabs", x)
    return intrinsic("copysign", select(size < 2.0**23, size + 2.0**23 - 2.0**23, size), x)


def floor(x: Value) -> Value:
    whole = nearest(x)
    return select(whole > x, whole - 1, whole)


def truncate(x: Value) -> Value:
    return intrinsic("copysign", floor(intrinsic("fabs", x)), x)


def sine(x: Value, quarter_turns: int = 0) -> Value:
    """With a quarter turn it is the cosine. The angle is reduced in float64, so it may be large."""
    wide, shifter = x.to(F64), 1.5 * 2.0**52
    shifted = wide * (1 / math.pi) + quarter_turns / 2 + shifter
    half_turns = shifted - shifter - quarter_turns / 2
    rest = (wide - half_turns * math.pi - half_turns * math.sin(math.pi)).to(F32)
    terms = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
    value = rest * _polynomial(rest * rest, terms)
    return (value.view(I32) ^ (shifted.view(I64).to(I32) << 31)).view(F32)
