"""Finding and entering raw keys, on the kernels and in plain Python.

Learning from a batch has two steps, so that a table that cannot take it is left as it was: `plan`
changes nothing and says how many rows each table needs, and `admit` is given those rows.
"""

import collections
import itertools
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rowmill.kernels.jit import memory
from rowmill.kernels.jit.launch import task_count
from rowmill.kernels.keys import index as kernels
from rowmill.kernels.keys import numbering as key_lists
from rowmill.kernels.keys.index import PADDING, KeyJob
from rowmill.kernels.tables.lookup import ABSENT
from rowmill.ops import backend
from rowmill.ops.unique import number_values

KEY, COUNT, DATE = range(3)  # the columns of a table's records
_JOB = np.dtype([(name, np.int64) for name in KeyJob._fields])
_SALT = secrets.randbits(63)  # so that no input is slow everywhere; results do not depend on it
_TWO_ROWS = "the key map is damaged: a key has two rows"


class Records(NamedTuple):
    """One table's keys. A count of 0 marks a free record."""

    rows: np.ndarray  # key, count and date of last use, for each row
    ring: np.ndarray  # key, count and number of arrival, of the keys that wait for a row
    min_count: int
    padding: int | None

    def ring_position(self) -> tuple[int, int]:
        """The place that is overwritten next, and the number of arrivals so far."""
        if not (arrivals := int(self.ring[:, DATE].max(initial=0))):
            return 0, 0
        return (int(self.ring[:, DATE].argmax()) + 1) % len(self.ring), arrivals


class KeyBatch(NamedTuple):
    """Int64 keys, and room for their rows. Table t has `spans[t, 0]` to `spans[t, 1]`."""

    keys: np.ndarray
    spans: np.ndarray
    rows: np.ndarray
    times: np.ndarray | None = None  # how many occurrences each key stands for; by default one


class Compiled:
    def __init__(self, tables: Sequence[Records]) -> None:
        entries = [len(records) for table in tables for records in (table.rows, table.ring)]
        sizes = np.cumsum([0] + [kernels.slot_count(n) * kernels.SLOT_SIZE for n in entries])
        self._slots = memory.zeros(int(sizes[-1]))
        slots = (sizes + self._slots.ctypes.data).tolist()
        self._jobs = np.zeros(len(tables), _JOB)
        for number, table in enumerate(tables):
            self._jobs[number] = KeyJob(
                *(0, 0, 0, table.padding is not None, table.padding or 0, table.min_count),
                *(table.rows.ctypes.data, len(table.rows), slots[2 * number]),
                *(table.ring.ctypes.data, len(table.ring), slots[2 * number + 1]),
                *(*table.ring_position(), 0, 0, 0, 0),
            )
        self._tables = tables  # keeps their memory alive
        tasks = min(task_count(sum(entries)), len(tables))
        if kernels.build()(tasks, self._jobs.ctypes.data, len(tables), _SALT):
            raise ValueError(_TWO_ROWS)

    def find(self, batch: KeyBatch) -> Any:
        """Fill in `batch.rows`. The result is for the steps that follow."""
        jobs, count = self._jobs.view(np.int64).copy().view(_JOB), len(batch.keys)
        jobs["begin"], jobs["end"] = batch.spans.T
        shared = (jobs.ctypes.data, len(jobs), _SALT, batch.keys.ctypes.data)
        missed = kernels.find()(task_count(count // 2), *shared, count, batch.rows.ctypes.data)
        return jobs, memory.Scratch(kernels.NEWCOMER_SIZE * count) if missed else None

    def _launch(self, batch: KeyBatch, jobs: np.ndarray) -> tuple[int, int, int]:
        """One task must see a whole table, since it writes to it."""
        parallel = task_count(len(batch.keys) // 2) > 1
        return len(jobs) if parallel else 1, jobs.ctypes.data, len(jobs)

    def plan(self, batch: KeyBatch, found: Any, learns: Sequence[bool]) -> list[int]:
        """How many rows each table needs. Until `admit`, keys without one have rows below 0."""
        jobs, newcomers = found
        jobs["learns"] = learns
        if newcomers is None:
            return [0] * len(jobs)
        scratch = memory.Scratch(3 * kernels.SLOT_SIZE * len(batch.keys))
        kernels.plan(batch.times is not None)(
            *(*self._launch(batch, jobs), _SALT, batch.keys.ctypes.data, _times(batch)),
            *(batch.rows.ctypes.data, newcomers.address, scratch.address),
        )
        return jobs["due"].tolist()

    def touch(self, batch: KeyBatch, found: Any, now: int) -> None:
        kernels.touch(batch.times is not None)(
            *self._launch(batch, found[0]), _times(batch), batch.rows.ctypes.data, now
        )

    def admit(self, batch: KeyBatch, found: Any, targets: dict[int, np.ndarray], now: int) -> None:
        jobs, newcomers = found
        if newcomers is None:
            return
        jobs["targets"][list(targets)] = [rows.ctypes.data for rows in targets.values()]
        kernels.admit()(
            *self._launch(batch, jobs), _SALT, batch.rows.ctypes.data, newcomers.address, now
        )
        self._jobs["cursor"], self._jobs["arrivals"] = jobs["cursor"], jobs["arrivals"]


def _times(batch: KeyBatch) -> int:
    return 0 if batch.times is None else batch.times.ctypes.data


class Distinct(NamedTuple):
    keys: np.ndarray  # table by table
    counts: np.ndarray
    sizes: np.ndarray  # how many each table has
    inverse: np.ndarray  # for each given key, its number within its table


def distinct(keys: np.ndarray, bounds: np.ndarray, largest: np.ndarray) -> Distinct:
    """The distinct keys of each table, in order of first appearance. None exceeds `largest`."""
    listed, counts, inverse = (np.empty(len(keys), np.int64) for _ in range(3))
    sizes = np.zeros(len(bounds) - 1, np.int64)
    if backend.forced_portable or len(keys) > kernels.MAX_ROWS // 2:
        for table, (begin, end) in enumerate(itertools.pairwise(bounds)):
            own = torch.from_numpy(keys[begin:end])
            firsts, inverse[begin:end], times = (part.numpy() for part in number_values(own))
            place = slice(sizes.sum(), sizes.sum() + len(firsts))
            listed[place], counts[place], sizes[table] = keys[begin + firsts], times, len(firsts)
    else:
        scratch = memory.Scratch(key_lists.scratch_size(int(np.diff(bounds).max())))
        key_lists.number_distinct()(
            *(1, bounds.ctypes.data, largest.ctypes.data, len(sizes), _SALT),
            *(keys.ctypes.data, scratch.address),
            *(array.ctypes.data for array in (inverse, listed, counts, sizes)),
        )
    return Distinct(listed[: sizes.sum()], counts[: sizes.sum()], sizes, inverse)


class _Directory(dict[int, int]):
    """The place of each key in some records."""

    def __init__(self, records: np.ndarray) -> None:
        used = np.flatnonzero(records[:, COUNT] > 0)
        super().__init__(zip(records[used, KEY].tolist(), used.tolist(), strict=True))
        if len(self) != len(used):
            raise ValueError(_TWO_ROWS)
        self.records = records

    def enter(self, place: int, key: int, count: int, date: int) -> None:
        if self.records[place, COUNT] > 0:
            del self[int(self.records[place, KEY])]
        self[key], self.records[place] = place, (key, count, date)


class Portable:
    """The same steps with dicts."""

    def __init__(self, tables: Sequence[Records]) -> None:
        self._tables = tables
        self._rows = [_Directory(table.rows) for table in tables]
        self._rings = [_Directory(table.ring) for table in tables]
        self._positions = [table.ring_position() for table in tables]

    def find(self, batch: KeyBatch) -> Any:
        for table, rows, (begin, end) in zip(self._tables, self._rows, batch.spans, strict=True):
            batch.rows[begin:end] = [
                PADDING if key == table.padding else rows.get(key, ABSENT)
                for key in batch.keys[begin:end].tolist()
            ]
        return {}

    def plan(self, batch: KeyBatch, found: Any, learns: Sequence[bool]) -> list[int]:
        due = [0] * len(learns)
        for number in np.flatnonzero(learns).tolist():
            found[number] = totals = collections.Counter[int]()
            for position in range(*batch.spans[number]):
                if batch.rows[position] == ABSENT:
                    times = 1 if batch.times is None else int(batch.times[position])
                    totals[int(batch.keys[position])] += times
            ring = self._rings[number]
            totals.update(
                {key: int(ring.records[ring[key], COUNT]) for key in ring.keys() & totals}
            )
            due[number] = sum(total >= self._tables[number].min_count for total in totals.values())
        return due

    def touch(self, batch: KeyBatch, found: Any, now: int) -> None:
        for number in found:
            span, records = slice(*batch.spans[number]), self._tables[number].rows
            rows = batch.rows[span]
            times = 1 if batch.times is None else batch.times[span][rows >= 0]
            np.add.at(records[:, COUNT], rows[rows >= 0], times)
            records[rows[rows >= 0], DATE] = now

    def admit(self, batch: KeyBatch, found: Any, targets: dict[int, np.ndarray], now: int) -> None:
        for number, totals in found.items():
            ring, free, arrivals = self._rings[number], iter(targets.get(number, ())), []
            for key, total in totals.items():
                if total >= self._tables[number].min_count:
                    self._rows[number].enter(int(next(free)), key, total, now)
                    if key in ring:
                        ring.records[ring.pop(key), COUNT] = 0
                elif key in ring:
                    ring.records[ring[key], COUNT] = total
                else:
                    arrivals.append(key)
            for key in arrivals:
                cursor, count = self._positions[number]
                ring.enter(cursor, key, totals[key], count + 1)
                self._positions[number] = (cursor + 1) % len(ring.records), count + 1
        self.find(batch)
