"""The settings that are tried on labelled rows, and how one model is trained with them."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property

import numpy as np

from rowmill.recipes.data.features import pairs
from rowmill.recipes.data.features.rows import EncodedRows
from rowmill.recipes.data.spool import Spool
from rowmill.recipes.models.base import FieldModel, TableModel
from rowmill.recipes.models.folder.architecture import Architecture
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.models.folder.record import Choices, Metrics, SearchTrial, Tuning
from rowmill.recipes.tasks.base import Experiment, Stage, TaskData, TrainingJob
from rowmill.recipes.tasks.supervised import calibration, planning, scoring
from rowmill.recipes.tasks.supervised.feeding import RowFeed, ValidationRows
from rowmill.recipes.tasks.supervised.label import RowLabel, row_label, thinned_or_whole, with_label
from rowmill.recipes.tasks.supervised.preparing import Prepared
from rowmill.recipes.tasks.supervised.pretrained import Pretrained

_MOST_PAIRED_ROWS = 2_000_000  # Pairs are counted in memory.


class RowData(TaskData):
    """`stack` closes the temporary files that are opened here."""

    def __init__(self, job: TrainingJob, rows: Prepared, stack: ExitStack) -> None:
        self.job, self._rows, self._stack = job, rows, stack
        self.description, self.plan, self.sources = rows.description, rows.plan, rows.sources
        self.digests = (rows.training.digest.hexdigest(), rows.validation.digest.hexdigest())
        self.train_rows = self.learnt_rows = len(rows.training)
        if self.plan.uses_all_rows:
            self.learnt_rows += len(rows.validation)

    @cached_property
    def held_out(self) -> ValidationRows:
        training = self._rows.training if self.plan.uses_all_rows else None
        return ValidationRows(self._rows.validation, self.description.schema, training)

    @cached_property
    def pretrained(self) -> Pretrained | None:
        """A resumed run opens the vectors only if it has to start another model."""
        if self._rows.pretrained or not (path := self.job.settings.vectors):
            return self._rows.pretrained
        return self._stack.enter_context(closing(Pretrained(path, self.job.out)))

    @cached_property
    def _pairs(self) -> list[tuple[int, int]]:
        """The pairs of categorical columns that a linear model may gain from."""
        if self.job.settings.model is not None or self.train_rows > _MOST_PAIRED_ROWS:
            return []
        schema = self.description.schema
        columns = range(len(schema.numbers), len(schema.numbers) + len(schema.categories))
        return pairs.worth_trying(_ids(self._rows.training), columns)

    def candidates(self, best: SearchTrial | None) -> Iterator[Choices]:
        shape = self.job.settings, self.description.schema, self.train_rows
        if self.plan.trials:
            yield from planning.candidates(*shape, len(self._pairs), best)
        else:
            yield planning.single(*shape)

    def experiment(self, chosen: Choices, stage: Stage) -> Experiment:
        settings, schema = self.job.settings.choosing(chosen), self.description.schema
        rows = self._rows.validation if stage is Stage.FINE_TUNE else self._rows.training
        if stage is Stage.REFIT:
            rows = self._all_rows()
        if chosen["pairs"]:
            names = [name for name, _ in schema.tables]
            fitted = pairs.fit(_ids(rows), self._pairs, names, max(settings.min_count, 2))
            schema = replace(schema, pairs=fitted)
        width = self.description.architecture.text_dim if settings.vectors else None
        architecture = Architecture.choose(settings, schema.label.outputs, width)
        description = replace(self.description, schema=schema, architecture=architecture)
        return _RowExperiment(self, description, RowFeed(rows, schema, settings), stage)

    def _all_rows(self) -> Spool:
        rows = self._stack.enter_context(closing(Spool(self.job.out)))
        for spool in (self._rows.training, self._rows.validation):
            for part in spool.in_order():
                rows.append(part)
        rows.finish()
        return rows

    def test(self, description: Description, model: FieldModel) -> Metrics:
        parts = map(description.schema.paired, self._rows.test.in_order())
        description = with_label(description, self._label_of(self._rows.test, "--test"))
        return scoring.score(model, description, parts, self.job.ranks)

    @cached_property
    def held_out_label(self) -> RowLabel:
        if self.job.valid is None:
            return row_label(self.description.schema)
        return self._label_of(self._rows.validation, "--valid")

    def _label_of(self, rows: Spool, option: str) -> RowLabel:
        return thinned_or_whole(self.description, rows.in_order(), option)


class _RowExperiment(Experiment):
    def __init__(
        self, data: RowData, description: Description, feed: RowFeed, stage: Stage
    ) -> None:
        self._data, self._stage, self._ranks = data, stage, data.job.ranks
        self.description, self.settings, self.feed = description, feed.settings, feed
        outputs = description.schema.label.outputs
        self.schedule = planning.schedule(data.plan, stage, self.settings, feed.steps, outputs)

    def initialize(self, model: FieldModel) -> None:
        assert isinstance(model, TableModel)
        if self._stage is not Stage.FINE_TUNE:
            model.initialize(self.description.constant)
            if pretrained := self._data.pretrained:
                pretrained.copy_into(model, self.description.schema, self._ranks)

    def _held_out(self) -> Iterator[EncodedRows]:
        return self._data.held_out.for_model(self.description.schema)

    def validate(self, model: FieldModel) -> Metrics:
        description = with_label(self.description, self._data.held_out_label)
        return scoring.score(model, description, self._held_out(), self._ranks)

    def tune(self, model: FieldModel, best: Metrics) -> tuple[Tuning, Metrics]:
        """A search calibrates each trial's model, whose average tends to be too unsure."""
        if not self._data.plan.trials:
            return {}, {k: v for k, v in best.items() if not k.startswith(("epoch", "train_"))}
        assert isinstance(model, TableModel)
        fitted = calibration.fit(model, self._data.held_out_label, self._held_out())
        tuning = {"calibration": list(fitted)}
        before = copy.deepcopy([layer.state_dict() for layer in model.output_layers()])
        self.finish(model, tuning)
        metrics = self.validate(model)
        for layer, state in zip(model.output_layers(), before, strict=True):
            layer.load_state_dict(state)
        return tuning, metrics

    def finish(self, model: FieldModel, tuning: Tuning) -> Description:
        assert isinstance(model, TableModel)
        if tuning:
            calibration.Calibration(*tuning["calibration"]).fold_into(model)
        return self.description


def _ids(rows: Spool) -> np.ndarray:
    return np.concatenate([part.ids for part in rows.in_order()])
