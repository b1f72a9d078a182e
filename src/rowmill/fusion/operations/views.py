"""Operations that only move elements: joining, slicing, constant indices and reshaping.

They need no rules. Torch runs the call itself on tensors of positions, and its result says where
each element comes from, and whether every sample keeps to its own.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.fusion import graph, trees
from rowmill.fusion.graph import Node, Shape
from rowmill.fusion.refusal import UnfusableError

JOINS = {
    *("cat", "concat", "concatenate", "stack", "hstack", "column_stack", "vstack", "dstack"),
    "setitem",
}
VIEWS = JOINS | {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("t", "T", "mT", "mH", "transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis"),
    *("expand", "expand_as", "broadcast_to", "repeat", "repeat_interleave", "tile", "ravel"),
    *("getitem", "select", "narrow", "index_select", "diagonal", "flip", "fliplr", "roll", "rot90"),
    *("split", "split_with_sizes", "tensor_split", "hsplit", "dsplit", "chunk", "unbind"),
    *("unsafe_chunk", "unfold"),
}


class Placed:
    """A node, and the dimension of its tensor that has the samples. The node has that one first."""

    def __init__(self, node: Node, axis: int | None) -> None:
        self.node, self.axis = node, axis

    def shape(self, batch: int) -> Shape:
        """Return the shape of the tensor."""
        sizes = list(graph.shape_in_batch(self.node, batch))
        if self.axis:
            sizes.insert(self.axis, sizes.pop(0))
        return tuple(sizes)


class BatchMultiple:
    """A number that is so many times the batch size."""

    def __init__(self, factor: int) -> None:
        self.factor = factor


class Rearranged(NamedTuple):
    results: list[Placed]
    any_batch: bool  # otherwise the call names the batch size, and is right for that size alone


def _positions(placed: Placed, start: int, total: int, batch: int) -> Tensor:
    """Each element's position among all operands, plus `total` times its sample counted from 1."""
    node = placed.node
    own = torch.arange(start, start + node.size, device="cpu")
    if placed.axis is None or not node.shape:
        return (own + total * node.sampled).view(node.shape)
    samples = torch.arange(1, batch + 1, device="cpu")[:, None] * total
    first = (own + samples).view(batch * node.shape[0], *node.shape[1:])
    return first.movedim(0, placed.axis).contiguous()


def _one_sample(moved: np.ndarray, axis: int, total: int, batch: int) -> np.ndarray | None:
    """Return the positions that every sample takes from its own, if `axis` has the samples."""
    if (moved.shape[axis] if moved.ndim else 1) % batch:
        return None
    first = np.moveaxis(moved, axis, 0) if moved.ndim else moved
    shape = (first.shape[0] // batch, *first.shape[1:]) if moved.ndim else ()
    rows = first.reshape(batch, moved.size // batch)
    steps = np.outer(range(batch), (rows[0] >= total) * total)
    if (rows[0] >= 2 * total).any() or not np.array_equal(rows, rows[0] + steps):
        return None
    return (rows[0] % total).reshape(shape)


def _try(
    call: Callable[..., Any], arguments: Any, shapes: Sequence[Shape], batch: int
) -> list[Placed]:
    operands = list(dict.fromkeys(trees.leaves(arguments, Placed)))
    nodes = [operand.node for operand in operands]
    *starts, total = graph.starts_of(nodes)
    total = max(total, 1)
    positions = {o: _positions(o, s, total, batch) for o, s in zip(operands, starts, strict=True)}
    has_batch = any(node.sampled for node in nodes) or trees.leaves(arguments, BatchMultiple)
    arguments = trees.replace(arguments, BatchMultiple, lambda number: number.factor * batch)
    args, kwargs = trees.replace(arguments, Placed, positions.__getitem__)
    given = call(*args, **kwargs)
    results = []
    for result, shape in zip(trees.leaves(given, Tensor) or args[:1], shapes, strict=True):
        moved = result.numpy()
        if not has_batch:
            results.append(Placed(graph.take(nodes, moved), None))
            continue
        changed = [n for n, sizes in enumerate(zip(moved.shape, shape)) if sizes[0] != sizes[1]]  # noqa: B905
        for axis in changed or range(max(moved.ndim, 1)):
            if (index := _one_sample(moved, axis, total, batch)) is not None:
                results.append(Placed(graph.as_sampled(graph.take(nodes, index)), axis))
                break
        else:
            raise graph.mixes_samples()
    return results


def _may_cut_batch(name: str, args: Sequence[Any], results: int) -> bool:
    """Whether the call could leave small batches whole and cut large ones, as `x[:100]` does."""
    source = args[0] if args else None
    if not isinstance(source, Placed) or source.axis is None:
        return False
    rank = len(source.node.shape)
    if name not in ("getitem", "setitem"):
        return "split" in name and results == 1
    index = args[1] if isinstance(args[1], tuple) else (args[1],)
    index = tuple(item for item in index if item is not None)
    axis = source.axis
    for place, item in enumerate(index):
        if item is Ellipsis and place <= source.axis:
            axis = source.axis - rank + len(index)
            if axis <= place:
                return False
    return axis < len(index) and not (isinstance(index[axis], slice) and index[axis] == slice(None))


def rearrange(
    name: str, call: Callable[..., Any], arguments: Any, shapes: Sequence[Shape], batch: int
) -> Rearranged:
    """Return the results of a call that gave these `shapes`, from `Placed` operands."""
    try:
        results = _try(call, arguments, shapes, 5 if batch == 3 else 3)
    except (RuntimeError, IndexError, ValueError, UnfusableError):
        results = []
    if [result.shape(batch) for result in results] != list(shapes):
        return Rearranged(_try(call, arguments, shapes, batch), any_batch=False)
    return Rearranged(results, not _may_cut_batch(name, arguments[0], len(results)))
