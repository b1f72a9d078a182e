"""The layer in front of a lookup that turns raw keys into rows, for all of a module's tables."""

import itertools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.kernels.keys.index import MAX_ROWS
from rowmill.ops import internals
from rowmill.ops.keys import optimizers, pins
from rowmill.ops.keys.eviction import COUNT, DATE, KEY
from rowmill.ops.keys.index import CompiledIndex, KeyBatch, Records
from rowmill.ops.keys.optimizers import RowState
from rowmill.ops.keys.pins import EvictionCutoffs, PinnedLookup
from rowmill.ops.keys.portable import PortableIndex
from rowmill.ops.keys.rows import RowReset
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
    """Return whether this runs inside a backward pass, as under activation checkpointing."""
    return internals.backward_pass() != -1


def is_learning() -> bool:
    """Return whether a module in training mode is being trained, and not run under `no_grad`.

    Reentrant checkpointing also runs without gradients, but inside an autograd function.
    """
    trains = torch.is_grad_enabled() or internals.is_inside_autograd_function()
    return trains and not is_recomputing()


class KeyMap:
    """This is all that is derived from the stored records, which it goes on to change in place."""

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
        self._tables, self._seeds = tables, seeds
        self._lock = threading.RLock()  # From Python 3.14 on, Ctrl-C can skip a lock's release.
        self._records = [
            Records(rows, ring, table.base, table.min_count, table.padding, table.evict)
            for table, (rows, ring) in zip(tables, stored, strict=True)
        ]
        self._index = (CompiledIndex if compiled else PortableIndex)(self._records)
        self._stacks = [table.stack for table in tables]
        self._last_rows = {
            t.stack: t.base + t.rows - 1 for t in sorted(tables, key=lambda t: t.base)
        }
        self._evictable = [table.rows if table.evict else 0 for table in tables]
        self._deviations = np.array([table.std for table in tables], np.float32)
        self._date: int | None = None  # of the last training lookup, once there has been one here
        # For each table, at least the number of rows with a gradient pending.
        self._pending = [table.rows for table in tables]
        self._ahead = False  # of the records, while a commit is being prepared

    def is_broken(self) -> bool:
        """Return whether an interrupt has left this out of step with the stored keys."""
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
            if self._date is None:
                self._index.start_learning()
                self._date = max(
                    int(records.rows[:, DATE].max(initial=0)) for records in self._records
                )
            now, trains = self._date + 1, [weight.requires_grad for weight in weights]
            stacks = [stack for stack in self._last_rows if trains[stack]]
            cutoffs = {stack: pins.cutoffs(weights[stack], now) for stack in stacks}
            for stack in stacks:
                optimizers.watch_for_optimizer(weights[stack])
            in_use = list(map(operator.sub, *batch.spans.T.tolist()[::-1]))
            preferred = {stack: own.preferred for stack, own in cutoffs.items()}
            if min(preferred.values(), default=now) < now:
                in_use = list(map(operator.add, in_use, self._pending))

            # Built-ins go through the tables, since each line of Python here misses the cache.
            planned = self._index.plan(batch, list(map(trains.__getitem__, self._stacks)))
            spared, pressed = list(map(preferred.get, self._stacks, itertools.repeat(now))), set()
            evicting = map(operator.gt, planned.due, planned.free)
            doubtful = map(operator.and_, evicting, map(operator.gt, in_use, self._evictable))
            for number in itertools.compress(itertools.count(), doubtful):
                stack, due, free = self._stacks[number], planned.due[number], planned.free[number]
                spared[number] = self._cutoff(number, due, free, cutoffs[stack], batch)
                pressed |= {stack} if spared[number] > preferred[stack] else set()
            renewed = set(itertools.compress(self._stacks, planned.due))
            states = {stack: optimizers.row_states(weights[stack]) for stack in renewed}
            if agree is not None:
                agree()

            self._ahead, commit = True, Commit()
            admitted = self._index.admit(commit, batch, planned, spared, now)
            for stack, own_states in states.items():
                own = admitted
                if len(states) > 1:
                    own = admitted.compress(np.take(self._stacks, admitted[2]) == stack, 1)
                self._plan_new_rows(commit, stack, weights[stack], own, own_states)
            for stack in pressed:
                commit.update(admissions_of(weights[stack]), unapplied=cutoffs[stack].required)
            commit.update(self, _date=now, _pending=in_use, _ahead=False)
            commit.run()
            return PinnedLookup([weights[stack] for stack in stacks], now, batch)

    def _cutoff(
        self, number: int, count: int, free: int, cutoffs: EvictionCutoffs, batch: KeyBatch
    ) -> int:
        """Return the date from which rows stay when `count` keys enter.

        It raises if none leaves room.
        """
        table = self._tables[number]
        if table.evict is None:
            raise RuntimeError(
                f"table {table.name!r} is full: {count} new keys need a row, and {free} of its "
                f"{table.rows} rows are free; give it more rows, or evict='lru'"
            )
        for cutoff in (cutoffs.preferred, cutoffs.required):
            stay = self._records[number].in_use(batch, number, cutoff)
            if count <= (spare := table.rows - np.count_nonzero(stay)):
                return cutoff
        raise RuntimeError(
            f"table {table.name!r} is too small: {count} new keys need a row, but only {spare} "
            f"of its {table.rows} rows have no gradient pending; give it more rows, step more "
            "often, or evaluate under eval() or no_grad()"
        )

    def _plan_new_rows(
        self,
        commit: Commit,
        stack: int,
        weight: Tensor,
        admitted: np.ndarray,
        states: Sequence[RowState],
    ) -> None:
        """Give the keys of one stack their first values, with no decay pending and no history."""
        reset = RowReset(commit, admitted[0], self._last_rows[stack])
        reset.draw(stored_rows(weight), admitted, self._seeds, self._deviations)
        if (decay := pending_decay(weight)) is not None:
            reset.fill(decay.stamps, decay.product)
        _plan_new_keys(reset, weight, states)

    def take_over_from(self, earlier: "KeyMap", weights: Sequence[Tensor]) -> None:
        """Take over from the map of records that have since been overwritten, as by a load.

        Rows that now have other keys lose their pending gradients, and the state of optimizers
        that were not loaded too.
        """
        if earlier._date is None or earlier._ahead or earlier._tables != self._tables:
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
                _plan_new_keys(RowReset(commit, rows, int(rows[-1])), weight, states)
                # An optimizer that is found later has been loaded, or has no state yet.
                admissions = admissions_of(weight)
                commit.update(admissions, clock_at_step=admissions.clock + 1)
        commit.run()


def _plan_new_keys(reset: RowReset, weight: Tensor, states: Sequence[RowState]) -> None:
    admissions = admissions_of(weight)
    for state in states:
        state.plan_reset(reset)
    reset.fill(torch.from_numpy(admissions.admitted), admissions.clock + 1)
    reset.finish()
    reset.commit.update(admissions, clock=admissions.clock + 1)
