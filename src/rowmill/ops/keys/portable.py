"""The steps of `index.CompiledIndex`, with dicts."""

import collections
import operator
from collections.abc import Sequence

import numpy as np

from rowmill.kernels.keys.index import PADDING
from rowmill.kernels.tables.lookup import ABSENT
from rowmill.ops.keys.eviction import COUNT, DATE, KEY, in_order, priorities
from rowmill.ops.keys.index import TWO_ROWS, AdmissionPlan, KeyBatch, Records
from rowmill.ops.state.commit import Commit

Totals = dict[int, collections.Counter[int]]  # by table, how often each key without a row was seen


class _KeyPlaces(dict[int, int]):
    """This is the place of each key in some records, whose changes wait for a commit."""

    def __init__(self, records: np.ndarray) -> None:
        used = np.flatnonzero(records[:, COUNT] > 0)
        super().__init__(zip(records[used, KEY].tolist(), used.tolist(), strict=True))
        if len(self) != len(used):
            raise ValueError(TWO_ROWS)
        self.records = records
        self._changed: dict[int, np.ndarray] = {}

    def change(self, place: int) -> np.ndarray:
        """Return the record as it will be, to be written to."""
        return self._changed.setdefault(place, self.records[place].copy())

    def enter(self, place: int, key: int, count: int, date: int) -> None:
        if (record := self.change(place))[COUNT] > 0:
            del self[int(record[KEY])]
        self[key], record[:] = place, (key, count, date)

    def write(self, commit: Commit) -> None:
        if changed := self._changed:
            commit.call(
                operator.setitem, self.records, list(changed), np.stack([*changed.values()])
            )
        self._changed = {}


class PortableIndex:
    def __init__(self, tables: Sequence[Records]) -> None:
        self._tables = tables
        self._rows = [_KeyPlaces(table.rows) for table in tables]
        self._rings = [_KeyPlaces(table.ring) for table in tables]
        self._positions = [table.ring_position() for table in tables]
        self._free: list[np.ndarray] = []

    def start_learning(self) -> None:
        self._free = [table.free_rows() for table in self._tables]

    def find(self, batch: KeyBatch) -> None:
        for table, rows, (begin, end) in zip(self._tables, self._rows, batch.spans, strict=True):
            batch.rows[begin:end] = [
                PADDING if key == table.padding else rows.get(key, ABSENT)
                for key in batch.keys[begin:end].tolist()
            ]

    def plan(self, batch: KeyBatch, learns: Sequence[bool]) -> AdmissionPlan:
        self.find(batch)
        due, found = [0] * len(learns), Totals()
        for number in np.flatnonzero(learns).tolist():
            table, ring = self._tables[number], self._rings[number]
            found[number] = totals = collections.Counter[int]()
            for position in range(*batch.spans[number]):
                if batch.rows[position] == ABSENT:
                    totals[int(batch.keys[position])] += _times(batch, position)
            for key in ring.keys() & totals:
                totals[key] += int(ring.records[ring[key], COUNT])
            due[number] = sum(total >= table.min_count for total in totals.values())
        return AdmissionPlan(due, [len(free) for free in self._free], found)

    def _choose(self, number: int, count: int, batch: KeyBatch, cutoff: int) -> list[int]:
        table, (free, self._free[number]) = (
            self._tables[number],
            np.split(self._free[number], [count]),
        )
        if not (wanted := count - len(free)):
            return free.tolist()
        rows = np.flatnonzero((table.rows[:, COUNT] > 0) & ~table.in_use(batch, number, cutoff))
        ranks = priorities(table.rows, table.evict)[rows]
        lowest = ranks <= np.partition(ranks, wanted - 1)[wanted - 1]
        order = in_order(ranks[lowest], table.rows[rows[lowest], KEY])
        return [*free.tolist(), *rows[lowest][order[:wanted]].tolist()]

    def admit(
        self,
        commit: Commit,
        batch: KeyBatch,
        planned: AdmissionPlan,
        cutoffs: Sequence[int],
        now: int,
    ) -> np.ndarray:
        admitted = []
        for number, totals in planned.notes.items():
            rows, ring = self._rows[number], self._rings[number]
            for position in range(*batch.spans[number]):
                if (row := int(batch.rows[position])) >= 0:
                    record = rows.change(row)
                    record[COUNT], record[DATE] = record[COUNT] + _times(batch, position), now
            free, arrivals = (
                iter(self._choose(number, planned.due[number], batch, cutoffs[number])),
                [],
            )
            for key, total in totals.items():
                if total >= self._tables[number].min_count:
                    rows.enter(row := next(free), key, total, now)
                    admitted.append((self._tables[number].base + row, key, number))
                    if key in ring:
                        ring.change(ring.pop(key))[COUNT] = 0
                elif key in ring:
                    ring.change(ring[key])[COUNT] = total
                else:
                    arrivals.append(key)
            for key in arrivals:
                cursor, count = self._positions[number]
                ring.enter(cursor, key, totals[key], count + 1)
                self._positions[number] = (cursor + 1) % len(ring.records), count + 1
            rows.write(commit)
            ring.write(commit)
        self.find(batch)
        return np.array(admitted, np.int64).reshape(-1, 3).T.copy()


def _times(batch: KeyBatch, position: int) -> int:
    return 1 if batch.times is None else int(batch.times[position])
