"""The layer in front of a lookup that turns raw keys into rows, for all of a module's tables."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.kernels.keys.index import MAX_ROWS
from rowmill.ops.keys import rows as key_rows
from rowmill.ops.keys.eviction import Supply
from rowmill.ops.keys.index import DATE, KEY, Compiled, KeyBatch, Portable, Records
from rowmill.ops.keys.rows import Guard, Ticket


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
    return torch._C._current_graph_task_id() != -1


def is_learning() -> bool:
    """Whether a module in training mode is being trained, rather than evaluated under `no_grad`.

    Reentrant checkpointing also runs without gradients, but inside an autograd function, which
    switches off forward-mode gradients too.
    """
    inside_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return (torch.is_grad_enabled() or inside_function) and not is_recomputing()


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
            Records(*arrays, table.min_count, table.padding)
            for table, arrays in zip(tables, stored, strict=True)
        ]
        self._index = (Compiled if compiled else Portable)(self._records)
        self._supplies: list[Supply] = []  # serving needs none
        self._date = 0
        # For each table, at least the number of rows with a gradient pending.
        self._pending = np.array([table.rows for table in tables])

    def find(self, batch: KeyBatch) -> None:
        """Fill in the rows and change nothing."""
        self._index.find(batch)

    def replay(self, batch: KeyBatch, weights: Sequence[Tensor]) -> Ticket | None:
        """Fill in the rows as an unfinished lookup of the same keys found them, if there is one."""
        tickets = {t for table in self._tables for t in Guard.of(weights[table.stack]).open}
        for ticket in sorted(tickets, key=lambda ticket: ticket.date):
            if all(map(np.array_equal, ticket.batch[:2], batch[:2])):
                batch.rows[:] = ticket.batch.rows
                return ticket
        self.find(batch)
        return None

    def learn(
        self, batch: KeyBatch, weights: Sequence[Tensor], agree: Callable[[], object] | None = None
    ) -> Ticket:
        """Count the keys, and give rows to those that are due. If this raises, nothing changed.

        `agree` is called once all is known to fit, and may still raise.
        """
        with self._lock:
            if not self._supplies:
                self._start_learning()
            now = self._date + 1
            trains = [weight.requires_grad for weight in weights]
            stacks = sorted({table.stack for table in self._tables if trains[table.stack]})
            floors = {s: Guard.of(weights[s]).floor(weights[s], now) for s in stacks}

            found = self._index.find(batch)
            due = self._index.plan(batch, found, [trains[table.stack] for table in self._tables])
            needs = {
                n: (count, floors[self._tables[n].stack]) for n, count in enumerate(due) if count
            }
            for number, (count, floor) in needs.items():
                self._check_room(number, count, floor, batch)
            if agree is not None:
                agree()

            self._date = now
            self._index.touch(batch, found, now)
            earlier = self._pending if min(floors.values(), default=now) < now else 0
            self._pending = earlier + batch.spans[:, 1] - batch.spans[:, 0]
            targets = {number: self._supplies[number].take(*need) for number, need in needs.items()}
            self._index.admit(batch, found, targets, now)
            for stack in {self._tables[number].stack for number in targets}:
                own = {n: rows for n, rows in targets.items() if self._tables[n].stack == stack}
                self._renew(weights[stack], own)
            return Ticket([weights[stack] for stack in stacks], now, batch)

    def _start_learning(self) -> None:
        self._date = max(int(records.rows[:, DATE].max()) for records in self._records)
        self._supplies = [
            Supply(records.rows, table.evict)
            for table, records in zip(self._tables, self._records, strict=True)
        ]

    def _check_room(self, number: int, count: int, floor: int, batch: KeyBatch) -> None:
        table, free = self._tables[number], self._supplies[number].free
        if count <= free:
            return
        if table.evict is None:
            raise RuntimeError(
                f"table {table.name!r} is full: {count} new keys need a row, and {free} of its "
                f"{table.rows} rows are free; give it more rows, or evict='lru'"
            )
        begin, end = batch.spans[number]
        if end - begin + (self._pending[number] if floor <= self._date else 0) <= table.rows:
            return
        rows = batch.rows[begin:end]
        pinned = self._records[number].rows[:, DATE] >= floor
        pinned[rows[rows >= 0]] = True
        if count > (spare := table.rows - np.count_nonzero(pinned)):
            raise RuntimeError(
                f"table {table.name!r} is too small: {count} new keys need a row, but only {spare} "
                f"of its {table.rows} rows have no gradient pending; give it more rows, step more "
                "often, or evaluate under eval() or no_grad()"
            )

    def _renew(self, weight: Tensor, targets: dict[int, np.ndarray]) -> None:
        tables = [self._tables[number] for number in targets]
        counts = [len(rows) for rows in targets.values()]
        keys = np.concatenate([self._records[n].rows[:, KEY][rows] for n, rows in targets.items()])
        seeds = self._seeds[list(targets)].repeat(counts)
        values = key_rows.initial_values(keys, seeds, weight.shape[1])
        values *= np.array([table.std for table in tables], np.float32).repeat(counts)[:, None]
        rows = np.concatenate(list(targets.values())) + np.repeat([t.base for t in tables], counts)
        key_rows.renew(weight, torch.from_numpy(rows), torch.from_numpy(values))
