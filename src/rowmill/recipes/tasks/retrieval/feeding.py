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
from rowmill.recipes.tasks.retrieval.interactions import Interactions
from rowmill.recipes.tasks.retrieval.log import Entities, InteractionLog
from rowmill.recipes.tasks.retrieval.sides import is_described
from rowmill.recipes.tasks.retrieval.statistics import ALL_TIME

_GROUP = 8  # The most pairs of one user that share a comparison with the negatives.
_FEWEST_NEGATIVES, _MOST_NEGATIVES = 256, 2048  # in a step
_ID_DROPOUT = 0.3  # How often a described id passes for unknown, so that descriptions learn.


def prior_of(temperature: float) -> float:
    """Popularity's part of a score. It never counts for more than in proportion."""
    return temperature * min(5 * temperature, 1)


class NegativeSampler:
    """Draws a step's negatives by their popularity in these `histories`, and at `most` so many."""

    def __init__(
        self, log: InteractionLog, histories: Interactions, settings: TrainOptions, most: int
    ) -> None:
        assert settings.batch_size is not None
        assert settings.temperature is not None
        popularity = histories.popularity(len(log.items.rows))
        self._pool, count = (
            np.flatnonzero(popularity),
            max(min(settings.batch_size // 2, most), _FEWEST_NEGATIVES),
        )
        if len(self._pool) <= count:
            self._expected = (popularity > 0).astype(float)
        else:
            self._expected = popularity * (count / popularity.sum())
        self.log_expected = np.log(np.maximum(self._expected, 1e-30)).astype(np.float32)
        weight = prior_of(settings.temperature) / settings.temperature
        self.priors = weight * log.statistics.log_popularity[:, ALL_TIME]  # of the items' logits

    def draws(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Evenly spaced draws give each item its expected count, rounded up or down."""
        pool = rng.permutation(self._pool)
        reach = self._expected[pool].cumsum()
        while True:
            draws = np.arange(round(reach[-1])) + rng.random()
            yield pool[reach.searchsorted(draws, "right").clip(max=len(pool) - 1)]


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
    """Batches of these `pairs`, which depend only on them, the settings and the epoch."""

    def __init__(self, log: InteractionLog, pairs: Interactions, settings: TrainOptions) -> None:
        assert settings.batch_size is not None
        assert settings.temperature is not None
        self._log, self._seed, self._temperature = log, settings.seed, settings.temperature
        pairs = self._interactions = pairs.where(pairs.amounts > 0)
        self.rows, self._groups = len(pairs.items), -(-pairs.lengths // _GROUP)  # of each user
        self.steps = min(math.ceil(self.rows / settings.batch_size), int(self._groups.sum()))
        self._sampler = NegativeSampler(log, pairs, settings, _MOST_NEGATIVES)

    def batches(self, epoch: int) -> Iterator[PairBatch]:
        rng, interactions = np.random.default_rng([self._seed, 1, epoch]), self._interactions
        users, groups = self._grouped(rng)
        strengths, sampler = interactions.strengths(), self._sampler
        strengths /= strengths.mean()
        for step, negatives in zip(range(self.steps), sampler.draws(rng), strict=False):
            own = slice(len(users) * step // self.steps, len(users) * (step + 1) // self.steps)
            pairs = groups.take(own)
            ids = np.append(interactions.items[pairs.ids], negatives)
            items = with_id_dropout(self._log.items, ids, rng)
            yield PairBatch(
                with_id_dropout(self._log.users, users[own], rng),
                pairs.offsets,
                items,
                sampler.priors[items.ids[:, 0]] - sampler.log_expected[ids],
                strengths[pairs.ids],
            )

    def loss(self, model: FieldModel, batch: PairBatch) -> torch.Tensor:
        users, items = self._log.users.side, self._log.items.side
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


def with_id_dropout(entities: Entities, ids: np.ndarray, rng: np.random.Generator) -> EncodedRows:
    rows = entities.rows[ids]
    if not rows.bags:
        return rows
    is_dropped = (rng.random(len(ids)) < _ID_DROPOUT) & is_described(rows)
    return replace(rows, ids=np.where(is_dropped[:, None], RARE, rows.ids))
