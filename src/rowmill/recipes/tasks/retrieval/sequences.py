"""The training batches of an ordered log, in which each event is predicted from those before it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

import rowmill as rm
from rowmill.ops.ragged import offsets_of, spans
from rowmill.recipes.data.features.rows import EncodedRows, Ragged
from rowmill.recipes.models.base import FieldModel
from rowmill.recipes.models.towers import LONGEST_CONTEXT, SequenceTowers
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.tasks.base import Feed
from rowmill.recipes.tasks.retrieval.feeding import NegativeSampler, with_id_dropout
from rowmill.recipes.tasks.retrieval.interactions import Interactions
from rowmill.recipes.tasks.retrieval.log import InteractionLog
from rowmill.recipes.tasks.retrieval.sides import kept

_MOST_NEGATIVES = 1024
_HISTORY_DROPOUT = 0.1  # How often a described user has no history, so that descriptions learn.


@dataclass
class SequenceBatch:
    """Pieces of histories, packed end to end. Each event but a piece's last predicts the next."""

    items: EncodedRows  # those of the events, then the negatives
    offsets: np.ndarray  # of the pieces
    askers: np.ndarray  # the events that predict
    pieces: np.ndarray  # each asker's
    users: EncodedRows  # each piece's
    own_negatives: Ragged  # for each piece, the negatives that its user had
    biases: np.ndarray  # of the logits of the askers' next items, then of the negatives
    strengths: np.ndarray  # of the askers' next events

    def __len__(self) -> int:
        return len(self.askers)


class SequenceFeed(Feed[SequenceBatch]):
    """Batches of these `histories`, which depend only on them, the settings and the epoch."""

    def __init__(
        self, log: InteractionLog, histories: Interactions, settings: TrainOptions
    ) -> None:
        assert settings.batch_size is not None
        assert settings.temperature is not None
        self._log, self._seed, self._temperature = log, settings.seed, settings.temperature
        histories = self._histories = histories.where(histories.amounts > 0)
        # Repeats have terms of their own, so the network spends itself on what is new to a user.
        self._strengths = histories.strengths() * histories.is_first()
        self._strengths /= max(self._strengths.mean(), 1e-12) if len(self._strengths) else 1
        self._users = np.flatnonzero(histories.lengths > 1)
        self.rows = int((histories.lengths[self._users] - 1).sum())
        pieces = -(-(histories.lengths[self._users] - 1) // LONGEST_CONTEXT)
        self.steps = min(math.ceil(self.rows / settings.batch_size), int(pieces.sum()))
        self._sampler = NegativeSampler(log, histories, settings, _MOST_NEGATIVES)

    def _pieces(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Cut long histories anew, and return the pieces' users, first events and last ones."""
        starts, lasts = (self._histories.offsets[self._users + n] - n for n in (0, 1))
        is_long = lasts - starts > LONGEST_CONTEXT
        shifted = starts - np.where(is_long, rng.integers(LONGEST_CONTEXT, size=len(starts)), 0)
        counts = -(-(lasts - shifted) // LONGEST_CONTEXT)
        owners = np.arange(len(counts)).repeat(counts)
        firsts = shifted[owners] + LONGEST_CONTEXT * spans(np.zeros_like(counts), counts)
        ends = np.minimum(firsts + LONGEST_CONTEXT, lasts[owners])
        order = rng.permutation(len(owners))
        return self._users[owners][order], np.maximum(firsts, starts[owners])[order], ends[order]

    def batches(self, epoch: int) -> Iterator[SequenceBatch]:
        rng, histories = np.random.default_rng([self._seed, 1, epoch]), self._histories
        users, starts, lasts = self._pieces(rng)
        cuts = len(users) * np.arange(self.steps + 1) // self.steps
        places = np.full(len(self._log.items.rows), -1, np.int32)  # of items among the negatives
        for own, negatives in zip(
            map(slice, cuts, cuts[1:]), self._sampler.draws(rng), strict=False
        ):
            events, steps = spans(starts[own], lasts[own] + 1), lasts[own] - starts[own]
            offsets = offsets_of(steps + 1)
            askers = spans(offsets[:-1], offsets[1:] - 1)
            negatives, draws = np.unique(negatives, return_counts=True)
            had = histories.lists.take(users[own])
            places[negatives] = np.arange(len(negatives))
            had = had._replace(ids=places[had.ids])
            places[negatives] = -1
            ids = np.append(histories.items[events], negatives)
            items = with_id_dropout(self._log.items, ids, rng)
            priors = self._sampler.priors[items.ids[:, 0]]
            corrections = np.log(draws, dtype=np.float32) - self._sampler.log_expected[negatives]
            yield SequenceBatch(
                items,
                offsets,
                askers,
                np.arange(len(steps)).repeat(steps),
                self._log.users.rows[users[own]],
                kept(had, had.ids >= 0),
                np.append(priors[askers + 1], priors[len(events) :] + corrections),
                self._strengths[events[askers + 1]],
            )

    def loss(self, model: FieldModel, batch: SequenceBatch) -> torch.Tensor:
        assert isinstance(model, SequenceTowers)
        offsets, askers, pieces, biases, strengths = map(
            torch.from_numpy,
            (batch.offsets, batch.askers, batch.pieces, batch.biases, batch.strengths),
        )
        vectors = self._log.items.side.forward(model, batch.items)
        events, negatives = vectors.tensor_split([int(batch.offsets[-1])])
        queries = model.encoder(torch.nn.functional.normalize(events), offsets, askers)
        if batch.users.bags:
            descriptions = self._log.users.side.forward_without_ids(model, batch.users)
            is_kept = torch.rand(len(queries), 1, dtype=torch.float32) >= _HISTORY_DROPOUT
            queries = queries * is_kept + model.of_descriptions(descriptions)[pieces]
        own = batch.own_negatives
        return rm.sampled_softmax(
            queries,
            events.index_select(0, askers + 1),
            negatives,
            temperature=self._temperature,
            positive_bias=biases[: len(askers)],
            negative_bias=biases[len(askers) :],
            weights=strengths,
            excluded=(torch.from_numpy(own.ids), torch.from_numpy(own.offsets), pieces),
        )
