"""The order in which a full table gives up its rows: exactly the least recently or often used.

Ties go to the smaller key, so the choice does not depend on how rows happen to be numbered.
"""

import numpy as np

from rowmill.kernels.keys.eviction import DATE_BITS, MOST_COUNTED

KEY, COUNT, DATE = range(3)  # the columns of a table's records
_SAMPLE = 4096  # rows from which a limit is estimated


def priorities(records: np.ndarray, evict: str | None) -> np.ndarray:
    """Return the rows' priorities, of which the lowest goes first. They only rise."""
    if evict != "lfu":
        return records[:, DATE]
    return np.minimum(records[:, COUNT], MOST_COUNTED) << DATE_BITS | records[:, DATE]


def lowest_rows(records: np.ndarray, evict: str | None, wanted: int) -> tuple[np.ndarray, int]:
    """Return about `wanted` of the rows in use, in order, and the priority up to which that is all.

    Each is given as its priority, key and number.
    """
    step = max(1, min(len(records) // _SAMPLE, wanted // 16))
    sample = records[::step]
    ranks = priorities(sample, evict)[sample[:, COUNT] > 0]
    if wanted < len(records) and wanted // step < len(ranks):
        limit = int(np.partition(ranks, wanted // step)[wanted // step])
    else:
        limit = int(priorities(records, evict).max())
    rows = np.flatnonzero(_within(records, evict, limit))
    entries = records.take(rows, 0)
    if not (used := entries[:, COUNT] > 0).all():
        entries, rows = entries[used], rows[used]
    ranks, keys = priorities(entries, evict).copy(), entries[:, KEY].copy()
    entries[:, 0], entries[:, 1], entries[:, 2] = ranks, keys, rows
    return entries.take(in_order(ranks, keys), 0), limit


def _within(records: np.ndarray, evict: str | None, limit: int) -> np.ndarray:
    """Compute `priorities(...) <= limit` without making an int64 for each row."""
    count, date = divmod(limit, 2**DATE_BITS)
    if evict != "lfu" or count == MOST_COUNTED:
        return priorities(records, evict) <= limit
    counts = records[:, COUNT]
    return (counts < count) | ((counts == count) & (records[:, DATE] <= date))


def in_order(ranks: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Compute `np.lexsort((keys, ranks))` on NumPy's vectorised sorts."""
    by_key, levels = keys.argsort(), ranks - ranks.min(initial=2**63 - 1)
    if levels.max(initial=0) >> 32:
        levels = np.unique(ranks).searchsorted(ranks)
    places = levels.take(by_key) << 31 | np.arange(len(keys))
    places.sort()
    return by_key.take(places & 2**31 - 1)
