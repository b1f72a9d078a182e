"""Telling a bad day's log from honest news, by comparing it with the model's scores."""

import math

import numpy as np
import torch
from torch import Tensor

from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.data.names import shown
from rowmill.recipes.models.folder.record import Metrics
from rowmill.recipes.tasks.gate import ENOUGH_ROWS, lost_signal
from rowmill.recipes.tasks.retrieval.evaluation import GroundTruth
from rowmill.recipes.tasks.retrieval.id_map import IdMap, LogRows
from rowmill.recipes.tasks.retrieval.label import BASELINES, NDCG, RetrievalLabel
from rowmill.recipes.tasks.retrieval.log import Entities, InteractionLog
from rowmill.recipes.tasks.retrieval.queries import Queries
from rowmill.recipes.tasks.retrieval.ranking import Ranker

_ENOUGH_FOR_ONE_ITEM = 100  # rows; fewer may be the first buyers of something new
# Units of time differ by 1,000 or more. A count of days may grow as much from below the least time.
_TIME_FACTOR, _LEAST_TIME = 500, 100
_BLOCK, _MOST_BLOCKS = 128, 32  # Each user is compared with the items of a block of rows.


def objection(
    rows: LogRows,
    truth: GroundTruth,
    ranker: Ranker,
    temperature: float,
    metrics: Metrics,
    validation: Metrics,
) -> str | None:
    """Return the evidence that the new `rows` are a bad day's, or None.

    Args:
        truth: The rows as queries.
        metrics: The model's on those queries.
    """
    (users, items), count, log = rows.sides, len(rows.weights), ranker.log
    if problem := _other_unit_of_time(rows, ranker.label):
        return problem
    user, item = shown(log.users.side.name), shown(log.items.side.name)
    spellings = items.spellings()["token"]
    if count >= _ENOUGH_FOR_ONE_ITEM and len(spellings) == 1:
        return f"the column {item} has one value only, {shown(spellings[0])}, in {count:,} rows"
    if count < ENOUGH_ROWS:
        return None
    who, what = _table_rows(log.users, users), _table_rows(log.items, items)
    is_known = (who != RARE) & (what != RARE)
    if is_known.mean() < 0.25:
        are_users = _table_rows(log.users, items) != RARE
        crossed = (_table_rows(log.items, users) != RARE) & are_users
        # Where both sides are numbered from 0, new users have the numbers of known items too.
        if crossed.mean() > 0.5 and are_users.mean() > 0.9 * (what != RARE).mean():
            return (
                f"{crossed.mean():.0%} of the rows have a known {item} as their {user}, and the "
                "other way round; are the two columns swapped?"
            )
    queries, what = _new_pairs(truth, ranker.log)
    if len(what) < ENOUGH_ROWS or NDCG not in metrics or not (lift := _lift(validation)):
        return None
    # Among users of one taste the pairs say nothing, yet the model still beats popularity.
    if _best_baseline(metrics) < metrics[NDCG] * (1 - lift / 2):
        return None
    observed, expected = _affinities(queries, what, ranker, temperature)
    error = float(observed.std()) / math.sqrt(len(observed))
    problem = lost_signal(max(float(observed.mean()), 0), lift * float(expected.mean()), error)
    return problem and f"the pairs of {user} and {item} {problem}"


def _new_pairs(truth: GroundTruth, log: InteractionLog) -> tuple[Queries, np.ndarray]:
    """Return a sample of queries that have a history, each with a known item that it wants."""
    queries, owners, items = truth.queries, truth.wanted.users(), truth.wanted.items
    is_known = (queries.ends > queries.starts)[owners] & (items < len(log.items.rows))
    chosen = np.random.default_rng(0).permutation(np.flatnonzero(is_known))
    chosen = chosen[: 4 * _BLOCK * _MOST_BLOCKS]
    chosen = chosen[~log.interactions.has(queries.users.ids[owners[chosen], 0], items[chosen])]
    return queries.take(owners[chosen]), items[chosen]


def _table_rows(entities: Entities, ids: IdMap) -> np.ndarray:
    return entities.side.id.rows(ids.spellings()["token"])[ids.numbers()]


def _other_unit_of_time(rows: LogRows, label: RetrievalLabel) -> str | None:
    """One such day would move the present so far that all recent counts were lost."""
    middle = float(np.median(rows.times))
    ratio = max(abs(middle), _LEAST_TIME) / max(abs(label.now), _LEAST_TIME)
    if label.half_life and not 1 / _TIME_FACTOR < ratio < _TIME_FACTOR:
        return (
            f"the column {shown(str(label.time))} is about {middle:.6g}, and has reached "
            f"{label.now:.6g} so far; is it in another unit?"
        )
    return None


def _best_baseline(metrics: Metrics) -> float:
    return max(metrics.get(f"{name}_{NDCG}", 0.0) for name in BASELINES)


def _lift(validation: Metrics) -> float:
    """Return the share of the validation score that popularity lacks, or 0 if that is chance."""
    own, popular = validation[NDCG], _best_baseline(validation)
    error = math.sqrt(popular * (1 - popular) / validation["users"])
    return 1 - popular / own if own - popular > 3 * error else 0.0


def _affinities(
    queries: Queries, what: np.ndarray, ranker: Ranker, temperature: float
) -> tuple[Tensor, Tensor]:
    """Return how much better each user fits their own item than other rows' items.

    The second result is what the model expects of that. Pairs that the log has are left out,
    because the model has learnt those by heart.
    """
    size = min(_BLOCK, len(what))
    count = min(len(what) // size, _MOST_BLOCKS) * size
    who, what, log = queries.users.ids[:count, 0], what[:count], ranker.log
    vectors = ranker.vectors(queries.take(slice(count)))
    users, items = (
        torch.from_numpy(own).unflatten(0, (-1, size))
        for own in (vectors, ranker.catalogue.vectors(what))
    )
    is_seen = log.interactions.has(who.reshape(-1, size, 1), what.reshape(-1, 1, size))
    cosines = (users @ items.mT).masked_fill(torch.from_numpy(is_seen), math.nan)
    for axis in (1, 2):  # What all users like, or what likes all items, says nothing of pairs.
        cosines = cosines - cosines.nanmean(axis, keepdim=True)
    chances = (cosines / temperature).nan_to_num(-math.inf).softmax(2)
    return cosines.diagonal(dim1=1, dim2=2).flatten(), (chances * cosines).nansum(2).flatten()
