"""Timing of contestants against each other in one process."""

import statistics
import time


def race(contestants, *, calls=24, rounds=5, warmup=None, seldom=()):
    """Return each contestant's median time for a call, in milliseconds.

    `contestants` maps a name to a function of the call's number, 0 to `calls - 1`, which picks the
    batch. They take turns of `calls` calls each, so that all meet the same noise and each runs as
    it would in a loop of its own. An untimed turn of `warmup` calls (default: `calls`) comes first.
    Those named in `seldom` are so slow that they take only the first turn.
    """
    for call in contestants.values():
        for number in range(calls if warmup is None else warmup):
            call(number % calls)
    times = {name: [] for name in contestants}
    for turn in range(rounds):
        for name, call in contestants.items():
            for number in range(0 if turn and name in seldom else calls):
                start = time.perf_counter()
                call(number)
                times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}
