"""Telling a bad day's log from honest news, by comparing it with the model's scores."""

import math

import numpy as np
import torch
from torch import Tensor

from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.data.names import shown
from rowmill.recipes.models.folder.record import Metrics
from rowmill.recipes.models.towers import TwoTowers
from rowmill.recipes.tasks.gate import ENOUGH_ROWS, lost_signal
from rowmill.recipes.tasks.retrieval.id_map import IdMap, LogRows
from rowmill.recipes.tasks.retrieval.label import NDCG
from rowmill.recipes.tasks.retrieval.log import Entities, InteractionLog

_ENOUGH_FOR_ONE_ITEM = 100  # rows; fewer may be the first buyers of something new
_BLOCK, _MOST_BLOCKS = 128, 32  # Each user is compared with the items of a block of rows.


def objection(
    rows: LogRows,
    log: InteractionLog,
    model: TwoTowers,
    temperature: float,
    metrics: Metrics,
    validation: Metrics,
) -> str | None:
    """Return the evidence that the new `rows`, with these `metrics`, are a bad day's, or None."""
    (users, items), count = rows.sides, len(rows.weights)
    user, item = shown(log.users.side.name), shown(log.items.side.name)
    spellings = items.spellings()["token"]
    if count >= _ENOUGH_FOR_ONE_ITEM and len(spellings) == 1:
        return f"the column {item} has one value only, {shown(spellings[0])}, in {count:,} rows"
    if count < ENOUGH_ROWS:
        return None
    who, what = _table_rows(log.users, users), _table_rows(log.items, items)
    is_known = (who != RARE) & (what != RARE)
    if is_known.mean() < 0.25:
        crossed = (_table_rows(log.items, users) != RARE) & (_table_rows(log.users, items) != RARE)
        if crossed.mean() > 0.5:
            return (
                f"{crossed.mean():.0%} of the rows have a known {item} as their {user}, and the "
                "other way round; are the two columns swapped?"
            )
    chosen = np.flatnonzero(is_known & (rows.weights > 0))
    chosen = np.random.default_rng(0).permutation(chosen)[: 4 * _BLOCK * _MOST_BLOCKS]
    chosen = chosen[log.interactions.places(who[chosen], what[chosen]) < 0]
    if len(chosen) < ENOUGH_ROWS or not (lift := _lift(validation)):
        return None
    # Among users of one taste the pairs say nothing, yet the model still beats popularity.
    if metrics[f"popularity_{NDCG}"] < metrics[NDCG] * (1 - lift / 2):
        return None
    observed, expected = _affinities(who[chosen], what[chosen], log, model, temperature)
    error = float(observed.std()) / math.sqrt(len(observed))
    problem = lost_signal(max(float(observed.mean()), 0), lift * float(expected.mean()), error)
    return problem and f"the pairs of {user} and {item} {problem}"


def _table_rows(entities: Entities, ids: IdMap) -> np.ndarray:
    return entities.side.id.rows(ids.spellings()["token"])[ids.numbers()]


def _lift(validation: Metrics) -> float:
    """Return the share of the validation score that popularity lacks, or 0 if that is chance."""
    own, popular = validation[NDCG], validation[f"popularity_{NDCG}"]
    error = math.sqrt(popular * (1 - popular) / validation["users"])
    return 1 - popular / own if own - popular > 3 * error else 0.0


def _affinities(
    who: np.ndarray, what: np.ndarray, log: InteractionLog, model: TwoTowers, temperature: float
) -> tuple[Tensor, Tensor]:
    """Return how much better each user fits their own item than other rows' items.

    The second result is what the model expects of that. Pairs that the log has are left out,
    because the model has learnt those by heart.
    """
    size = min(_BLOCK, len(who))
    count = min(len(who) // size, _MOST_BLOCKS) * size
    users, items = (
        own.side.vectors(model, own.rows[ids[:count]]).unflatten(0, (-1, size))
        for own, ids in ((log.users, who), (log.items, what))
    )
    places = log.interactions.places(
        who[:count].reshape(-1, size, 1), what[:count].reshape(-1, 1, size)
    )
    cosines = (users @ items.mT).masked_fill(torch.from_numpy(places >= 0), math.nan)
    for axis in (1, 2):  # What all users like, or what likes all items, says nothing of pairs.
        cosines = cosines - cosines.nanmean(axis, keepdim=True)
    chances = (cosines / temperature).nan_to_num(-math.inf).softmax(2)
    return cosines.diagonal(dim1=1, dim2=2).flatten(), (chances * cosines).nansum(2).flatten()
