"""The defaults, which follow from the data's size and shape and never from the clock."""

import math
from collections.abc import Iterator
from dataclasses import replace

from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.models.folder.record import Choices, RunPlan, SearchTrial
from rowmill.recipes.settings import DAMPED, OPTIMIZERS, TrainOptions
from rowmill.recipes.tasks.base import Stage, TrainingJob, task_of
from rowmill.recipes.tasks.schedule import Decay, TrainingSchedule, batch_size_for, patience_for

# Up to each amount of `work`, the number of settings that are tried.
_TRIALS = {4_000_000: 4, 25_000_000: 2}
_FEW_ROWS = 50_000  # Below this a tenth is too noisy to choose by, and a fifth is held out.
_WIDE = 40  # fields, past which the steps of all of them together would overshoot
# In a search, weight decay shrinks the tables' rows by about this share in each epoch.
_DECAY, _MOST_DECAY = 1 / 3, 0.3

_CHOICES = ("model", "dim", "lr", "dense_lr", "batch_size", "patience")  # may be left to the data


def plan_for(job: TrainingJob, rows: int, work: float) -> RunPlan:
    """`work` estimates an epoch's cost, in lookups."""
    settings = job.settings
    trials = settings.trials_for(work, _TRIALS) if job.ranks.size == 1 else 0
    if job.valid is not None:
        return RunPlan(trials)
    share = settings.valid_fraction or (0.2 if trials and rows < _FEW_ROWS else 0.1)
    return RunPlan(trials, share, uses_all_rows=bool(trials or settings.time))


def work_of(rows: int, lookups: int, outputs: int) -> float:
    """The dense layers cost a row about as much as twenty lookups."""
    return lookups + rows * (20 + outputs / 4)


def schedule(
    plan: RunPlan, stage: Stage, settings: TrainOptions, steps: int, outputs: int
) -> TrainingSchedule:
    """A search averages the weights. A single run, which may be large, lets its rates fall."""
    assert settings.patience is not None
    if stage in (Stage.REHEARSAL, Stage.FINE_TUNE):
        return TrainingSchedule(1, Decay.EACH_EPOCH)
    if not plan.trials:
        patience = settings.patience
        return TrainingSchedule(
            settings.epochs, Decay.EACH_EPOCH, patience=patience, min_gain=0.001, slowdown=0.3
        )
    return TrainingSchedule(
        settings.epochs,
        snapshots=16,
        checks=4 if outputs <= 20 else 1,
        patience=patience_for(settings.patience, steps),
        min_gain=0.0005,
    )


def single(given: TrainOptions, schema: Schema, rows: int) -> Choices:
    """Choose the settings for a run without a search."""
    model = given.model or "deepfm"
    # A step of the smallest models is mostly overhead, and many rows leave them steps enough.
    is_light = model == "linear" and schema.label.outputs == 1 and not _has_text(schema)
    usual = 8192 if is_light and rows >= 256 * 8192 else batch_size_for(rows, 128)
    sizes = {"batch_size": given.batch_size or usual, "patience": given.patience or 3}
    return _with_rates(replace(given, model=model), schema, rows, pairs=0) | sizes


def candidates(
    given: TrainOptions, schema: Schema, rows: int, pairs: int, best: SearchTrial | None
) -> Iterator[Choices]:
    """Yield the kinds of model, and then changes to the `best` trial so far.

    `pairs` is the number of pairs of columns that are worth trying.
    """
    batch_size = given.batch_size or batch_size_for(rows, 48)
    base = replace(given, batch_size=batch_size, patience=given.patience or 1)
    steps = rows / batch_size

    def of(model: str, pairs: int = 0) -> Choices:
        chosen = _with_rates(replace(base, model=model), schema, rows, pairs)
        if model != "linear" and _may_choose_decay(given, schema):
            chosen["weight_decay"] = _round(min(_DECAY / (chosen["lr"] * steps), _MOST_DECAY))
        return chosen

    def at_rate(chosen: Choices, rate: float) -> Choices:
        chosen = chosen | {"lr": _round(rate)}
        if chosen.get("optimizer") == DAMPED:
            chosen["weight_decay"] = _round(_DECAY * chosen["batch_size"] / (rate * rows))
        return chosen

    def penalised(pairs: int) -> Choices:
        """Return a linear model that ends about where one with an L2 penalty would.

        The higher the rate, the weaker that penalty. A number's weights are smaller than a logit's.
        The rule's steps grow with the batch, so it needs fewer, if the last layer keeps up.
        """
        scale = 2.0 if task_of(schema).objective == "logloss" else 0.6
        rate = scale / math.sqrt(len(schema.features) + pairs)
        size = given.batch_size or batch_size_for(rows, 24)
        dense_rate = given.dense_lr or _round(min(size / (5 * rows), 0.004))
        own = {"optimizer": DAMPED, "batch_size": size, "dense_lr": dense_rate}
        return at_rate(of("linear", pairs) | own, rate)

    yield of(given.model or "deepfm")
    if given.model is None and given.hidden is None:
        # The damped rule's rates hold where each table row is a single weight.
        is_scalar = schema.label.outputs == 1 and given.dim is None
        if is_scalar and given.lr is None and _may_choose_decay(given, schema):
            yield from (penalised(pairs), of("linear", pairs), penalised(0))
        else:
            yield from (of("linear", pairs), of("linear"))
    if best is None:
        return
    if _has_text(schema) and not (given.bigrams or given.freeze):
        yield best.chosen | {"bigrams": True}
    if given.lr is None:
        # A model that was at its best almost at once has had too high a rate.
        for factor in (1 / 3, 3) if best.progress.best_at <= 2 else (3, 1 / 3):
            yield at_rate(best.chosen, best.chosen["lr"] * factor)
    if given.model is None:
        yield of("dcn")
    if given.dim is None and given.vectors is None and best.chosen["model"] != "linear":
        yield best.chosen | {"dim": 128 if _has_text(schema) else 32}


def _may_choose_decay(given: TrainOptions, schema: Schema) -> bool:
    """A text has dropout instead."""
    return given.optimizer == "adagradw" and given.weight_decay is None and not _has_text(schema)


def _with_rates(settings: TrainOptions, schema: Schema, rows: int, pairs: int) -> Choices:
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
    rates = {"lr": settings.lr or _round(rate), "dense_lr": settings.dense_lr or _round(dense_rate)}
    return {name: getattr(settings, name) for name in _CHOICES} | rates | {"pairs": bool(pairs)}


def _has_text(schema: Schema) -> bool:
    return any(feature.column.kind == "text" for feature in schema.tokens)


def _round(rate: float) -> float:
    return float(f"{rate:.2g}")
