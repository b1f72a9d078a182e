"""The versions that a model folder keeps: listing them, and going back to the one before."""

import contextlib
import datetime
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

from rowmill.recipes.models.folder import commit, ledger, parts
from rowmill.recipes.models.folder.description import (
    DESCRIPTION,
    Description,
    SavedModel,
    version_of,
)
from rowmill.recipes.models.folder.record import Json
from rowmill.recipes.tasks import catalogue
from rowmill.recipes.tasks.base import task_of


@contextlib.contextmanager
def changing(folder: Path) -> Iterator[None]:
    """Hold a folder that has a model against other writers."""
    if not (folder / DESCRIPTION).is_file():
        catalogue.read(folder)  # which says why this is no model
    with commit.writing(folder):
        yield


def rollback(folder: Path) -> Json:
    """The current version's own files are not read, so it may be a damaged one."""
    with changing(folder):
        version_of(folder / DESCRIPTION)  # which says why, if the description cannot be read
        if not (names := commit.earlier_names(folder)):
            raise ValueError(
                f"{folder} has no earlier version: only the last {commit.KEPT_VERSIONS} updates "
                "can be undone, and training anew keeps none"
            )
        parts.read_checked(folder / names[0])
        earlier = catalogue.read(folder, names[0])
        from rowmill.io.checkpoint.reader import Reader

        with Reader(earlier.weights) as reader:
            reader.verify()
        commit.restore(folder, names[0])
    updates = earlier.description.training.updates.count
    return {"version": earlier.version, "updates": updates, "earlier_versions": len(names) - 1}


def info(folder: Path) -> Json:
    """Return what `rowmill info --json` prints. The weights are not read."""
    return catalogue.using(folder, _info)


def _info(saved: SavedModel) -> Json:
    description, record = saved.description, saved.description.training
    sources: dict[int, list[Json]] = {}
    for update, source in ledger.read(saved):
        if source.name:
            sources.setdefault(update, []).append({"name": source.name, "rows": source.rows})
    earlier = [version_of(saved.folder / name) for name in commit.earlier_names(saved.folder)]
    versions = [
        {
            "version": version,
            "saved_at": _time_of(version),
            "update": record.updates.count - age,
            "learnt_from": sources.get(record.updates.count - age, []),
        }
        for age, version in enumerate([saved.version, *earlier])
    ]
    return {
        "task": description.schema.label.kind,
        "model": description.architecture.model,
        "bits": description.bits,
        "columns": _columns(description),
        "side_tables": [
            {"name": table.name, "key": table.key, "rows": len(table) - 1, "columns": table.names}
            for table in description.schema.side_tables
        ],
        "settings": _settings(description),
        "validation": record.summary.validation if record.summary else {},
        "trained_on": sources.get(0, []),
        "updates": record.updates.count,
        "updated_rows": record.updates.rows,
        "versions": versions,
    }


def _time_of(version: int) -> str | None:
    """A version is the time of its commit, or 1 if that was not noted."""
    if version == 1:
        return None
    return datetime.datetime.fromtimestamp(version // 10**6, datetime.UTC).isoformat()


def _columns(description: Description) -> list[Json]:
    schema, time = description.schema, description.training.settings.time
    columns = schema.summary()
    if all(name != schema.label.name for name, _, _ in columns):
        columns.insert(0, (schema.label.name, "label", task_of(schema).describe()))
    if schema.weight:
        columns.append((schema.weight.name, "weight", f"mean {schema.weight.mean:.6g}"))
    if time:
        columns.append((time, "time", ""))
    return [{"name": name, "kind": kind, "summary": summary} for name, kind, summary in columns]


def _settings(description: Description) -> Json:
    """Return the options that were given or chosen, and the defaults that the task has."""
    record = description.training
    settings = record.chosen_settings() if record.summary else record.settings
    values = {field.name: getattr(settings, field.name) for field in fields(settings)}
    given = {name: value for name, value in values.items() if value not in (None, (), [])}
    foreign = catalogue.foreign_options(type(task_of(description.schema)))
    chosen = record.summary.chosen if record.summary else {}
    return {name: value for name, value in given.items() if name not in foreign} | dict(chosen)
