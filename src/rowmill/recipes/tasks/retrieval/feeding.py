"""The training steps of two towers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

import rowmill as rm
from rowmill.recipes.data.features.rows import EncodedRows, Ragged
from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.models.base import FieldModel
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.tasks.base import Feed
from rowmill.recipes.tasks.retrieval.log import Entities, InteractionLog
from rowmill.recipes.tasks.retrieval.ranking import log_popularity
from rowmill.recipes.tasks.retrieval.sides import is_described

_GROUP = 8  # The most pairs of one user that share a comparison with the negatives.
_NEGATIVES = 256, 2048  # the fewest and the most in a step
_ID_DROPOUT = 0.3  # How often a described id passes for unknown, so that descriptions learn.


def prior_of(temperature: float) -> float:
    """Popularity's part of a score. It never counts for more than in proportion."""
    return temperature * min(5 * temperature, 1)


@dataclass
class PairBatch:
    users: EncodedRows  # each with a few of its pairs
    offsets: np.ndarray
    items: EncodedRows  # those of the pairs, then the negatives
    biases: np.ndarray  # of the items' logits
    strengths: np.ndarray

    def __len__(self) -> int:
        return len(self.strengths)


class PairFeed(Feed[PairBatch]):
    """A log's batches, which depend on nothing but the log, the settings and the epoch."""

    def __init__(self, memory: InteractionLog, settings: TrainOptions) -> None:
        assert settings.batch_size is not None
        assert settings.temperature is not None
        self._memory, self._seed, self._temperature = memory, settings.seed, settings.temperature
        interactions = self._interactions = memory.interactions.where(
            memory.interactions.amounts > 0
        )
        self.rows = len(interactions.items)
        self._groups = -(-np.diff(interactions.offsets) // _GROUP)  # of each user
        self.steps = min(
            math.ceil(len(interactions.items) / settings.batch_size), int(self._groups.sum())
        )

        popularity = interactions.popularity(len(memory.items.rows))
        self._pool = np.flatnonzero(popularity)
        self._negatives = int(np.clip(settings.batch_size // 2, *_NEGATIVES))
        self._expected = popularity * (self._negatives / popularity.sum())
        if len(self._pool) <= self._negatives:
            self._expected = (popularity > 0).astype(float)
        self._log_q = np.log(np.maximum(self._expected, 1e-30)).astype(np.float32)
        weight = prior_of(settings.temperature) / settings.temperature
        self._priors = weight * log_popularity(interactions, len(popularity))

    def batches(self, epoch: int) -> Iterator[PairBatch]:
        rng, interactions = np.random.default_rng([self._seed, 1, epoch]), self._interactions
        users, groups = self._grouped(rng)
        strengths, pool = interactions.strengths(), rng.permutation(self._pool)
        strengths /= strengths.mean()
        reach = self._expected[pool].cumsum()
        for step in range(self.steps):
            own = slice(len(users) * step // self.steps, len(users) * (step + 1) // self.steps)
            pairs = groups.take(own)
            # Evenly spaced draws give each item its expected count, rounded up or down.
            draws = np.arange(round(reach[-1])) + rng.random()
            negatives = pool[reach.searchsorted(draws, "right").clip(max=len(pool) - 1)]
            ids = np.append(interactions.items[pairs.ids], negatives)
            items = _with_id_dropout(self._memory.items, ids, rng)
            yield PairBatch(
                _with_id_dropout(self._memory.users, users[own], rng),
                pairs.offsets,
                items,
                self._priors[items.ids[:, 0]] - self._log_q[ids],
                strengths[pairs.ids],
            )

    def loss(self, model: FieldModel, batch: PairBatch) -> torch.Tensor:
        users, items = self._memory.users.side, self._memory.items.side
        count, biases = len(batch), torch.from_numpy(batch.biases)
        return rm.sampled_softmax(
            users.forward(model, batch.users),
            items.forward(model, batch.items[:count]),
            items.forward(model, batch.items[count:]),
            temperature=self._temperature,
            offsets=torch.from_numpy(batch.offsets),
            positive_bias=biases[:count],
            negative_bias=biases[count:],
            weights=torch.from_numpy(batch.strengths),
        )

    def _grouped(self, rng: np.random.Generator) -> tuple[np.ndarray, Ragged]:
        """Groups in random order: the user of each, and the places of its pairs."""
        users, counts = self._interactions.users(), self._groups
        shuffled = np.argsort(users + rng.random(len(users)) / 2)
        owners = np.arange(len(counts)).repeat(counts)
        turns = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        starts = self._interactions.offsets[owners]
        starts = starts + np.diff(self._interactions.offsets)[owners] * turns // counts[owners]
        order = rng.permutation(len(owners))
        return owners[order], Ragged(shuffled, np.append(starts, len(users))).take(order)


def _with_id_dropout(entities: Entities, ids: np.ndarray, rng: np.random.Generator) -> EncodedRows:
    rows = entities.rows[ids]
    if not rows.bags:
        return rows
    is_dropped = (rng.random(len(ids)) < _ID_DROPOUT) & is_described(rows)
    return replace(rows, ids=np.where(is_dropped[:, None], RARE, rows.ids))
