"""From training files to a model's description and its encoded rows, in two passes."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from rowmill.recipes.features.inference import choose_columns
from rowmill.recipes.features.schema import Schema
from rowmill.recipes.folder.architecture import Architecture
from rowmill.recipes.folder.description import Description
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.names import find, key, listed, shown
from rowmill.recipes.reading.source import Data, Dataset
from rowmill.recipes.serving.predictor import labelled_rows
from rowmill.recipes.settings import ReadOptions, TrainOptions
from rowmill.recipes.training.pretrained import Pretrained
from rowmill.recipes.training.spool import Spool
from rowmill.recipes.training.survey import Survey, split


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
    inputs: Inputs, settings: TrainOptions, scratch: Path, monitor: Monitor
) -> Iterator[Prepared]:
    """Read everything, the test data too, so that no fault in it shows only after training."""
    if inputs.valid is not None and settings.valid_fraction is not None:
        raise ValueError("pass either --valid or --valid-fraction, not both")
    share = 0.0 if inputs.valid is not None else settings.valid_fraction or 0.1
    source, label = _open(inputs, settings)
    schema, pretrained = _survey(source, label, inputs.reading, settings, share, monitor)
    monitor.columns(_summary(schema, source))
    width = pretrained.weights.shape[1] if pretrained else None
    if width and settings.dim not in (None, width) and _is_all_text(schema):
        raise ValueError(f"--dim {settings.dim} cannot apply: the vectors have width {width}")
    description = Description(schema, Architecture.choose(settings, width), inputs.reading.names)

    with ExitStack() as stack:
        training, validation, test = (
            stack.enter_context(closing(Spool(scratch))) for _ in range(3)
        )
        monitor.stage("Encoding")
        for data, spool in ((inputs.valid, validation), (inputs.test, test)):
            if data is not None:
                for rows in labelled_rows(description, data, inputs.reading, Monitor()):
                    spool.append(rows)
        for chunk, held in split(source.chunks(schema.names(labelled=True)), share, settings.seed):
            rows = schema.encode(chunk, labelled=True)
            training.append(rows[~held])
            validation.append(rows[held])
            monitor.advance(len(chunk), chunk.done)
        for spool in (training, validation, test):
            spool.finish()
        if not len(validation):
            raise ValueError(
                f"{source} has {len(training)} rows, too few to hold any out for validation; "
                "pass --valid or a larger --valid-fraction"
            )
        yield Prepared(description, pretrained, training, validation, test)


def _open(inputs: Inputs, settings: TrainOptions) -> tuple[Dataset, str]:
    reading = inputs.reading
    label = settings.label or ("label" if reading.format == "criteo" else None)
    if label is None:
        raise ValueError("name the column to predict with --label")
    source = Dataset(
        inputs.data, reading, reading.names or [label], [reading.names] if reading.names else []
    )
    if reading.names and set(map(key, reading.names)) != set(map(key, source.names)):
        raise ValueError(
            f"{source.origin}: the file names its own columns, {listed(source.names)}; "
            f"leave out --{'format' if reading.format else 'columns'}"
        )
    return source, find(label, source.names, source.origin)


def _survey(
    source: Dataset,
    label: str,
    reading: ReadOptions,
    settings: TrainOptions,
    share: float,
    monitor: Monitor,
) -> tuple[Schema, Pretrained | None]:
    if settings.vectors and not Path(settings.vectors).exists():
        raise FileNotFoundError(f"{settings.vectors}: no such file")
    monitor.stage("Reading")
    survey = Survey(label, choose_columns(source, label, settings, reading))
    survey.read(source, share, settings.seed, monitor)
    pretrained = Pretrained(settings.vectors, survey.words()) if settings.vectors else None
    known = pretrained.rows if pretrained else {}
    return survey.schema(settings.positive, settings.min_count, known), pretrained


def _is_all_text(schema: Schema) -> bool:
    return all(feature.column.kind == "text" for feature in schema.features)


def _summary(schema: Schema, source: Dataset) -> list[tuple[str, str, str]]:
    """Every column of the source, in its order."""
    classes = schema.label.classes
    about = f"{len(classes):,} classes"
    if schema.label.is_binary:
        about = f"{shown(classes[1])} (positive) or {shown(classes[0])}"
    lines: dict[str, tuple[str, str]] = {schema.label.name: ("label", about)}
    lines |= {f.column.name: (f.column.kind, f.describe()) for f in schema.features}
    return [(name, *lines.get(name, ("ignored", ""))) for name in source.names]
