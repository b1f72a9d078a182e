"""The layer in front of a lookup that turns raw keys into rows, for all of a module's tables."""

import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.kernels.keys.index import MAX_ROWS
from rowmill.ops import internals
from rowmill.ops.keys import optimizers, pins
from rowmill.ops.keys.eviction import Spared, Supply
from rowmill.ops.keys.index import COUNT, DATE, KEY, CompiledIndex, KeyBatch, Records, new_marks
from rowmill.ops.keys.optimizers import RowState
from rowmill.ops.keys.pins import Floors, PinnedLookup
from rowmill.ops.keys.portable import PortableIndex
from rowmill.ops.keys.rows import initial_values, plan_rows
from rowmill.ops.state.commit import Commit
from rowmill.ops.state.table import admissions_of, pending_decay, stored_rows


class KeyedTable(NamedTuple):
    name: str
    stack: int
    base: int
    rows: int
    padding: int | None  # a key
    min_count: int
    evict: str | None
    std: float
    max_waiting: int


def is_recomputing() -> bool:
    """Whether this forward pass runs inside a backward pass, as under activation checkpointing."""
    return internals.backward_pass() != -1


def is_learning() -> bool:
    """Whether a module in training mode is being trained, rather than evaluated under `no_grad`.

    Reentrant checkpointing also runs without gradients, but inside an autograd function.
    """
    trains = torch.is_grad_enabled() or internals.is_inside_autograd_function()
    return trains and not is_recomputing()


class KeyMap:
    """All that is derived from the stored records, which it goes on to change in place."""

    def __init__(
        self,
        tables: Sequence[KeyedTable],
        stored: Sequence[tuple[np.ndarray, np.ndarray]],
        seeds: np.ndarray,
        compiled: bool,
    ) -> None:
        for table in tables:
            if max(table.rows, table.max_waiting) > MAX_ROWS:
                raise ValueError(
                    f"table {table.name!r} has raw keys, so one process can hold at most "
                    f"{MAX_ROWS} of its rows"
                )
        self._tables, self._seeds, self._lock = tables, seeds, threading.Lock()
        self._records = [
            Records(rows, ring, new_marks(len(rows)), table.min_count, table.padding)
            for table, (rows, ring) in zip(tables, stored, strict=True)
        ]
        self._index: Any = (CompiledIndex if compiled else PortableIndex)(self._records)
        self._supplies: list[Supply] = []  # serving needs none
        self._date = self._attempt = 0
        # For each table, at least the number of rows with a gradient pending.
        self._pending = np.array([table.rows for table in tables])
        self._ahead = False  # of the records, while a commit is being prepared

    def is_broken(self) -> bool:
        """Whether an interrupt has left this out of step with the records, which are whole."""
        if not self._ahead:
            return False
        with self._lock:
            return self._ahead

    def find(self, batch: KeyBatch) -> None:
        """Fill in the rows and change nothing."""
        self._index.find(batch)

    def replay(self, batch: KeyBatch, weights: Sequence[Tensor]) -> PinnedLookup | None:
        """Fill in the rows as the lookup that is being recomputed found them, if there is one."""
        stacks = {table.stack for table in self._tables}
        if (pin := pins.recomputed_lookup(batch, [weights[stack] for stack in stacks])) is None:
            self.find(batch)
        return pin

    def learn(
        self, batch: KeyBatch, weights: Sequence[Tensor], agree: Callable[[], object] | None = None
    ) -> PinnedLookup:
        """Count the keys, and give rows to those that are due: all of it, or nothing.

        `agree` is called once all is known to fit, and may still raise.
        """
        with self._lock:
            if not self._supplies:
                self._start_learning()
            now, self._attempt = self._date + 1, self._attempt % (2**31 - 1) + 1
            trains = [weight.requires_grad for weight in weights]
            stacks = sorted({table.stack for table in self._tables if trains[table.stack]})
            floors = {stack: pins.floors(weights[stack], now) for stack in stacks}
            for stack in stacks:
                optimizers.look_out(weights[stack])

            search = self._index.find(batch)
            learns = [trains[table.stack] for table in self._tables]
            due = self._index.plan(batch, search, learns, self._attempt)
            spared = {n: self._spared(n, len(keys), floors, batch) for n, keys in due.items()}
            renewed = {self._tables[number].stack for number in due}
            states = {stack: optimizers.row_states(weights[stack]) for stack in renewed}
            if agree is not None:
                agree()

            self._ahead, commit = True, Commit()
            targets = {n: self._supplies[n].take(len(keys), spared[n]) for n, keys in due.items()}
            self._index.admit(commit, batch, search, targets, now)
            for stack in renewed:
                own = {n: keys for n, keys in due.items() if self._tables[n].stack == stack}
                self._plan_new_rows(commit, weights[stack], own, targets, states[stack])
                if any(spared[n].floor > floors[stack].preferred for n in own):
                    commit.update(admissions_of(weights[stack]), unapplied=floors[stack].required)
            earliest = min((own.preferred for own in floors.values()), default=now)
            pending = batch.spans[:, 1] - batch.spans[:, 0] + self._pending * (earliest < now)
            commit.update(self, _date=now, _pending=pending, _ahead=False)
            commit.run()
            return PinnedLookup([weights[stack] for stack in stacks], now, batch)

    def _start_learning(self) -> None:
        self._date = max(int(records.rows[:, DATE].max()) for records in self._records)
        self._supplies = [
            Supply(records, table.evict)
            for table, records in zip(self._tables, self._records, strict=True)
        ]

    def _spared(
        self, number: int, count: int, floors: Mapping[int, Floors], batch: KeyBatch
    ) -> Spared:
        """The rows that stay when `count` keys enter a table. It raises if they leave no room."""
        table, free = self._tables[number], self._supplies[number].free
        required, preferred = floors[table.stack]
        if count > free and table.evict is None:
            raise RuntimeError(
                f"table {table.name!r} is full: {count} new keys need a row, and {free} of its "
                f"{table.rows} rows are free; give it more rows, or evict='lru'"
            )
        begin, end = batch.spans[number].tolist()
        in_use = end - begin + (self._pending[number] if preferred <= self._date else 0)
        if count <= free or in_use <= table.rows:
            return Spared(preferred, self._attempt)
        records = self._records[number]
        for floor in (preferred, required):
            stay = (records.rows[:, DATE] >= floor) | (records.marks == self._attempt)
            if count <= (spare := table.rows - np.count_nonzero(stay)):
                return Spared(floor, self._attempt)
        raise RuntimeError(
            f"table {table.name!r} is too small: {count} new keys need a row, but only {spare} "
            f"of its {table.rows} rows have no gradient pending; give it more rows, step more "
            "often, or evaluate under eval() or no_grad()"
        )

    def _plan_new_rows(
        self,
        commit: Commit,
        weight: Tensor,
        due: Mapping[int, np.ndarray],
        targets: Mapping[int, np.ndarray],
        states: Sequence[RowState],
    ) -> None:
        """Give the keys of one stack their first values, with no decay pending and no history."""
        tables, counts = [self._tables[n] for n in due], [len(keys) for keys in due.values()]
        stored, seeds = stored_rows(weight), self._seeds[list(due)].repeat(counts)
        values = initial_values(np.concatenate(list(due.values())), seeds, stored.shape[1])
        values *= np.array([table.std for table in tables], np.float32).repeat(counts)[:, None]
        rows = np.concatenate([targets[n] for n in due]) + np.repeat(
            [t.base for t in tables], counts
        )
        plan_rows(commit, stored, rows, torch.from_numpy(values))
        if (decay := pending_decay(weight)) is not None:
            plan_rows(commit, decay.stamps, rows, decay.product)
        _plan_new_keys(commit, weight, rows, states)

    def succeed(self, earlier: "KeyMap", weights: Sequence[Tensor]) -> None:
        """Take over from the map of records that have since been overwritten, as by a load.

        Rows that now have other keys lose their pending gradients, and the state of optimizers
        that were not loaded too.
        """
        if not earlier._supplies or earlier._ahead or earlier._tables != self._tables:
            return
        keys = np.concatenate([records.rows[:, KEY] for records in self._records])
        ends = np.cumsum([table.rows for table in self._tables])
        spans = np.stack([ends - [table.rows for table in self._tables], ends], 1)
        earlier.find(batch := KeyBatch(keys, spans, np.empty_like(keys)))
        commit = Commit()
        for table, records, (begin, end) in zip(self._tables, self._records, spans, strict=True):
            moved = (batch.rows[begin:end] != np.arange(table.rows)) & (records.rows[:, COUNT] > 0)
            if moved.any():
                weight, rows = weights[table.stack], table.base + np.flatnonzero(moved)
                states = optimizers.row_states(weight, only_stepped=True)
                _plan_new_keys(commit, weight, rows, states)
                # An optimizer that is found later has been loaded, or has no state yet.
                admissions = admissions_of(weight)
                commit.update(admissions, clock_at_step=admissions.clock + 1)
        commit.run()


def _plan_new_keys(
    commit: Commit, weight: Tensor, rows: np.ndarray, states: Sequence[RowState]
) -> None:
    admissions = admissions_of(weight)
    for state in states:
        state.plan_reset(commit, rows)
    commit.note(operator.setitem, admissions.admitted, rows, admissions.clock + 1)
    commit.update(admissions, clock=admissions.clock + 1)
