"""Applying the catalogue's rules to tensors whose batch is not their first dimension.

A node always has the batch first, and its other dimensions in the tensor's order.
"""

import inspect
from typing import Any

from rowmill.fusion import graph, trees
from rowmill.fusion.calls import RecordedCall
from rowmill.fusion.graph import Node
from rowmill.fusion.operations import CATALOGUE, elementwise
from rowmill.fusion.operations.views import Placed
from rowmill.fusion.refusal import UnfusableError


def is_elementwise(name: str) -> bool:
    rule: Any = CATALOGUE[name].rule
    return getattr(rule, "func", rule).__module__ == elementwise.__name__ and name != "prelu"


def _bound(call: RecordedCall, arguments: Any) -> inspect.BoundArguments:
    args, kwargs = arguments
    kwargs = {"dim" if key == "axis" else key: value for key, value in kwargs.items()}
    return inspect.signature(CATALOGUE[call.name].rule).bind_partial(*args, **kwargs)


def _nodes(call: RecordedCall, arguments: Any) -> list[Node]:
    nodes = trees.replace(arguments, Placed, lambda placed: placed.node)
    return CATALOGUE[call.name].apply(nodes, call.arguments, call.results)


def _padded(operand: Placed, rank: int, axis: int) -> Placed:
    """Give an operand all the dimensions that it is broadcast to, with the batch's first."""
    shape = operand.node.shape
    if operand.axis is None:
        sizes = [1] * (rank - len(shape)) + list(shape)
        if sizes.pop(axis) != 1:
            raise graph.mixes_samples()
        return Placed(graph.reshape(operand.node, (1, *sizes)), None) if shape else operand
    ones = [1] * (rank - len(shape))
    return Placed(graph.reshape(operand.node, (shape[0], *ones, *shape[1:])), 0)


def _along_dims(call: RecordedCall, arguments: Any, rank: int, axis: int) -> list[Placed]:
    """Apply an element-wise rule, or one that works along its `dim`."""
    bound = _bound(call, arguments)
    bound.apply_defaults()
    order = [axis, *(dim for dim in range(rank) if dim != axis)]
    dims = [dim % rank for dim in trees.leaves(bound.arguments.get("dim"), int)]
    for key, value in bound.arguments.items():
        if key == "dim":
            value = trees.replace(value, int, lambda dim: order.index(dim % rank))
        bound.arguments[key] = trees.replace(value, Placed, lambda own: _padded(own, rank, axis))
    results = []
    for node, result in zip(_nodes(call, (bound.args, bound.kwargs)), call.results, strict=True):
        shape = result.shape
        if not node.sampled:
            results.append(Placed(graph.reshape(node, shape), None))
        elif len(shape) == rank:
            results.append(Placed(node, axis))
        else:
            results.append(Placed(node, axis - sum(dim < axis for dim in dims)))
    return results


def _keeps_to_last_dims(name: str, operands: list[Placed], rank: int, axis: int) -> bool:
    """Whether a layer treats the dimensions up to the batch's alike, so that they may be moved."""
    first, *others = operands
    are_weights = all(other.axis is None and len(other.node.shape) <= 2 for other in others)
    if name in ("linear", "matmul") and first.axis is not None and are_weights:
        return axis < rank - 1
    alike = all(o.axis == axis and len(o.node.shape) == rank for o in (first, *others))
    return name == "matmul" and alike and axis < rank - 2


def _einsum(call: RecordedCall, equation: str, operands: list[Placed]) -> Placed:
    """Move the batch's letter to the front of each subscript, as it is in the nodes."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if not arrow or "." in equation:
        raise UnfusableError("does not have the samples as its first dimension")
    subscripts, letters = given.split(","), set()
    for number, (own, operand) in enumerate(zip(subscripts, operands, strict=True)):
        if (axis := operand.axis) is not None:
            letters.add(letter := own[axis])
            subscripts[number] = letter + own[:axis] + own[axis + 1 :]
    if len(letters) > 1 or letter not in wanted:
        raise graph.mixes_samples()
    moved = f"{','.join(subscripts)}->{letter}{wanted.replace(letter, '')}"
    nodes: Any = (moved, *(operand.node for operand in operands)), {}
    (node,) = CATALOGUE["einsum"].apply(nodes, nodes, call.results)
    return Placed(node, wanted.index(letter))


def apply_rule(call: RecordedCall, arguments: Any) -> list[Placed]:
    """Return the results of a call, from `(args, kwargs)` with a `Placed` for each tensor."""
    name, operands = call.name, trees.leaves(arguments, Placed)
    if (layout := CATALOGUE[name].batch_axes) is not None:
        result_axes = layout(*call.arguments[0], **call.arguments[1])[1]
        pairs = zip(_nodes(call, arguments), result_axes, strict=False)
        return [Placed(node, axis) for node, axis in pairs]
    if name == "einsum" and any(operand.axis for operand in operands):
        return [_einsum(call, arguments[0][0], operands)]
    sampled = [operand for operand in operands if operand.axis is not None]
    broadcasts = CATALOGUE[name].broadcasts == 1
    rank = max(len(operand.node.shape) for operand in operands)
    axes = {o.axis + (rank - len(o.node.shape) if broadcasts else 0) for o in sampled}
    if len(axes) > 1:
        raise graph.mixes_samples()
    axis = axes.pop() if axes else 0
    if axis and name in ("layer_norm", "rms_norm"):
        if axis >= rank - len(_bound(call, arguments).arguments["normalized_shape"]):
            raise graph.mixes_samples()
    elif axis and not _keeps_to_last_dims(name, operands, rank, axis):
        has_dim = "dim" in inspect.signature(CATALOGUE[name].rule).parameters
        if not (is_elementwise(name) or (broadcasts and has_dim)):
            raise UnfusableError("does not have the samples as its first dimension")
        return _along_dims(call, arguments, rank, axis)
    return [Placed(node, axis if node.sampled else None) for node in _nodes(call, arguments)]
