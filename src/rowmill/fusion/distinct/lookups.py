"""Putting off a lookup of `Tables` until its stretch knows whether the distinct rows will do."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from rowmill.fusion.calls import RecordedCall, Traced
from rowmill.fusion.distinct.rows import NumberedIds
from rowmill.fusion.lowering import Lowering
from rowmill.fusion.partition import Partition
from rowmill.fusion.replay import Cells, Replayed
from rowmill.nn.access import TableAccess
from rowmill.nn.tables import Tables
from rowmill.ops import backend
from rowmill.ops.layout import Feature, Layout
from rowmill.ops.lookup.dispatch import lookup


def _whole_stacks(layout: Layout) -> list[Layout]:
    """For each stack, the layout of a lookup that takes all its rows as one table."""
    layouts = []
    for stack in layout.stacks:
        name, (rows, width) = stack.features[0].table, stack.shape
        feature = Feature(name, name, 0, 0, rows, width, "sum", allows_absent=stack.skips)
        layouts.append(Layout((feature,), layout.options, heights=(rows,)))
    return layouts


class PostponedLookup(Replayed):
    """A lookup of a matrix of ids, of whose result only one stretch reads the values.

    For a large batch it gives a tensor on the meta device, which serves the calls that take sizes.
    The stretch then asks for the distinct rows, or for the `whole` result.
    """

    def __init__(self, call: RecordedCall, cells: Cells, fewest_samples: int) -> None:
        super().__init__(call, cells)
        assert isinstance(call.function, Tables)
        self._access, self._fewest = TableAccess(call.function), fewest_samples
        self._layout = self._access.layout
        self._stacks = _whole_stacks(self._layout)
        self._stand_in = torch.empty(0, device="meta")

    def _suits(self, ids: Tensor) -> bool:
        access, layout = self._access, self._layout
        return (
            ids.shape[1:] == (len(layout.features),)
            and ids.shape[0] >= self._fewest
            and ids.dtype in (torch.int32, torch.int64)
            and access.layout is layout
            and access.remote is None
            and access.key_maps is None
            and access.output_dtype is torch.float32
        )

    def run(self, values: list[Any]) -> None:
        ids = values[self.reads[0]]
        if not (backend.in_memory(ids) and self._suits(ids)):
            return self.whole(values)
        if len(stand_in := self._stand_in) != len(ids):
            shape = len(ids), self._layout.width
            self._stand_in = stand_in = torch.empty(shape, dtype=torch.float32, device="meta")
        values[self.results[0]] = stand_in
        return None

    def is_pending(self, values: list[Any]) -> bool:
        return values[self.results[0]].is_meta and not values[self.reads[0]].is_meta

    def whole(self, values: list[Any]) -> None:
        super().run(values)

    def distinct(self, numbered: NumberedIds, groups: Sequence[int]) -> list[Tensor] | None:
        """The distinct rows of each stack, or None if it is for `whole` to say what is wrong."""
        access, found = self._access, []
        parts = zip(groups, self._layout.stacks, self._stacks, access.weights, strict=True)
        for group, stack, layout, weight in parts:
            ids = numbered.rows_in_stack(group, stack.feature_records)
            if ids is None or not weight.is_cpu:
                return None
            rows = lookup(layout, [weight], ids, None, None, access.module.training)
            if rows.dtype is not torch.float32 or not backend.in_memory(rows):
                return None
            found.append(rows.contiguous())
        return found


def _is_only_measured(value: Traced, replayed: Collection[RecordedCall], used: set[Traced]) -> bool:
    """Whether torch's calls take only the sizes of a value and of its views, and none is `used`."""
    for call in replayed:
        if value in call.operands and call.name != "size":
            if not call.is_view or sum(own.is_tensor for own in call.operands) > 1:
                return False
            if not all(_is_only_measured(view, replayed, used) for view in call.results):
                return False
    return value not in used


def postponable(
    partition: Partition, lowering: Lowering, returned: Sequence[Traced]
) -> set[Traced]:
    """The results of `Tables` that only this stretch reads, and that could as well be made later.

    A call that must run in its turn might write to the tables.
    """
    replayed, found = partition.stages, set[Traced]()
    for value, _ in partition.needs[lowering].givens:
        call = value.call
        if call is None or not isinstance(call.function, Tables):
            continue
        if call.grad_enabled != torch.is_grad_enabled():
            continue
        if any(
            other.is_ordered and replayed[call] <= stage <= lowering.stage
            for other, stage in replayed.items()
        ):
            continue
        used = set(returned)
        for other, needs in partition.needs.items():
            used.update(own for own, _ in needs.givens if other is not lowering or own is not value)
        if _is_only_measured(value, replayed, used):
            found.add(value)
    return found
