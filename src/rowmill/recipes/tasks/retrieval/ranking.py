"""Scoring every item for some users, and keeping the best.

An item's score is the cosine of its vector with the query's, plus a weighted sum of its three
popularities and of the terms that the history gives it. The weights depend on the `Situation`.
"""

import enum
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from rowmill.ops.neighbour_terms import PROFILES, NeighbourTerms
from rowmill.ops.ragged import batches, offsets_of, spans
from rowmill.ops.search import Adjustments, ItemSearch, Subset
from rowmill.recipes.data.features.rows import EncodedRows, Ragged
from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.models.towers import LONGEST_CONTEXT, FrozenEncoder, SequenceTowers, TwoTowers
from rowmill.recipes.tasks.retrieval.fold_in import FoldIn
from rowmill.recipes.tasks.retrieval.interactions import keys_of
from rowmill.recipes.tasks.retrieval.label import RetrievalLabel
from rowmill.recipes.tasks.retrieval.log import InteractionLog
from rowmill.recipes.tasks.retrieval.queries import LONGEST_REACH, Histories, Queries
from rowmill.recipes.tasks.retrieval.sides import is_described
from rowmill.recipes.tasks.retrieval.statistics import ALL_TIME, KINDS_OF_POPULARITY, RECENT

BLOCK_QUERIES = 4800
_BLOCK_WORK = 1 << 23  # neighbours and results in a block of queries
_TIE_BREAK = 1e-3  # Among items that nobody had lately, all-time popularity decides.


class Situation(enum.IntEnum):
    """What is known of a user. The first three have weights that were fitted on validation rows."""

    STORED = 0  # the history that the model has learnt from
    FRESH = 1  # events that came with the request
    DESCRIBED = 2  # only a description
    UNKNOWN = 3


# The `basis` that results give for each situation.
BASES = ("history", "history", "description", "popularity")


class Found(NamedTuple):
    places: np.ndarray  # [queries, top] among the candidates, and -1 where they have run out
    scores: np.ndarray
    situations: np.ndarray


class EntityList(NamedTuple):
    """Some users or items. A known one's number is its table row; others' lie past the table."""

    numbers: np.ndarray
    rows: EncodedRows  # their tower's input
    names: list[str]


class Candidates:
    """Items with ascending numbers, laid out to search. By default, all that the model knows."""

    def __init__(self, model: TwoTowers, log: InteractionLog, given: EntityList | None) -> None:
        rows, self._is_whole = log.items.rows if given is None else given.rows, given is None
        self.numbers = np.arange(len(rows)) if given is None else given.numbers
        ids = rows.ids[:, 0]
        is_known = (ids != RARE) | is_described(rows)
        self.popularity = np.where(is_known[:, None], log.statistics.log_popularity[ids], 0)
        vectors = log.items.side.vectors(model, rows).numpy()
        self.search = ItemSearch(np.hstack([vectors, self.popularity]))
        self.everything = self.search.only(self.numbers != RARE)

    @cached_property
    def by_popularity(self) -> ItemSearch:
        return ItemSearch(self.popularity)

    def vectors(self, places: np.ndarray) -> np.ndarray:
        return self.search.vectors(places)[..., :-KINDS_OF_POPULARITY]

    def placed(self, adjustments: Adjustments) -> Adjustments:
        """Turn adjustments of items' numbers into those of their places among the candidates."""
        if self._is_whole:
            return adjustments
        entries = spans(adjustments.starts, adjustments.ends)
        places = self.numbers.searchsorted(adjustments.items[entries]).clip(
            max=len(self.numbers) - 1
        )
        is_here = self.numbers[places] == adjustments.items[entries]
        offsets = offsets_of(is_here)[offsets_of(adjustments.ends - adjustments.starts)]
        values = adjustments.values[entries[is_here]]
        return Adjustments(places[is_here], values, offsets[:-1], offsets[1:])


class EncodedQueries(NamedTuple):
    vectors: np.ndarray  # of length 1, or 0 where nothing is known
    situations: np.ndarray
    terms: NeighbourTerms


class Ranker:
    """The items' vectors are worked out once, on first use. Any number of threads may share it."""

    def __init__(self, model: TwoTowers, log: InteractionLog, label: RetrievalLabel) -> None:
        self.model, self.log, self.label = model, log, label
        self.term_count = (log.statistics.neighbours.channels + 1) * PROFILES
        # [situations, popularities and terms]
        self.weights = np.tile(self.plain_weights(), (len(Situation), 1))
        self.weights[Situation.UNKNOWN] = self.popularity_weights(recent=label.favours_recent)
        fitted = np.reshape(label.blend, (-1, self.weights.shape[1]))
        self.weights[: len(fitted)] = fitted

    def plain_weights(self) -> np.ndarray:
        """Return the weights that add only all-time popularity to the cosine."""
        weights = np.zeros(KINDS_OF_POPULARITY + self.term_count, np.float32)
        weights[ALL_TIME] = self.label.prior
        return weights

    def popularity_weights(self, *, recent: bool) -> np.ndarray:
        weights = self.plain_weights()
        if recent:
            weights[[ALL_TIME, RECENT]] = self.label.prior * _TIE_BREAK, self.label.prior
        return weights

    @cached_property
    def catalogue(self) -> Candidates:
        return Candidates(self.model, self.log, None)

    @cached_property
    def _fold_in(self) -> FoldIn:
        return FoldIn(self.catalogue.vectors, self.log.statistics.popularity[:, ALL_TIME])

    @cached_property
    def _encoder(self) -> FrozenEncoder:
        assert isinstance(self.model, SequenceTowers)
        return FrozenEncoder(self.model.encoder)

    def blocks(self, queries: Queries, top: int) -> Iterator[slice]:
        """Cut the queries into blocks whose work fits into a bounded memory."""
        lengths = queries.ends - queries.starts
        reach = lengths.clip(max=LONGEST_REACH) if self.label.is_ordered else lengths
        neighbours = (reach * self.label.neighbours).clip(max=len(self.log.items.rows))
        work = neighbours + 32 * lengths + 8 * min(top, len(self.log.items.rows))
        return iter(batches(work.clip(_BLOCK_WORK // BLOCK_QUERIES), _BLOCK_WORK))

    def encode(
        self, queries: Queries, *, seen: bool, excluded: Ragged | None = None
    ) -> EncodedQueries:
        """Work out all that does not depend on the weights.

        Args:
            seen: Whether the items of a query's history may be recommended.
            excluded: Further items that each query must not get.
        """
        label, statistics = self.label, self.log.statistics
        histories = Histories(queries, is_ordered=label.is_ordered)
        count, strengths = len(queries.starts), histories.strengths
        fresh = np.bincount(histories.owners, strengths * histories.is_fresh, count)
        stored = np.bincount(histories.owners, strengths * ~histories.is_fresh, count)
        if isinstance(self.model, SequenceTowers):
            vectors = self._sequence_vectors(self.model, queries.users, histories)
            is_fresh = fresh > 0
        else:
            vectors = self._tower_vectors(queries.users, histories, stored, fresh)
            is_fresh = (fresh > 0) & (stored == 0)
        situations = np.where(vectors.any(1), Situation.DESCRIBED.value, Situation.UNKNOWN.value)
        situations[stored > 0], situations[is_fresh] = Situation.STORED.value, Situation.FRESH.value
        weighted = histories.weighted(statistics, repeats=label.seen, seen=seen, excluded=excluded)
        terms = NeighbourTerms(statistics.neighbours, statistics.scales, weighted)
        return EncodedQueries(vectors, situations, terms)

    def vectors(self, queries: Queries) -> np.ndarray:
        blocks = self.blocks(queries, 1)
        return np.concatenate([self.encode(queries.take(own), seen=True).vectors for own in blocks])

    def _tower_vectors(
        self, users: EncodedRows, histories: Histories, stored: np.ndarray, fresh: np.ndarray
    ) -> np.ndarray:
        """Fold fresh events in: the user's vector moves towards the one that they would give."""
        side = self.log.users.side
        if np.count_nonzero(users.ids) or (users.bags and is_described(users).any()):
            vectors = side.vectors(self.model, users).numpy()
        else:
            vectors = np.zeros((len(users), self.model.dim), np.float32)
        if np.count_nonzero(fresh):
            own = histories.is_fresh
            items = self.catalogue.vectors(histories.items[own]) * histories.strengths[own, None]
            moved = np.flatnonzero(np.bincount(owners := histories.owners[own]))
            sums = np.add.reduceat(items, owners.searchsorted(moved))
            added = _unit(self._fold_in.directions(sums, fresh[moved])) * fresh[moved, None]
            vectors[moved] = _unit(vectors[moved] * np.maximum(stored[moved, None], 1) + added)
        return vectors

    def _sequence_vectors(
        self, model: SequenceTowers, users: EncodedRows, histories: Histories
    ) -> np.ndarray:
        is_read = (histories.distances < LONGEST_CONTEXT) & (histories.strengths > 0)
        lengths = np.bincount(histories.owners[is_read], minlength=len(users))
        vectors, is_filled = np.zeros((len(users), model.dim), np.float32), lengths > 0
        if len(items := histories.items[is_read]):
            inputs = self.catalogue.vectors(items), offsets_of(lengths[is_filled])
            vectors[is_filled] = self._encoder.predict(*inputs)
        if users.bags and (described := np.flatnonzero(is_described(users))).size:
            with torch.no_grad():
                own = self.log.users.side.forward_without_ids(model, users[described])
            vectors[described] += model.of_descriptions(own).numpy()
        return _unit(vectors)

    def best(
        self,
        queries: EncodedQueries,
        top: int,
        candidates: Candidates,
        among: Subset | None = None,
        weights: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the places among the candidates, or -1 where they run out, and the scores.

        Args:
            among: What `candidates.search.only` gave, if not all of them may be found.
            weights: For all the queries, in place of those of each one's situation.
        """
        own = (
            self.weights[queries.situations]
            if weights is None
            else np.tile(weights, (len(queries.vectors), 1))
        )
        adjustments = candidates.placed(queries.terms.weighted(own[:, KINDS_OF_POPULARITY:]))
        asked = np.concatenate([queries.vectors, own[:, :KINDS_OF_POPULARITY]], 1)
        among = among or candidates.everything
        if queries.vectors.shape[1]:
            return candidates.search.best(asked, top, adjustments, among)
        narrow = candidates.by_popularity  # The baselines have no vectors.
        return narrow.best(asked, top, adjustments, narrow.only(among.items[among.biases == 0]))

    def recommended(
        self,
        queries: Queries,
        top: int,
        candidates: Candidates,
        among: Subset | None,
        seen: bool,
        excluded: Ragged | None,
    ) -> Found:
        """Return `best` for any number of queries, as `encode` takes them."""
        if len(queries.starts) > 1 and len(blocks := list(self.blocks(queries, top))) > 1:
            parts = [
                self.recommended(
                    queries.take(own), top, candidates, among, seen, excluded and excluded.take(own)
                )
                for own in blocks
            ]
            return Found._make(map(np.concatenate, zip(*parts, strict=True)))
        encoded = self.encode(queries, seen=seen, excluded=excluded)
        return Found(*self.best(encoded, top, candidates, among), encoded.situations)

    def nearest(
        self,
        items: EntityList,
        top: int,
        candidates: Candidates,
        among: Subset | None,
        excluded: Ragged | None,
    ) -> Found:
        """Return the candidates with the highest cosine to each of these items, but for itself."""
        vectors = self.log.items.side.vectors(self.model, items.rows).numpy()
        situations = np.where(items.rows.ids[:, 0] == RARE, Situation.DESCRIBED, Situation.STORED)
        situations[is_blank := ~vectors.any(1)] = Situation.UNKNOWN
        popularity = np.outer(is_blank, self.weights[Situation.UNKNOWN, :KINDS_OF_POPULARITY])
        keys = keys_of(np.arange(len(vectors)), items.numbers.clip(0))
        if excluded is not None:
            owners = np.arange(len(vectors)).repeat(excluded.lengths)
            keys = np.union1d(keys, keys_of(owners, excluded.ids))
        bounds = (keys >> 32).searchsorted(np.arange(len(vectors) + 1))
        hidden = Adjustments(
            keys.astype(np.int32), np.full(len(keys), -np.inf), bounds[:-1], bounds[1:]
        )
        among = among or candidates.everything
        asked = np.hstack([vectors, popularity])
        return Found(
            *candidates.search.best(asked, top, candidates.placed(hidden), among), situations
        )


def _unit(vectors: np.ndarray) -> np.ndarray:
    lengths = np.sqrt((vectors * vectors).sum(1, keepdims=True))
    return (vectors / np.maximum(lengths, 1e-12)).astype(np.float32, copy=False)
