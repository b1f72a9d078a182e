"""Running a graph with its sums over fields taken from the distinct rows.

A second graph takes those sums as further givens. Each call chooses a graph by its own ids alone,
so a resumed run rounds as the first one did.
"""

import functools
from collections.abc import Collection, Mapping, Sequence

from torch import Tensor

from rowmill.fusion import graph
from rowmill.fusion.distinct import choice
from rowmill.fusion.distinct.choice import ChosenSums
from rowmill.fusion.distinct.lookups import PostponedLookup
from rowmill.fusion.distinct.pooling import RowPooling
from rowmill.fusion.distinct.rows import FieldGroups
from rowmill.fusion.graph import Node
from rowmill.fusion.lookups.fields import LookedUpField
from rowmill.fusion.program import FusedGraph
from rowmill.kernels.dense.row_functions import strip_lanes
from rowmill.kernels.dense.tiles import Geometry


class DistinctRows:
    """Runs a graph on the distinct rows, if a call gains from that.

    Args:
        postponable: the givens whose lookups can give the distinct rows alone.

    Attributes:
        unmade: those of them that need not be made, since the graph reads only their sums.
        fewest_samples: the size from which a batch is worth looking at.
        most_distinct: the share of distinct ids up to which a call gains.
    """

    def __init__(
        self,
        plain: FusedGraph,
        fields: Sequence[LookedUpField],
        chosen: ChosenSums,
        postponable: Collection[int],
    ) -> None:
        self._plain, self._chosen, sums = plain, chosen, chosen.sums
        used = {member.field for own in sums for member in own.members}
        unread = [field for field in used if plain.givens[field.given] not in chosen.read]
        self.unmade = sorted({field.given for field in unread}.intersection(postponable))
        # A lookup checks all its ids and touches all their rows, also those that no sum reads.
        unmade = [field for field in fields if field.given in self.unmade]
        self._groups = FieldGroups([own for own in fields if own in used or own in unmade])
        self._groups_of: dict[int, list[int]] = {}
        for number, group in enumerate(self._groups.groups):
            self._groups_of.setdefault(group.given, []).append(number)
        self._pooling = RowPooling(sums, self._groups, Geometry.of_host())
        self._parameters = list(map(list[Node](plain.givens).index, self._pooling.parameters))
        pooled = {*self._parameters, *self._groups_of}
        self._kept = [
            number
            for number, given in enumerate(plain.givens)
            if given in chosen.read or number not in pooled
        ]
        self.fewest_samples = choice.fewest_samples(plain, sums)
        columns = len(self._groups.columns)
        self.most_distinct = choice.most_distinct(plain, sums, columns, unread, unmade)

    @classmethod
    def of(
        cls, plain: FusedGraph, fields: Sequence[LookedUpField], postponable: Collection[int]
    ) -> "DistinctRows | None":
        """None if no call could gain."""
        chosen = choice.choose(plain, fields, strip_lanes(Geometry.of_host())) if fields else None
        made = chosen and cls(plain, fields, chosen, postponable)
        return made if made and made.most_distinct > 0 else None

    @functools.cached_property
    def _rest(self) -> FusedGraph:
        plain, chosen = self._plain, self._chosen
        givens = [*(plain.givens[n] for n in self._kept), *(own.pooled for own in chosen.sums)]
        differentiated = []
        for output, ends in zip(chosen.outputs, plain.differentiated, strict=False):
            read, found = set(graph.ancestors([output])), [own for own in givens if own in ends]
            for own in chosen.sums:
                trained = [p.given for p in own.parameters if p.is_trained]
                trained += [plain.givens[own.members[0].field.given]] * own.trains_rows
                if own.pooled in read and all(given in ends for given in trained):
                    found.append(own.pooled)
            differentiated.append(found)
        substitutes = chosen.substitutes
        return FusedGraph(givens, plain.outputs, plain.in_halves, substitutes, differentiated)

    def run(
        self,
        tensors: Sequence[Tensor],
        batch: int,
        ids: Sequence[Tensor],
        pending: Mapping[int, PostponedLookup],
    ) -> Sequence[Tensor] | None:
        """As `FusedGraph.run`, or None if the ids do not suit.

        Args:
            ids: the tensors that the fields name.
            pending: the lookups of the givens that have not been made.
        """
        if (numbered := self._groups.number(ids, batch, self.most_distinct)) is None:
            return None
        given, rows = list(tensors), list[Tensor]()
        for number, groups in self._groups_of.items():
            if number not in pending:
                given[number], *own = numbered.taken_from(given[number], groups)
                rows += own
            elif (found := pending[number].distinct(numbered, groups)) is not None:
                rows += found
            else:
                return None
        numbered.ids = []  # the backward pass must not keep them
        results = self._pooling.run(numbered, [*map(given.__getitem__, self._parameters), *rows])
        for number, alias in zip(self._parameters, results, strict=False):
            given[number] = alias
        kept = map(given.__getitem__, self._kept)
        return self._rest.run([*kept, *results[len(self._parameters) :]], batch)
