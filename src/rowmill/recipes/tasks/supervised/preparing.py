"""From training files to a model's description and its encoded rows."""

from __future__ import annotations

import functools
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from rowmill.kernels.jit.memory import return_freed_memory
from rowmill.recipes.data.features import bigrams
from rowmill.recipes.data.features.columns import Column, selection_of
from rowmill.recipes.data.features.fingerprints import Source
from rowmill.recipes.data.features.inference import choose_columns
from rowmill.recipes.data.features.joining import JoinedDataset
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.features.side_tables import SideTable
from rowmill.recipes.data.features.table_files import TableFile
from rowmill.recipes.data.names import find, key, listed, shown
from rowmill.recipes.data.reading.dataset import Dataset
from rowmill.recipes.data.reading.layout import NoHeaderError
from rowmill.recipes.data.spool import Spool
from rowmill.recipes.lazy import importing_torch
from rowmill.recipes.models.folder.architecture import Architecture
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.models.folder.record import RunPlan
from rowmill.recipes.monitor import Monitor, log
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.tasks.base import TrainingJob
from rowmill.recipes.tasks.supervised import holdout
from rowmill.recipes.tasks.supervised.label import KnownLabel, LabelSurvey, RowLabel, row_label
from rowmill.recipes.tasks.supervised.new_data import labelled_rows
from rowmill.recipes.tasks.supervised.planning import plan_for, work_of
from rowmill.recipes.tasks.supervised.survey import HeldOut, Survey

if TYPE_CHECKING:
    from rowmill.recipes.tasks.supervised.pretrained import Pretrained


@dataclass
class Prepared:
    """The training and validation rows have no pairs' ids, which `Schema.paired` adds."""

    description: Description
    plan: RunPlan
    pretrained: Pretrained | None
    training: Spool
    validation: Spool
    test: Spool
    sources: list[Source]
    is_later: np.ndarray  # with --time, whether each held-out row is among the later half of them


def prepare(
    task_class: type[RowLabel], job: TrainingJob, earlier: Description | None, stack: ExitStack
) -> Prepared:
    """With an `earlier` description nothing is inferred or fitted. `stack` closes the files."""
    settings, monitor, ranks = job.settings, job.monitor, job.ranks
    _check_options(job)
    events, label = _open(job)
    weight, time = job.weight_and_time(events)
    files = job.table_files(events, [label, weight, time])
    source = whole = JoinedDataset(events, files) if files else events
    if ranks.size > 1:
        ranks.require_same([own.signature() for own in (events, *(f.dataset for f in files))])
    monitor.stage("Reading")
    pretrained = None
    if earlier:
        searched = earlier.schema if settings.bigrams else bigrams.removed(earlier.schema)
        earlier = replace(earlier, schema=replace(searched, pairs=()))
        columns = [feature.column for feature in earlier.schema.features]
        labels: LabelSurvey = KnownLabel(row_label(earlier.schema))
    else:
        columns, sample = choose_columns(source, label, settings, job.reading)
        labels = task_class.survey(sample, settings)
        if settings.vectors:
            if not Path(settings.vectors).exists():  # Opening them loads torch.
                raise FileNotFoundError(f"{settings.vectors}: no such file")
            from rowmill.recipes.tasks.supervised.pretrained import Pretrained

            pretrained = stack.enter_context(closing(Pretrained(settings.vectors, job.out)))
            columns = _with_compounds(columns, pretrained.compounds)
    training, validation, test = (stack.enter_context(closing(Spool(job.out))) for _ in range(3))
    if tables := _side_tables(files, columns, events):
        source = JoinedDataset(events, tables, columns)
        earlier = earlier and replace(earlier, schema=replace(earlier.schema, side_tables=tables))
    survey = Survey(labels, columns, job.out, ranks, weight=weight, time=time, side_tables=tables)
    drawing = ["matplotlib.figure"] if job.draws_curve and ranks.rank == 0 else []
    with closing(survey), importing_torch(drawing):
        survey.read(source, monitor)
        return_freed_memory()
        task = survey.task(settings.positive)
        work = work_of(survey.rows, survey.lookups(), task.outputs)
        plan = earlier.training.plan if earlier else plan_for(job, survey.rows, work)
        held_out = _held_out(survey, settings, plan.share if job.valid is None else 0.0)
        uncounted = _held_out(survey, settings, 0.0) if plan.uses_all_rows else held_out
        description = earlier or replace(
            _describe(survey, task, uncounted, settings, pretrained),
            file_columns=job.reading.names,
            plain_lines=source.is_fasttext,
            separator=source.unusual_separator,
        )
        monitor.columns(_summary(description.schema, whole, time))
        monitor.stage("Encoding")
        for data, spool in ((job.valid, validation), (job.test, test)):
            if data is not None:
                for _, rows in labelled_rows(description, data, job.reading, Monitor()):
                    spool.append(rows)
        constant = _spool(survey, description.schema, held_out, (training, validation), monitor)
        is_later = holdout.later_half(survey.times(), plan.share) if time else np.zeros(0, bool)
    for spool in (training, validation, test):
        spool.finish()
    return_freed_memory()
    if not len(validation):
        raise ValueError(
            f"{source} has {len(training)} rows, too few to hold any out for validation; "
            "pass --valid or a larger --valid-fraction"
        )
    description = replace(description, constant=description.constant or constant)
    spools = training, validation, test
    return Prepared(description, plan, pretrained, *spools, survey.sources, is_later)


def _check_options(job: TrainingJob) -> None:
    if job.valid is not None and job.settings.time is not None:
        raise ValueError("pass either --valid or --time, not both")
    if job.ranks.size > 1 and (job.settings.search or 0) > 1:
        raise ValueError("a search runs in one process; leave out --search under torchrun")


def _side_tables(
    files: list[TableFile], columns: list[Column], events: Dataset
) -> tuple[SideTable, ...]:
    """Read the tables' columns that the model uses. It keeps no others."""
    tables = tuple(file.holding(selection_of(columns, [])) for file in files)
    for table in tables:
        if not table.cells:
            raise ValueError(f"{table.name} has no column to learn from besides its key")
        if shared := [name for name in table.cells if name in events.names]:
            log.warning(
                f"both {events} and {table.name} have {listed(shared)}; the log's values win, and "
                "the table's stand in where they are missing"
            )
    return tables


def _held_out(survey: Survey, settings: TrainOptions, share: float) -> HeldOut:
    if settings.time and share:
        return holdout.latest(survey.times(), share).__getitem__
    return functools.partial(holdout.at_random, share=share, seed=settings.seed)


def _spool(
    survey: Survey, schema: Schema, held_out: HeldOut, spools: tuple[Spool, Spool], monitor: Monitor
) -> tuple[float, ...]:
    """Fill the training and validation spools, and return the best constant for the first."""
    task, done = row_label(schema), 0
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
    if not np.isfinite(constant := task.constant(totals, weight)).all():
        raise ValueError(
            f"the label {shown(task.name)} has no finite best constant for {task.kind} in the "
            "training rows; does it vary?"
        )
    return tuple(constant.round(6).tolist())


def _open(job: TrainingJob) -> tuple[Dataset, str]:
    """Return the training data, and the label's name as it is spelled there."""
    label = job.settings.label or "label"
    is_named = bool(job.settings.label or job.reading.format == "criteo")
    no_label = ValueError("name the column to predict with --label")
    try:
        source = job.open([label])
    except NoHeaderError as error:
        raise (error if is_named else no_label) from None
    if not (is_named or source.is_fasttext or source.is_libsvm):
        raise no_label
    return source, find(label, source.names, source.origin)


def _with_compounds(columns: list[Column], compounds: tuple[str, ...]) -> list[Column]:
    return [replace(c, compounds=compounds) if c.kind == "text" else c for c in columns]


def _describe(
    survey: Survey,
    task: RowLabel,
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
    lines = {key(schema.label.name): ("label", row_label(schema).describe())}
    if schema.weight:
        lines[key(schema.weight.name)] = "weight", f"mean {schema.weight.mean:.6g}"
    if time:
        lines[key(time)] = "time", "the latest rows are held out"
    lines |= {key(name): (kind, text) for name, kind, text in schema.summary()}
    return [(name, *lines.get(key(name), ("ignored", ""))) for name in source.names]
