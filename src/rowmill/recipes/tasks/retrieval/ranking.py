"""Choosing among items, and scoring the choice against what users went on to have."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.ops.search import ItemSearch
from rowmill.recipes.data.features.rows import EncodedRows, Ragged
from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.models.towers import TwoTowers
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.tasks.retrieval.interactions import Interactions
from rowmill.recipes.tasks.retrieval.label import CUTOFF, ranking_metrics
from rowmill.recipes.tasks.retrieval.log import InteractionLog
from rowmill.recipes.tasks.retrieval.sides import is_described, kept

BLOCK_QUERIES = 4800


class EntityList(NamedTuple):
    """Some users or items. A known one's number is its table row; others' lie past the table."""

    numbers: np.ndarray
    rows: EncodedRows  # their tower's input
    names: list[str]


class GroundTruth(NamedTuple):
    """Users, and the items that each is to be recommended."""

    users: EncodedRows
    wanted: Interactions  # whose users are places in `users`, and whose items are numbers
    counts: dict[str, int]  # for the report


def log_popularity(interactions: Interactions, items: int) -> np.ndarray:
    """Of each item. Row `RARE` has that of an item with the mean popularity, for new ones."""
    popularity = interactions.popularity(items)
    popularity[RARE] = popularity[1:].mean()
    return np.log1p(popularity).astype(np.float32)


class Candidates:
    """Items with ascending numbers, as a model sees them now. By default, all that it knows."""

    def __init__(
        self,
        model: TwoTowers,
        memory: InteractionLog,
        prior: float,
        given: EntityList | None = None,
    ) -> None:
        self._model, self._memory, items = model, memory, memory.items
        self._rows = items.rows[1:] if given is None else given.rows
        self.numbers = np.arange(1, len(items.rows)) if given is None else given.numbers
        ids = self._rows.ids[:, 0]
        popularity = log_popularity(memory.interactions, len(items.rows))[ids]
        self.biases = torch.from_numpy(
            prior * popularity * ((ids != RARE) | is_described(self._rows))
        )

    def vectors(self) -> Tensor:
        return self._memory.items.side.vectors(self._model, self._rows)

    @cached_property
    def for_users(self) -> ItemSearch:
        return ItemSearch(self.vectors(), self.biases)

    @cached_property
    def by_cosine(self) -> ItemSearch:
        return ItemSearch(self.vectors(), torch.zeros_like(self.biases))

    @cached_property
    def by_popularity(self) -> ItemSearch:
        return ItemSearch(self.biases.new_empty(len(self.biases), 0), self.biases)

    def best(
        self, search: ItemSearch, queries: Tensor, top: int, excluded: Ragged
    ) -> tuple[np.ndarray, np.ndarray]:
        """Places among the candidates, or -1, and their scores. `excluded` has items' numbers."""
        places = self.numbers.searchsorted(excluded.ids).clip(max=len(self.numbers) - 1)
        is_here = self.numbers[places] == excluded.ids
        here = kept(excluded._replace(ids=places), is_here)
        return search.best(queries[:, : search.width], top, here.ids, here.offsets)

    def metrics(self, truth: GroundTruth, search: ItemSearch, monitor: Monitor) -> dict[str, float]:
        hits, memory, count = [], self._memory, len(truth.users)
        for start in range(0, count, BLOCK_QUERIES):
            users = truth.users[start : start + BLOCK_QUERIES]
            queries = memory.users.side.vectors(self._model, users)
            seen = memory.interactions.lists.take(users.ids[:, 0])
            places, _ = self.best(search, queries, CUTOFF, seen)
            wanted = truth.wanted.lists.take(slice(start, start + BLOCK_QUERIES))
            items = np.where(places < 0, -1, self.numbers[places])
            own = Interactions(wanted.offsets, wanted.ids, wanted.ids)
            hits.append(own.places(np.arange(len(users))[:, None], items) >= 0)
            monitor.advance(len(users), (start + len(users)) / count)
        return ranking_metrics(np.concatenate(hits), np.diff(truth.wanted.offsets))

    def report(self, truth: GroundTruth, monitor: Monitor) -> dict[str, Any]:
        """The metrics, beside those of recommending the most popular items to all."""
        popular = self.metrics(truth, self.by_popularity, Monitor())
        return {
            "rows": truth.counts["rows"],
            "users": len(truth.users),
            **self.metrics(truth, self.for_users, monitor),
            **{f"popularity_{name}": value for name, value in popular.items()},
            **truth.counts,
        }


def truth_of(users: EncodedRows, wanted: Interactions, counts: dict[str, int]) -> GroundTruth:
    """Of the `users`, those who want any item."""
    chosen = np.flatnonzero(np.diff(wanted.offsets))
    offsets = np.append(wanted.offsets[chosen], len(wanted.items))
    return GroundTruth(users[chosen], wanted._replace(offsets=offsets), counts)
