"""Choosing the sums over fields to take from the distinct rows, and the batches that gain."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rowmill.fusion import graph, pruning
from rowmill.fusion.distinct.sums import FieldSum, SplitNode, SumFinder
from rowmill.fusion.graph import Node
from rowmill.fusion.lookups.fields import LookedUpField
from rowmill.fusion.program import FusedGraph

# A smaller batch has too few repeats to pay for the look, or for giving up its prepared call.
_FEWEST_IN_TRAINING, _FEWEST_IN_INFERENCE = 512, 1024
_FEWEST_WITHOUT_PRODUCTS = 4096
_FEWEST_OUTPUTS = 32  # of a product that gains although the graph reads its rows anyway
_MOST_DISTINCT = 0.6  # of the ids, whatever the costs say

# The costs for one sample, in multiplications within an ordinary product.
_DISTINCT_COST = 1.2  # of a multiplication on a distinct row
_FORMULA_COST = 4  # of one term of a formula
_POOLING_COST = 2.5  # of adding one result of one field
_HANDING_COST = 24  # of moving a number between a tensor and the graph
_NUMBERING_COST = 40  # of an id
_LOOKUP_COST = 60  # of looking an id up, besides its numbers


class ChosenSums(NamedTuple):
    """The splits, and what the graph that has their substitutes still reads."""

    splits: dict[Node, SplitNode]
    outputs: list[Node]
    read: set[Node]

    @property
    def sums(self) -> list[FieldSum]:
        return [own for split in self.splits.values() for own in split.sums]

    @property
    def substitutes(self) -> dict[Node, Node]:
        return {node: split.substitute for node, split in self.splits.items()}


def _is_large_product(own: FieldSum) -> bool:
    return own.formulas is None and own.results >= _FEWEST_OUTPUTS


def _claim(
    split: SplitNode, fields: Mapping[LookedUpField, int], owners: dict[Node, np.ndarray]
) -> bool:
    """Note the field that writes each number's gradient, unless one would have two writers."""
    claimed: dict[Node, np.ndarray] = {}
    for own in split.sums:
        for number, (given, _, _, is_trained) in enumerate(own.parameters):
            if is_trained and given not in claimed:
                claimed[given] = np.array(owners.get(given, np.full(given.size, -1, np.int32)))
            for member in own.members if is_trained else ():
                numbers, field = own.numbers(number, member), fields[member.field]
                if ((claimed[given][numbers] != -1) & (claimed[given][numbers] != field)).any():
                    return False
                claimed[given][numbers] = field
    owners.update(claimed)
    return True


def choose(plain: FusedGraph, fields: Sequence[LookedUpField], lanes: int) -> ChosenSums | None:
    """Take all sums over the rows that nothing else reads, and large products with any rows."""
    updates = [given.updated for given in plain.givens if given.updated is not None]
    finder, owners = SumFinder(plain.givens, fields, lanes), dict[Node, np.ndarray]()
    numbers, splits = {field: number for number, field in enumerate(fields)}, {}
    for node in graph.ancestors([*plain.outputs, *updates]):
        if (split := finder.split(node)) and _claim(split, numbers, owners):
            splits[node] = split
    while splits:
        substitutes = {node: split.substitute for node, split in splits.items()}
        results = pruning.substitute([*plain.outputs, *updates], substitutes)
        read = set(graph.ancestors(results))
        kept = {
            node: split
            for node, split in splits.items()
            if any(map(_is_large_product, split.sums))
            or all(plain.givens[own.members[0].field.given] not in read for own in split.sums)
        }
        if len(kept) == len(splits):
            chosen = ChosenSums(splits, results[: len(plain.outputs)], read)
            return chosen if _keeps_zero_gradients(plain, read) else None
        splits = kept
    return None


def _keeps_zero_gradients(plain: FusedGraph, read: Collection[Node]) -> bool:
    """A given that an output only slices away gets zeros from the graph, so that must have it."""
    for output, ends in zip(plain.outputs, plain.differentiated, strict=False):
        if set(ends).difference(graph.ancestors([output]), read):
            return False
    return True


def fewest_samples(plain: FusedGraph, sums: Sequence[FieldSum]) -> int:
    """The size from which a batch is worth looking at."""
    if not any(map(_is_large_product, sums)):
        return _FEWEST_WITHOUT_PRODUCTS
    return _FEWEST_IN_TRAINING if plain.needs_gradient else _FEWEST_IN_INFERENCE


def most_distinct(
    plain: FusedGraph,
    sums: Sequence[FieldSum],
    columns: int,
    unread: Sequence[LookedUpField],
    unmade: Sequence[LookedUpField],
) -> float:
    """The share of distinct ids up to which a call gains.

    Args:
        columns: the number of a sample's ids that are numbered.
        unread: the fields that the graph no longer reads.
        unmade: those of which only the distinct rows are looked up.
    """
    looking = sum(_LOOKUP_COST + _HANDING_COST * field.width / 2 for field in unmade)
    gain = looking + _HANDING_COST * sum(field.width for field in unread)
    gain -= columns * _NUMBERING_COST * (1 if plain.needs_gradient else 3)
    cost = looking
    for own in sums:
        work = len(own.members) * own.width * (_FORMULA_COST if own.formulas else own.results)
        gain += work / 2 if plain.in_halves and not own.formulas else work
        gain -= max(own.pooled.size, 4) * (_POOLING_COST * len(own.members) + _HANDING_COST)
        cost += work * _DISTINCT_COST * own.pooled.size / own.results
    return min(gain / cost, _MOST_DISTINCT)
