"""The sums in rows' fingerprints. `recipes.data.features.fingerprints` has the plain twin."""

import sys

from rowmill.kernels.jit.code import F64, I64, Value, in_groups, load, select, store, vector
from rowmill.kernels.jit.launch import Task, kernel


@kernel
def add_hashes(
    of_numbers: bool, /, task: Task, values: Value, count: Value, multiplier: Value, total: Value
) -> None:
    """Add each 64-bit hash, or the hash of each float64, times the multiplier to its total."""
    for group in in_groups(0, count, 8):
        at, kind = 8 * group[0], vector(I64, len(group))
        hashes = load(values + at, kind)
        if of_numbers:
            numbers, lowest = hashes.view(F64), -sys.float_info.max
            hashes = (select(numbers > lowest, numbers, lowest) + 0.0).view(I64)
            hashes ^= hashes >> 32
        store(total + at, load(total + at, kind) + hashes * multiplier)
