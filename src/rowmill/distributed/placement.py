"""Which rank holds which rows.

A large table is sharded into equal ranges of rows, or is whole on one rank. With raw keys, a hash
of the key picks the rank. A small table is replicated on every rank. A rank stacks what it holds as
`Tables` does, the replicated tables first.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rowmill.ops.keys.rows import mix
from rowmill.ops.layout import Feature, StackLayout


class Shard(NamedTuple):
    """These are rows `first` to `end` of `total`."""

    first: int
    end: int
    total: int

    @classmethod
    def of(cls, total: int, rank: int, size: int) -> "Shard":
        return cls(-(-total * rank // size), -(-total * (rank + 1) // size), total)

    @property
    def rows(self) -> int:
        return self.end - self.first


def stable_order(numbers: np.ndarray, limit: int) -> np.ndarray:
    """Return a stable argsort of numbers up to `limit`. Narrowing them lets NumPy sort by radix."""
    return numbers.astype(np.min_scalar_type(limit)).argsort(kind="stable")


def key_owners(keys: np.ndarray, size: int) -> np.ndarray:
    return ((mix(keys) >> np.uint64(32)) * np.uint64(size) >> np.uint64(32)).view(np.int64)


class Placement:
    """This says where the rows of one module's tables lie.

    Tables are numbered in the order of their ids.

    `waiting` is the room for waiting keys in each table that has raw keys, and `whole_on` the rank
    of each table that is whole on one.
    """

    def __init__(
        self,
        tables: Sequence[Feature],
        waiting: Mapping[str, int],
        replicated: Sequence[bool],
        whole_on: Mapping[str, int],
        rank: int,
        size: int,
    ) -> None:
        self.tables, self.rank, self.size = list(tables), rank, size
        self.replicated = np.array(replicated, bool)
        self.whole_on = np.array([whole_on.get(table.table, -1) for table in tables])
        self.row_sharded = ~self.replicated & (self.whole_on < 0)
        self.keyed = np.array([table.allows_absent for table in tables])
        self.rows = np.array([table.rows for table in tables])
        self.stacks = np.array([table.stack for table in tables])
        self.widths = [tables[self.stacks.tolist().index(s)].width for s in np.unique(self.stacks)]
        self.replicated_rows = [
            int(self.rows[self.replicated & (self.stacks == stack)].sum())
            for stack in range(len(self.widths))
        ]
        all_held = [self._held_by(owner) for owner in range(size)]
        self.local = all_held[rank]
        self.shapes = [
            (sum(table.rows for table in self.local if table.stack == stack), width)
            for stack, width in enumerate(self.widths)
        ]
        self.most_rows = [
            max(table.base + table.rows for held in all_held for table in held if table.stack == s)
            for s in range(len(self.widths))
        ]
        self.waiting = {
            name: Shard(0, total, total) if replicated[number] else Shard.of(total, rank, size)
            for number, name in enumerate(table.table for table in tables)
            if (total := waiting.get(name)) is not None
        }
        # What turns a fixed table's id into a row of its owner's stack, by owner and table.
        self.shifts = np.array(
            [
                [own.base - self.shard(number, owner).first for number, own in enumerate(held)]
                for owner, held in enumerate(all_held)
            ]
        )
        self.shifts[:, self.keyed] = 0

    def shard(self, table: int, rank: int) -> Shard:
        rows = self.tables[table].rows
        if self.row_sharded[table]:
            return Shard.of(rows, rank, self.size)
        return Shard(0, rows if self.replicated[table] or self.whole_on[table] == rank else 0, rows)

    def _held_by(self, rank: int) -> list[Feature]:
        held, ends = {}, [0] * len(self.widths)
        for number in np.argsort(~self.replicated, kind="stable").tolist():
            table, rows = self.tables[number], self.shard(number, rank).rows
            held[number] = table._replace(base=ends[table.stack], rows=rows)
            ends[table.stack] += rows
        return [held[number] for number in range(len(held))]

    def owners(self, ids: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the rank to ask for each id. They come table by table, `sizes` of each."""
        owners, end = np.where(self.replicated, self.rank, self.whole_on).repeat(sizes), 0
        for table, sharded, size in zip(
            self.tables, self.row_sharded.tolist(), sizes.tolist(), strict=True
        ):
            own, end = slice(end, end + size), end + size
            if sharded and table.allows_absent:
                owners[own] = key_owners(ids[own], self.size)
            elif sharded:
                owners[own] = ids[own] * self.size // table.rows
        return owners

    def by_stack(self, values: np.ndarray, tables: np.ndarray) -> list[np.ndarray]:
        """Split `values` by stack, given the table to which each belongs."""
        if len(self.widths) == 1:
            return [values]
        stacks = self.stacks[tables]
        return [values[stacks == stack] for stack in range(len(self.widths))]


class LocalStack(StackLayout):
    """This is a rank's part of a stack. It names rows in messages as the user knows them."""

    def __init__(self, placement: Placement, number: int) -> None:
        super().__init__(tuple(placement.local), number)
        self._placement = placement

    def describe_row(self, row: int) -> str:
        tables = zip(self.positions, self.features, strict=True)
        number, table = next((n, t) for n, t in tables if t.base <= row < t.base + t.rows)
        first = self._placement.shard(number, self._placement.rank).first
        return f"row {row - table.base + first} of table {table.table!r}"
