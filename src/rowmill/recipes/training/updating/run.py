"""One update of any task's model: skip, score, judge, learn, check and commit."""

import sys
from collections.abc import Sized
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from rowmill.cpu.sharing import fewer_threads, sharing_cores
from rowmill.recipes.data import parallel
from rowmill.recipes.data.features.fingerprints import Source, read_sources
from rowmill.recipes.data.features.joining import unread_keys
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.reading.dataset import Data, RowSubset, rereadable
from rowmill.recipes.models.folder import commit, ledger
from rowmill.recipes.models.folder.description import DESCRIPTION, SavedModel, module_of, version_of
from rowmill.recipes.models.folder.record import Json, Metrics, Updates
from rowmill.recipes.monitor import Monitor, log
from rowmill.recipes.settings import ReadOptions, TrainOptions, metric_titles
from rowmill.recipes.tasks import catalogue
from rowmill.recipes.tasks.base import Feed, Measurement, Update, UpdateJob, task_of
from rowmill.recipes.tasks.schedule import TrainingSchedule
from rowmill.recipes.training.trainer import Trainer
from rowmill.recipes.training.updating import repeats, versions
from rowmill.recipes.training.updating.options import UpdateOptions
from rowmill.recipes.training.updating.side_tables import TableChanges, changes_from


@sharing_cores()
@fewer_threads()
def update(
    folder: Path, data: Data | None, reading: ReadOptions, options: UpdateOptions, monitor: Monitor
) -> Json:
    with ExitStack() as stack:
        stack.enter_context(versions.changing(folder))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(parallel.unpinned())
        saved = catalogue.read(folder)
        settings = replace(_settings_of(saved), negative_rate=options.negative_rate)
        if options.negative_rate is not None:
            task = type(task_of(saved.description.schema))
            catalogue.refuse_foreign_options(
                task, TrainOptions(negative_rate=options.negative_rate)
            )
        job = UpdateJob(saved, settings, reading, monitor, stack)
        task_update = task_of(saved.description.schema).update(job)
        data, learnt = rereadable(data, reading), ledger.read(saved)
        changes = changes_from(saved.description.schema, options.join, reading)
        if changes.objection and not options.force:
            raise _bad_day(job, changes.objection, {})
        sources = [] if data is None else _sources(task_update, data)
        done, known = saved.description.training.updates, [entry.source for entry in learnt]
        latest = [entry.source for entry in learnt if entry.update == done.count]
        is_new = repeats.new_rows(sources, known, latest) if sources else []
        if options.force:
            is_new = [np.ones_like(own) for own in is_new]
        result: Json = {"rows": 0, "skipped_rows": _report_skipped(sources, is_new)}
        result |= {"new_ids": 0, "epochs": 0}
        if changes.reports:
            result["side_tables"] = changes.reports
        unchanged = {"saved": False, "version": saved.version, "updates": done.count}
        rows = RowSubset(data, is_new) if any(own.any() for own in is_new) else None
        if rows is None and data is not None:
            result = task_update.score_learnt(_served(saved), data) | result
        if rows is None and changes.is_empty:
            return result | unchanged

        task_update.rows_recur = repeats.rows_recur(known)
        trainer, report = _learn(task_update, rows, changes, options)
        result |= report
        if options.dry_run:
            return result | unchanged

        monitor.stage("Saving")
        done, after = Updates(done.count + 1, done.rows + result["rows"]), task_update.description
        after = replace(after, training=replace(after.training, updates=done))
        weights = saved.weights.name if trainer is None else _save(trainer, task_update)
        files = commit.further_files(saved)
        if rows is not None:
            entries = repeats.entries_for(done.count, sources, is_new)
            written = ledger.write_next(saved, learnt, entries)
            files = {ledger.ROLE: written, **task_update.write_files()}
        commit.publish_update(saved, after, weights, files)
        version = version_of(folder / DESCRIPTION)
        return result | {"saved": True, "version": version, "updates": done.count}


def _save(trainer: Trainer, task_update: Update) -> str:
    """Write the new weights into the model's folder, and return their name."""
    saved, is_incremental = task_update.job.saved, task_update.changes_few_rows
    name = (
        commit.adopt(saved.folder, saved.weights)
        if is_incremental
        else commit.fresh_name("weights")
    )
    trainer.save(saved.folder / name, incremental=is_incremental)
    return name


def _settings_of(saved: SavedModel) -> TrainOptions:
    record = saved.description.training
    if bits := saved.description.bits:
        raise ValueError(
            f"{saved.folder} is quantised to {bits} bits and cannot learn; update its original, "
            "and quantise that again"
        )
    if record.summary is None:
        raise ValueError(
            f"the training of {saved.folder} is unfinished; finish it with `rowmill train --resume`"
        )
    seed = (record.settings.seed + 1 + record.updates.count) % (1 << 32)
    return replace(record.chosen_settings(), seed=seed)


def _served(saved: SavedModel) -> torch.nn.Module:
    return module_of(saved, mmap=sys.platform != "win32")


def _sources(task_update: Update, data: Data) -> list[Source]:
    job, schema = task_update.job, task_update.description.schema
    job.monitor.stage("Looking for rows that were learnt already")
    columns = [feature.column for feature in schema.features]
    roles = [schema.label.name, schema.weight.name if schema.weight else None, job.settings.time]
    roles += unread_keys(schema.side_tables, columns)
    dataset = task_update.open(data)
    if not (sources := read_sources(dataset, columns, roles)):
        raise ValueError(f"{dataset} has no rows of data")
    return sources


def _report_skipped(sources: list[Source], is_new: list[np.ndarray]) -> int:
    """Warn of the rows that are not new, and return their number."""
    names = [source.name for source, own in zip(sources, is_new, strict=True) if not own.all()]
    if count := sum(int((~own).sum()) for own in is_new):
        others = f" and {len(names) - 1:,} more" if names[1:] else ""
        log.warning(
            f"skipped {count:,} rows of {names[0]}{others} that the model has "
            "learnt already; --force learns them again"
        )
    return count


def _learn(
    task_update: Update, data: Data | None, changes: TableChanges, options: UpdateOptions
) -> tuple[Trainer | None, Json]:
    """Return the trainer, if weights change, and what to report, or refuse. Nothing is saved."""
    job, before = task_update.job, task_update.description.schema
    served = _served(job.saved)
    check = None if options.check is None else rereadable(options.check, job.reading)
    baseline = None if check is None else task_update.measure(served, check)
    task_update.take_tables(changes.tables)
    if data is None and not task_update.grows_with_tables:
        if baseline is None:
            return None, {}
        return None, {"check": _checked(task_update, baseline, task_update.measure(served, check))}
    report = dict(task_update.read(served, data))
    del served

    schema = task_update.description.schema
    torch.default_generator.manual_seed(job.settings.seed)
    trainer = Trainer(task_update.build(), task_of(schema), job.settings, job.monitor)
    trainer.load(job.saved.weights, grow=True)
    task_update.start(trainer.model)
    if not options.force and (objection := task_update.objection()):
        raise _bad_day(job, objection, report)

    def fit(feed: Feed[Sized], schedule: TrainingSchedule) -> None:
        trainer.restart()
        trainer.fit(feed, schedule)

    report["new_ids"] = _id_count(schema) - _id_count(before)
    report["epochs"] = task_update.learn(trainer.model, fit, options.epochs)
    if baseline is not None:
        report["check"] = _checked(task_update, baseline, task_update.measure(trainer.model, check))
    return trainer, report


def _refusal(job: UpdateJob, reason: str) -> ValueError:
    return ValueError(f"the update is refused, and {job.saved.folder} stays as it is: {reason}")


def _bad_day(job: UpdateJob, objection: str, metrics: Metrics) -> ValueError:
    sentences = [objection if objection.endswith("?") else f"{objection}."]
    name, validation = task_of(job.saved.description.schema).objective, job.summary.validation
    if name in metrics and name in validation:
        sentences.append(
            f"The model's {metric_titles(metrics)[name]} is {metrics[name]:.4g} on these rows, "
            f"and was {validation[name]:.4g} in validation."
        )
    return _refusal(job, " ".join([*sentences, "If they are right, pass --force or train anew."]))


def _checked(task_update: Update, before: Measurement, after: Measurement) -> dict[str, Metrics]:
    if task_update.is_clearly_worse(before, after):
        changes = (
            f"{title} {before.metrics[name]:.4g} to {after.metrics[name]:.4g}"
            for name, title in metric_titles(before.metrics).items()
            if before.metrics.get(name) is not None and not name.startswith("mean_")
        )
        worse = f"it would do clearly worse on the {before.metrics['rows']:,} rows of --check"
        raise _refusal(task_update.job, f"{worse} ({', '.join(changes)})")
    return {"before": before.metrics, "after": after.metrics}


def _id_count(schema: Schema) -> int:
    return sum(len(feature.counts) for _, feature in schema.tables)
