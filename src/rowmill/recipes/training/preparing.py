"""From training files to a model's description and its encoded rows."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from rowmill.recipes.features.columns import Column
from rowmill.recipes.features.inference import choose_columns
from rowmill.recipes.features.schema import Schema
from rowmill.recipes.folder.architecture import Architecture
from rowmill.recipes.folder.description import Description
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.names import find, key, listed
from rowmill.recipes.reading.dataset import Data, Dataset
from rowmill.recipes.reading.layout import Expected
from rowmill.recipes.serving.new_data import labelled_rows
from rowmill.recipes.settings import ReadOptions, TrainOptions
from rowmill.recipes.training import holdout
from rowmill.recipes.training.pretrained import Pretrained
from rowmill.recipes.training.spool import Spool
from rowmill.recipes.training.survey import HeldOut, Survey
from rowmill.recipes.training.team import UNLIKE_RANKS, Team


@dataclass
class Inputs:
    data: Data
    valid: Data | None
    test: Data | None
    reading: ReadOptions


@dataclass
class Prepared:
    description: Description
    pretrained: Pretrained | None
    training: Spool
    validation: Spool
    test: Spool


@contextmanager
def prepare(
    inputs: Inputs,
    settings: TrainOptions,
    scratch: Path,
    monitor: Monitor,
    team: Team,
    known: Description | None = None,
) -> Iterator[Prepared]:
    """Read everything, the test data too, so that no fault in it shows only after training.

    With a `known` description nothing is inferred or fitted: the rows are encoded as it says.
    """
    if inputs.valid is not None and settings.valid_fraction is not None:
        raise ValueError("pass either --valid or --valid-fraction, not both")
    share = 0.0 if inputs.valid is not None else settings.valid_fraction or 0.1
    held_out = functools.partial(holdout.at_random, share=share, seed=settings.seed)
    source, label = _open(inputs, settings)
    if team.size > 1 and len(set(map(tuple, team.gather(source.signature())))) > 1:
        raise ValueError(UNLIKE_RANKS)
    with ExitStack() as stack:
        monitor.stage("Reading")
        pretrained = None
        if known:
            columns = [feature.column for feature in known.schema.features]
        else:
            columns = choose_columns(source, label, settings, inputs.reading)
            if settings.vectors:
                pretrained = stack.enter_context(closing(Pretrained(settings.vectors, scratch)))
                columns = _with_compounds(columns, pretrained.compounds)
        training, validation, test = (
            stack.enter_context(closing(Spool(scratch))) for _ in range(3)
        )
        with closing(Survey(label, columns, scratch, team)) as survey:
            survey.read(source, monitor)
            description = known or replace(
                _describe(survey, held_out, settings, pretrained),
                file_columns=inputs.reading.names,
                plain_lines=source.is_fasttext,
            )
            monitor.columns(_summary(description.schema, source))
            monitor.stage("Encoding")
            for data, spool in ((inputs.valid, validation), (inputs.test, test)):
                if data is not None:
                    for _, rows in labelled_rows(description, data, inputs.reading, Monitor()):
                        spool.append(rows)
            done = 0
            for rows, held in survey.encoded(description.schema, held_out):
                training.append(rows)
                validation.append(held)
                done += len(rows) + len(held)
                monitor.advance(len(rows) + len(held), done / survey.rows)
        for spool in (training, validation, test):
            spool.finish()
        if not len(validation):
            raise ValueError(
                f"{source} has {len(training)} rows, too few to hold any out for validation; "
                "pass --valid or a larger --valid-fraction"
            )
        yield Prepared(description, pretrained, training, validation, test)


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
    survey: Survey, held_out: HeldOut, settings: TrainOptions, pretrained: Pretrained | None
) -> Description:
    if pretrained is None:
        schema = survey.fit(held_out, settings, pl.Series(dtype=pl.String))
        return Description(schema, Architecture.choose(settings, schema.label.outputs, None))
    schema, width = survey.fit(held_out, settings, pretrained.tokens), pretrained.width
    pretrained.check_coverage(schema)
    if settings.dim not in (None, width) and all(f.column.kind == "text" for f in schema.features):
        raise ValueError(f"--dim {settings.dim} cannot apply: the vectors have width {width}")
    return Description(schema, Architecture.choose(settings, schema.label.outputs, width))


def _summary(schema: Schema, source: Dataset) -> list[tuple[str, str, str]]:
    """Every column of the source, in its order."""
    lines: dict[str, tuple[str, str]] = {key(schema.label.name): ("label", schema.label.describe())}
    lines |= {key(f.column.name): (f.column.kind, f.describe()) for f in schema.features}
    return [(name, *lines.get(key(name), ("ignored", ""))) for name in source.names]
