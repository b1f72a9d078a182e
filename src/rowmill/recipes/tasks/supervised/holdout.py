"""Which rows are held out for validation."""

import numpy as np


def at_random(places: np.ndarray, share: float, seed: int) -> np.ndarray:
    """For rows' places in all the input, whether each is held out.

    One random row is taken from every stretch of `1 / share` rows. So even a small or sorted file
    gives up its exact share of each class, and the choice does not depend on how it was chunked.
    """
    if not share:
        return np.zeros(len(places), dtype=bool)
    stretch = np.floor(places * share)
    first, end = np.ceil(stretch / share), np.ceil((stretch + 1) / share)
    return places == first + np.floor(uniform(stretch, seed) * (end - first))


def latest(times: np.ndarray, share: float) -> np.ndarray:
    """For all rows' times, whether each is among the latest. Of equal times the last rows are."""
    held = np.zeros(len(times), bool)
    held[np.argsort(times, kind="stable")[len(times) - round(len(times) * share) :]] = True
    return held


def later_half(times: np.ndarray, share: float) -> np.ndarray:
    """For the `latest` rows, in their order, whether each is among the later half of them."""
    return latest(times[latest(times, share)], 0.5)


def uniform(numbers: np.ndarray, seed: int) -> np.ndarray:
    """A value in [0, 1) for each number, from the SplitMix64 generator's mixing function."""
    x = (numbers.astype(np.uint64) + np.uint64((seed << 32) + 1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (x >> np.uint64(11)) / 2.0**53
