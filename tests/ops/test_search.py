import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rowmill.ops.search import ItemSearch


def lists(parts):
    return np.concatenate([[], *parts]), np.cumsum([0, *map(len, parts)])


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
    biases = rng.integers(-3, 2, items)
    excluded = [np.flatnonzero(rng.random(items) < rng.choice([0, 0.3, 1])) for _ in asked]
    search = ItemSearch(torch.tensor(vectors).float(), torch.tensor(biases).float())
    found, scores = search.best(torch.tensor(asked).float(), top, *lists(excluded))
    assert found.shape == scores.shape == (queries, min(top, items))
    for row, own in enumerate(asked @ vectors.T + biases):
        order = [item for item in np.argsort(-own, kind="stable") if item not in excluded[row]][
            :top
        ]
        rest = found.shape[1] - len(order)
        assert found[row].tolist() == order + [-1] * rest
        assert scores[row].tolist() == own[order].tolist() + [-np.inf] * rest


def test_scores_do_not_depend_on_the_threads_or_the_other_queries(set_threads):
    torch.manual_seed(0)
    vectors, queries = torch.randn(50, 33).repeat(7, 1), torch.randn(300, 33)
    search, results = ItemSearch(vectors, torch.zeros(350)), []
    for threads in (1, 3):
        set_threads(threads)
        results.append(search.best(queries, 14, *lists([[]] * 300)))
    np.testing.assert_array_equal(*results)
    items, scores = results[0]
    np.testing.assert_array_equal(search.best(queries[299:], 14, [], [0, 0])[1], scores[299:])
    best = (queries.double() @ vectors[:50].double().t()).topk(2).indices.numpy()
    np.testing.assert_array_equal(items, (best[:, :, None] + 50 * np.arange(7)).reshape(300, 14))


def test_bad_input_is_refused(path):
    search = ItemSearch(torch.ones(3, 2), torch.zeros(3))
    for offsets in ([0], [0, 2], [1, 1], [0, 0, 1]):
        with pytest.raises(ValueError, match="offsets"):
            search.best(torch.ones(1, 2), 1, [0], offsets)
    with pytest.raises(ValueError, match="queries of"):
        search.best(torch.ones(1, 3), 1, [], [0, 0])
    with pytest.raises(FloatingPointError):
        search.best(torch.full((1, 2), torch.nan), 1, [], [0, 0])
    with pytest.raises(FloatingPointError):
        ItemSearch(torch.full((3, 2), torch.inf), torch.zeros(3))
