"""What a model remembers of its log, and how that grows with more rows."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from rowmill.recipes.data.features.columns import KINDS, Column
from rowmill.recipes.data.features.fitted import NumberFeature, TokenFeature
from rowmill.recipes.data.features.rows import EncodedRows, Ragged
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.names import key
from rowmill.recipes.models.towers import TwoTowers
from rowmill.recipes.retrieval.mentions import LogRows, Mentions, bag_of, empty_feature, grown
from rowmill.recipes.retrieval.sides import Side, completed, sides_of, tower_input
from rowmill.recipes.retrieval.visits import Visits


@dataclass(frozen=True)
class Members:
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
class LogMemory:
    users: Members
    items: Members
    visits: Visits

    @classmethod
    def of(cls, schema: Schema, model: TwoTowers) -> "LogMemory":
        arrays = model.kept_log()
        members, spelled = [], json.loads(arrays["spellings"].tobytes())
        for role, side in zip(("user", "item"), sides_of(schema), strict=True):
            lists, size = Ragged.of(arrays[f"{role}_values"], arrays[f"{role}_lengths"]), len(side)
            bags = [lists.take(slice(at, at + size)) for at in range(0, len(lists.lengths), size)]
            members.append(Members(side, tower_input(np.arange(size), bags), dict(spelled[role])))
        visits = Visits(arrays["offsets"], arrays["items"], arrays["amounts"])
        return cls(members[0], members[1], visits)

    def arrays(self) -> dict[str, np.ndarray]:
        """For `TwoTowers.keep_log`."""
        arrays, spelled, none = self.visits._asdict(), {}, np.empty(0, np.int32)
        for role, members in (("user", self.users), ("item", self.items)):
            bags, spelled[role] = members.rows.bags, sorted(members.spellings.items())
            arrays[f"{role}_lengths"] = np.concatenate([none, *(bag.lengths for bag in bags)])
            arrays[f"{role}_values"] = np.concatenate([none, *(bag.ids for bag in bags)])
        return arrays | {"spellings": np.frombuffer(json.dumps(spelled).encode(), np.uint8)}


def learn(
    schema: Schema,
    before: LogMemory | None,
    columns: Sequence[Sequence[Column]],
    log: LogRows,
    min_count: int,
) -> tuple[Schema, LogMemory, np.ndarray, np.ndarray]:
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
        _members(side, old, mentions, *own)
        for side, old, mentions, own in zip(
            sides_of(schema), earlier, log.sides, found, strict=True
        )
    )
    who, what = (rows[own.numbers()] for (rows, _), own in zip(found, log.sides, strict=True))
    pairs = [who, what, log.weights / (schema.weight.mean if schema.weight else 1)]
    if before:
        old = before.visits.users(), before.visits.items, before.visits.amounts
        pairs = [np.append(*both) for both in zip(old, pairs, strict=True)]
    visits = Visits.of(pairs[0], pairs[1], pairs[2], len(users.side))
    return schema, LogMemory(users, items, visits), who, what


def _extend(
    features: dict[str, Any], columns: Sequence[Column], mentions: Mentions, min_count: int
) -> tuple[np.ndarray, dict[str, pl.DataFrame]]:
    """Fit or grow a side's `features`. Returns each spelling's row, and each column's values."""

    def known(column: Column) -> TokenFeature:
        return features.get(column.table) or empty_feature(column)

    features[columns[0].table], rows = grown(known(columns[0]), mentions.spellings(), lasting=True)
    values = {column.table: mentions.values(column, rows) for column in columns[1:]}
    for column in columns[1:]:
        own = values[column.table]["value"]
        if column.kind != "numeric":
            counts = own.alias("token").value_counts().cast({"count": pl.Int64})
            features[column.table], _ = grown(known(column), counts, min_count)
        elif column.table not in features:
            features[column.table] = NumberFeature.fit(column, own.to_numpy())
    return rows, values


def _members(
    side: Side,
    old: Members | None,
    mentions: Mentions,
    rows: np.ndarray,
    values: dict[str, pl.DataFrame],
) -> Members:
    places, known = np.arange(len(side)), len(old.rows) if old else 1
    bags = [bag_of(feature, values[feature.column.table], len(side)) for feature in side.describing]
    firsts = pl.DataFrame({"row": rows, "spelling": mentions.spellings()["token"]})
    firsts = firsts.unique("row", keep="first").filter(pl.col("row") >= known)
    tokens = side.id.vocabulary.entries["token"].gather(firsts["row"])
    spellings = dict(firsts.filter(firsts["spelling"] != tokens).rows())
    if old:
        earlier = tower_input(np.where(places < known, places, 0), bags)
        bags, spellings = list(completed(earlier, old.rows).bags), old.spellings | spellings
    return Members(side, tower_input(places, bags), spellings)
