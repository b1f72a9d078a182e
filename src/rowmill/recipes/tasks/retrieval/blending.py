"""Fitting the weights of a score's parts to validation rows.

The fit is a softmax regression over each query's best candidates. Which items those are depends on
the weights, so they are searched for again after the first fit.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.ops.neighbour_terms import PROFILES
from rowmill.ops.search import Subset
from rowmill.recipes.tasks.retrieval.evaluation import GroundTruth, ranking_metrics
from rowmill.recipes.tasks.retrieval.label import CUTOFF, NDCG, RECALL
from rowmill.recipes.tasks.retrieval.ranking import EncodedQueries, Ranker
from rowmill.recipes.tasks.retrieval.statistics import KINDS_OF_POPULARITY, RECENT

_CANDIDATES = 2 * CUTOFF  # With more, the fit serves places that the lists do not have.
_FITS, _NEWTON_STEPS = 2, 12
_RIDGE = 10.0  # On a few dozen queries the weights stay near where they start.
_LEAST_SHARPNESS = 0.05  # of the cosine, as a share of what it had in training
_POPULARITY_ALONE = 1e3  # a factor under which the cosine only breaks ties


class _TopLists(NamedTuple):
    """The queries' best items under some weights."""

    weights: np.ndarray
    items: np.ndarray  # [queries, candidates], with -1 where they run out
    merit: float


class BlendFitter:
    """Fits the weights for the queries of one situation.

    Args:
        among: The items that may be found, as `Ranker.best` takes them.
        temperature: That of the softmax with which the vectors were trained.
    """

    def __init__(
        self, ranker: Ranker, truth: GroundTruth, among: Subset | None, temperature: float
    ) -> None:
        self._ranker, self._wanted, self._among = ranker, truth.wanted, among
        self._sharpness = 0.7 / temperature
        self._blocks: list[tuple[slice, EncodedQueries]] = [
            (block, ranker.encode(truth.queries.take(block), seen=ranker.label.seen))
            for block in ranker.blocks(truth.queries, _CANDIDATES)
        ]

    def best_weights(self) -> np.ndarray:
        """Return the fitted weights, unless the first guess or popularity alone does better."""
        ranker, first = self._ranker, first_guess(self._ranker)
        popular = ranker.popularity_weights(recent=ranker.label.favours_recent)
        tried = [self._lists(_POPULARITY_ALONE * popular), self._lists(first)]
        for _ in range(_FITS):
            tried.append(self._lists(self._fitted(tried[-1], first)))
        return max(reversed(tried), key=lambda lists: lists.merit).weights

    def _lists(self, weights: np.ndarray) -> _TopLists:
        ranker = self._ranker
        found = (
            ranker.best(queries, _CANDIDATES, ranker.catalogue, self._among, weights)[0]
            for _, queries in self._blocks
        )
        items = np.concatenate(list(found))
        metrics = ranking_metrics(items[:, :CUTOFF], self._wanted, CUTOFF)
        return _TopLists(weights, items, metrics[RECALL] + metrics[NDCG])

    def _parts(self, queries: EncodedQueries, items: np.ndarray) -> np.ndarray:
        """Return [queries, candidates, parts]: the cosine, and then what the weights multiply."""
        catalogue = self._ranker.catalogue
        cosines = [
            catalogue.vectors(own) @ vector
            for own, vector in zip(items, queries.vectors, strict=True)
        ]
        cosine = np.reshape(cosines, (*items.shape, 1))
        return np.concatenate([cosine, catalogue.popularity[items], queries.terms.of(items)], 2)

    def _fitted(self, lists: _TopLists, first: np.ndarray) -> np.ndarray:
        hits = self._wanted.has(np.arange(len(lists.items))[:, None], lists.items)
        if not (useful := hits.sum(1) > 0).any():
            return lists.weights
        parts = np.concatenate(
            [
                self._parts(own, lists.items[block].clip(0))[useful[block]]
                for block, own in self._blocks
            ]
        )
        if not self._ranker.label.favours_recent:
            parts[..., 1 + RECENT : 1 + KINDS_OF_POPULARITY] = 0
        # The metrics count each query once, but one that wants more items says more.
        targets = hits[useful] / np.sqrt(self._wanted.lengths[useful, None])
        closed = np.where(lists.items[useful] < 0, -1e9, 0)
        start = self._sharpness * np.append(1, first)
        arrays = (torch.tensor(own, dtype=torch.float32) for own in (parts, targets, closed, start))
        sharpness, *weights = _softmax_regression(*arrays).tolist()
        return np.array(weights, np.float32) / max(sharpness, _LEAST_SHARPNESS * self._sharpness)


def first_guess(ranker: Ranker) -> np.ndarray:
    """Return weights that are fair for most logs, from which the fit starts."""
    label, weights = ranker.label, ranker.plain_weights()
    terms = weights[KINDS_OF_POPULARITY:].reshape(-1, PROFILES)
    if label.favours_recent:
        weights[: RECENT + 1] = label.prior / 2
    if label.neighbours and label.is_ordered:
        terms[0, -1], terms[1, 0] = 0.8, 0.4  # together with any event, and after the last
    elif label.neighbours:
        terms[0, 0] = 2.0
    if label.seen:
        terms[-1, 2] = 0.3  # how often the user had it
    return weights


def _softmax_regression(parts: Tensor, targets: Tensor, closed: Tensor, start: Tensor) -> Tensor:
    """Find the weights by Newton's method, with a ridge that pulls them towards `start`."""
    parts = parts - parts.mean(1, keepdim=True)
    spread = parts.square().mean((0, 1)).sqrt()
    parts, start = parts / (spread := torch.where(spread > 1e-6, spread, 1)), start * spread
    masses, weights = targets.sum(1, keepdim=True), start

    def loss(weights: Tensor) -> float:
        misfit = -((parts @ weights + closed).log_softmax(1) * targets).sum()
        return float(misfit + _RIDGE / 2 * (weights - start).square().sum())

    lowest = loss(weights)
    for _ in range(_NEWTON_STEPS):
        chances = (parts @ weights + closed).softmax(1)
        gradient = (chances * masses - targets).flatten() @ parts.flatten(0, 1)
        deviations = (parts - chances[:, None] @ parts) * (chances * masses).sqrt()[..., None]
        curvature = (deviations.flatten(0, 1).t() @ deviations.flatten(0, 1)).double()
        curvature.diagonal().add_(_RIDGE)
        step = torch.linalg.solve(
            curvature, (gradient + _RIDGE * (weights - start)).double()
        ).float()
        tries = ((weights - step / 2**n) for n in range(8))
        better = next((own for own in tries if loss(own) < lowest * (1 - 1e-5)), None)
        if better is None:
            break
        weights, lowest = better, loss(better)
    return weights / spread
