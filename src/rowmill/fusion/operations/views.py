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
from rowmill.fusion.graph import Node

JOINS = {"cat", "concat", "concatenate", "stack", "hstack", "column_stack"}
VIEWS = JOINS | {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("t", "T", "mT", "transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis"),
    *("expand", "expand_as", "broadcast_to", "repeat", "repeat_interleave", "tile"),
    *("getitem", "select", "narrow", "index_select", "diagonal", "flip", "roll"),
    *("split", "split_with_sizes", "tensor_split", "chunk", "unbind"),
}


class Rearranged(NamedTuple):
    nodes: list[Node]
    any_batch: bool  # otherwise the call names the batch size, and is right for that size alone


def _positions(node: Node, start: int, total: int, batch: int) -> Tensor:
    """Each element's position among all operands, plus `total` times its sample counted from 1."""
    own = torch.arange(start, start + node.size, device="cpu")
    if not node.sampled or not node.shape:
        return (own + total * node.sampled).view(node.shape)
    samples = torch.arange(1, batch + 1, device="cpu")[:, None] * total
    return (own + samples).view(batch * node.shape[0], *node.shape[1:])


def _try(call: Callable[..., Any], arguments: Any, batch: int) -> list[Node]:
    nodes = list(dict.fromkeys(trees.leaves(arguments, Node)))
    *starts, total = graph.starts_of(nodes)
    total = max(total, 1)
    positions = {n: _positions(n, s, total, batch) for n, s in zip(nodes, starts, strict=True)}
    args, kwargs = trees.replace(arguments, Node, positions.__getitem__)
    results = []
    for result in trees.leaves(call(*args, **kwargs), Tensor):
        moved = result.numpy()
        if not any(node.sampled for node in nodes):
            results.append(graph.take(nodes, moved))
            continue
        if (moved.shape[0] if moved.ndim else 1) % batch:
            raise graph.mixes_samples()
        shape = (moved.shape[0] // batch, *moved.shape[1:]) if moved.ndim else ()
        moved = moved.reshape(batch, moved.size // batch)
        if not np.array_equal(
            moved, moved[0] + np.outer(range(batch), (moved[0] >= total) * total)
        ):
            raise graph.mixes_samples()
        if (moved[0] >= 2 * total).any():
            raise graph.mixes_samples()
        results.append(graph.as_sampled(graph.take(nodes, (moved[0] % total).reshape(shape))))
    return results


def _may_cut_batch(name: str, args: Sequence[Any], results: int) -> bool:
    """Whether the call could leave small batches whole and cut large ones, as `x[:100]` does."""
    if name == "squeeze":  # it would take away a batch of one
        return len(args) == 1 or args[1] not in (-1, *range(1, 9)) or len(args[0].shape) == 1
    if name != "getitem":
        return "split" in name and results == 1
    first = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
    return len(args[0].shape) == 1 or (isinstance(first, slice) and first != slice(None))


def rearrange(
    name: str, call: Callable[..., Any], arguments: Any, shapes: Sequence[Any], batch: int
) -> Rearranged:
    """The results of a call whose `(args, kwargs)` hold nodes, and which gave these `shapes`."""
    try:
        nodes = _try(call, arguments, 5 if batch == 3 else 3)
    except (RuntimeError, IndexError, ValueError):
        return Rearranged(_try(call, arguments, batch), any_batch=False)
    if [graph.shape_in_batch(node, batch) for node in nodes] != list(shapes):
        return Rearranged(_try(call, arguments, batch), any_batch=False)
    return Rearranged(nodes, not _may_cut_batch(name, arguments[0], len(nodes)))
