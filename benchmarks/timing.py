"""Timing of contestants against each other in one process."""

import operator
import statistics
import time


class Figure(float):
    """The median of a measurement's rounds. Figures divide round by round, so noise cancels."""

    def __new__(cls, rounds):
        rounds = [float(value) for value in rounds]
        figure = super().__new__(cls, statistics.median(rounds))
        figure.rounds = rounds
        return figure

    def __reduce__(self):
        return Figure, (self.rounds,)

    def __mul__(self, factor):
        return Figure(value * factor for value in self.rounds)

    __rmul__ = __mul__

    def __truediv__(self, other):
        if len(getattr(other, "rounds", ())) == len(self.rounds):
            return Figure(map(operator.truediv, self.rounds, other.rounds))
        return self * (1 / other)

    def __str__(self):
        spread = f" ({min(self.rounds):.3g}-{max(self.rounds):.3g})" * (len(self.rounds) > 1)
        return f"{float(self):.4g}{spread}"


def geometric_mean(figures):
    return Figure(map(statistics.geometric_mean, zip(*(f.rounds for f in figures), strict=True)))


def race(contestants, *, calls=24, rounds=5, warmup=None, seldom=()):
    """Return each contestant's time for a call, in milliseconds: a `Figure` of its turns' medians.

    `contestants` maps a name to a function of the call's number, 0 to `calls - 1`, which picks the
    batch. They take turns of `calls` calls each, so that all meet the same noise and each runs as
    it would in a loop of its own. An untimed turn of `warmup` calls (default: `calls`) comes first.
    Those named in `seldom` are so slow that they take only the first turn.
    """
    for call in contestants.values():
        for number in range(calls if warmup is None else warmup):
            call(number % calls)
    turns = {name: [] for name in contestants}
    for turn in range(rounds):
        for name, call in contestants.items():
            if not (turn and name in seldom):
                turns[name].append(statistics.median(_time(call, n) for n in range(calls)))
    return {name: 1e3 * Figure(medians) for name, medians in turns.items()}


def _time(call, number):
    start = time.perf_counter()
    call(number)
    return time.perf_counter() - start
