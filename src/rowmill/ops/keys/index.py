"""Finding and entering raw keys, on the kernels. `portable` is the readable twin.

Learning from a batch changes the records only in one commit, so that an error or an interrupt
leaves them as they were. `plan` says which keys are due a row, and `admit` is given those rows.
"""

import itertools
import operator
import secrets
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from rowmill.kernels.jit import memory
from rowmill.kernels.jit.launch import task_count
from rowmill.kernels.keys import index as kernels
from rowmill.kernels.keys import numbering
from rowmill.kernels.keys.index import KeyJob
from rowmill.ops import backend
from rowmill.ops.state.commit import Commit
from rowmill.ops.unique import number_values

KEY, COUNT, DATE = range(3)  # the columns of a table's records
_JOB = np.dtype([(name, np.int64) for name in KeyJob._fields])
_PER_CALL = ("begin", "end", "learns", "missed", "newcomers", "due", "targets")
_SALT = secrets.randbits(63)  # so that no input is slow everywhere; results do not depend on it
TWO_ROWS = "the key map is damaged: a key has two rows"


class Records(NamedTuple):
    """One table's keys. A count of 0 marks a free record."""

    rows: np.ndarray  # key, count and date of last use, for each row
    ring: np.ndarray  # key, count and number of arrival, of the keys that wait for a row
    marks: np.ndarray  # from `new_marks`: for each row, the last attempt whose batch had its key
    min_count: int
    padding: int | None

    def ring_position(self) -> tuple[int, int]:
        """The place that is overwritten next, and the number of arrivals so far."""
        if not (arrivals := int(self.ring[:, DATE].max(initial=0))):
            return 0, 0
        return (int(self.ring[:, DATE].argmax()) + 1) % len(self.ring), arrivals


def new_marks(rows: int) -> np.ndarray:
    """The kernels also write to a spare place before the first."""
    return memory.zeros(4 * (rows + 1)).view(np.int32)[1:]


class KeyBatch(NamedTuple):
    """Int64 keys, and room for their rows. Table t has `spans[t, 0]` to `spans[t, 1]`."""

    keys: np.ndarray
    spans: np.ndarray
    rows: np.ndarray
    times: np.ndarray | None = None  # how many occurrences each key stands for; by default one


class _Search(NamedTuple):
    """What `CompiledIndex.find` leaves for the steps that follow."""

    jobs: np.ndarray
    newcomers: memory.Scratch | None  # unless every key has a row


class CompiledIndex:
    def __init__(self, tables: Sequence[Records]) -> None:
        entries = [len(records) for table in tables for records in (table.rows, table.ring)]
        sizes = np.cumsum([0] + [kernels.slot_count(n) * kernels.SLOT_SIZE for n in entries])
        self._slots = memory.zeros(int(sizes[-1]))
        slots = (sizes + self._slots.ctypes.data).tolist()
        self._jobs = np.zeros(len(tables), _JOB)
        for number, table in enumerate(tables):
            cursor, arrivals = table.ring_position()
            self._jobs[number] = KeyJob(
                has_padding=table.padding is not None,
                padding=table.padding or 0,
                min_count=table.min_count,
                records=table.rows.ctypes.data,
                rows=len(table.rows),
                slots=slots[2 * number],
                marks=table.marks.ctypes.data,
                ring=table.ring.ctypes.data,
                ring_size=len(table.ring),
                ring_slots=slots[2 * number + 1],
                cursor=cursor,
                arrivals=arrivals,
                **dict.fromkeys(_PER_CALL, 0),
            )
        self._tables = tables  # keeps their memory alive
        tasks = min(task_count(sum(entries)), len(tables))
        if kernels.build()(tasks, self._jobs.ctypes.data, len(tables), _SALT):
            raise ValueError(TWO_ROWS)

    def find(self, batch: KeyBatch) -> _Search:
        """Fill in `batch.rows`."""
        jobs, count = self._jobs.view(np.int64).copy().view(_JOB), len(batch.keys)
        jobs["begin"], jobs["end"] = batch.spans.T
        missed = kernels.find()(
            task_count(count // 2),
            jobs=jobs.ctypes.data,
            tables=len(jobs),
            salt=_SALT,
            keys=batch.keys.ctypes.data,
            count=count,
            out=batch.rows.ctypes.data,
        )
        return _Search(jobs, memory.Scratch(kernels.NEWCOMER_SIZE * count) if missed else None)

    def plan(
        self, batch: KeyBatch, search: _Search, learns: Sequence[bool], attempt: int
    ) -> dict[int, np.ndarray]:
        """The keys that are due a row, by table. Until `admit`, they have rows below 0."""
        jobs, newcomers = search
        jobs["learns"] = learns
        if newcomers is None:
            return {}
        scratch = memory.Scratch(3 * kernels.SLOT_SIZE * len(batch.keys))
        due_keys = np.empty(len(batch.keys), np.int64)
        kernels.plan(batch.times is not None)(
            _tasks(batch, jobs),
            jobs=jobs.ctypes.data,
            tables=len(jobs),
            salt=_SALT,
            keys=batch.keys.ctypes.data,
            times=_times(batch),
            out=batch.rows.ctypes.data,
            newcomers=newcomers.address,
            due_keys=due_keys.ctypes.data,
            scratch=scratch.address,
            attempt=attempt,
        )
        lists = enumerate(zip(jobs["begin"].tolist(), jobs["due"].tolist(), strict=True))
        return {number: due_keys[first : first + due] for number, (first, due) in lists if due}

    def admit(
        self,
        commit: Commit,
        batch: KeyBatch,
        search: _Search,
        targets: dict[int, np.ndarray],
        now: int,
    ) -> None:
        """Have `commit` count and date the batch's keys, and give these rows to those due."""
        jobs, newcomers = search
        tasks, rows = _tasks(batch, jobs), batch.rows.ctypes.data
        shared = {"jobs": jobs.ctypes.data, "tables": len(jobs), "out": rows, "now": now}
        touch = kernels.touch(batch.times is not None)
        commit.launch(touch.prepare(tasks, times=_times(batch), **shared), (search, batch))
        if newcomers is None:
            return
        jobs["targets"][list(targets)] = [own.ctypes.data for own in targets.values()]
        admit = kernels.admit().prepare(tasks, salt=_SALT, newcomers=newcomers.address, **shared)
        commit.launch(admit, targets)
        for field in ("cursor", "arrivals"):
            commit.call(operator.setitem, self._jobs, field, jobs[field])


def _tasks(batch: KeyBatch, jobs: np.ndarray) -> int:
    """One task must see a whole table, since it writes to it."""
    return len(jobs) if task_count(len(batch.keys) // 2) > 1 else 1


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
