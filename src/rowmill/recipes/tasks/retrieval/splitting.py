"""Holding events out for validation, and the queries that they make."""

from typing import NamedTuple

import numpy as np

from rowmill.ops.ragged import offsets_of
from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.tasks.retrieval.evaluation import GroundTruth, LaterRows
from rowmill.recipes.tasks.retrieval.interactions import Events
from rowmill.recipes.tasks.retrieval.label import RetrievalLabel
from rowmill.recipes.tasks.retrieval.log import InteractionLog
from rowmill.recipes.tasks.retrieval.sides import is_described, tower_input

_USER_SHARE, _MOST_LAST_EVENTS = 0.2, 5
# A cut by date holds out the first of these shares that has enough users, or less of a huge log.
_DATE_SHARES, _ENOUGH_USERS, _MOST_LATE_EVENTS = (0.05, 0.1), 2000, 100_000
_NEWCOMER_SHARE, _MOST_NEWCOMERS = 0.1, 2000
# Validation scores every item for each query, so it takes only as many as this allows.
_MOST_SCORES, _FEWEST_QUERIES, _MOST_QUERIES = 150_000_000, 2000, 12_000


class Validation(NamedTuple):
    """The held-out events as queries, for each `Situation` that has weights to fit."""

    reported: GroundTruth
    stored: GroundTruth
    fresh: GroundTruth
    described: GroundTruth


def most_queries(items: int) -> int:
    return min(max(_MOST_SCORES // items, _FEWEST_QUERIES), _MOST_QUERIES)


def is_position(events: Events) -> bool:
    """Return whether the times only number each user's events, so that all users start alike."""
    firsts = events.times[np.flatnonzero(np.diff(events.users, prepend=-1))]
    if events.times.min() == events.times.max():
        return True
    return len(firsts) >= 20 and bool((firsts == firsts.min()).mean() >= 0.9)


def held_out(events: Events, log: InteractionLog, split: str, settings: TrainOptions) -> np.ndarray:
    """Return whether each of the events, which are sorted by user and time, is held out."""
    rng, share = np.random.default_rng([settings.seed, 0]), settings.valid_fraction
    if split == "date":
        counted = events.times[events.amounts > 0]
        for own in (share,) if share else _DATE_SHARES:
            held = events.times > _cut(counted, share or min(own, _MOST_LATE_EVENTS / len(counted)))
            if len(np.unique(events.users[held])) >= _ENOUGH_USERS:
                break
    else:
        held = of_each_user(events, split, share, most_queries(len(log.items.rows)), rng)
    # Whether descriptions help a new user shows only on users that the model has never met.
    described = np.intersect1d(np.flatnonzero(is_described(log.users.rows)), events.users)
    count = min(int(_NEWCOMER_SHARE * len(described)), _MOST_NEWCOMERS)
    return held | np.isin(events.users, rng.permutation(described)[:count])


def _cut(times: np.ndarray, share: float) -> float:
    """Return the time after which this share lies, or at least the latest of the times does."""
    before_last = times[times < times.max()].max(initial=times.min())
    return float(min(np.quantile(times, 1 - share, method="lower"), before_last))


def of_each_user(
    events: Events, split: str, share: float | None, most: int, rng: np.random.Generator
) -> np.ndarray:
    """Hold out some users' last events, or random ones. Each keeps one, and all of amount 0."""
    counted = events.amounts > 0
    counts = np.bincount(events.users, counted).astype(np.int64)
    spare = np.maximum(counts - 1, 0)
    if split == "last" and share is None:
        each = np.clip(most // max(int(np.count_nonzero(spare)), 1), 1, _MOST_LAST_EVENTS)
        taken = np.minimum(np.ceil(_USER_SHARE * spare), each)
    else:
        # A running sum keeps the total exact, which in a small log decides whether there is any.
        running = np.cumsum(np.minimum(counts * (share or _USER_SHARE), spare))
        taken = np.minimum(np.diff(np.floor(running + rng.random()), prepend=0), spare)
    taken[rng.permutation(np.flatnonzero(taken))[most:]] = 0
    ranks = np.arange(len(counted)) if split == "last" else rng.random(len(counted))
    held, ends = np.zeros(len(counted), bool), offsets_of(np.bincount(events.users))[1:]
    order = np.lexsort((ranks, counted, events.users))
    held[order] = np.arange(len(counted)) >= (ends - taken)[events.users]
    return held


def as_later_rows(events: Events, log: InteractionLog) -> LaterRows:
    """Return held-out events as rows that follow the `log`, whose other users are new to it."""
    ids = np.where(log.interactions.lengths > 0, log.users.rows.ids[:, 0], RARE)
    users = tower_input(ids, log.users.rows.bags)
    return LaterRows(users, events, np.ones(len(events.users), bool))


def validation_of(
    rows: LaterRows, log: InteractionLog, label: RetrievalLabel, split: str
) -> Validation:
    most, together = most_queries(len(log.items.rows)), rows.together(log, seen=label.seen)
    is_known = together.queries.ends > together.queries.starts
    stored = together.take(np.flatnonzero(is_known))
    described = together.take(np.flatnonzero(~is_known & is_described(together.queries.users)))
    if label.is_ordered and split != "random":
        fresh = rows.one_by_one(log, seen=label.seen)
        # In a log of short visits, hardly anyone is there both before a date and after it.
        if split == "last" or len(stored.wanted.items) < len(together.wanted.items) / 4:
            together = stored = fresh
    else:  # Known users pose as strangers who bring their history along.
        queries = stored.queries
        strangers = tower_input(np.full(stored.size, RARE), queries.users.bags)
        fresh = stored._replace(
            queries=queries._replace(users=strangers, fresh_from=queries.starts)
        )
        together = stored if stored.size and described.size else together
    sampled = {id(truth): truth.at_most(most) for truth in (together, stored, fresh, described)}
    return Validation(*(sampled[id(truth)] for truth in (together, stored, fresh, described)))
