"""The settings that are tried on labelled rows, and how one model is trained with them."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, cached_property
from typing import cast

import numpy as np

from rowmill.recipes.data.features import bigrams, pairs
from rowmill.recipes.data.features.rows import EncodedRows
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.spool import Spool
from rowmill.recipes.models.base import FieldModel, TableModel
from rowmill.recipes.models.blend import Blend
from rowmill.recipes.models.folder.architecture import Architecture
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.models.folder.record import Choices, Metrics, SearchTrial, Tuning
from rowmill.recipes.tasks.base import Experiment, Stage, TaskData, TrainedModel, TrainingJob
from rowmill.recipes.tasks.supervised import blending, calibration, planning, scoring
from rowmill.recipes.tasks.supervised.feeding import (
    Derive,
    RowFeed,
    ValidationRows,
    lending_to_the_top,
)
from rowmill.recipes.tasks.supervised.label import RowLabel, row_label, thinned_or_whole, with_label
from rowmill.recipes.tasks.supervised.preparing import Prepared
from rowmill.recipes.tasks.supervised.pretrained import Pretrained

_MOST_PAIRED_ROWS = 2_000_000  # Pairs are counted in memory.
_MOST_KEPT_IDS = 10_000_000  # of the validation rows, which a trial then prepares only once
_TOLERANCE = 0.005  # of the constant's loss, by which a refit may fall behind its trial


class RowData(TaskData):
    """`stack` closes the temporary files that are opened here."""

    def __init__(self, job: TrainingJob, rows: Prepared, stack: ExitStack) -> None:
        self.job, self._rows, self._stack = job, rows, stack
        self.description, self.plan, self.sources = rows.description, rows.plan, rows.sources
        self.digests = (rows.training.digest.hexdigest(), rows.validation.digest.hexdigest())
        self.train_rows = self.learnt_rows = len(rows.training)
        if self.plan.uses_all_rows:
            self.learnt_rows += len(rows.validation)
        # A blend is no one kind of model, and its tables are wider than its members'.
        self.can_blend = not (job.settings.model or job.settings.dim or job.settings.vectors)
        self._schema = cache(self._fit_schema)

    @cached_property
    def held_out(self) -> ValidationRows:
        training = self._rows.training if self.plan.uses_all_rows else None
        return ValidationRows(self._rows.validation, self.description.schema, training)

    @cached_property
    def held_out_label(self) -> RowLabel:
        if self.job.valid is None:
            return row_label(self.description.schema)
        return thinned_or_whole(self.description, self._rows.validation.in_order(), "--valid")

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
        schema, parts = self.description.schema, list(self._rows.training.in_order())
        columns = range(len(schema.numbers), len(schema.numbers) + len(schema.categories))
        labels = np.concatenate([part.targets.labels for part in parts])
        return pairs.worth_trying(_ids(parts), columns, labels)

    def candidates(self, best: SearchTrial | None) -> Iterator[Choices]:
        shape = self.job.settings, self.description.schema, self.train_rows
        if self.plan.trials:
            yield from planning.candidates(*shape, len(self._pairs), best)
        else:
            yield planning.single(*shape)

    def experiment(self, chosen: Choices, stage: Stage) -> "_RowExperiment":
        settings = self.job.settings.choosing(chosen)
        adds_bigrams = settings.bigrams and not self.job.settings.bigrams
        schema = self._schema(stage, chosen["pairs"], adds_bigrams)
        width = self.description.architecture.text_dim if settings.vectors else None
        architecture = Architecture.choose(settings, schema.label.outputs, width)
        description = replace(self.description, schema=schema, architecture=architecture)
        lent = lending_to_the_top(schema, self.train_rows)
        feed = RowFeed(self._rows_to_learn(stage), schema, settings, self.derivation(schema), lent)
        return _RowExperiment(self, description, feed, stage)

    def _fit_schema(self, stage: Stage, has_pairs: bool, adds_bigrams: bool) -> Schema:
        schema, rows = self.description.schema, self._rows_to_learn(stage)
        least = self.job.settings.min_count
        if has_pairs:
            names = [name for name, _ in schema.tables]
            fitted = pairs.fit(_ids(rows.in_order()), self._pairs, names, max(least, 2))
            schema = replace(schema, pairs=fitted)
        return bigrams.fit(schema, rows.in_order(), least) if adds_bigrams else schema

    def derivation(self, schema: Schema) -> Derive:
        """Return what adds the `schema`'s pairs of columns and of words to spooled rows."""
        if self.job.settings.bigrams or not _has_bigrams(schema):
            return schema.paired
        with_bigrams = bigrams.BigramEncoder(schema)
        return lambda rows: schema.paired(with_bigrams(rows))

    def _rows_to_learn(self, stage: Stage) -> Spool:
        if stage is Stage.REFIT:
            return self._all_rows
        if stage is Stage.REHEARSAL:
            return self.halves[0]
        return self._rows.validation if stage is Stage.FINE_TUNE else self._rows.training

    @cached_property
    def _all_rows(self) -> Spool:
        spools = self._rows.training, self._rows.validation
        return self._spooled(part for spool in spools for part in spool.in_order())

    @cached_property
    def halves(self) -> list[Spool]:
        """The earlier and the later half of the held-out rows."""

        def half(is_chosen: np.ndarray) -> Iterator[EncodedRows]:
            start = 0
            for part in self._rows.validation.in_order():
                yield part[np.flatnonzero(is_chosen[start : start + len(part)])]
                start += len(part)

        return [self._spooled(half(own)) for own in (~self._rows.is_later, self._rows.is_later)]

    def _spooled(self, parts: Iterable[EncodedRows]) -> Spool:
        rows = self._stack.enter_context(closing(Spool(self.job.out)))
        for part in parts:
            rows.append(part)
        rows.finish()
        return rows

    def rehearsal(self, chosen: Choices) -> Experiment | None:
        if self._rows.is_later.all() or not self._rows.is_later.any():
            return None
        if not any(part.targets.weights_or_ones().any() for part in self.halves[1].in_order()):
            return None
        return self.experiment(chosen, Stage.REHEARSAL)

    def shares(self, trials: Iterable[TrainedModel]) -> list[float]:
        """Models with and without bigrams pool a text differently, and cannot share its table."""
        outputs, places, readings = [], [], []
        for place, (experiment, model) in enumerate(trials):
            readings.append(_has_bigrams(experiment.description.schema))
            if readings[-1] == readings[0]:
                held_out = cast(_RowExperiment, experiment).held_out()
                own, targets = scoring.first_outputs(model, self.held_out_label, held_out)
                outputs.append(own)
                places.append(place)
        shares = blending.shares_of(self.held_out_label, outputs, targets)
        by_place = dict(zip(places, shares, strict=True))
        return [by_place.get(place, 0.0) for place in range(len(readings))]

    def blend(self, members: Sequence[TrainedModel], shares: Sequence[float]) -> TrainedModel:
        experiments = [cast(_RowExperiment, member.experiment) for member in members]
        widest = max(experiments, key=lambda own: len(own.description.schema.pairs))
        architectures = [
            replace(own.description.architecture, reads_pairs=bool(own.description.schema.pairs))
            for own in experiments
        ]
        description = replace(widest.description, architecture=Architecture.of_blend(architectures))
        model = cast(Blend, description.architecture.build(description.schema))
        model.fill([cast(TableModel, member.model) for member in members], shares)
        return TrainedModel(_RowExperiment(self, description, widest.feed, widest.stage), model)

    def test(self, description: Description, model: FieldModel) -> Metrics:
        rows = self._rows.test
        label = thinned_or_whole(description, rows.in_order(), "--test")
        parts = map(self.derivation(description.schema), rows.in_order())
        return scoring.score(model, with_label(description, label), parts, self.job.ranks)


class _RowExperiment(Experiment):
    feed: RowFeed

    def __init__(
        self, data: RowData, description: Description, feed: RowFeed, stage: Stage
    ) -> None:
        self._data, self.stage, self._ranks = data, stage, data.job.ranks
        self.description, self.settings, self.feed = description, feed.settings, feed
        outputs = description.schema.label.outputs
        self.schedule = planning.schedule(data.plan, stage, self.settings, feed.steps, outputs)
        self._kept: list[EncodedRows] = []

    def initialize(self, model: FieldModel) -> None:
        assert isinstance(model, TableModel)
        if self.stage in (Stage.REHEARSAL, Stage.FINE_TUNE):
            self._data.held_out.share_unseen_rows(model, self._ranks)
        else:
            model.initialize(self.description.constant)
            if pretrained := self._data.pretrained:
                pretrained.copy_into(model, self.description.schema, self._ranks)

    def held_out(self) -> Iterable[EncodedRows]:
        """Return the rows that this stage's model is validated on."""
        held_out = self._data.held_out
        if self.stage is Stage.REHEARSAL:
            return map(self.feed.derive, self._data.halves[1].in_order())
        if self.stage is Stage.REFIT:
            return map(self.feed.derive, held_out.rows.in_order())
        if self._kept:
            return self._kept
        parts = map(self.feed.derive, held_out.as_new())
        ids = len(held_out.rows) * len(self.description.schema.tables)
        if self._data.plan.trials and ids <= _MOST_KEPT_IDS:
            self._kept = list(parts)
        return self._kept or parts

    def validate(self, model: FieldModel) -> Metrics:
        description = with_label(self.description, self._data.held_out_label)
        return scoring.score(model, description, self.held_out(), self._ranks)

    def tune(self, model: FieldModel, best: Metrics) -> tuple[Tuning, Metrics]:
        """A search calibrates each trial's model, whose average tends to be too unsure."""
        if not self._data.plan.trials:
            return {}, {k: v for k, v in best.items() if not k.startswith(("epoch", "train_"))}
        assert isinstance(model, TableModel)
        fitted = calibration.fit(model, self._data.held_out_label, self.held_out())
        before = copy.deepcopy([layer.state_dict() for layer in model.output_layers()])
        fitted.fold_into(model)
        metrics = self.validate(model)
        for layer, state in zip(model.output_layers(), before, strict=True):
            layer.load_state_dict(state)
        return {"calibration": list(fitted)}, metrics

    def finish(self, model: FieldModel, tuning: Tuning) -> Description:
        assert isinstance(model, TableModel)
        if self.stage is Stage.TRIAL:
            self._data.held_out.share_unseen_rows(model, self._ranks)
        if "calibration" in tuning:
            calibration.Calibration(*tuning["calibration"]).fold_into(model)
        return self.description

    def confirms(self, model: FieldModel, trial: Metrics) -> bool:
        """The refit has learnt the validation rows, so it must not do worse on them."""
        metrics, name = self.validate(model), self._data.held_out_label.objective
        return metrics[name] <= trial[name] + _TOLERANCE * metrics.get(f"constant_{name}", 0)


def _has_bigrams(schema: Schema) -> bool:
    return any(feature.column.bigrams for feature in schema.tokens)


def _ids(parts: Iterable[EncodedRows]) -> np.ndarray:
    return np.concatenate([part.ids for part in parts])
