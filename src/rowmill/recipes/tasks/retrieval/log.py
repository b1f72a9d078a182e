"""What a model remembers of its log, and how that grows with more rows."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from rowmill.ops.neighbours import Neighbours
from rowmill.ops.ragged import offsets_of, spans
from rowmill.recipes.data.features.columns import KINDS, Column
from rowmill.recipes.data.features.numeric import NumberFeature
from rowmill.recipes.data.features.rows import EncodedRows, Ragged
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.features.tokens import TokenFeature
from rowmill.recipes.data.names import key
from rowmill.recipes.models.towers import LONGEST_CONTEXT, TwoTowers
from rowmill.recipes.tasks.retrieval import recency
from rowmill.recipes.tasks.retrieval.attributes import Attributes
from rowmill.recipes.tasks.retrieval.id_map import IdMap, LogRows, bag_of, grown
from rowmill.recipes.tasks.retrieval.interactions import Events, Interactions, keys_of
from rowmill.recipes.tasks.retrieval.label import RetrievalLabel, retrieval_label
from rowmill.recipes.tasks.retrieval.sides import Side, completed, sides_of, tower_input
from rowmill.recipes.tasks.retrieval.statistics import (
    ALL_TIME,
    KINDS_OF_POPULARITY,
    RECENT,
    ItemStatistics,
)

_LEAST_REPLAY = 2000  # earlier events that are trained on again beside new ones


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
    statistics: ItemStatistics
    attributes: Attributes | None  # A model need not have them.

    @classmethod
    def of(cls, schema: Schema, model: TwoTowers) -> "InteractionLog":
        arrays, label = model.kept_log(), retrieval_label(schema)
        entities, spelled = [], json.loads(arrays["spellings"].tobytes())
        for role, side in zip(("user", "item"), sides_of(schema), strict=True):
            lists, size = Ragged.of(arrays[f"{role}_values"], arrays[f"{role}_lengths"]), len(side)
            bags = [lists.take(slice(at, at + size)) for at in range(0, len(lists.lengths), size)]
            entities.append(Entities(side, tower_input(np.arange(size), bags), dict(spelled[role])))
        interactions = Interactions(arrays["offsets"], arrays["items"], arrays["amounts"])
        if "popularity" in arrays:
            counts = arrays["neighbour_counts"].reshape(-1, label.channels)
            neighbours = Neighbours.checked(
                arrays["neighbours"], counts, arrays["neighbour_offsets"]
            )
            popularity = arrays["popularity"].reshape(size, KINDS_OF_POPULARITY)
            statistics = ItemStatistics(popularity, neighbours)
        else:
            statistics = ItemStatistics.of_popularity(interactions.popularity(size), label)
        parts = [arrays.get(f"attribute_{name}") for name in Attributes._fields]
        attributes = None if parts[0] is None else Attributes._make(parts)
        return cls(entities[0], entities[1], interactions, statistics, attributes)

    def arrays(self) -> dict[str, np.ndarray]:
        """Return what `TwoTowers.keep_log` takes."""
        arrays, spelled, none = self.interactions._asdict(), {}, np.empty(0, np.int32)
        for role, entities in (("user", self.users), ("item", self.items)):
            bags, spelled[role] = entities.rows.bags, sorted(entities.spellings.items())
            arrays[f"{role}_lengths"] = np.concatenate([none, *(bag.lengths for bag in bags)])
            arrays[f"{role}_values"] = np.concatenate([none, *(bag.ids for bag in bags)])
        if self.attributes is not None:
            arrays |= {f"attribute_{name}": own for name, own in self.attributes._asdict().items()}
        return arrays | {
            "spellings": np.frombuffer(json.dumps(spelled).encode(), np.uint8),
            "popularity": self.statistics.popularity,
            "neighbours": self.statistics.neighbours.items,
            "neighbour_counts": self.statistics.neighbours.counts,
            "neighbour_offsets": self.statistics.neighbours.offsets,
        }

    def extended(
        self, events: Events, label: RetrievalLabel
    ) -> tuple["InteractionLog", RetrievalLabel]:
        """Add events that are sorted by user and time. Only their users' histories are read.

        The label comes back with the new time.
        """
        users, count = np.unique(events.users), len(self.items.rows)
        own = events._replace(users=users.searchsorted(events.users))
        before = self.interactions.of_users(users)
        if label.is_ordered:
            after = before.followed_by(Interactions.of(own, len(users)))
            is_new = (
                np.arange(len(after.items)) >= (after.offsets[:-1] + before.lengths)[after.users()]
            )
            strengths = np.where(label.seen | after.is_first(), after.strengths(), 0)[is_new]
            gained, kept = np.bincount(events.items, strengths, count), self.interactions
        else:
            after, is_new = _merged(before, own)
            gained, events = (
                after.popularity(count) - before.popularity(count),
                _events_of(after, users),
            )
            kept = self.interactions.where(~np.isin(self.interactions.users(), users))
        recent = self.statistics.popularity[:, RECENT:]
        if label.half_life and len(users):
            now = recency.now_of(events.times, label.half_life)
            now = max(now, label.now) if len(self.interactions.items) else now
            ages, passed = now - events.times, now - label.now
            recent = self.statistics.recent_with(
                events.items, strengths, ages, passed, label.half_life
            )
            label = replace(label, now=now)
        all_time = self.statistics.popularity[:, ALL_TIME] + gained
        statistics = self.statistics.with_popularity(all_time, recent)
        statistics = statistics.with_pairs(after, is_new, label.neighbours)
        interactions = kept.followed_by(Interactions.of(events, len(self.users.rows)))
        return replace(self, interactions=interactions, statistics=statistics), label

    def to_revisit(self, events: Events, label: RetrievalLabel, seed: int) -> Interactions:
        """Return what to train on once these events have been added, in proportion to their number.

        That is the events with some of their users' earlier ones. As many of other users' come
        too, so that the model does not forget them.
        """
        rng, log = np.random.default_rng([seed, 3]), self.interactions
        new = np.bincount(events.users, minlength=len(log.lengths))
        lengths = np.minimum(log.lengths, new + LONGEST_CONTEXT)
        others = rng.permutation(np.flatnonzero(new == 0))
        wanted = max(lengths[new > 0].sum(), _LEAST_REPLAY)
        lengths[others[lengths[others].cumsum() > wanted]] = 0
        if label.is_ordered:
            entries = spans(log.offsets[1:] - lengths, log.offsets[1:])
            return Interactions(offsets_of(lengths), log.items[entries], log.amounts[entries])
        log = log.where((lengths > 0).repeat(log.lengths))
        is_new = np.isin(keys_of(log.users(), log.items), keys_of(events.users, events.items))
        shares = (lengths / log.lengths.clip(1)).repeat(log.lengths)
        return log.where(is_new | (rng.random(len(shares)) < shares))


def _events_of(histories: Interactions, users: np.ndarray) -> Events:
    return Events(
        users[histories.users()], histories.items, histories.amounts, np.zeros(len(histories.items))
    )


def _merged(before: Interactions, events: Events) -> tuple[Interactions, np.ndarray]:
    """Return distinct pairs with the events added, and whether each pair has begun to count."""
    users = np.arange(len(before.lengths))
    both = Events._make(map(np.append, _events_of(before, users), events))
    after = Interactions.of(both.distinct(), len(users))
    return after, ~before.where(before.amounts > 0).has(after.users(), after.items)


class Grown(NamedTuple):
    schema: Schema
    log: InteractionLog  # with room for the new ids, and still without the events
    events: Events  # by user and time


def grow(
    schema: Schema,
    before: InteractionLog | None,
    columns: Sequence[Sequence[Column]],
    rows: LogRows,
    min_count: int,
) -> Grown:
    """Number the ids of these `rows`, and take in their descriptions.

    Every id gets a table row, and so does a describing value that `min_count` ids have. Rows are
    appended, so earlier ones keep their places. `columns` are each side's, with the id's first.
    """
    features: dict[str, Any] = {feature.column.table: feature for feature in schema.features}
    found = [_extend(features, *own, min_count) for own in zip(columns, rows.sides, strict=True)]
    order = sorted(
        features.values(), key=lambda f: (KINDS.index(f.column.kind), key(f.column.name))
    )
    numbers = tuple(feature for feature in order if isinstance(feature, NumberFeature))
    schema = replace(schema, numbers=numbers, tokens=tuple(order[len(numbers) :]))
    earlier = (before.users, before.items) if before else (None, None)
    users, items = (
        _entities(side, old, id_map, *own)
        for side, old, id_map, own in zip(sides_of(schema), earlier, rows.sides, found, strict=True)
    )
    nothing = Interactions(
        np.zeros(len(users.rows) + 1, np.int64), np.empty(0, np.int32), np.empty(0, np.float32)
    )
    if before:
        interactions, attributes = before.interactions.followed_by(nothing), before.attributes
        statistics = before.statistics.grown(len(items.rows))
    else:
        interactions, attributes = nothing, Attributes.none()
        statistics = ItemStatistics.of_popularity(
            np.zeros(len(items.rows)), retrieval_label(schema)
        )
    if attributes is not None:
        attributes = attributes.updated(items.side.columns[1:], found[1][1])
    who, what = (ids[own.numbers()] for (ids, _), own in zip(found, rows.sides, strict=True))
    log = InteractionLog(users, items, interactions, statistics, attributes)
    return Grown(schema, log, Events(who, what, rows.amounts, rows.times).by_user())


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
