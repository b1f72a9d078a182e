"""Loops over a row of float32 numbers whose length is known only at run time."""

from collections.abc import Callable, Iterator
from typing import Any

from rowmill.kernels.jit.code import F32, Value, Variable, across_lanes, load, loop, vector

VECTOR = vector(F32, 16)


def pieces(count: Value) -> Iterator[tuple[Value, Any]]:
    """The byte offset and type of a row's pieces. The caller's loop body is emitted twice."""
    whole = count - count % VECTOR.count
    with loop(0, whole * 4, 4 * VECTOR.count) as at:
        yield at, VECTOR
    with loop(whole * 4, count * 4, 4) as at:
        yield at, F32


def summed(count: Value, term: Callable[[Value, Any], Value]) -> Value:
    sums = {kind: Variable(0, kind) for kind in (VECTOR, F32)}
    for at, kind in pieces(count):
        sums[kind].value += term(at, kind)
    return across_lanes("fadd", sums[VECTOR].value) + sums[F32].value


def dot(left: Value, right: Value, width: Value) -> Value:
    return summed(width, lambda at, kind: load(left + at, kind) * load(right + at, kind))
