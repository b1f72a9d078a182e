"""The defaults, which follow from the data's size and shape and never from the clock."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.settings import OPTIMIZERS, TrainOptions

# Up to each amount of `work`, the number of settings that are tried.
_TRIALS = {4_000_000: 3, 12_000_000: 2}
_FEW_ROWS = 50_000  # Below this a tenth is too noisy to choose by, and a fifth is held out.
_WIDE = 40  # fields, past which the steps of all of them together would overshoot

# What version 0.1 stored for the options that are now left to the data.
RELEASE_DEFAULTS = {"model": "deepfm", "dense_lr": 0.002, "patience": 3}


@dataclass(frozen=True)
class TrainingPlan:
    """What is settled before the rows are encoded. An unfinished run keeps its own."""

    trials: int  # the most settings to try; 0 for a single run without a search
    share: float  # of the rows, held out for validation
    uses_all_rows: bool = False  # whether the saved model learns from the held-out rows too
    hides_ids: bool = True

    @classmethod
    def of(
        cls, settings: TrainOptions, rows: int, work: float, *, has_valid: bool, ranks: int
    ) -> "TrainingPlan":
        """`work` estimates an epoch's cost, in lookups."""
        trials = settings.search
        if ranks > 1:
            trials = 0
        elif trials is None:
            affordable = (count for most, count in _TRIALS.items() if work <= most)
            trials = next(affordable, 0) if settings.epochs > 1 else 0
        if has_valid:
            return cls(trials, 0.0)
        share = settings.valid_fraction or (0.2 if trials and rows < _FEW_ROWS else 0.1)
        return cls(trials, share, uses_all_rows=bool(trials or settings.time))

    @classmethod
    def stored_in(cls, record: Mapping[str, Any], *, has_valid: bool) -> "TrainingPlan":
        """From a description's record of training. Version 0.1 had one plan, and stored none."""
        if "plan" in record:
            return cls(**record["plan"])
        share = record.get("settings", {}).get("valid_fraction") or 0.1
        return cls(0, 0.0 if has_valid else share, hides_ids=False)


def work_of(rows: int, lookups: int, outputs: int) -> float:
    """The dense layers cost a row about as much as twenty lookups."""
    return lookups + rows * (20 + outputs / 4)


class Candidate(NamedTuple):
    settings: TrainOptions  # with nothing left to the data but the architecture's widths
    pairs: bool = False  # whether pairs of columns are features


def single(settings: TrainOptions, schema: Schema, rows: int) -> TrainOptions:
    """The settings for a run without a search."""
    own = _with_rates(replace(settings, model=settings.model or "deepfm"), schema, rows, pairs=0)
    # A step of the smallest models is mostly overhead, and many rows leave them steps enough.
    is_light = own.model == "linear" and schema.label.outputs == 1 and not _has_text(schema)
    usual = 8192 if is_light and rows >= 256 * 8192 else batch_size_for(rows, 128)
    return replace(own, batch_size=settings.batch_size or usual, patience=settings.patience or 3)


def rate_share(done: float) -> float:
    """Of the learning rates, when this share of an epoch without a search is done.

    At a steady rate the weights end wherever the last batches threw them. So the rates fall to 0
    in an epoch's second half, before the model is validated and saved.
    """
    return min(2 * (1 - done), 1.0)


def as_released(settings: TrainOptions, rows: int) -> TrainOptions:
    """The settings with which version 0.1 would have gone on."""
    defaults: dict[str, Any] = RELEASE_DEFAULTS | {
        "lr": OPTIMIZERS[settings.optimizer][1],
        "batch_size": batch_size_for(rows, 128),
    }
    return replace(settings, **{k: v for k, v in defaults.items() if getattr(settings, k) is None})


def candidates(
    given: TrainOptions,
    schema: Schema,
    rows: int,
    pairs: int,
    best: Candidate | None,
    epochs: float,
) -> Iterator[Candidate]:
    """What to try, in order: the kinds of model, then changes to the `best` so far.

    `pairs` is the number of pairs of columns worth trying, and `epochs` is how many `best` needed.
    """
    batch_size = given.batch_size or batch_size_for(rows, 48)
    base = replace(given, batch_size=batch_size, patience=given.patience or 1)

    def of(model: str, pairs: int = 0) -> Candidate:
        own = _with_rates(replace(base, model=model), schema, rows, pairs)
        return Candidate(own, bool(pairs))

    yield of(given.model or "deepfm")
    if given.model is None and given.hidden is None:
        yield of("linear", pairs)
        yield of("linear")
    if best is None:
        return
    if given.lr is None:
        assert best.settings.lr is not None
        # A model that was at its best almost at once has had too high a rate.
        for factor in (1 / 3, 3) if epochs <= 2 else (3, 1 / 3):
            yield Candidate(
                replace(best.settings, lr=_round(best.settings.lr * factor)), best.pairs
            )
    if given.model is None:
        yield of("dcn")
    if given.dim is None and given.vectors is None and best.settings.model != "linear":
        wider = 128 if _has_text(schema) else 32
        yield Candidate(replace(best.settings, dim=wider), best.pairs)


def _with_rates(settings: TrainOptions, schema: Schema, rows: int, pairs: int) -> TrainOptions:
    """Every field moves the output at each step, so the more there are, the lower the rates.

    A deep model overfits few rows at the rate that suits many. The more fields it has, the less
    that rate may grow.
    """
    fields = len(schema.features) + pairs
    scale = 1 / math.sqrt(fields)
    if settings.model != "linear" and not _has_text(schema):
        scale *= min(max(math.sqrt(rows / 40_000), 0.5), max(8 * scale, 1))
    narrowing = min(_WIDE / fields, 1)
    rate = OPTIMIZERS[settings.optimizer][1] * min(scale, math.sqrt(narrowing))
    if settings.model == "linear":
        dense_rate = 0.005 if _has_text(schema) else 0.002
    else:
        dense_rate = 0.002 * narrowing
    return replace(
        settings, lr=settings.lr or _round(rate), dense_lr=settings.dense_lr or _round(dense_rate)
    )


def _has_text(schema: Schema) -> bool:
    return any(feature.column.kind == "text" for feature in schema.tokens)


def _round(rate: float) -> float:
    return float(f"{rate:.2g}")


def batch_size_for(rows: int, steps: int) -> int:
    """A power of two that leaves an epoch at least this many steps, and under twice as many."""
    return min(max(2 ** int(math.log2(max(rows / steps, 1))), 16), 4096)
