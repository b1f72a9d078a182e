"""The defaults for a log, which follow from its size and shape and never from the clock."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rowmill.recipes.settings import OPTIMIZERS, TrainOptions
from rowmill.recipes.tasks.retrieval.interactions import Interactions
from rowmill.recipes.tasks.supervised.planning import batch_size_for

CHOICES = ("temperature", "dim", "lr", "batch_size", "patience")

_FEW_PAIRS = 250_000
# Up to each number of pairs, the number of settings that are tried.
_TRIALS = {_FEW_PAIRS: 4, 500_000: 2}
_TEMPERATURES = (0.07, 0.1, 0.14, 0.2, 0.28, 0.4, 0.56)
_WIDE_CATALOGUE = 5000  # equally popular items, or as much entropy


def trials_for(settings: TrainOptions, pairs: int) -> int:
    """The most settings to try; 0 for one run that is not repeated."""
    if settings.search is not None:
        return settings.search
    affordable = (count for most, count in _TRIALS.items() if pairs <= most)
    return next(affordable, 0) if settings.epochs > 1 else 0


def least_gain(pairs: int) -> float:
    """The share by which an epoch must raise the validation metrics to be worth its cost."""
    return 0.001 if pairs <= _FEW_PAIRS else 0.01


def first(given: TrainOptions, interactions: Interactions) -> TrainOptions:
    """To tell more items apart takes a lower temperature, and wider tables if there is the data."""
    pairs = len(interactions.items)
    shares = np.unique(interactions.items, return_counts=True)[1] / pairs
    is_wide = np.exp(-(shares * np.log(shares)).sum()) > _WIDE_CATALOGUE
    is_small = pairs <= _FEW_PAIRS
    return replace(
        given,
        temperature=given.temperature or (0.2 if not is_wide else 0.14 if is_small else 0.1),
        dim=given.dim or (64 if is_small else 192 if is_wide else 128),
        lr=given.lr or OPTIMIZERS[given.optimizer][1],
        batch_size=given.batch_size or batch_size_for(pairs, 48),
        patience=given.patience or 2,
    )


def changes(given: TrainOptions, best: TrainOptions) -> Iterator[TrainOptions]:
    """What to try after the `best` so far, in order."""
    if given.temperature is None:
        place = _TEMPERATURES.index(best.temperature)
        for other in (place + 1, place - 1):
            if 0 <= other < len(_TEMPERATURES):
                yield replace(best, temperature=_TEMPERATURES[other])
    if given.lr is None and best.lr:
        yield from (replace(best, lr=best.lr * factor) for factor in (0.5, 2))
    if given.dim is None and best.dim and best.dim < 256:
        yield replace(best, dim=2 * best.dim)
