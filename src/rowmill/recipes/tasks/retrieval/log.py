"""What a model remembers of its log, and how that grows with more rows."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from rowmill.recipes.data.features.columns import KINDS, Column
from rowmill.recipes.data.features.numeric import NumberFeature
from rowmill.recipes.data.features.rows import EncodedRows, Ragged
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.features.tokens import TokenFeature
from rowmill.recipes.data.names import key
from rowmill.recipes.models.towers import TwoTowers
from rowmill.recipes.tasks.retrieval.id_map import IdMap, LogRows, bag_of, grown
from rowmill.recipes.tasks.retrieval.interactions import Interactions
from rowmill.recipes.tasks.retrieval.sides import Side, completed, sides_of, tower_input


@dataclass(frozen=True)
class Entities:
    """All users, or all items, by table row."""

    side: Side
    rows: EncodedRows  # their tower's input, with each one's latest description
    spellings: dict[int, str]  # of the ids that the data spelled otherwise than their tokens are

    def names(self) -> list[str]:
        """The ids as the data first spelled them. That of row 0 is empty."""
        names = ["", *self.side.id.vocabulary.tokens.to_list()]
        for row, spelling in self.spellings.items():
            names[row] = spelling
        return names


@dataclass(frozen=True)
class InteractionLog:
    users: Entities
    items: Entities
    interactions: Interactions

    @classmethod
    def of(cls, schema: Schema, model: TwoTowers) -> "InteractionLog":
        arrays = model.kept_log()
        entities, spelled = [], json.loads(arrays["spellings"].tobytes())
        for role, side in zip(("user", "item"), sides_of(schema), strict=True):
            lists, size = Ragged.of(arrays[f"{role}_values"], arrays[f"{role}_lengths"]), len(side)
            bags = [lists.take(slice(at, at + size)) for at in range(0, len(lists.lengths), size)]
            entities.append(Entities(side, tower_input(np.arange(size), bags), dict(spelled[role])))
        interactions = Interactions(arrays["offsets"], arrays["items"], arrays["amounts"])
        return cls(entities[0], entities[1], interactions)

    def arrays(self) -> dict[str, np.ndarray]:
        """For `TwoTowers.keep_log`."""
        arrays, spelled, none = self.interactions._asdict(), {}, np.empty(0, np.int32)
        for role, entities in (("user", self.users), ("item", self.items)):
            bags, spelled[role] = entities.rows.bags, sorted(entities.spellings.items())
            arrays[f"{role}_lengths"] = np.concatenate([none, *(bag.lengths for bag in bags)])
            arrays[f"{role}_values"] = np.concatenate([none, *(bag.ids for bag in bags)])
        return arrays | {"spellings": np.frombuffer(json.dumps(spelled).encode(), np.uint8)}


def learn(
    schema: Schema,
    before: InteractionLog | None,
    columns: Sequence[Sequence[Column]],
    log: LogRows,
    min_count: int,
) -> tuple[Schema, InteractionLog, np.ndarray, np.ndarray]:
    """The schema and the memory with the `log` in them, and its rows' users and items.

    Every id gets a table row, and so does a describing value that `min_count` ids have. Rows are
    appended, so earlier ones keep their places. `columns` are each side's, with the id's first.
    """
    features: dict[str, Any] = {feature.column.table: feature for feature in schema.features}
    found = [_extend(features, *own, min_count) for own in zip(columns, log.sides, strict=True)]
    order = sorted(
        features.values(), key=lambda f: (KINDS.index(f.column.kind), key(f.column.name))
    )
    numbers = tuple(feature for feature in order if isinstance(feature, NumberFeature))
    schema = replace(schema, numbers=numbers, tokens=tuple(order[len(numbers) :]))
    earlier = (before.users, before.items) if before else (None, None)
    users, items = (
        _entities(side, old, id_map, *own)
        for side, old, id_map, own in zip(sides_of(schema), earlier, log.sides, found, strict=True)
    )
    who, what = (rows[own.numbers()] for (rows, _), own in zip(found, log.sides, strict=True))
    pairs = [who, what, log.weights / (schema.weight.mean if schema.weight else 1)]
    if before:
        old = before.interactions.users(), before.interactions.items, before.interactions.amounts
        pairs = [np.append(*both) for both in zip(old, pairs, strict=True)]
    interactions = Interactions.of(pairs[0], pairs[1], pairs[2], len(users.side))
    return schema, InteractionLog(users, items, interactions), who, what


def _extend(
    features: dict[str, Any], columns: Sequence[Column], id_map: IdMap, min_count: int
) -> tuple[np.ndarray, dict[str, pl.DataFrame]]:
    """Fit or grow a side's `features`. Returns each spelling's row, and each column's values."""

    def known(column: Column) -> TokenFeature:
        return features.get(column.table) or TokenFeature.empty(column)

    features[columns[0].table], rows = grown(known(columns[0]), id_map.spellings(), lasting=True)
    values = {column.table: id_map.values(column, rows) for column in columns[1:]}
    for column in columns[1:]:
        own = values[column.table]["value"]
        if column.kind != "numeric":
            counts = own.alias("token").value_counts().cast({"count": pl.Int64})
            features[column.table], _ = grown(known(column), counts, min_count, lasting=True)
        elif column.table not in features:
            features[column.table] = NumberFeature.fit(column, own.to_numpy())
    return rows, values


def _entities(
    side: Side,
    old: Entities | None,
    id_map: IdMap,
    rows: np.ndarray,
    values: dict[str, pl.DataFrame],
) -> Entities:
    places, known = np.arange(len(side)), len(old.rows) if old else 1
    bags = [bag_of(feature, values[feature.column.table], len(side)) for feature in side.describing]
    firsts = pl.DataFrame({"row": rows, "spelling": id_map.spellings()["token"]})
    firsts = firsts.unique("row", keep="first").filter(pl.col("row") >= known)
    tokens = side.id.vocabulary.entries["token"].gather(firsts["row"])
    spellings = dict(firsts.filter(firsts["spelling"] != tokens).rows())
    if old:
        earlier = tower_input(np.where(places < known, places, 0), bags)
        bags, spellings = list(completed(earlier, old.rows).bags), old.spellings | spellings
    return Entities(side, tower_input(places, bags), spellings)
