"""Popularity that fades with time, and the choice of its half-life."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from rowmill.recipes.settings import DURATION_UNITS, duration_of
from rowmill.recipes.tasks.retrieval.interactions import Events, strengths_of

SLOWER = 8  # A second count fades this many times more slowly.
# A half-life is judged on how well it foretells each of these parts of the events.
_FUTURES = (0.8, 0.85, 0.9, 0.95, 1.0)
_HALVINGS = range(1, 11)  # of the log's span, each of which is tried
_ALL_TIME_SHARE = 0.5  # in the mixture that is judged, so that no one surprise decides
# Between 1973 and 2286, a time since 1970 shows whether it counts seconds or a fraction of one.
_EPOCH_SECONDS = 1e8, 1e10
_CALENDAR_FORMS = {8: "%Y%m%d", 14: "%Y%m%d%H%M%S"}  # by their number of digits
_STRAY_SPANS = 3  # A time this many spans away from the middle nine tenths is a mistake.
_FEWEST_FORETOLD = 20  # events, to tell half-lives apart


class HalfLife(NamedTuple):
    length: float  # in the unit of the times
    helps: bool  # whether it foretells the future better than all-time popularity does


def with_calendar_numbers_read(times: np.ndarray) -> np.ndarray:
    """Return seconds since 1970 if all the times are dates such as 20240131, and else the times."""
    for digits, form in _CALENDAR_FORMS.items():
        years = times // 10 ** (digits - 4)
        if len(times) and years.min() >= 1970 and years.max() < 2100 and not (times % 1).any():
            text = pl.Series(times.astype(np.int64)).cast(pl.String)
            if not (dates := text.str.to_datetime(form, strict=False)).has_nulls():
                return dates.dt.epoch("s").to_numpy().astype(np.float64)
    return times


def _plausible(times: np.ndarray, slack: float = 0.0) -> np.ndarray:
    """Leave out the times that lie far from the rest, as mistyped dates and placeholders do."""
    low, high = np.quantile(times, [0.05, 0.95], method="lower")
    reach = _STRAY_SPANS * (high - low) + slack
    return times[(times >= low - reach) & (times <= high + reach)]


def now_of(times: np.ndarray, half_life: float) -> float:
    """Return the latest of the times, which a few mistyped dates must not move."""
    return float(np.quantile(_plausible(times, SLOWER * half_life), 0.999, method="higher"))


def faded(age: np.ndarray | float, half_life: float) -> np.ndarray:
    """Return what is left after this time, under the half-life and under the slower one."""
    return np.exp2(-np.maximum(age, 0)[..., None] / np.array([half_life, SLOWER * half_life]))


def choose(events: Events, given: str | float | None) -> HalfLife | None:
    """Take the `given` half-life, or the one that best foretells the log's latest events."""
    amount, unit = (None, "") if given in (None, "none") else duration_of(given)
    if amount is not None:
        return HalfLife(amount * _unit_length(unit, events.times), helps=True)
    first, *cuts = np.quantile(_plausible(events.times), [0.001, *_FUTURES], method="lower")
    lengths = [float((cuts[-1] - first) / 2**n) for n in _HALVINGS]
    if cuts[-1] <= first:
        return None
    windows = [_likelihoods(events, *own, [*lengths, math.inf]) for own in itertools.pairwise(cuts)]
    *faded_ones, all_time = np.hstack(windows)
    if not len(all_time):
        return None
    tried = dict(zip(lengths, faded_ones, strict=True))
    best = max(tried, key=lambda length: tried[length].mean())
    gains = tried[best] - all_time
    error = gains.std() / math.sqrt(len(gains))
    is_clear = len(gains) >= _FEWEST_FORETOLD and gains.mean() > 2 * error
    return HalfLife(best, helps=given is None and bool(is_clear))


def _likelihoods(events: Events, cut: float, end: float, lengths: Sequence[float]) -> np.ndarray:
    """Return [half-lives, events]: the log-likelihood of each event's item, from `cut` to `end`."""
    past, size = events.take(events.times <= cut), events.items.max() + 1
    strengths, future = (
        strengths_of(past.amounts),
        events.items[(events.times > cut) & (events.times <= end)],
    )

    def shares(half_life: float) -> np.ndarray:
        counts = np.bincount(past.items, strengths * np.exp2((past.times - cut) / half_life), size)
        return counts[future] / max(counts.sum(), 1e-30)

    all_time, recent = shares(math.inf), np.array(list(map(shares, lengths)))
    return np.log((_ALL_TIME_SHARE * all_time + (1 - _ALL_TIME_SHARE) * recent)[:, all_time > 0])


def _ticks_a_second(times: np.ndarray) -> float | None:
    middle, (low, high) = np.median(times), _EPOCH_SECONDS
    return next((ticks for ticks in (1, 1e3, 1e6, 1e9) if low <= middle / ticks < high), None)


def _unit_length(unit: str, times: np.ndarray) -> float:
    if not unit:
        return 1.0
    if (ticks := _ticks_a_second(times)) is None:
        raise ValueError(
            "the times are neither dates nor counted from 1970, so give --half-life as a plain "
            "number in their own unit"
        )
    return DURATION_UNITS[unit] * ticks


def spelled(half_life: float, now: float) -> str:
    """Return the half-life as `--half-life` takes it."""
    if (ticks := _ticks_a_second(np.array([now]))) is None:
        return f"{half_life:.3g}"
    seconds = half_life / ticks
    unit = next((unit for unit in "dhm" if seconds >= DURATION_UNITS[unit]), "s")
    return f"{float(f'{seconds / DURATION_UNITS[unit]:.3g}'):g}{unit}"
