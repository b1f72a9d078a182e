"""The table from the names of torch's functions to the rules that put them in a graph."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])


class Lowered(NamedTuple):
    """`rule` takes the arguments of the torch function, with nodes for tensors.

    Operands with at least `broadcasts` dimensions are broadcast against each other, the batch's
    dimension included. With 0 only the first operand has samples, as in a layer with weights.
    """

    rule: Callable[..., Any]
    broadcasts: int
    gives_truth: bool  # the result may be a mask, which the graph holds as zeros and ones


CATALOGUE: dict[str, Lowered] = {}


def operation(
    *names: str, broadcasts: int = 1, gives_truth: bool = False
) -> Callable[[Rule], Rule]:
    """Enter a rule under torch's names, without their leading and trailing underscores."""

    def enter(rule: Rule) -> Rule:
        CATALOGUE.update(dict.fromkeys(names, Lowered(rule, broadcasts, gives_truth)))
        return rule

    return enter
