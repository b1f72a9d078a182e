"""Which tables `placement="auto"` leaves whole, and on which rank.

A whole table needs one sum sent for each bag, where one that is cut by row needs one from every
rank. But a step takes as long as the busiest rank, so tables are cut until the rest balance.
"""

import collections
from collections.abc import Sequence

import numpy as np

from rowmill.ops.layout import Feature

# How far above the mean of the ranks the largest share may be.
_MEMORY_SLACK, _WORK_SLACK = 1.1, 1.2


def choose_whole_tables(
    features: Sequence[Feature], replicated: set[str], size: int
) -> dict[str, int]:
    """Return the rank of each table that stays whole. Every rank gets some rows of each stack.

    Raw keys are always spread by hash: their rows are fetched, so whole tables gain nothing.
    """
    stacks: dict[int, collections.Counter[Feature]] = collections.defaultdict(collections.Counter)
    for feature in features:
        if feature.table not in replicated:
            stacks[feature.stack][feature._replace(name="")] += 1
    return {name: rank for own in stacks.values() for name, rank in _balance(own, size).items()}


def _balance(uses: collections.Counter[Feature], size: int) -> dict[str, int]:
    """Cut as few of a stack's tables as will do. A table's work is its number of features."""
    rows, work = sum(table.rows for table in uses), uses.total()
    whole = sorted((t for t in uses if not t.allows_absent), key=lambda table: -table.rows)
    while whole:
        held = np.full(size, (rows - sum(table.rows for table in whole)) / size)
        busy = np.full(size, (work - sum(uses[table] for table in whole)) / size)
        homes = {}
        for table in whole:
            has_time = busy + uses[table] <= _WORK_SLACK * work / size
            rank = int(np.where(has_time, held, np.inf).argmin())
            if not has_time[rank]:
                break
            homes[table.table] = rank
            held[rank] += table.rows
            busy[rank] += uses[table]
        if len(homes) == len(whole) and held.min() and held.max() <= _MEMORY_SLACK * rows / size:
            return homes
        whole.remove(max(whole, key=lambda table: max(table.rows / rows, uses[table] / work)))
    return {}
