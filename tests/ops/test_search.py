import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowmill.ops.search import Adjustments, ItemSearch


def adjustments_of(added):
    """From a matrix [queries, items] that is mostly 0."""
    queries, items = added.nonzero()
    offsets = queries.searchsorted(np.arange(len(added) + 1))
    return Adjustments(items, added[queries, items], offsets[:-1], offsets[1:])


@given(
    items=st.integers(1, 150),
    queries=st.sampled_from([0, 1, 5, 6, 7, 100]),
    width=st.integers(0, 9),
    top=st.sampled_from([1, 2, 3, 20, 200]),
    seed=st.integers(0, 99),
)
def test_the_search_is_a_stable_sort(path, items, queries, width, top, seed):
    """Small whole numbers make every score exact, and many of them equal."""
    rng = np.random.default_rng(seed)
    vectors, asked = (rng.integers(-2, 3, (count, width)) for count in (items, queries))
    allowed = rng.random(items) < rng.choice([0, 0.05, 0.7, 1])
    is_adjusted = rng.random((queries, items)) < rng.choice([0, 0.3, 1], (queries, 1))
    added = np.where(is_adjusted, rng.choice([-np.inf, -2, 9], is_adjusted.shape), 0)
    search = ItemSearch(vectors)
    found, scores = search.best(asked, top, adjustments_of(added), search.only(allowed))
    compactly = search.best(asked, top, adjustments_of(added), search.compact(allowed))
    np.testing.assert_array_equal(compactly, (found, scores))
    assert found.shape == scores.shape == (queries, min(top, items))
    np.testing.assert_array_equal(search.vectors(np.arange(items)), vectors)
    for row, own in enumerate(np.where(allowed, asked @ vectors.T + added, -np.inf)):
        order = [item for item in np.argsort(-own, kind="stable") if own[item] > -np.inf][:top]
        rest = found.shape[1] - len(order)
        assert found[row].tolist() == order + [-1] * rest
        assert scores[row].tolist() == own[order].tolist() + [-np.inf] * rest


def test_scores_do_not_depend_on_the_threads_or_the_other_queries(set_threads):
    rng = np.random.default_rng(0)
    vectors, queries = np.tile(rng.normal(size=(50, 33)), (7, 1)), rng.normal(size=(300, 33))
    search, results = ItemSearch(vectors), []
    for threads in (1, 3):
        set_threads(threads)
        results.append(search.best(queries, 14, adjustments_of(np.zeros((300, 1)))))
    np.testing.assert_array_equal(*results)
    items, scores = results[0]
    alone = search.best(queries[299:], 14, adjustments_of(np.zeros((1, 1))))
    np.testing.assert_array_equal(alone[1], scores[299:])
    best = np.argsort(-queries @ vectors[:50].T)[:, :2]
    np.testing.assert_array_equal(items, (best[:, :, None] + 50 * np.arange(7)).reshape(300, 14))


def test_bad_input_is_refused(path):
    search, query, none = (
        ItemSearch(np.ones((3, 2))),
        np.ones((1, 2)),
        Adjustments([], [], [0], [0]),
    )
    for starts, ends in (([], []), ([0], [2]), ([1], [0]), ([-1], [0]), ([0, 0], [0, 1])):
        with pytest.raises(ValueError, match="a start and an end"):
            search.best(query, 1, Adjustments([0], [1], starts, ends))
    with pytest.raises(ValueError, match="queries of"):
        search.best(np.ones((1, 3)), 1, none)
    with pytest.raises(ValueError, match="another search's"):
        search.best(query, 1, none, ItemSearch(np.ones((4, 2))).only([0]))
    with pytest.raises(FloatingPointError):
        search.best(query * np.nan, 1, none)
    with pytest.raises(FloatingPointError):
        ItemSearch(np.full((3, 2), np.inf))
