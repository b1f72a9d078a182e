"""Finding the columns of a graph's givens that each hold one row of a table."""

import itertools
from collections.abc import Iterator, Sequence

from rowmill.fusion.calls import Traced
from rowmill.fusion.distinct_rows import LookedUpField
from rowmill.fusion.imitation import by_name
from rowmill.fusion.lookups.call import JoinedCall
from rowmill.nn.access import TableAccess
from rowmill.nn.interception import own_forward
from rowmill.nn.tables import Tables


def _rows_in(value: Traced) -> Iterator[tuple[int, int, Traced, int]]:
    """Yield each row's first column and width, its ids, and its id's position in a sample."""
    call = value.call
    if call is None or not call.is_lookup or call.is_ordered or call.after:
        return
    if isinstance(call.function, JoinedCall):
        for member in call.function.members:
            if call.results[member.output] is value:
                width = member.shape[-1]
                for number, (source, position) in enumerate(member.elements):
                    yield member.column + number * width, width, call.operands[source], position
    elif isinstance(call.function, Tables):
        ids, *others = by_name(own_forward(call.function), *call.arguments).values()
        widths = [feature.width for feature in TableAccess(call.function).layout.features]
        is_matrix = isinstance(ids, Traced) and ids.shape[1:] == (len(widths),)
        if is_matrix and all(other is None for other in others):
            starts = itertools.accumulate(widths, initial=0)
            for position, (width, start) in enumerate(zip(widths, starts, strict=False)):
                yield start, width, ids, position


def looked_up_fields(givens: Sequence[Traced | None]) -> tuple[list[LookedUpField], list[Traced]]:
    """Return the fields among a graph's givens, and the tensors of ids that they name."""
    fields, ids = [], dict[Traced, int]()
    for number, value in enumerate(givens):
        for start, width, source, position in _rows_in(value) if value else ():
            own = ids.setdefault(source, len(ids))
            fields.append(LookedUpField(number, start, width, own, position))
    return fields, list(ids)
