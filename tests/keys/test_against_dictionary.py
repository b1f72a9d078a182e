import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rowmill as rm
from tests.keys.support import (
    DictionaryModel,
    assert_unchanged,
    column,
    first_values,
    held,
    keyed,
    peek,
    snapshot,
)

EDGES = [-(2**63), -3, -2, -1, 0, 1, 2**32, 2**32 + 1, 2**53, 2**53 + 1, 2**63 - 1, 77]
ACTIONS = st.sampled_from(["step", "step", "step", "accumulate", "evaluate", "copy"])


def follow(history, rows, min_count, evict, max_waiting):
    """Train with Adagrad, and keep each key's weights and sum in a dict beside the table."""
    max_waiting = max_waiting if min_count > 1 else None
    tables = keyed(rows, min_count=min_count, evict=evict, max_waiting=max_waiting)
    optimizer = rm.optim.Adagrad(tables.parameters(), lr=0.1, eps=0.0)
    model = DictionaryModel(rows, min_count, evict, max_waiting)
    weights, sums, owed = {}, {}, {}

    def expected(keys):
        values = [weights[key] if key in model.counts else np.zeros(3) for key in keys]
        return np.array(values).reshape(-1, 3)

    for action, keys in history:
        if action == "evaluate":
            np.testing.assert_allclose(peek(tables, *keys), expected(keys), atol=1e-5)
            continue
        if action == "copy" and not owed:
            tables, optimizer = copy.deepcopy((tables, optimizer))
        if (due := model.see(keys)) is None:
            before = snapshot(tables)
            with pytest.raises(RuntimeError, match=r"table 't' is (full|too small)"):
                tables(column(*keys))
            assert_unchanged(tables, before)
            continue
        weights |= dict(zip(due, first_values(*due).double().numpy(), strict=True))
        sums |= dict.fromkeys(due, 0)
        out = tables(column(*keys))
        np.testing.assert_allclose(out.detach(), expected(keys), atol=1e-5)
        assert held(tables) == model.counts
        if min_count > 1:
            assert held(tables, "t.waiting") == {k: n for k, (n, _) in model.waiting.items()}
        out.sum().backward()
        for key in filter(model.counts.__contains__, keys):
            owed[key] = owed.get(key, 0) + 1
        if action != "accumulate":
            optimizer.step()
            optimizer.zero_grad()
            for key, gradient in owed.items():
                sums[key] += gradient**2
                weights[key] = weights[key] - 0.1 * gradient / sums[key] ** 0.5
            owed, model.pinned = {}, set()


@given(
    history=st.lists(
        st.tuples(ACTIONS, st.lists(st.sampled_from(EDGES), max_size=5)), min_size=5, max_size=16
    ),
    rows=st.integers(1, 7),
    min_count=st.integers(1, 3),
    evict=st.sampled_from(["lru", "lfu", None]),
    max_waiting=st.integers(1, 9),
)
def test_any_short_history(path, history, rows, min_count, evict, max_waiting):
    follow(history, rows, min_count, evict, max_waiting)


@pytest.mark.parametrize(("evict", "min_count"), [("lru", 2), ("lfu", 1)])
def test_a_long_stream_that_turns_the_table_over(evict, min_count):
    rng = np.random.default_rng(min_count)
    universe = rng.integers(-(2**63), 2**63 - 1, 700)
    actions = rng.choice(["step", "accumulate"], 400, p=[0.7, 0.3])
    draws = (rng.random((400, 12)) ** 2 * 700).astype(int)
    follow(list(zip(actions, universe[draws].tolist(), strict=True)), 200, min_count, evict, 300)


def test_many_tables_on_two_threads_match_the_portable_path(monkeypatch, set_threads):
    set_threads(2)
    results = []
    for portable in (False, True):
        monkeypatch.setattr("rowmill.ops.backend.forced_portable", portable)
        torch.manual_seed(0)
        tables = rm.Tables(
            {
                "a": rm.Table(4000, 4, keys=rm.Keys(), features=["a", "b"]),
                "fixed": rm.Table(10**4, 4),
                "c": rm.Table(1500, 2, keys=rm.Keys(2, "lfu", max_waiting=3000), padding_idx=5),
            }
        )
        optimizer = rm.optim.AdagradW(tables.parameters())
        for _ in range(4):
            tables(torch.randint(10**4, (3100, 4)) // torch.tensor([2, 3, 1, 1])).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(dict(tables.state_dict()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("evict", "dtype", "dim"),
    [("lru", torch.float16, 7), ("lfu", torch.float32, 3), ("lfu", torch.bfloat16, 18)],
)
def test_a_crowded_table_under_bursts_of_keys(evict, dtype, dim):
    """Buckets overflow, queues run dry, and rows with a gradient pending are passed over."""
    rng, tables = np.random.default_rng(dim), keyed(600, dim, evict=evict, std=0.3).to(dtype)
    model, optimizer = DictionaryModel(600, 1, evict, None), rm.optim.SGD(tables.parameters(), lr=0)
    for _ in range(120):
        keys = ((rng.random(rng.choice([3, 30, 190])) ** 2 * 2000).astype(int) << 31).tolist()
        if model.see(keys) is not None:
            tables(column(*keys)).sum().backward()
            assert held(tables) == model.counts
        if rng.random() < 0.6:
            optimizer.step()
            optimizer.zero_grad()
            model.pinned = set()
    expected = first_values(*model.counts, dim=dim, std=0.3).to(dtype)
    assert torch.equal(peek(tables, *model.counts), expected)
    assert not peek(tables, *{key << 31 for key in range(2000)} - model.counts.keys()).any()
