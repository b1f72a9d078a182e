"""Finding the columns of a graph's givens that each hold one row of a table."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rowmill.fusion.calls import Traced
from rowmill.fusion.imitation import by_name
from rowmill.fusion.lookups.call import JoinedCall
from rowmill.nn.access import TableAccess
from rowmill.nn.interception import own_forward
from rowmill.nn.tables import Tables


class LookedUpField(NamedTuple):
    """Columns of a given that hold one row of a table, so that equal ids give equal values.

    Nothing but the lookup may see their gradient, which is right only when it is summed by id.
    """

    given: int  # its number among the graph's givens
    start: int
    width: int
    ids: int  # the number of the tensor with its ids, among those that a call brings
    position: int  # of its id among a sample's elements of that tensor
    stack: int  # that holds its table, in `Tables`


def _rows_in(value: Traced) -> Iterator[tuple[int, int, Traced, int, int]]:
    """Yield each row's first column and width, its ids, its id's position, and its stack."""
    call = value.call
    if call is None or not call.is_lookup or call.is_ordered:
        return
    if not all(earlier.is_lookup for earlier in call.after):
        return
    if isinstance(call.function, JoinedCall):
        for member in call.function.members:
            if call.results[member.output] is value:
                width = member.shape[-1]
                for number, (source, position) in enumerate(member.elements):
                    yield member.column + number * width, width, call.operands[source], position, 0
    elif isinstance(call.function, Tables):
        ids, *others = by_name(own_forward(call.function), *call.arguments).values()
        features = TableAccess(call.function).layout.features
        is_matrix = isinstance(ids, Traced) and ids.shape[1:] == (len(features),)
        if is_matrix and all(other is None for other in others):
            starts = itertools.accumulate((feature.width for feature in features), initial=0)
            for position, (feature, start) in enumerate(zip(features, starts, strict=False)):
                yield start, feature.width, ids, position, feature.stack


def looked_up_fields(givens: Sequence[Traced | None]) -> tuple[list[LookedUpField], list[Traced]]:
    """Return the fields among a graph's givens, and the tensors of ids that they name."""
    fields, ids = [], dict[Traced, int]()
    for number, value in enumerate(givens):
        for start, width, source, position, stack in _rows_in(value) if value else ():
            own = ids.setdefault(source, len(ids))
            fields.append(LookedUpField(number, start, width, own, position, stack))
    return fields, list(ids)
