"""Reading users, items and test logs for a model whose columns are fitted already."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator, Mapping, MappingView, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.data.names import key, listed, shown
from rowmill.recipes.data.reading.dataset import Data, Dataset
from rowmill.recipes.data.reading.layout import Expected
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.monitor import Monitor, log
from rowmill.recipes.settings import ReadOptions
from rowmill.recipes.tasks.retrieval import id_map as reader
from rowmill.recipes.tasks.retrieval.evaluation import GroundTruth, LaterRows
from rowmill.recipes.tasks.retrieval.id_map import IdMap, LogRows, bag_of, grown
from rowmill.recipes.tasks.retrieval.interactions import Events, Interactions
from rowmill.recipes.tasks.retrieval.label import retrieval_label
from rowmill.recipes.tasks.retrieval.log import Entities, InteractionLog
from rowmill.recipes.tasks.retrieval.ranking import EntityList
from rowmill.recipes.tasks.retrieval.sides import (
    Side,
    completed,
    is_described,
    sides_of,
    tower_input,
)


def open_log(description: Description, data: Data, reading: ReadOptions) -> Dataset:
    schema, columns = description.schema, reading.names or description.file_columns
    ids = [side.name for side in sides_of(schema)]
    expected = Expected(
        ids,
        [columns] if columns else [],
        separator=description.separator,
        log_columns=[*ids, schema.weight.name if schema.weight else ""],
    )
    return Dataset(data, reading, expected)


def read_log(
    description: Description,
    data: Data,
    reading: ReadOptions,
    monitor: Monitor,
    *,
    is_request: bool = False,
) -> LogRows:
    """Read the weights and the times that training had, if the data has them too.

    Rows without a time count as coming in their order, at the model's present. The events of a
    request may be none, and need no weights.
    """
    schema, source = description.schema, open_log(description, data, reading)
    label, present = retrieval_label(schema), set(map(key, source.names))
    weight, time = (
        schema.weight.name if schema.weight else None,
        label.time or description.training.settings.time,
    )
    if weight and key(weight) not in present and not is_request:
        log.warning(f"{source} has no column {shown(weight)}, so its rows count alike")
    weight, time = (name if name and key(name) in present else None for name in (weight, time))
    rows = reader.read(source, [side.columns for side in sides_of(schema)], monitor, weight, time)
    if not len(rows.weights) and not is_request:
        raise ValueError(f"{source} has no rows of data")
    if schema.weight:
        mean = schema.weight.mean
        rows = rows._replace(
            weights=rows.weights if weight else rows.weights * mean, mean_weight=mean
        )
    return rows if time else rows._replace(times=rows.times + label.now)


def read_listed(
    description: Description,
    entities: Entities,
    data: Any,
    reading: ReadOptions,
    *,
    merge: bool,
    expects_new: bool = False,
) -> tuple[EntityList, dict[str, pl.DataFrame]]:
    """From a table with a column of ids, or from ids alone. Each is listed once.

    With `merge` they come by number, and otherwise by spelling, in the order of the data. The
    second result has the describing values by place in the list, as `IdMap.values` gives them.
    """
    side, source = entities.side, open_listed(description, entities.side, data, reading)
    (id_map,) = reader.read(source, [side.columns], Monitor()).sides
    # Counts would number the new ids, and so let a test log's popular items win the ties.
    _, numbers = grown(side.id, id_map.spellings().with_columns(count=pl.lit(1, pl.Int64)))
    found, places = _listed(entities, id_map, numbers, merge=merge)
    is_new = found.rows.ids[:, 0] == RARE
    if not (source.has_header or reading.names) and len(places) > 1 and is_new[places[0]]:
        first, second = id_map.spellings()["token"].head(2)
        if key(first).replace("_", "").isalpha() and any(map(str.isdigit, second)):
            raise ValueError(
                f"{source}, line 1: no column {shown(side.name)}, and {shown(first)} looks like a "
                f"header; rename it, or pass --columns {side.name} if it is an id"
            )
    if not expects_new:
        _warn_if_strangers(entities, id_map, (is_new & ~is_described(found.rows))[places])
    absent = [column.name for column in side.columns[1:] if column not in id_map.describing]
    read = {key(column.name) for column in side.columns}
    if absent and is_new.any() and not read.issuperset(map(key, source.names)):
        log.warning(f"{source} lacks {listed(absent)}, so new ids go undescribed there")
    return found, {column.table: id_map.values(column, places) for column in side.columns[1:]}


def open_listed(description: Description, side: Side, data: Any, reading: ReadOptions) -> Dataset:
    """A file needs no header if it has the columns of training's, or only the ids."""
    task, table = retrieval_label(description.schema), _as_table(data, side.name)
    own = task.user if side.name == task.user[0] else task.item
    forms: list[Sequence[str]] = [description.file_columns, own, own[:1]]
    positional = [reading.names] if reading.names else forms if description.file_columns else []
    expected = Expected([side.name], positional, every_row=True, separator=description.separator)
    try:
        return Dataset(table, reading, expected)
    except ValueError:
        with contextlib.suppress(ValueError):
            if not positional:
                return Dataset(table, reading, Expected([side.name], [own[:1]], every_row=True))
        raise


def _as_table(data: Any, name: str) -> Data:
    """In a list, text is an id; by itself it is a path."""
    if isinstance(data, int | np.integer):
        return {name: [data]}
    if not is_list_of_ids(data := rereadable(data)):
        return data
    return {name: list(data) if isinstance(data, tuple) else data}


def rereadable(data: Any) -> Any:
    """Turn an iterator, a set or the like into a list, which may be read more than once."""
    is_loose = isinstance(data, set | frozenset | range | deque | MappingView | Iterator)
    return list(data) if is_loose else data


def is_list_of_ids(data: object) -> bool:
    """Return whether these are bare ids, and not a table or several."""
    if isinstance(data, list | tuple):
        return not any(
            isinstance(own, os.PathLike | Mapping) or hasattr(own, "columns") for own in data
        )
    return not isinstance(data, pl.LazyFrame) and len(getattr(data, "shape", ())) == 1


def beside(reading: ReadOptions) -> ReadOptions:
    """Return how to read a further file. `--columns` names those of the main input alone."""
    return replace(reading, format=None, columns=())


def _listed(
    entities: Entities, id_map: IdMap, numbers: np.ndarray, *, merge: bool
) -> tuple[EntityList, np.ndarray]:
    """`numbers` are those of the spellings. Also returns each spelling's place in the list."""
    firsts = places = np.arange(len(numbers))
    if merge:
        numbers, firsts, places = np.unique(numbers, return_index=True, return_inverse=True)
    side, names = entities.side, id_map.spellings()["token"].gather(firsts).to_list()
    bags = [bag_of(f, id_map.values(f.column, places), len(numbers)) for f in side.describing]
    rows = tower_input(np.where(numbers < len(side), numbers, RARE), bags)
    return EntityList(numbers, completed(rows, entities.rows), names), places


def _warn_if_strangers(entities: Entities, id_map: IdMap, is_new: np.ndarray) -> None:
    """Ids in another form would just get the popular items, or miss. `is_new` is by spelling."""
    if len(is_new) >= 20 and is_new.mean() > 0.9:
        example = id_map.spellings()["token"][int(is_new.argmax())]
        log.warning(
            f"{is_new.mean():.0%} of the column {shown(entities.side.name)} is new to the model; "
            f"it has values such as {shown(example)}, and training had "
            f"{shown(entities.side.id.vocabulary.tokens[0])}"
        )


def numbered_as(listed: EntityList, entities: Entities, names: list[str]) -> np.ndarray:
    """The number that each of these ids has among the `listed` ones, or -1."""
    counts = pl.DataFrame({"token": pl.Series(listed.names, dtype=pl.String)}).with_columns(count=1)
    feature, rows = grown(entities.side.id, counts.cast({"count": pl.Int64}))
    numbers = np.full(len(feature.counts), -1)
    numbers[rows] = listed.numbers
    return numbers[feature.rows(pl.Series(names, dtype=pl.String))]


def later_rows(
    rows: LogRows, log: InteractionLog, candidates: EntityList | None = None
) -> LaterRows:
    """Number the rows' ids. Only the items among the `candidates`, if any, are asked for."""
    who, what = rows.sides
    _, numbers = grown(log.users.side.id, who.spellings())
    users, places = _listed(log.users, who, numbers, merge=True)
    is_stranger = (users.rows.ids[:, 0] == RARE) & ~is_described(users.rows)
    known = log.items.side.id
    _, items = grown(known, what.spellings())
    is_asked = np.ones(len(items), bool)
    if candidates is None:
        _warn_if_strangers(log.items, what, items >= len(known.counts))
    else:
        listed = numbered_as(candidates, log.items, what.spellings()["token"].to_list())
        is_asked = listed >= 0
        # A new item that is not listed must not take the number of one that is.
        past = np.where(items < len(known.counts), 0, len(candidates.numbers))
        items = np.where(is_asked, listed, items + past)
    if not retrieval_label(log.users.side.schema).is_ordered:  # There each visit may be a user.
        _warn_if_strangers(log.users, who, is_stranger[places])
    events = Events(places[who.numbers()], items[what.numbers()], rows.amounts, rows.times)
    order = np.lexsort((events.times, events.users))
    return LaterRows(users.rows, events.take(order), is_asked[what.numbers()][order])


def events_of(rows: LogRows, users: EntityList, log: InteractionLog) -> Interactions:
    """Return each listed user's events among the rows, without the items that the model lacks."""
    who, what = rows.sides
    numbers = numbered_as(users, log.users, who.spellings()["token"].to_list())[who.numbers()]
    items = log.items.side.id.rows(what.spellings()["token"])
    _warn_if_strangers(log.items, what, items == RARE)
    events = Events(numbers, items[what.numbers()], rows.amounts, rows.times)
    events = events.take((numbers >= 0) & (events.items != RARE)).by_user()
    return Interactions.of(events, users.numbers.max(initial=0) + 1).of_users(users.numbers)


def scorable(truth: GroundTruth, name: str) -> GroundTruth:
    if not truth.size:
        first = "no event of its user before it, " if truth.is_by_event else ""
        raise ValueError(
            f"{name} has nothing to score: each of its {truth.counts['rows']:,} rows has a pair "
            f"that training had, the weight 0, {first}or an item that is not among --items"
        )
    return truth
