"""Neighbour counts and their terms, against dense matrices that plain loops fill."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowmill.ops import neighbours as module
from rowmill.ops.neighbour_terms import NeighbourTerms, WeightedHistories
from rowmill.ops.neighbours import Neighbours, Sequences

ITEMS = 70
HISTORIES = st.lists(
    st.lists(st.sampled_from([0, 1, 2, 3, 40, 63, 64, 69]), max_size=9), max_size=6
)


def packed(histories):
    return np.array([*itertools.chain(*histories)], int), np.cumsum([0, *map(len, histories)])


def counted(histories, channels, window=3, keep=ITEMS, old=None, known=0):
    items, offsets = packed(histories)
    sequences = Sequences(items, 1 + items % 2, offsets, offsets[:-1] + known)
    old = old or Neighbours.none(ITEMS, channels)
    return old.counted(sequences, window, np.full(ITEMS, keep), np.ones(ITEMS))


def dense(lists):
    matrix = np.zeros((ITEMS, ITEMS, lists.channels))
    matrix[np.arange(ITEMS).repeat(np.diff(lists.offsets)), lists.items] = lists.counts
    return matrix


def by_loops(histories, window):
    matrix = np.zeros((ITEMS, ITEMS, 3))
    for history in histories:
        for (first, a), (second, b) in itertools.combinations(enumerate(history), 2):
            if a != b and second - first <= window:
                together = (1 + a % 2) * (1 + b % 2)
                matrix[a, b] += together, 1 / (second - first), 0
                matrix[b, a] += together, 0, 1 / (second - first)
    return matrix


@given(HISTORIES, st.sampled_from([1, 3]), st.integers(1, 4), st.integers(0, 5))
def test_counting_at_once_or_in_two_parts(path, monkeypatch, histories, channels, window, known):
    monkeypatch.setattr(module, "_PAIRS_AT_ONCE", 20)
    expected = by_loops(histories, window)[..., :channels]
    earlier = counted([history[:known] for history in histories], channels, window)
    for old, start in ((None, 0), (earlier, known)):
        found = counted(histories, channels, window, old=old, known=start)
        np.testing.assert_allclose(dense(found), expected, rtol=1e-5)


@given(HISTORIES, st.integers(0, 3))
def test_each_item_keeps_its_best_neighbours(path, histories, keep):
    found, everything = (
        dense(counted(histories, 1, keep=keep))[..., 0],
        by_loops(histories, 3)[..., 0],
    )
    best = np.argsort(-everything, kind="stable")[:, :keep]
    np.put_along_axis(
        expected := np.zeros_like(found), best, np.take_along_axis(everything, best, 1), 1
    )
    np.testing.assert_array_equal(found, expected)


@given(HISTORIES, HISTORIES, st.sampled_from([1, 3]))
def test_terms_follow_their_formula(path, log, asked, channels):
    rng, lists = np.random.default_rng(0), counted(log, channels)
    items, offsets = packed(asked)
    weights, hidden = rng.random((len(items), channels + 1, 4)), rng.random(len(items)) < 0.2
    weights[rng.random(len(items)) < 0.2, :-1] = 0
    scales, mix = rng.random(ITEMS), rng.normal(size=(len(asked), 4 * channels + 4))
    terms = NeighbourTerms(lists, scales, WeightedHistories(items, weights, hidden, offsets))
    found, sums = terms.of(np.tile(np.arange(ITEMS), (len(asked), 1))), terms.weighted(mix)
    reach = np.dstack([dense(lists) * scales[:, None], np.eye(ITEMS)])
    for query, own in enumerate(map(slice, offsets, offsets[1:])):
        expected = (
            np.einsum("eig,egp->igp", reach[items[own]], weights[own]).reshape(ITEMS, -1) ** 0.5
        )
        np.testing.assert_allclose(found[query], expected, rtol=1e-5)
        scores, listed = expected @ mix[query], slice(sums.starts[query], sums.ends[query])
        scores[items[own][hidden[own]]] = -np.inf
        assert (np.diff(sums.items[listed]) > 0).all()
        (added := np.zeros(ITEMS))[sums.items[listed]] = sums.values[listed]
        np.testing.assert_allclose(added, scores, rtol=1e-4, atol=1e-5)


def test_results_do_not_depend_on_the_threads(set_threads):
    histories, results = np.random.default_rng(0).integers(ITEMS, size=(900, 9)).tolist(), []
    items, offsets = packed(histories)
    asked = WeightedHistories(items, np.ones((len(items), 4, 4)), items < 0, offsets)
    for threads in (1, 3):
        set_threads(threads)
        lists = counted(histories, 3, keep=20)
        results.append(NeighbourTerms(lists, np.ones(ITEMS), asked).of(items.reshape(900, 9)))
    np.testing.assert_array_equal(*results)


def test_items_outside_the_catalogue_are_refused():
    with pytest.raises(IndexError, match="from 0 to 69"):
        counted([[0, ITEMS]], 1)
    with pytest.raises(IndexError, match="neighbours"):
        Neighbours.checked(np.array([2]), np.ones((1, 1)), np.array([0, 1, 1]))
    asked = WeightedHistories(np.array([-1]), np.ones((1, 2, 4)), np.ones(1), np.array([0, 1]))
    with pytest.raises(IndexError, match="history's items"):
        NeighbourTerms(Neighbours.none(ITEMS, 1), np.ones(ITEMS), asked)
