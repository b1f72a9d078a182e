"""Passing vectors along the graph of users and items: to start tables, and to smooth them."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rowmill.recipes.data.features.vocabulary import RARE
from rowmill.recipes.models.base import INITIAL_SCALE
from rowmill.recipes.models.towers import SequenceTowers, TwoTowers
from rowmill.recipes.tasks.retrieval.interactions import Interactions
from rowmill.recipes.tasks.retrieval.log import Entities, InteractionLog
from rowmill.recipes.tasks.retrieval.sides import Side, is_described

_ROUNDS = 3  # of subspace iteration, each of two products with the graph and back
_NOISE = 0.05  # of a starting vector, so that no two are alike and none is 0


class InteractionGraph:
    """The matrix of the pairs' strengths, each over the roots of its user's and item's totals."""

    def __init__(self, interactions: Interactions, items: int) -> None:
        users, strengths = interactions.users(), interactions.strengths()
        totals = (
            np.bincount(users, strengths, len(interactions.offsets) - 1),
            interactions.popularity(items),
        )
        self.is_linked = [torch.from_numpy(total > 0) for total in totals]
        roots = np.sqrt(totals[0][users] * totals[1][interactions.items])
        weights = (strengths / np.where(roots > 0, roots, 1)).astype(np.float32)
        order = np.argsort(interactions.items, kind="stable")
        offsets = np.append(0, np.bincount(interactions.items, minlength=items).cumsum())
        self._by_user = interactions.items.astype(np.int64), np.array(interactions.offsets), weights
        self._by_item = users[order].astype(np.int64), offsets, weights[order]

    def to_users(self, of_items: Tensor) -> Tensor:
        return _product(of_items, *self._by_user)

    def to_items(self, of_users: Tensor) -> Tensor:
        return _product(of_users, *self._by_item)


def _product(vectors: Tensor, *arrays: np.ndarray) -> Tensor:
    ids, offsets, weights = map(torch.from_numpy, arrays)
    return functional.embedding_bag(
        ids, vectors, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


def _jittered(directions: Tensor) -> Tensor:
    noise = functional.normalize(torch.randn_like(directions))
    return functional.normalize(functional.normalize(directions) + _NOISE * noise)


@torch.no_grad()
def start(model: TwoTowers, log: InteractionLog) -> None:
    """Start the ids near the graph's leading singular vectors. One without a pair gets zeros."""
    model.initialize()
    graph = InteractionGraph(log.interactions, len(log.items.rows))
    items = torch.randn(len(log.items.rows), model.dim, dtype=torch.float32)
    for _ in range(_ROUNDS):
        for _ in range(2):
            items = graph.to_items(graph.to_users(items))
        values, axes = torch.linalg.eigh((items.t() @ items).double())
        items = items @ (axes / (values.clamp(min=0) + values[-1] * 1e-5).sqrt()).float()

    def assign(side: Side, directions: Tensor, is_linked: Tensor) -> None:
        length = INITIAL_SCALE * model.dim**0.5
        model.tables.weight(side.name).copy_(_jittered(directions) * (length * is_linked[:, None]))

    if not isinstance(model, SequenceTowers):
        assign(log.users.side, graph.to_users(items), graph.is_linked[0])
    assign(log.items.side, items, graph.is_linked[1])


@torch.no_grad()
def start_newcomers(model: TwoTowers, log: InteractionLog, pairs: Interactions) -> None:
    """Start each id that has its first `pairs` now from those with whom it has them."""
    graph = InteractionGraph(pairs, len(log.items.rows))
    users, items = (model.tables.weight(own.side.name) for own in (log.users, log.items))

    def assign(side: Side, directions: Tensor, is_linked: Tensor) -> None:
        lengths = (table := model.tables.weight(side.name)).norm(dim=1)
        new = (is_linked & (lengths == 0)).nonzero()[:, 0]
        table[new] = _jittered(directions[new]) * lengths[lengths > 0].median()

    has_users = not isinstance(model, SequenceTowers)
    users = users.detach() if has_users else graph.to_users(items.detach())
    assign(log.items.side, graph.to_items(users), graph.is_linked[1])
    if has_users:
        assign(log.users.side, graph.to_users(items.detach()), graph.is_linked[0])


def _idle_ids(model: TwoTowers, log: InteractionLog) -> list[tuple[Entities, np.ndarray]]:
    """Return each side that has vectors for its ids, with whether each id is without a pair."""
    pairs = log.interactions
    idle = [(log.items, pairs.popularity(len(log.items.rows)) == 0)]
    if not isinstance(model, SequenceTowers):
        idle.append((log.users, np.bincount(pairs.users(), pairs.amounts, len(pairs.lengths)) == 0))
    return idle


@torch.no_grad()
def lend_unknown_row(model: TwoTowers, log: InteractionLog) -> None:
    """Give each described id without a pair the unknown id's row, as id dropout did in training."""
    for entities, is_idle in _idle_ids(model, log):
        table = model.tables.weight(entities.side.name)
        table[np.flatnonzero(is_idle & is_described(entities.rows))] = table[RARE].clone()


@torch.no_grad()
def clear_idle_rows(model: TwoTowers, log: InteractionLog) -> None:
    """Undo `lend_unknown_row`, so that `start_newcomers` finds those ids."""
    for entities, is_idle in _idle_ids(model, log):
        is_idle[RARE] = False
        model.tables.weight(entities.side.name)[np.flatnonzero(is_idle)] = 0


@torch.no_grad()
def smooth(model: TwoTowers, log: InteractionLog, share: float) -> None:
    """Move each item's vector towards its users', by this share of its length."""
    if not share:
        return
    users, items = log.users, log.items
    graph = InteractionGraph(log.interactions, len(items.rows))
    towards = functional.normalize(graph.to_items(users.side.vectors(model, users.rows)))
    step = towards * items.side.forward(model, items.rows).norm(dim=1, keepdim=True)
    model.tables.weight(items.side.name).add_(step, alpha=share)
