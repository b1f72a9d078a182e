"""A call's distinct rows: numbering its ids, and getting one row for each from a table or a tensor.

The fields that have their distinct rows in one tensor are a *group*: those of one lookup's result
and one width. The tensor has them block after block, and within a block field after field.
"""

import itertools
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.fusion import program
from rowmill.fusion.lookups.fields import LookedUpField
from rowmill.kernels.dense import distinct
from rowmill.kernels.jit.launch import address_of, task_count
from rowmill.kernels.jit.memory import Scratch
from rowmill.ops import backend, internals

_ROW_MULTIPLE = 256  # so that few shapes occur, each of which costs a lookup a new plan


class FieldGroup(NamedTuple):
    given: int
    width: int
    first: int  # among the fields of all groups
    starts: array  # each field's first column in the given


class FieldGroups:
    """The fields in the order of their groups, and the columns of ids that they have."""

    def __init__(self, fields: Sequence[LookedUpField]) -> None:
        def kind(field: LookedUpField) -> tuple[int, int, int]:
            return field.given, field.stack, field.width

        self.fields, self.groups = sorted(fields, key=kind), list[FieldGroup]()
        for (given, _, width), own in itertools.groupby(self.fields, kind):
            first = sum(len(group.starts) for group in self.groups)
            self.groups.append(FieldGroup(given, width, first, array("q", (f.start for f in own))))
        self.columns = list(dict.fromkeys((field.ids, field.position) for field in self.fields))
        self.column_of = np.array([self.columns.index((f.ids, f.position)) for f in self.fields])
        self.pitches = np.array([4 * field.width for field in self.fields], np.int64)
        self.group_of = np.arange(len(self.groups)).repeat([len(g.starts) for g in self.groups])
        self._sources, self._positions = np.array(self.columns, np.int64).T
        self._lengths = {ids: position + 1 for ids, position in sorted(self.columns)}

    def number(self, ids: Sequence[Tensor], batch: int, most: float) -> "NumberedIds | None":
        """Number the ids, unless more than a share `most` of them are distinct."""
        ids, sources = list(ids), np.zeros((len(ids), 3), np.int64)
        for number, length in self._lengths.items():
            own = ids[number]
            if not (backend.in_memory(own) and own.shape[:1] == (batch,)):
                return None
            if own.element_size() not in (4, 8) or own.numel() < batch * length:
                return None
            ids[number] = own = own.contiguous()
            sources[number] = distinct.IdColumn(
                own.data_ptr(), own.nbytes // batch, own.element_size()
            )
        columns = sources[self._sources]
        columns[:, 0] += self._positions * columns[:, 2]
        counts = np.empty((-(-batch // distinct.BLOCK), len(columns)), np.int64)
        memory = Scratch(counts.size * distinct.NUMBERING_SIZE)
        tasks = min(counts.size, task_count(len(columns) * batch // 4))
        distinct.number_ids()(
            tasks, columns.ctypes.data, len(columns), batch, memory.address, counts.ctypes.data
        )
        if counts.sum() > most * len(columns) * batch:
            return None
        return NumberedIds(self, batch, memory, counts, ids)


class NumberedIds:
    """The distinct ids of one call.

    Attributes:
        ids: the tensors that were numbered, made contiguous.
        counts: each group's number of distinct rows.
        heights: the number of rows in each group's tensor, of which the last few are spare.
    """

    def __init__(
        self,
        groups: FieldGroups,
        batch: int,
        memory: Scratch,
        counts: np.ndarray,
        ids: list[Tensor],
    ) -> None:
        self.groups, self.batch, self._memory, self.ids = groups, batch, memory, ids
        numbers = np.arange(counts.size).reshape(counts.shape)[:, groups.column_of]
        self._table = np.empty((*numbers.shape, len(distinct.FieldBlock._fields)), np.int64)
        self._table[..., 0] = numbers * distinct.NUMBERING_SIZE + memory.address
        self._table[..., 1] = counts = counts[:, groups.column_of]
        self._firsts, self.counts = np.empty(counts.shape, np.int64), list[int]()
        for group in groups.groups:
            own = slice(group.first, group.first + len(group.starts))
            ends = counts[:, own].cumsum()
            self._firsts[:, own] = ends.reshape(len(counts), -1) - counts[:, own]
            self.counts.append(int(ends[-1]))
        self.heights = [count + -count % _ROW_MULTIPLE for count in self.counts]

    def addresses(self, starts: Sequence[int]) -> np.ndarray:
        """Each field's first row in each block, from each group's. It is 0 where that is."""
        own = np.array(starts, np.int64)[self.groups.group_of]
        return self._firsts * (self.groups.pitches * (own != 0)) + own

    def table(self, addresses: np.ndarray) -> np.ndarray:
        """The `FieldBlock`s with their rows at these addresses."""
        table = self._table.copy()
        table[..., 2] = addresses
        return table

    def _span(self, number: int, table: np.ndarray) -> tuple[int, ...]:
        """The number of tasks, and a `RowSpan`."""
        group = self.groups.groups[number]
        tasks = min(task_count(self.counts[number]), len(table) * len(group.starts))
        return tasks, table.ctypes.data, table.shape[1], group.first, len(group.starts), self.batch

    def rows_in_stack(self, number: int, features: array) -> Tensor | None:
        """A group's ids as a column of rows in its stack, or None if one is out of range.

        The spare ones repeat the last, so they touch no other row.
        """
        groups, count = self.groups, self.counts[number]
        ids = self.ids[groups.fields[groups.groups[number].first].ids]
        rows = np.empty((self.heights[number], 1), np.int64)
        table = self.table(self._firsts * 8 + rows.ctypes.data)
        kernel, stride = distinct.list_rows(ids.element_size()), ids.nbytes // self.batch
        if kernel(*self._span(number, table), address_of(features), ids.data_ptr(), stride):
            return None
        rows[count:] = rows[count - 1]
        return torch.from_numpy(rows)

    def move(self, number: int, rows: Tensor, whole: Tensor, back: bool) -> None:
        """Fill a group's rows from a lookup's whole result, or add their gradient back to its."""
        group = self.groups.groups[number]
        table = self.table(self._firsts * (4 * group.width) + rows.data_ptr())
        distinct.move_rows(group.width, back)(
            *self._span(number, table),
            address_of(group.starts),
            whole.data_ptr(),
            whole.nbytes // self.batch,
        )

    def taken_from(self, whole: Tensor, numbers: Sequence[int]) -> Sequence[Tensor]:
        """A lookup's whole result for the graph to read, and then these groups' rows from it."""
        if torch.is_grad_enabled() and whole.requires_grad:
            return _apply((self, numbers), whole)
        return whole, *self.copies(whole, numbers)

    def copies(self, whole: Tensor, numbers: Sequence[int]) -> list[Tensor]:
        copies = []
        for number in numbers:
            shape = self.heights[number], self.groups.groups[number].width
            copies.append(program.batch_tensor(shape))
            self.move(number, copies[-1], whole, back=False)
        return copies


class FirstRows(torch.autograd.Function):
    """Gives a lookup's result as it is, and then its distinct rows.

    A row's gradient goes to the first sample that has it, which is right because the lookup adds
    gradients up by id. The graph reads the alias, so its fresh gradient is added to in place.
    """

    @staticmethod
    def forward(
        ctx: Any, call: tuple[NumberedIds, Sequence[int]], whole: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.call, ctx.shape = call, whole.shape
        ctx.set_materialize_grads(False)
        return whole, *call[0].copies(whole, call[1])

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, whole: Tensor | None, *parts: Tensor | None) -> tuple[Any, ...]:
        numbered, numbers = ctx.call
        for number, part in zip(numbers, parts, strict=True):
            if part is not None:
                whole = program.batch_tensor(ctx.shape).zero_() if whole is None else whole
                numbered.move(number, part, whole, back=True)
        return None, whole


_apply = internals.direct_apply(FirstRows)
