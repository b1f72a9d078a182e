"""The defaults for a log, which follow from its size and never from the clock."""

from collections.abc import Iterator
from dataclasses import replace

from rowmill.recipes.settings import OPTIMIZERS, TrainOptions
from rowmill.recipes.training.planning import batch_size_for

# Up to each number of pairs, the number of settings that are tried.
_TRIALS = {250_000: 3, 500_000: 2}
_FEW_PAIRS = 250_000
CHOICES = ("temperature", "dim", "lr", "weight_decay", "batch_size", "patience")


def trials_for(settings: TrainOptions, pairs: int) -> int:
    """The most settings to try; 0 for one run that is not repeated."""
    if settings.search is not None:
        return settings.search
    affordable = (count for most, count in _TRIALS.items() if pairs <= most)
    return next(affordable, 0) if settings.epochs > 1 else 0


def candidates(
    given: TrainOptions, pairs: int, best: TrainOptions | None
) -> Iterator[TrainOptions]:
    """What to try, in order: temperatures, then changes to the `best` so far.

    A sparse or small log says little about each user, and wants a high temperature.
    """
    is_small, is_default = pairs <= _FEW_PAIRS, given.optimizer == TrainOptions.optimizer
    base = replace(
        given,
        dim=given.dim or (64 if is_small else 128),
        lr=given.lr or OPTIMIZERS[given.optimizer][1],
        weight_decay=0.01 if given.weight_decay is None and is_default else given.weight_decay,
        batch_size=given.batch_size or batch_size_for(pairs, 48),
        patience=given.patience or 2,
    )
    for temperature in (0.2, 0.4, 0.1) if is_small else (0.1, 0.2, 0.4):
        yield replace(base, temperature=given.temperature or temperature)
    if best is None:
        return
    assert best.dim is not None
    assert best.lr is not None
    if given.dim is None:
        yield replace(best, dim=2 * base.dim)  # type: ignore[operator]
    for factor in (0.5, 2) if given.lr is None else ():
        yield replace(best, lr=best.lr * factor)
