"""From training files to a model's description and its encoded rows."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from rowmill.recipes.data.features.columns import Column
from rowmill.recipes.data.features.fingerprints import Source
from rowmill.recipes.data.features.inference import choose_columns
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.names import find, key, listed
from rowmill.recipes.data.reading.dataset import Data, Dataset
from rowmill.recipes.data.reading.layout import Expected
from rowmill.recipes.data.spool import Spool
from rowmill.recipes.models.folder.architecture import Architecture
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.ranks import UNLIKE_RANKS, RankGroup
from rowmill.recipes.settings import ReadOptions, TrainOptions
from rowmill.recipes.tasks import catalogue
from rowmill.recipes.tasks.base import LearningTask
from rowmill.recipes.tasks.supervised import holdout
from rowmill.recipes.tasks.supervised.feeding import ValidationRows
from rowmill.recipes.tasks.supervised.new_data import labelled_rows
from rowmill.recipes.tasks.supervised.planning import TrainingPlan, work_of
from rowmill.recipes.tasks.supervised.pretrained import Pretrained
from rowmill.recipes.tasks.supervised.survey import HeldOut, Survey


@dataclass
class Inputs:
    data: Data
    valid: Data | None
    test: Data | None
    reading: ReadOptions


@dataclass
class Prepared:
    """The training and validation rows have no pairs' ids, which `Schema.paired` adds."""

    description: Description
    plan: TrainingPlan
    pretrained: Pretrained | None
    training: Spool
    validation: Spool
    test: Spool
    sources: list[Source]

    @functools.cached_property
    def held_out(self) -> ValidationRows:
        training = self.training if self.plan.uses_all_rows else None
        return ValidationRows(self.validation, self.description.schema, training)

    def describing(self, settings: TrainOptions, schema: Schema) -> Description:
        """The description of a model with these settings."""
        width = self.pretrained.width if self.pretrained else None
        architecture = Architecture.choose(settings, schema.label.outputs, width)
        return replace(self.description, schema=schema, architecture=architecture)


@contextmanager
def prepare(
    inputs: Inputs,
    settings: TrainOptions,
    scratch: Path,
    monitor: Monitor,
    ranks: RankGroup,
    known: Description | None = None,
    plan: TrainingPlan | None = None,
) -> Iterator[Prepared]:
    """Read everything, the test data too, so that no fault in it shows only after training.

    With a `known` description nothing is inferred or fitted: the rows are encoded as it says.
    Without a `plan`, one is made for the data.
    """
    _check_options(inputs, settings, ranks)
    source, label = _open(inputs, settings)
    if ranks.size > 1 and len(set(map(tuple, ranks.gather(source.signature())))) > 1:
        raise ValueError(UNLIKE_RANKS)
    with ExitStack() as stack:
        monitor.stage("Reading")
        pretrained = None
        if known:
            known = replace(known, schema=replace(known.schema, pairs=()))
            columns = [feature.column for feature in known.schema.features]
            labels = catalogue.survey_like(known.schema.label, label)
        else:
            columns, sample = choose_columns(source, label, settings, inputs.reading)
            labels = catalogue.survey_for(settings.task, sample, settings.positive)
            if settings.vectors:
                pretrained = stack.enter_context(closing(Pretrained(settings.vectors, scratch)))
                columns = _with_compounds(columns, pretrained.compounds)
        training, validation, test = (
            stack.enter_context(closing(Spool(scratch))) for _ in range(3)
        )
        weight, time = (
            n and find(n, source.names, source.origin) for n in (settings.weight, settings.time)
        )
        with closing(Survey(labels, columns, scratch, ranks, weight=weight, time=time)) as survey:
            survey.read(source, monitor)
            task = known.schema.label if known else survey.task(settings.positive)
            work = work_of(survey.rows, survey.lookups(), task.outputs)
            plan = plan or TrainingPlan.of(
                settings, survey.rows, work, has_valid=inputs.valid is not None, ranks=ranks.size
            )
            held_out = _held_out(survey, settings, plan.share)
            uncounted = _held_out(survey, settings, 0.0) if plan.uses_all_rows else held_out
            description = known or replace(
                _describe(survey, task, uncounted, settings, pretrained),
                file_columns=inputs.reading.names,
                plain_lines=source.is_fasttext,
            )
            monitor.columns(_summary(description.schema, source, time))
            monitor.stage("Encoding")
            for data, spool in ((inputs.valid, validation), (inputs.test, test)):
                if data is not None:
                    for _, rows in labelled_rows(description, data, inputs.reading, Monitor()):
                        spool.append(rows)
            constant = _spool(survey, description.schema, held_out, (training, validation), monitor)
        for spool in (training, validation, test):
            spool.finish()
        if not len(validation):
            raise ValueError(
                f"{source} has {len(training)} rows, too few to hold any out for validation; "
                "pass --valid or a larger --valid-fraction"
            )
        description = replace(description, constant=description.constant or constant)
        yield Prepared(description, plan, pretrained, training, validation, test, survey.sources)


def _check_options(inputs: Inputs, settings: TrainOptions, ranks: RankGroup) -> None:
    for option in ("valid_fraction", "time") if inputs.valid is not None else ():
        if getattr(settings, option) is not None:
            raise ValueError(f"pass either --valid or --{option.replace('_', '-')}, not both")
    if ranks.size > 1 and (settings.search or 0) > 1:
        raise ValueError("a search runs in one process; leave out --search under torchrun")


def _held_out(survey: Survey, settings: TrainOptions, share: float) -> HeldOut:
    if settings.time and share:
        return holdout.latest(survey.times(), share).__getitem__
    return functools.partial(holdout.at_random, share=share, seed=settings.seed)


def _spool(
    survey: Survey, schema: Schema, held_out: HeldOut, spools: tuple[Spool, Spool], monitor: Monitor
) -> tuple[float, ...]:
    """Fill the training and validation spools, and return the best constant for the first."""
    task, done = schema.label, 0
    totals, weight = np.zeros(task.outputs), 0.0
    for rows, held in survey.encoded(schema, held_out):
        spools[0].append(rows)
        spools[1].append(held)
        totals += task.totals(rows.targets)
        weight += rows.targets.weights_or_ones().sum()
        done += len(rows) + len(held)
        monitor.advance(len(rows) + len(held), done / survey.rows)
    if not weight:
        raise ValueError("every row that is left for training has the weight 0")
    return tuple(task.constant(totals, weight).round(6).tolist())


def _open(inputs: Inputs, settings: TrainOptions) -> tuple[Dataset, str]:
    reading, label = inputs.reading, settings.label or "label"
    expected = Expected(reading.names or [label], [reading.names] if reading.names else [])
    is_named = bool(settings.label or reading.format == "criteo")
    no_label = ValueError("name the column to predict with --label")
    try:
        source = Dataset(inputs.data, reading, expected)
    except ValueError as error:
        raise (error if is_named else no_label) from None
    if not (is_named or source.is_fasttext):
        raise no_label
    named, partitions = set(map(key, reading.names)), set(map(key, source.partitions))
    if named and named | partitions != set(map(key, source.names)):
        raise ValueError(
            f"{source.origin}: the file names its own columns, {listed(source.names)}; "
            f"leave out --{'format' if reading.format else 'columns'}"
        )
    return source, find(label, source.names, source.origin)


def _with_compounds(columns: list[Column], compounds: tuple[str, ...]) -> list[Column]:
    return [replace(c, compounds=compounds) if c.kind == "text" else c for c in columns]


def _describe(
    survey: Survey,
    task: LearningTask,
    held_out: HeldOut,
    settings: TrainOptions,
    pretrained: Pretrained | None,
) -> Description:
    if pretrained is None:
        schema = survey.fit(task, held_out, settings, pl.Series(dtype=pl.String))
        return Description(schema, Architecture.choose(settings, schema.label.outputs, None))
    schema, width = survey.fit(task, held_out, settings, pretrained.tokens), pretrained.width
    pretrained.check_coverage(schema)
    if settings.dim not in (None, width) and all(f.column.kind == "text" for f in schema.features):
        raise ValueError(f"--dim {settings.dim} cannot apply: the vectors have width {width}")
    return Description(schema, Architecture.choose(settings, schema.label.outputs, width))


def _summary(schema: Schema, source: Dataset, time: str | None) -> list[tuple[str, str, str]]:
    """Every column of the source, in its order."""
    lines: dict[str, tuple[str, str]] = {key(schema.label.name): ("label", schema.label.describe())}
    if schema.weight:
        lines[key(schema.weight.name)] = "weight", f"mean {schema.weight.mean:.6g}"
    if time:
        lines[key(time)] = "time", "the latest rows are held out"
    lines |= {key(f.column.name): (f.column.kind, f.describe()) for f in schema.features}
    for twin in (feature for feature in schema.numbers if feature.column.is_twin):
        name = key(twin.column.name)
        lines[name] = "both", f"{lines[name][1]}; as numbers, {twin.describe()}"
    return [(name, *lines.get(key(name), ("ignored", ""))) for name in source.names]
