"""From a log's files to a model's description, its pairs and the users to score it on."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from rowmill.recipes.data.features.columns import KINDS, Column
from rowmill.recipes.data.features.fingerprints import Source, read_sources
from rowmill.recipes.data.features.inference import choose_columns, refuse_lists_of_ids
from rowmill.recipes.data.features.joining import JoinedDataset
from rowmill.recipes.data.features.schema import RowWeight, Schema
from rowmill.recipes.data.features.table_files import TableFile
from rowmill.recipes.data.names import find, key, listed, shown
from rowmill.recipes.data.reading.dataset import Data, Dataset
from rowmill.recipes.data.values.rules import ValueRules
from rowmill.recipes.models.folder.architecture import SEQUENCE, TWO_TOWERS, Architecture
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.monitor import Monitor, log
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.tasks.base import TrainingJob
from rowmill.recipes.tasks.retrieval import id_map, recency, requests, side_tables, splitting
from rowmill.recipes.tasks.retrieval.evaluation import GroundTruth, LaterRows
from rowmill.recipes.tasks.retrieval.interactions import Events
from rowmill.recipes.tasks.retrieval.label import RetrievalLabel, retrieval_label
from rowmill.recipes.tasks.retrieval.listing import OWN_COLUMNS
from rowmill.recipes.tasks.retrieval.log import InteractionLog, grow


@dataclass
class PreparedLog:
    description: Description  # whose label suits the `training` log
    training: InteractionLog
    whole: InteractionLog  # with the held-out events
    whole_label: RetrievalLabel
    held_out: Events  # none if validation has a file of its own
    validation: splitting.Validation
    test: GroundTruth | None
    split: str
    digest: str  # by which an unfinished run is known
    sources: list[Source]


def prepare(
    task_class: type[RetrievalLabel], job: TrainingJob, earlier: Description | None
) -> PreparedLog:
    settings, monitor = job.settings, job.monitor
    if not (settings.user and settings.item):
        raise ValueError("retrieval needs the columns of the ids, as --user and --item")
    if settings.precision == "bf16":
        raise ValueError("--precision bf16 does not apply to retrieval")
    if job.ranks.size > 1:
        raise ValueError("--task retrieval trains in one process; run it without torchrun")
    _refuse_idle_time_options(job)
    source, files, (user, item) = _open(job)
    joined = JoinedDataset(source, files) if files else source
    weight, time = job.weight_and_time(source)
    if taken := {weight, time} & {user[0], item[0]}:
        raise ValueError(
            f"{listed(filter(None, taken))} is an id, and cannot be --weight or --time"
        )
    monitor.stage("Reading")
    columns = _columns(joined, user, item, job)
    _refuse_idle_options([c for own in columns for c in own[1:]], job)
    rows = id_map.read(source, columns, monitor, weight, time)
    if not len(rows.weights):
        raise ValueError(f"{source} has no rows of data")
    tables = side_tables.read_tables(files, columns)
    for own, ids in zip(columns, rows.sides, strict=True):
        for table in (table for table in tables if table.key == own[0].name):
            side_tables.count_absent(table, ids, str(source), needs_a_match=True)
            side_tables.describe(ids, own, table, np.arange(1, len(table)))
    if not 0 < (mean := float(f"{rows.weights.mean():.6g}")) < np.inf:
        raise ValueError(f"the weights in {shown(str(weight))} add up to {mean}")
    is_ordered = time is not None and (earlier is None or earlier.architecture.model == SEQUENCE)
    label = task_class(
        item[0],
        user,
        item,
        seen=settings.seen,
        neighbours=settings.neighbours,
        time=time if is_ordered else None,
        other_columns=tuple(name for name in source.names if name not in (*user, *item)),
    )
    empty = Schema(label, (), (), (), RowWeight(weight, mean) if weight else None, tables)
    schema, blank, events = grow(
        empty, None, columns, rows._replace(mean_weight=mean), settings.min_count
    )
    monitor.columns(_summary(schema, joined, time))
    if len(blank.items.rows) < 3:
        raise ValueError(f"{source} has only one {shown(item[0])}, so there is nothing to rank")
    if idle := [feature.column.name for feature in schema.tokens if len(feature.counts) == 1]:
        log.warning(
            f"nothing is learnt from {listed(idle)}: no {settings.min_count} ids share a value"
        )
    for doubt in (doubt for feature in schema.tokens for doubt in feature.doubts()):
        log.warning(doubt)
    if item[0] not in _found(settings.categorical, joined):
        items, users = blank.items.side.id.vocabulary.tokens, len(np.unique(events.users)) + 1
        refuse_lists_of_ids(item[0], items, one_row_each=len(events.users) < 1.1 * users)

    monitor.stage("Counting")
    if not (is_ordered or settings.seen):
        events = events.distinct()
    is_position = is_ordered and splitting.is_position(events)
    split = settings.split or ("last" if is_position else "date" if is_ordered else "random")
    is_dated = is_ordered and (settings.half_life not in (None, "none") or not is_position)
    if is_dated and (half_life := recency.choose(events, settings.half_life)):
        label = replace(label, half_life=half_life.length, favours_recent=half_life.helps)
    held = np.zeros(len(events.users), bool)
    if job.valid is None:
        held = splitting.held_out(events, blank, split, settings)
    whole, whole_label = blank.extended(events, label)
    training, label = (
        blank.extended(events.take(~held), label) if held.any() else (whole, whole_label)
    )
    architecture = Architecture(SEQUENCE if is_ordered else TWO_TOWERS, 1, 1, (), freeze_text=False)
    description = Description(
        replace(schema, label=label),
        architecture,
        file_columns=job.reading.names,
        separator=source.unusual_separator,
    )

    def later_rows(data: Data) -> LaterRows:
        given = requests.read_log(description, data, job.reading, Monitor())
        return requests.later_rows(given, whole)

    if job.valid is None:
        later = splitting.as_later_rows(events.take(held), training)
    else:
        later = later_rows(job.valid)
    validation = splitting.validation_of(later, training, label, split)
    if job.valid is not None:
        requests.scorable(validation.reported, "--valid")
    if not (validation.reported.size and _teaches(training, label)):
        raise ValueError(f"{source} {_lack(whole, label, split)}")
    test = None
    if job.test is not None:
        by_event = validation.reported.is_by_event
        truth = later_rows(job.test).truth(whole, seen=label.seen, by_event=by_event)
        test = requests.scorable(truth, "--test")
    sources = read_sources(source, [*columns[0], *columns[1]], [item[0], weight, time])
    digest = _digest(blank, events, later.events)
    return PreparedLog(
        description,
        training,
        whole,
        whole_label,
        events.take(held),
        validation,
        test,
        split,
        digest,
        sources,
    )


def _teaches(log: InteractionLog, label: RetrievalLabel) -> bool:
    """Return whether there is anything to train on. To learn an order takes two events."""
    learnt = log.interactions.where(log.interactions.amounts > 0)
    return bool(learnt.lengths.max() >= (2 if label.is_ordered else 1))


def _lack(whole: InteractionLog, label: RetrievalLabel, split: str) -> str:
    """Say why the log cannot be split into training and validation, and what would help."""
    if whole.interactions.where(whole.interactions.amounts > 0).lengths.max() < 2:
        return (
            f"has no {shown(label.user[0])} with several items, so it does not show which go "
            "together; is that the users' column?"
        )
    options = ["--valid", "another --valid-fraction"]
    if not label.seen:
        options.insert(0, "--seen")
    if split == "date":
        options.insert(0, "--split last")
    return (
        "has too few users with several items to hold any out for validation; "
        f"pass {', '.join(options[:-1])} or {options[-1]}"
    )


def _digest(log: InteractionLog, *events: Events) -> str:
    digest = xxhash.xxh3_128()
    for array in (*log.arrays().values(), *(array for own in events for array in own)):
        digest.update(np.ascontiguousarray(array).ravel().data)
    for entities in (log.users, log.items):
        digest.update("\0".join(entities.names()).encode())
    return digest.hexdigest()


def _refuse_idle_time_options(job: TrainingJob) -> None:
    settings = job.settings
    if not settings.time and settings.split in ("date", "last"):
        raise ValueError(f"--split {settings.split} needs the events' order; name it with --time")
    if not settings.time and settings.half_life is not None:
        raise ValueError("--half-life needs the events' times; name their column with --time")
    if not settings.time and settings.dense_lr is not None:
        raise ValueError("--dense-lr does not apply without --time, as there are no dense layers")


def _refuse_idle_options(describing: list[Column], job: TrainingJob) -> None:
    settings = job.settings
    counts_values = any(column.kind != "numeric" for column in describing)
    if settings.min_count != TrainOptions.min_count and not counts_values:
        raise ValueError(
            "--min-count is for the values that describe users or items, and there are none; "
            "every id gets a row, so take rare ones out of the log if you do not want them"
        )


def _open(job: TrainingJob) -> tuple[Dataset, list[TableFile], list[tuple[str, ...]]]:
    """Return the log, its side tables, and the users' and the items' columns as they spell them."""
    given = job.settings.user or (), job.settings.item or ()
    ids = [name for own in given for name in dict.fromkeys([own[0], own[0].split(",")[0]])]
    source = job.open(ids, [*(own[0].split(",")[0] for own in given), job.settings.weight or ""])
    files = job.table_files(source, job.weight_and_time(source))
    joined = JoinedDataset(source, files)
    sides = [_found(names, joined) for names in given]
    for id_column, *_ in sides:
        find(id_column, source.names, source.origin)  # It must be the log's own.
    sides = side_tables.with_table_columns(sides, files, _found(job.settings.ignore, joined))
    if both := [name for name in sides[0] if name in sides[1]]:
        advice = (
            "; rename it in one of the side tables, or leave it out with --ignore" if files else ""
        )
        raise ValueError(f"{shown(both[0])} is both --user and --item{advice}")
    if clashes := [own[0] for own in sides if own[0] in OWN_COLUMNS]:
        raise ValueError(
            f"an id's column cannot be named {shown(clashes[0])}: results have that column"
        )
    return source, files, sides


def _found(given: Any, source: Dataset) -> tuple[str, ...]:
    present = set(map(key, source.names))
    parts = (
        part for name in given for part in ([name] if key(name) in present else name.split(","))
    )
    return tuple(dict.fromkeys(find(part, source.names, source.origin) for part in parts))


def _columns(
    source: Dataset, user: tuple[str, ...], item: tuple[str, ...], job: TrainingJob
) -> list[list[Column]]:
    """Each side's, with the id's first."""
    settings = job.settings
    describing, ids = (*user[1:], *item[1:]), (user[0], item[0])
    kinds: dict[str, Any] = {kind: _found(getattr(settings, kind), source) for kind in KINDS}
    kinds["categorical"] = [name for name in kinds["categorical"] if name not in ids]
    for kind, names in kinds.items():
        if idle := [name for name in names if name not in describing]:
            raise ValueError(
                f"--{kind} names {shown(idle[0])}, which describes no one; list it after the id in "
                "--user or --item"
            )
    if used := [name for name in _found(settings.ignore, source) if name in (*user, *item)]:
        raise ValueError(f"{shown(used[0])} is both --ignore and a part of --user or --item")
    columns: list[Column] = []
    if describing:
        others = [name for name in source.names if name not in (*describing, item[0])]
        stated = replace(settings, **kinds, ignore=others, weight=None, time=None)
        columns, _ = choose_columns(source, item[0], stated, job.reading)
    elif settings.bigrams:
        raise ValueError("--bigrams needs a text column; name one with --text")
    rules = columns[0].rules if columns else ValueRules(decimal=job.reading.decimal)
    return [
        [Column(own[0], "categorical", rules=rules), *(c for c in columns if c.name in own)]
        for own in (user, item)
    ]


def _summary(schema: Schema, source: Dataset, time: str | None) -> list[tuple[str, str, str]]:
    """Every column of the source, in its order."""
    lines, task = {}, retrieval_label(schema)
    if schema.weight:
        lines[schema.weight.name] = "weight", f"mean {schema.weight.mean:.6g}"
    if time:
        lines[time] = "time", "gives the events their order"
    for feature in schema.features:
        name = feature.column.name
        role, names = ("user", task.user) if name in task.user else ("item", task.item)
        kind = role if name == names[0] else f"{role}'s {feature.column.kind}"
        lines[name] = kind, feature.describe()
    return [(name, *lines.get(name, ("ignored", ""))) for name in source.names]
