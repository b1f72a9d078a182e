"""The update of a model that predicts a label for each row."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from rowmill.recipes.data.features.rows import EncodedRows, Targets
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.names import shown
from rowmill.recipes.data.reading.chunk import Chunk
from rowmill.recipes.data.reading.dataset import Data, Dataset
from rowmill.recipes.data.spool import Spool
from rowmill.recipes.models.base import FieldModel, TableModel
from rowmill.recipes.models.folder.description import Files
from rowmill.recipes.models.folder.record import Metrics
from rowmill.recipes.monitor import log
from rowmill.recipes.tasks.base import Fit, Measurement, Update, UpdateJob
from rowmill.recipes.tasks.gate import ENOUGH_ROWS, weights_objection
from rowmill.recipes.tasks.schedule import Decay, TrainingSchedule
from rowmill.recipes.tasks.supervised import growth, holdout, scoring, waiting
from rowmill.recipes.tasks.supervised.calibration import Calibration
from rowmill.recipes.tasks.supervised.copies import CopyCount
from rowmill.recipes.tasks.supervised.feeding import RowFeed
from rowmill.recipes.tasks.supervised.gate import LabelGate, Scored, looks_unthinned
from rowmill.recipes.tasks.supervised.label import RowLabel, row_label, thinned_or_whole, with_label
from rowmill.recipes.tasks.supervised.new_data import labelled_rows, open_for
from rowmill.recipes.tasks.supervised.novelty import Novelty
from rowmill.recipes.tasks.supervised.shrinkage import RowCounts, Shrinkage, Strength

_FEWEST_TO_HOLD_OUT, _HELD_SHARE, _MOST_HELD = 100, 0.2, 10_000
_MOST_SAMPLED, _MOST_SAMPLED_OUTPUTS, _FEWEST_SAMPLED = 50_000, 1_000_000, 500
_MOST_EPOCHS = 6
_MIN_GAIN = 0.002  # the share of the held-out loss for which another pass is made
# With fewer held-out rows the strength is cautious, and a pass must gain 1 in summed loss.
_MANY_HELD = 500
# Another strength must beat the usual one by so many standard errors, and by this summed loss.
_SURE_ERRORS, _SURE_GAIN = 3.0, 6.0
_CAUTIOUS, _FULL = Strength(known=0.5, new=1.0), Strength(known=1.0, new=1.0)
_KNOWN_FACTORS, _NEW_STRENGTHS = (0.25, 2.0, 4.0), (0.5, 2.0, 4.0)
# The new rows' overall level, such as a click rate, is weighed against at most this many old rows.
_LEVEL_MEMORY = 10_000
_CLEARLY_WORSE = 0.005  # of the loss, for `--check`


class RowUpdate(Update):
    """Reads the new rows to score them and count their values, and again to encode them."""

    def __init__(self, job: UpdateJob, gate: LabelGate) -> None:
        super().__init__(job)
        folder, self._before = job.saved.folder, job.saved.description.schema
        self._gate = gate
        self._label = row_label(self._before)
        if job.settings.negative_rate is not None:
            self._label = self._label.thinned(job.settings.negative_rate)
        self._check_label: RowLabel | None = None
        self._room = waiting.WaitingRoom(folder, job.saved.files.get(waiting.ROLE, ()))
        self._times_written = 1.0  # how often each new row is there, with its copies
        self._objection: str | None = None

    def open(self, data: Data) -> Dataset:
        selection = self._before.selection(labelled=True)
        return open_for(self.description, data, self.job.reading, selection)

    def measure(self, module: nn.Module, data: Data) -> Measurement:
        job, description = self.job, with_label(self.description, self._label)

        def parts() -> Iterator[tuple[Chunk, EncodedRows]]:
            return labelled_rows(description, data, job.reading, job.monitor, warns=False)

        if self._check_label is None:
            unread = (rows for _, rows in parts())
            self._check_label = thinned_or_whole(description, unread, "--check")
        label, losses = self._check_label, []
        scorer, scores = scoring.Scorer(module, label), label.scores(description.constant)
        for chunk, rows in parts():
            for piece, outputs in scorer(rows, chunk.done):
                scores.add(outputs, targets := rows.targets.take(piece))
                losses.append(_losses(label, outputs, targets))
        return Measurement(scores.result(), np.concatenate(losses))

    def read(self, module: nn.Module, data: Data) -> Metrics:
        job, before = self.job, self.description
        frozen = before.architecture.freeze_text
        census = growth.Growth(before.schema, frozen, job.settings.min_count, self._room)
        job.monitor.stage("Scoring the new rows")
        scorer, scores = scoring.Scorer(module, self._label), self._label.scores(before.constant)
        losses = []
        for chunk, rows in labelled_rows(before, data, job.reading, job.monitor):
            self._refuse_unknown_labels(chunk, rows.targets)
            found = self._gate.check_chunk(chunk, rows.targets, job.summary.train_rows)
            self._objection = self._objection or found
            for piece, outputs in scorer(rows, chunk.done):
                scores.add(outputs, targets := rows.targets.take(piece))
                losses.append(self._label.row_losses(self._label.as_logged(outputs), targets))
            census.count(chunk)
        if (metrics := scores.result())["rows"] >= ENOUGH_ROWS:
            self._label.warn_if_useless(metrics)

        job.monitor.stage("Encoding")
        schema, count = census.with_tokens(), metrics["rows"]
        copies = CopyCount(torch.cat(losses).numpy(), len(schema.numbers))
        del losses
        self._spool(data, schema, count, copies)
        if not self.rows_recur and (factor := copies.factor()) > 1:
            log.warning(
                "rows with the same ids have the same label too often for chance, as if each were "
                f"written {factor:,.1f} times; they are taken for copies, and count for less"
            )
            self._times_written = factor
            self._spool(data, schema, count, copies)
        schema = census.with_pairs(schema, self._all_rows())
        shape = growth.with_room(before.architecture, cast(TableModel, module), schema)
        self.description = replace(before, schema=schema, architecture=shape)
        return metrics

    def _refuse_unknown_labels(self, chunk: Chunk, targets: Targets) -> None:
        """A classifier has refused an unknown class already, but several labels are scored."""
        if targets.lists is not None and (unknown := targets.labels > targets.lists.lengths).any():
            row = int(unknown.argmax())
            raise ValueError(
                f"{chunk.where(row)}: a label among {shown(chunk.text(self._label.name)[row])} is "
                "not one of the model's classes, and an update cannot add one; train anew"
            )

    def _spool(self, data: Data, schema: Schema, count: int, copies: CopyCount) -> None:
        """Encode the `count` new rows, hold some out, and keep a sample of them all in memory."""
        job, start, sample = self.job, 0, list[EncodedRows]()
        self._training = job.stack.enter_context(closing(Spool(job.saved.folder)))
        self._held = job.stack.enter_context(closing(Spool(job.saved.folder)))
        self._sampled_weights: list[np.ndarray] = []
        held_share = min(_HELD_SHARE, _MOST_HELD / count) if count >= _FEWEST_TO_HOLD_OUT else 0
        sampled = np.clip(
            _MOST_SAMPLED_OUTPUTS // self._label.outputs, _FEWEST_SAMPLED, _MOST_SAMPLED
        )
        description = replace(self.description, schema=schema)
        for _, rows in labelled_rows(description, data, job.reading, job.monitor, warns=False):
            places = np.arange(start, start + len(rows))
            start += len(rows)
            if self._times_written > 1:
                is_held = copies.held_out(rows, places, held_share, job.settings.seed)
            else:
                is_held = holdout.at_random(places, held_share, job.settings.seed)
                copies.add(rows, places)
            self._training.append(rows[np.flatnonzero(~is_held)])
            self._held.append(rows[np.flatnonzero(is_held)])
            is_sampled = holdout.at_random(places, min(sampled / count, 1), 0)
            has_weight = rows.targets.weights_or_ones() > 0
            self._sampled_weights.append(rows.targets.weights_or_ones()[is_sampled])
            if not any(map(len, sample)):  # Few rows may have any weight, so the first is taken.
                is_sampled[has_weight.argmax()] = True
            sample.append(rows[np.flatnonzero(is_sampled & has_weight)])
        self._training.finish()
        self._held.finish()
        self._sample = EncodedRows.join(sample)

    def _all_rows(self) -> Iterable[EncodedRows]:
        return (part for rows in (self._training, self._held) for part in rows.in_order())

    def start(self, model: FieldModel) -> None:
        model, schema = cast(TableModel, model), self.description.schema
        growth.start_new_rows(model, self._before, schema)
        rows = self._sample
        self._novelty = Novelty(self._before, rows)
        outputs = [own for _, own in scoring.logits(model, self._label, [schema.paired(rows)])]
        logged = self._label.as_logged(torch.cat(outputs).double())
        self._scored = Scored(self._label, logged, rows.targets, self.description.constant)
        self._familiar = self._scored.where(self._novelty.is_familiar(rows))

    def objection(self) -> str | None:
        return (
            self._objection
            or weights_objection(self._before.weight, np.concatenate(self._sampled_weights))
            or self._gate.check_sample(self._scored, self._familiar, self.job.summary.validation)
            or self._unstated_rate()
        )

    def _unstated_rate(self) -> str | None:
        """Rows are taken to be thinned as training's were, unless they look whole."""
        if self.job.settings.negative_rate is not None:
            return None
        return looks_unthinned(self._familiar, self._label.thinned(1.0))

    def learn(self, model: FieldModel, fit: Fit, epochs: int | None) -> int:
        """Pass over the rows for as long as the held-out ones gain, and then over those too.

        A day's level may be an accident of that day. So the model takes it on while it learns, or
        every id would absorb some of it, and afterwards keeps only the new rows' share of it.
        """
        model, schema = cast(TableModel, model), self.description.schema
        old_rows = self.job.summary.learnt_rows + self.description.training.updates.rows
        new_rows = round((len(self._training) + len(self._held)) / self._times_written)
        level = self._familiar.level_shift() if len(self._familiar.outputs) else torch.zeros(1)
        Calibration(1.0, level.tolist()).fold_into(model)
        counts = RowCounts(schema)
        for rows in self._all_rows():
            counts.add(schema.paired(rows))
        shrinkage = Shrinkage(model, self._before, counts, old_rows, new_rows, self._times_written)

        def one_pass(rows: Spool, number: int) -> None:
            settings = replace(self.job.settings, seed=(self.job.settings.seed + number) % 2**32)
            feed = RowFeed(rows, replace(schema, label=self._label), settings)
            fit(feed, TrainingSchedule(1, Decay.LINEAR))

        strength, passes = _CAUTIOUS, 0
        best = float(self._held_losses(model).mean()) if len(self._held) else math.inf
        while passes < (epochs or (_MOST_EPOCHS if len(self._held) else 1)):
            one_pass(self._training, passes := passes + 1)
            if len(self._held) and epochs in (None, passes):
                strength, loss = self._choose_strength(model, shrinkage)
                noise = 0.0 if len(self._held) >= _MANY_HELD else 1 / len(self._held)
                if best - loss < max(best * _MIN_GAIN, noise):
                    break
                best = loss
        for number in range(passes if len(self._held) else 0):
            one_pass(self._held, number)
        shrinkage.blend(shrinkage.weights(), strength)

        kept = new_rows / (min(old_rows, _LEVEL_MEMORY) + new_rows)
        if self._familiar.is_chosen_by_class():
            kept = 0.0
        Calibration(1.0, (level * (kept - 1)).tolist()).fold_into(model)
        return passes

    @cached_property
    def _held_rows(self) -> EncodedRows:
        return self.description.schema.paired(EncodedRows.join(list(self._held.in_order())))

    def _held_losses(self, model: TableModel) -> np.ndarray:
        batches = scoring.logits(model, self._label, [self._held_rows])
        return np.concatenate([_losses(self._label, own, rows.targets) for rows, own in batches])

    def _choose_strength(self, model: TableModel, shrinkage: Shrinkage) -> tuple[Strength, float]:
        """Return the strength that suits the held-out rows, and their loss. The model stays."""
        trained, is_familiar = shrinkage.weights(), self._novelty.is_familiar(self._held_rows)

        def losses_at(strength: Strength) -> np.ndarray:
            shrinkage.blend(trained, strength)
            return self._held_losses(model)

        # What the model knew is judged where it applies, so that new ids cannot drag it along.
        usual = _FULL if len(self._held) >= _MANY_HELD else _CAUTIOUS
        strengths = [usual, *(usual._replace(known=usual.known * f) for f in _KNOWN_FACTORS)]
        losses = [losses_at(own) for own in strengths]
        place = _surely_best([own[is_familiar] for own in losses])
        strengths = [strengths[place], *(strengths[place]._replace(new=n) for n in _NEW_STRENGTHS)]
        losses = [losses[place], *map(losses_at, strengths[1:])]
        place = _surely_best(losses)
        shrinkage.restore(trained)
        return strengths[place], float(losses[place].mean())

    def is_clearly_worse(self, before: Measurement, after: Measurement) -> bool:
        rise, error = _mean_and_error(after.losses - before.losses)
        return rise > max(2 * error, _CLEARLY_WORSE * float(before.losses.mean()))

    def write_files(self) -> Files:
        return {waiting.ROLE: self._room.save()}


def _losses(label: RowLabel, outputs: Tensor, targets: Targets) -> np.ndarray:
    losses = label.row_losses(label.as_logged(outputs), targets)
    return losses.numpy() * targets.weights_or_ones()


def _surely_best(losses: Sequence[np.ndarray]) -> int:
    """Return the place of the lowest losses, which is 0 unless others surely beat the first.

    A few rows that lack a rare class understate the error, so the summed gain must be large too.
    """
    bounds = [0.0]
    for own in losses[1:]:
        rise, error = _mean_and_error(own - losses[0])
        bounds.append(rise + max(_SURE_ERRORS * error, _SURE_GAIN / max(len(own), 1)))
    return int(np.argmin(bounds))


def _mean_and_error(values: np.ndarray) -> tuple[float, float]:
    if len(values) < 2:
        return 0.0, math.inf
    return float(values.mean()), float(values.std(ddof=1)) / math.sqrt(len(values))
