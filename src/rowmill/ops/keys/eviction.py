"""Which rows a table gives to new keys: free ones, then exactly the least recently or often used.

Ties go to the smaller key, so the choice does not depend on how rows happen to be numbered.
"""

from typing import NamedTuple

import numpy as np

from rowmill.kernels.keys.rows import DATE_BITS, MOST_COUNTED, find_ready
from rowmill.ops import backend
from rowmill.ops.keys.index import COUNT, DATE, KEY, Records

_NONE = np.empty(0, np.int64)


def priorities(records: np.ndarray, evict: str | None) -> np.ndarray:
    """The lowest goes first. A row's priority only rises while its key stays."""
    if evict != "lfu":
        return records[:, DATE]
    return np.minimum(records[:, COUNT], MOST_COUNTED) << DATE_BITS | records[:, DATE]


class Spared(NamedTuple):
    """The rows that must stay: those used since `floor`, and those that `attempt` has marked."""

    floor: int
    attempt: int


class Supply:
    """Keeps a sorted queue of the lowest rows, so that a step need not scan the table.

    Every row whose priority is at most `_limit` is either in the queue, under a priority that may
    have risen since, or in `_aside`.
    """

    def __init__(self, records: Records, evict: str | None) -> None:
        self._records, self._marks, self._evict = records.rows, records.marks, evict
        self._free = np.flatnonzero(records.rows[:, COUNT] <= 0).astype(np.int32)
        self._queue = self._queued = self._aside = _NONE
        self._limit = 0

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int, spared: Spared) -> np.ndarray:
        """`count` rows that are not spared. There must be enough. Marked rows are then used."""
        rows, self._free = self._free[:count].astype(np.int64), self._free[count:]
        if len(rows) < count:
            self._free = self._free.copy()  # lets go of the memory
            rows = np.concatenate([rows, self._victims(count - len(rows), spared)])
        if self._evict == "lfu" and self._limit:  # a newcomer may rank below the whole queue
            self._aside = np.concatenate([self._aside, rows])
        return rows

    def _may_go(self, rows: np.ndarray | slice, records: np.ndarray, spared: Spared) -> np.ndarray:
        return (records[:, DATE] < spared.floor) & (self._marks[rows] != spared.attempt)

    def _victims(self, count: int, spared: Spared) -> np.ndarray:
        ready = self._ready(count, spared)
        if ready is None or len(self._aside) > len(self._queue) + 16 * count:
            self._refill(count, spared)
            ready = self._ready(count, spared)
        assert ready is not None
        end = ready[-1] + 1
        # Under LRU, rows that have been used since they were queued are above the limit.
        if (self._evict == "lru" and not len(self._aside)) or self._set_aside(ready, spared):
            victims = self._queue[ready]
        else:
            victims, end = self._merge_aside(ready, spared)
        self._queue, self._queued = self._queue[end:], self._queued[end:]
        return victims

    def _ready(self, count: int, spared: Spared) -> np.ndarray | None:
        """The first `count` places in the queue whose rows are as they were, and may go."""
        if backend.forced_portable:
            records = self._records.take(self._queue, 0)
            same = priorities(records, self._evict) == self._queued
            ready = np.flatnonzero(same & self._may_go(self._queue, records, spared))[:count]
            return ready if len(ready) == count else None
        ready = np.empty(count, np.int64)
        found = find_ready(self._evict == "lfu")(
            1,
            records=self._records.ctypes.data,
            queue=self._queue.ctypes.data,
            queued=self._queued.ctypes.data,
            length=len(self._queue),
            floor=spared.floor,
            marks=self._marks.ctypes.data,
            attempt=spared.attempt,
            wanted=count,
            out=ready.ctypes.data,
        )
        return ready if found == count else None

    def _set_aside(self, ready: np.ndarray, spared: Spared) -> bool:
        """Put aside the rows passed over in the queue, unless any may go before a ready one."""
        rows = np.concatenate([np.delete(self._queue[: ready[-1] + 1], ready), self._aside])
        records = self._records.take(rows, 0)
        ranks = priorities(records, self._evict)
        if ((ranks <= self._queued[ready[-1]]) & self._may_go(rows, records, spared)).any():
            return False
        self._aside = rows[ranks <= self._limit]
        return True

    def _merge_aside(self, ready: np.ndarray, spared: Spared) -> tuple[np.ndarray, int]:
        """The lowest of the queue's head and the rows aside, and how much of the queue is done."""
        rows = np.sort(np.concatenate([self._queue[: ready[-1] + 1], self._aside]))
        rows = rows[np.diff(rows, prepend=-1) != 0]
        records = self._records.take(rows, 0)
        ranks = priorities(records, self._evict)
        lower = ranks <= self._queued[ready[-1]]
        rivals = np.flatnonzero(lower & self._may_go(rows, records, spared))
        order = rivals[_in_order(ranks[rivals], records[rivals, KEY])]
        stays = np.ones(len(rows), bool)
        stays[order[: len(ready)]] = False
        queued = np.searchsorted(rows, self._queue[ready])
        passed_over = stays[queued]
        stays[queued] = False
        self._aside = rows[stays & (ranks <= self._limit)]
        end = ready[passed_over.argmax()] if passed_over.any() else ready[-1] + 1
        return rows[order[: len(ready)]], end

    def _refill(self, count: int, spared: Spared) -> None:
        records = self._records
        ranks, used = priorities(records, self._evict), records[:, COUNT] > 0
        candidates = ranks[used & self._may_go(slice(None), records, spared)]
        size = min(max(8 * count, len(records) // 16), len(candidates))
        candidates.partition(size - 1)
        self._limit = int(candidates[size - 1])
        rows = np.flatnonzero(used & (ranks <= self._limit))
        self._queue = rows[_in_order(ranks[rows], records[rows, KEY])]
        self._queued, self._aside = ranks[self._queue], _NONE


def _in_order(ranks: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """As `np.lexsort((keys, ranks))`, but on NumPy's vectorised sorts."""
    by_key = keys.argsort()
    levels = np.unique(ranks[by_key], return_inverse=True)[1]
    return by_key[(levels << 31 | np.arange(len(keys))).argsort()]
