"""Losses, for the models that compute one in `forward`."""

from collections.abc import Callable

from rowmill.fusion import graph
from rowmill.fusion.graph import Node, Primitive
from rowmill.fusion.operations import elementwise as each
from rowmill.fusion.operations import reductions
from rowmill.fusion.operations.catalogue import operation
from rowmill.fusion.refusal import UnfusableError
from rowmill.kernels.dense import functions
from rowmill.kernels.jit.code import Value, intrinsic, maximum

_LOWEST_LOG, _LOWEST_VARIANCE = -100, 1e-12  # torch's bounds, which keep a certain error finite


def _loss(name: str, terms: Callable[..., Node]) -> None:
    """Enter a loss, given its value for each element."""

    @operation(name)
    def rule(
        input: Node,
        target: Node,
        *,
        weight: Node | None = None,
        size_average: None = None,
        reduce: None = None,
        reduction: str = "mean",
        **others: Node | None,
    ) -> Node:
        if size_average is not None or reduce is not None:
            raise UnfusableError("has size_average or reduce")
        if reduction not in ("none", "mean", "sum"):
            raise UnfusableError(f"has reduction={reduction!r}")
        if weight is not None and "cross_entropy" not in name:
            raise UnfusableError("has weights")
        losses = terms(input, target, **others)
        losses = losses if weight is None else losses * weight
        if reduction == "none":
            return losses
        return reductions.mean(losses) if reduction == "mean" else reductions.total(losses)


def _emit_cross_entropy(p: Value, t: Value) -> Value:
    logs = [maximum(log, _LOWEST_LOG) for log in (functions.log1p(0 - p), functions.log(p))]
    return (t - 1) * logs[0] - t * logs[1]


_cross_entropy = Primitive(
    _emit_cross_entropy,
    lambda g, y, p, t: (
        g * (p - t) / each.clamp((1 - p) * p, _LOWEST_VARIANCE),
        g * each.log((1 - p) / p),
    ),
)
_softplus = Primitive(
    lambda x: maximum(x, 0) + functions.log1p(functions.exp(0 - intrinsic("fabs", x))),
    lambda g, y, x: [g * each.sigmoid(x)],
)


def _of_probabilities(input: Node, target: Node) -> Node:
    """The call fails, as torch's does, unless both are from 0 to 1."""
    valid = [each.both(each.at_least(own, 0), each.at_most(own, 1)) for own in (input, target)]
    return _cross_entropy(input, target) + graph.Checked(1 - each.both(*valid), limit=1)


def _of_logits(input: Node, target: Node, pos_weight: Node | None = None) -> Node:
    misses = _softplus(-input)
    if pos_weight is not None:
        misses *= (pos_weight - 1) * target + 1
    return (1 - target) * input + misses


_loss("binary_cross_entropy", _of_probabilities)
_loss("binary_cross_entropy_with_logits", _of_logits)
_loss("mse_loss", lambda input, target: each.square(input - target))
_loss("l1_loss", lambda input, target: each.absolute(input - target))
