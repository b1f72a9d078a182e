"""Arithmetic on the bits of floats: 16-bit storage, stochastic rounding and a quick exp2."""

import math
from typing import Any

from rowmill.kernels.jit import host
from rowmill.kernels.jit.code import F16, F32, F64, I16, I32, I64, Value, maximum, minimum, select

_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000
_WORD = 0xFFFFFFFF
SMALLEST_NORMAL_HALF = 2.0**-14


def _converts_float16() -> bool:
    # Without an instruction, LLVM would call a runtime library that may not be loaded.
    return bool(host.target().features & {"f16c", "neon"})


def magnitude_bits(value: Value) -> Value:
    """Return integers that order as the absolute values do, with NaN above infinity."""
    return value.view(I32) & _MAGNITUDE


def widen(stored: Value, dtype: str) -> Value:
    """Return float32 from the bits of a 16-bit float."""
    if dtype == "float16" and _converts_float16():
        return stored.view(F16).to(F32)
    bits = stored.to(I32, signed=False)
    if dtype == "bfloat16":
        return (bits << 16).view(F32)
    shifted = (bits & 0x7FFF) << 13
    finite = (shifted.view(F32) * 2.0**112).view(I32)
    magnitude = select(shifted >= 0x7C00 << 13, shifted | _INFINITY, finite)
    return (magnitude | ((bits & 0x8000) << 16)).view(F32)


def narrow(value: Value, dtype: str) -> Value:
    """Return the bits of the nearest 16-bit float, ties to even."""
    bits = value.view(I32)
    if dtype == "bfloat16":
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return select(value != value, 0x7FC0, rounded).to(I16)
    if _converts_float16():
        return value.to(F16).view(I16)
    size = magnitude_bits(value)
    normal = minimum((size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13, 0x7C00)
    # Adding 0.5 leaves exactly the bits of a subnormal half at the bottom, already rounded.
    subnormal = (size.view(F32) + 0.5).view(I32) - (126 << 23)
    result = select(size.view(F32) < SMALLEST_NORMAL_HALF, subnormal, normal)
    return (select(size > _INFINITY, 0x7E00, result) | ((bits >> 16) & 0x8000)).to(I16)


# The noise is a hash of (seed, row, column), so it does not depend on which thread does the row.
# These two functions also run on int64 tensors, which gives the portable path the same noise.


def row_noise(seed: Any, row: Any) -> Any:
    mixed = (row * 0x61C88647 + seed) & _WORD
    mixed = ((mixed ^ (mixed >> 16)) * 0x21F0AAAD) & _WORD
    mixed = ((mixed ^ (mixed >> 15) ^ seed) * 0x735A2D97) & _WORD
    return mixed ^ (mixed >> 15)


def column_noise(noise: Any, column: Any) -> Any:
    """Return sixteen random bits."""
    mixed = (column * 0x61C88647 + noise) & _WORD
    return (((mixed ^ (mixed >> 15)) * 0x2C1B3C6D) & _WORD) >> 16


def dither(value: Value, dtype: str, noise: Value) -> Value:
    """Move to one of the two neighbours in `dtype`, with chances that keep the expected value."""
    if dtype == "bfloat16":
        moved = ((value.view(I32) + noise) & -0x10000).view(F32)
    else:
        # Lifting subnormals into the lowest normal binade gives them its spacing, which is theirs.
        size = magnitude_bits(value).view(F32)
        lift = (size < SMALLEST_NORMAL_HALF).to(F32) * SMALLEST_NORMAL_HALF
        size = (((size + lift).view(I32) + (noise >> 3)) & -0x2000).view(F32) - lift
        moved = (size.view(I32) | (value.view(I32) & ~_MAGNITUDE)).view(F32)
    return select(value != value, value, moved)


def exp2(exponent: Value) -> Value:
    """Return 2 ** exponent for a float64 scalar, to 1e-12. A call to libm would spill the row."""
    bounded = minimum(maximum(exponent, -1023), 1024)
    shifter = 1.5 * 2.0**52  # adding it rounds to an integer, which lands in the low bits
    shifted = bounded + shifter
    fraction = bounded - (shifted - shifter)
    terms = [math.log(2) ** power / math.factorial(power) for power in range(11)]
    square = fraction * fraction
    odd, even = square * terms[9] + terms[7], (square * terms[10] + terms[8]) * square + terms[6]
    for power in (4, 2, 0):
        odd, even = odd * square + terms[power + 1], even * square + terms[power]
    return (odd * fraction + even) * ((shifted.view(I64) + 1023) << 52).view(F64)
