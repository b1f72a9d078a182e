"""What a joined lookup reads, and where each result goes."""

from typing import NamedTuple

from torch import Tensor

from rowmill.ops.layout import Feature, Layout


class LookupField(NamedTuple):
    """One vector for each sample: the row of an id, or the sum or mean of a bag's rows.

    The ids are in one of the call's *sources*. With `element`, each sample has one id, at that
    position among its flattened values, which may be floats. With `offsets`, the source is flat and
    another source divides it into bags. With neither, each row of the source is a bag.
    """

    weight: Tensor
    layout: Layout  # of a single lookup in that table
    source: int
    element: int | None
    offsets: int | None
    output: int
    column: int  # where the vector starts among a sample's values in that output

    @property
    def table(self) -> Feature:
        return self.layout.features[0]
