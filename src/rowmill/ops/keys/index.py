"""Finding and entering raw keys, on the kernels. `portable` is the readable twin.

Learning from a batch changes the records only in one commit, so that an error or an interrupt
leaves them as they were. `plan` says how many keys are due a row, and `admit` finds them rows.
"""

import itertools
import secrets
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rowmill.kernels.jit import memory
from rowmill.kernels.jit.code import LINE
from rowmill.kernels.jit.launch import address_of, run, task_count
from rowmill.kernels.jit.memory import array_address
from rowmill.kernels.keys import admission, eviction, numbering
from rowmill.kernels.keys.index import MAX_ROWS, bucket_count
from rowmill.kernels.keys.jobs import WORK_SIZE, KeyJob
from rowmill.ops import backend
from rowmill.ops.keys.eviction import COUNT, DATE, lowest_rows
from rowmill.ops.state.commit import Commit
from rowmill.ops.unique import number_values

_SALT = secrets.randbits(63)  # so that no input is slow everywhere; results do not depend on it
_QUEUED = 8  # a new queue has one row in so many
TWO_ROWS = "the key map is damaged: a key has two rows"


class Records(NamedTuple):
    """These are one table's keys. A count of 0 marks a free record."""

    rows: np.ndarray  # key, count and date of last use, for each row
    ring: np.ndarray  # key, count and number of arrival, of the keys that wait for a row
    base: int  # its first row in the stack
    min_count: int
    padding: int | None
    evict: str | None

    def ring_position(self) -> tuple[int, int]:
        """Return the place that is overwritten next, and the number of arrivals so far."""
        if not (arrivals := int(self.ring[:, DATE].max(initial=0))):
            return 0, 0
        return (int(self.ring[:, DATE].argmax()) + 1) % len(self.ring), arrivals

    def free_rows(self) -> np.ndarray:
        return np.flatnonzero(self.rows[:, COUNT] <= 0)

    def in_use(self, batch: "KeyBatch", number: int, cutoff: int) -> np.ndarray:
        """Mark the rows that are in table `number` of a batch, or were used since `cutoff`."""
        marks, rows = self.rows[:, DATE] >= cutoff, batch.rows[slice(*batch.spans[number])]
        marks[rows[rows >= 0]] = True
        return marks


class KeyBatch(NamedTuple):
    """These are int64 keys, and room for their rows. Table t has `spans[t, 0]` to `spans[t, 1]`."""

    keys: np.ndarray
    spans: np.ndarray  # contiguous, as are the others
    rows: np.ndarray
    times: np.ndarray | None = None  # how many occurrences each key stands for; by default one


class AdmissionPlan(NamedTuple):
    """This says what `plan` found, table by table."""

    due: list[int]  # keys that are to get a row
    free: list[int]  # rows
    notes: Any  # for the index's own `admit`


class CompiledIndex:
    def __init__(self, tables: Sequence[Records]) -> None:
        entries = [len(records) for table in tables for records in (table.rows, table.ring)]
        sizes = np.cumsum([0] + [bucket_count(n) * LINE for n in entries])
        self._buckets = memory.zeros(int(sizes[-1]))
        buckets, jobs = (sizes + self._buckets.ctypes.data).tolist(), []
        for number, table in enumerate(tables):
            cursor, arrivals = table.ring_position()
            job = KeyJob(
                has_padding=table.padding is not None,
                padding=table.padding or 0,
                min_count=table.min_count,
                by_count=table.evict == "lfu",
                base=table.base,
                records=table.rows.ctypes.data,
                rows=len(table.rows),
                buckets=buckets[2 * number],
                ring=table.ring.ctypes.data,
                ring_size=len(table.ring),
                ring_buckets=buckets[2 * number + 1],
                cursor=cursor,
                arrivals=arrivals,
            )
            jobs.append(job)
        self._tables, all_fields = tables, array("q", itertools.chain(*jobs))
        # Each field of all tables. After a kernel has swept the caches, NumPy's would be slower.
        view, fields = memoryview(all_fields), len(KeyJob._fields)
        self._jobs = KeyJob(*(view[field::fields] for field in range(fields)))
        self._address = address_of(all_fields)
        self._memory: dict[tuple[int, str], np.ndarray] = {}  # that the jobs point to
        tasks = min(task_count(sum(entries)), len(tables))
        if admission.build()(tasks, self._address, len(tables), _SALT):
            raise ValueError(TWO_ROWS)

    def _point_job_at(self, number: int, **arrays: np.ndarray) -> None:
        for name, own in arrays.items():
            self._memory[number, name], getattr(self._jobs, name)[number] = own, array_address(own)

    def start_learning(self) -> None:
        for number, table in enumerate(self._tables):
            free = table.free_rows().astype(np.int32)
            self._point_job_at(number, free=free, marks=memory.zeros(len(table.rows) // 8 + 1))
            self._jobs.free_count[number] = len(free)

    def _arguments(self, batch: KeyBatch, work: int = 0) -> tuple[int, ...]:
        """Return the fields of a `KeyLookup`."""
        keys, spans, rows = map(array_address, batch[:3])
        times = 0 if batch.times is None else array_address(batch.times)
        return self._address, len(self._tables), _SALT, spans, keys, rows, times, work

    def find(self, batch: KeyBatch) -> None:
        """Fill in `batch.rows`."""
        count = len(batch.keys)
        admission.find(False)(task_count(count // 2), *self._arguments(batch), count)

    def plan(self, batch: KeyBatch, learns: Sequence[bool]) -> AdmissionPlan:
        """Fill in the rows as `find` does. Until `admit`, keys that are due a row get none."""
        count = len(batch.keys)
        tasks, work = task_count(count // 2), memory.Scratch(WORK_SIZE * count + LINE)
        lookup = self._arguments(batch, work.address)
        find = admission.find(True).prepare(tasks, *lookup, count)
        tasks = len(learns) if tasks > 1 else 1  # one task must see a whole table, to write to it
        self._jobs.learns[:] = array("q", learns)
        run(find + admission.plan(batch.times is not None).prepare(tasks, *lookup))
        notes = tasks, lookup, work
        return AdmissionPlan(self._jobs.due.tolist(), self._jobs.free_count.tolist(), notes)

    def admit(
        self,
        commit: Commit,
        batch: KeyBatch,
        planned: AdmissionPlan,
        cutoffs: Sequence[int],
        now: int,
    ) -> np.ndarray:
        """Have `commit` count and date the batch's keys, and give rows to those that are due.

        There must be enough that are free, or outside the batch and last used before the table's
        cutoff. Returns the rows in their stacks, their new keys and their tables, as [3, count].
        """
        (tasks, lookup, work), tables = planned.notes, len(cutoffs)
        *firsts, total = itertools.accumulate(planned.due, initial=0)
        admitted, listed = np.empty((3, total), np.int64), 0
        if total:
            self._jobs.first[:], self._jobs.cutoff[:] = array("q", firsts), array("q", cutoffs)
            listed = array_address(admitted)
            choose = eviction.choose().prepare(tasks, *lookup, listed, total, now)
            growth = 1
            while run(choose):
                for number in itertools.compress(range(tables), self._jobs.lacking):
                    self._refill(number, planned.due[number], growth)
                growth *= 4
        launch = admission.admit(batch.times is not None).prepare(tasks, *lookup, listed, now)
        commit.launch(launch, (batch, work, admitted))
        return admitted

    def _refill(self, number: int, due: int, growth: int) -> None:
        """Give a table a new queue, `growth` times as long as usual, and an empty heap."""
        table, jobs = self._tables[number], self._jobs
        wanted = max(8 * due, len(table.rows) // _QUEUED)
        if growth > 1 and wanted * growth // 4 >= len(table.rows):
            raise RuntimeError("the key map's records changed during a lookup")
        queue, jobs.limit[number] = lowest_rows(table.rows, table.evict, wanted * growth)
        # A row has one entry at most, and only the last free rows can join those of the queue.
        heap = np.empty((len(queue) + due, 3), np.int64)
        self._point_job_at(number, queue=queue, heap=heap, free=self._free_rows(number))
        jobs.queue_end[number] = jobs.queue[number] + queue.nbytes
        jobs.heap_count[number], jobs.heap_room[number] = 0, len(heap)

    def _free_rows(self, number: int) -> np.ndarray:
        """Copy the few free rows that are left, so that the list of all can go."""
        free = self._memory[number, "free"]
        return free[len(free) - self._jobs.free_count[number] :].copy()


class Distinct(NamedTuple):
    keys: np.ndarray  # table by table
    counts: np.ndarray
    sizes: np.ndarray  # how many each table has
    inverse: np.ndarray  # for each given key, its number within its table


def distinct(keys: np.ndarray, bounds: np.ndarray, largest: np.ndarray) -> Distinct:
    """Return the distinct keys of each table, in order of first appearance.

    None exceeds `largest`.
    """
    listed, counts, inverse = (np.empty(len(keys), np.int64) for _ in range(3))
    sizes = np.zeros(len(bounds) - 1, np.int64)
    if backend.forced_portable or len(keys) > MAX_ROWS // 2:
        for table, (begin, end) in enumerate(itertools.pairwise(bounds)):
            own = torch.from_numpy(keys[begin:end])
            firsts, inverse[begin:end], times = (part.numpy() for part in number_values(own))
            place = slice(sizes.sum(), sizes.sum() + len(firsts))
            listed[place], counts[place], sizes[table] = keys[begin + firsts], times, len(firsts)
    else:
        scratch = memory.Scratch(numbering.scratch_size(int(np.diff(bounds).max())))
        numbering.number_distinct()(
            1,
            bounds=bounds.ctypes.data,
            largest=largest.ctypes.data,
            tables=len(sizes),
            salt=_SALT,
            keys=keys.ctypes.data,
            scratch=scratch.address,
            inverse=inverse.ctypes.data,
            distinct=listed.ctypes.data,
            counts=counts.ctypes.data,
            sizes=sizes.ctypes.data,
        )
    return Distinct(listed[: sizes.sum()], counts[: sizes.sum()], sizes, inverse)
