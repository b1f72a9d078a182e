"""Reading users, items and test logs for a model whose columns are settled."""

import os
from collections.abc import Iterator, Mapping, MappingView, Sequence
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
from rowmill.recipes.tasks.retrieval.id_map import IdMap, LogRows, bag_of, grown
from rowmill.recipes.tasks.retrieval.interactions import Interactions
from rowmill.recipes.tasks.retrieval.label import retrieval_label
from rowmill.recipes.tasks.retrieval.log import Entities, InteractionLog
from rowmill.recipes.tasks.retrieval.ranking import EntityList, GroundTruth, truth_of
from rowmill.recipes.tasks.retrieval.sides import (
    completed,
    is_described,
    sides_of,
    tower_input,
)


def open_log(description: Description, data: Data, reading: ReadOptions) -> Dataset:
    columns, ids = reading.names or description.file_columns, sides_of(description.schema)
    return Dataset(
        data, reading, Expected([side.name for side in ids], [columns] if columns else [])
    )


def read_log(
    description: Description,
    data: Data,
    reading: ReadOptions,
    monitor: Monitor,
    time: str | None = None,
) -> LogRows:
    """The rows are weighted if training's were, and the data has that column."""
    schema, source = description.schema, open_log(description, data, reading)
    sides = sides_of(schema)
    present, weight = set(map(key, source.names)), schema.weight.name if schema.weight else None
    if weight and key(weight) not in present:
        log.warning(f"{source} has no column {shown(weight)}, so its rows count alike")
    weight, time = (name if name and key(name) in present else None for name in (weight, time))
    rows = reader.read(source, [side.columns for side in sides], monitor, weight, time)
    if not len(rows.weights):
        raise ValueError(f"{source} has no rows of data")
    return (
        rows
        if weight or not schema.weight
        else rows._replace(weights=rows.weights * schema.weight.mean)
    )


def read_listed(
    description: Description, entities: Entities, data: Any, reading: ReadOptions, *, merge: bool
) -> EntityList:
    """From a table with a column of ids, or from ids alone. Each is listed once.

    With `merge` they come by number, and otherwise by spelling, in the order of the data.
    """
    side, task = entities.side, retrieval_label(description.schema)
    own = task.user if side.name == task.user[0] else task.item
    forms: list[Sequence[str]] = [description.file_columns, own, own[:1]]
    positional = [reading.names] if reading.names else forms if description.file_columns else []
    expected = Expected([side.name], positional, every_row=True)
    source = Dataset(_as_table(data, side.name), reading, expected)
    (id_map,) = reader.read(source, [side.columns], Monitor()).sides
    # Counts would number the new ids, and so let a test log's popular items win the ties.
    _, numbers = grown(side.id, id_map.spellings().with_columns(count=pl.lit(1, pl.Int64)))
    found, places = _listed(entities, id_map, numbers, merge=merge)
    is_new = found.rows.ids[:, 0] == RARE
    _warn_if_strangers(entities, id_map, (is_new & ~is_described(found.rows))[places])
    absent = [column.name for column in side.columns[1:] if column not in id_map.describing]
    read = {key(column.name) for column in side.columns}
    if absent and is_new.any() and not read.issuperset(map(key, source.names)):
        log.warning(f"{source} lacks {listed(absent)}, so new ids go undescribed there")
    return found


def _as_table(data: Any, name: str) -> Data:
    """In a list, text is an id; by itself it is a path."""
    if isinstance(data, int | np.integer):
        return {name: [data]}
    if isinstance(data, set | frozenset | range | MappingView | Iterator):
        data = list(data)  # type: ignore[arg-type]
    if isinstance(data, list | tuple):
        are_tables = (isinstance(x, os.PathLike | Mapping) or hasattr(x, "columns") for x in data)
        return data if any(are_tables) else {name: list(data)}
    is_column = not isinstance(data, pl.LazyFrame) and len(getattr(data, "shape", ())) == 1
    return {name: data} if is_column else data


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


def truth_in(
    rows: LogRows, memory: InteractionLog, candidates: EntityList | None = None
) -> GroundTruth:
    """Each user wants the log's items, but for those seen in training or not among `candidates`."""
    who, what = rows.sides
    _, numbers = grown(memory.users.side.id, who.spellings())
    users, places = _listed(memory.users, who, numbers, merge=True)
    known = memory.items.side.id
    if candidates is None:
        _, items = grown(known, what.spellings())
        _warn_if_strangers(memory.items, what, items >= len(known.counts))
    else:
        items = numbered_as(candidates, memory.items, what.spellings()["token"].to_list())
    who_rows, items = places[who.numbers()], items[what.numbers()]
    is_seen = memory.interactions.places(users.rows.ids[who_rows, 0], items) >= 0
    counted = (rows.weights > 0) & (items >= 0) & ~is_seen
    is_stranger = (users.rows.ids[:, 0] == RARE) & ~is_described(users.rows)
    _warn_if_strangers(memory.users, who, is_stranger[places])
    counts = {
        "rows": len(items),
        "seen_rows": int(is_seen.sum()),
        "new_user_rows": int((users.rows.ids[who_rows, 0] == RARE).sum()),
        "new_item_rows": int((items >= len(known.counts)).sum()),
    }
    wanted = Interactions.of(
        who_rows[counted], items[counted], rows.weights[counted], len(users.rows)
    )
    return truth_of(users.rows, wanted, counts)


def scorable(truth: GroundTruth, name: str) -> GroundTruth:
    if not len(truth.users):
        raise ValueError(
            f"{name} has nothing to score: each of its {truth.counts['rows']:,} rows has a pair "
            "that training had, the weight 0, or an item that is not among --items"
        )
    return truth
