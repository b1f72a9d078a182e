"""The table from the names of torch's functions to the rules that put them in a graph.

A graph holds every value as a float: a mask as zeros and ones, and integers as whole numbers.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from rowmill.fusion import graph, trees
from rowmill.fusion.graph import Node, Taken
from rowmill.fusion.refusal import UnfusableError

Rule = TypeVar("Rule", bound=Callable[..., Any])
Arguments = tuple[Sequence[Any], Mapping[str, Any]]
Dtypes = Mapping[str, torch.dtype]
BatchAxes = tuple[Sequence[int | None], Sequence[int]]

_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "mat2": "other", "vec": "other"}
_INTEGERS = (torch.int64, torch.int32)


class Described(Protocol):
    """A tensor of the recorded call."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype | None: ...


class Lowered(NamedTuple):
    """An entry of the catalogue.

    Attributes:
        rule: takes the arguments of the torch function, with nodes for tensors, and gives a node
            or a tuple of them. If it has a keyword `dtypes`, it gets the type of each tensor by
            its parameter's name, and the first result's as "result".
        broadcasts: operands with at least so many dimensions are broadcast against each other,
            the batch's dimension included. With 0 only the first operand has samples, as in a
            layer with weights.
        gives_truth: whether the result may be a mask.
        gives_integers: whether it may be integers, if the operands are counts or positions.
        batch_axes: for a function that does not take the batch first. From the recorded arguments,
            it gives the batch's dimension in each tensor, or None for a shared one, and then in
            each result. The rule still takes and gives nodes with the batch first.
    """

    rule: Callable[..., Any]
    broadcasts: int
    gives_truth: bool
    gives_integers: bool
    batch_axes: Callable[..., BatchAxes] | None

    def apply(
        self, arguments: Arguments, recorded: Arguments, results: Sequence[Described]
    ) -> list[Node]:
        """A node for each result. `recorded` has a `Described` where `arguments` has a node."""
        signature = inspect.signature(self.rule)
        own: dict[str, dict[str, Any]] = {"dtypes": {}} if "dtypes" in signature.parameters else {}
        given = _bound(signature, trees.replace(arguments, np.number, np.number.item), own)
        dtypes = {
            name: value.dtype
            for name, value in _bound(signature, recorded, own).arguments.items()
            if isinstance(given.arguments[name], Node)
        }
        for mapping in own.values():
            mapping.update(dtypes, result=results[0].dtype)
        for result in results:
            self._check_type(result.dtype)
        nodes = trees.leaves(self.rule(*given.args, **given.kwargs), Node)
        for node in (*trees.leaves(arguments, Node), *nodes):
            if node.sampled:
                graph.check_size(node.shape)
        for node, result in zip(nodes, results, strict=True):
            if result.dtype in _INTEGERS and not own:
                if not node.sampled:
                    raise UnfusableError("counts over the batch, further than a float may be exact")
                _check_counts(given.arguments, dtypes)
                node.is_count = True
        return nodes

    def _check_type(self, dtype: torch.dtype | None) -> None:
        is_mask = dtype == torch.bool and self.gives_truth
        if not (dtype == torch.float32 or is_mask or (dtype in _INTEGERS and self.gives_integers)):
            raise UnfusableError(f"gives {dtype}")


def _bound(
    signature: inspect.Signature, arguments: Arguments, own: Mapping[str, object]
) -> inspect.BoundArguments:
    args, kwargs = arguments
    named = {_SYNONYMS.get(name, name): value for name, value in kwargs.items()}
    if named.get("out") is None:
        named.pop("out", None)
    try:
        return signature.bind(*args, **named, **own)
    except TypeError as error:
        raise UnfusableError(f"cannot be fused with these arguments ({error})") from None


def _check_counts(arguments: Mapping[str, object], dtypes: Dtypes) -> None:
    """Integers that may be large, such as ids, would be rounded by arithmetic in floats."""
    for name, value in arguments.items():
        if dtypes.get(name) in _INTEGERS and isinstance(value, Node) and name != "index":
            bases = value.sources if isinstance(value, Taken) and not value.is_count else [value]
            is_small = all(base.is_count for base in bases)
        else:
            is_small = not isinstance(value, int) or abs(value) <= graph.MAX_SIZE
        if not is_small:
            raise UnfusableError("gives integers that may be too large for a float")


CATALOGUE: dict[str, Lowered] = {}


def operation(
    *names: str,
    broadcasts: int = 1,
    gives_truth: bool = False,
    gives_integers: bool = False,
    batch_axes: Callable[..., BatchAxes] | None = None,
) -> Callable[[Rule], Rule]:
    """Enter a rule under torch's names, without their leading and trailing underscores."""

    def enter(rule: Rule) -> Rule:
        entry = Lowered(rule, broadcasts, gives_truth, gives_integers, batch_axes)
        CATALOGUE.update(dict.fromkeys(names, entry))
        return rule

    return enter
