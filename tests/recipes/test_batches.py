"""Spooling, shuffling, batching and metrics."""

from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowmill.recipes.data import spool
from rowmill.recipes.data.features.rows import EncodedRows, Ragged, Targets, regroup
from rowmill.recipes.models.inputs import ModelInput


def numbered(count):
    """Row i has the label i, the id i, and a bag of i % 4 copies of i."""
    index = np.arange(count, dtype=np.int32)
    bag = Ragged.of(np.repeat(index, index % 4), index % 4)
    return EncodedRows(Targets(index), index[:, None].astype(np.float32), index[:, None], (bag,))


def assert_whole(rows):
    assert np.array_equal(rows.ids[:, 0], rows.targets.labels)
    assert np.array_equal(rows.numbers[:, 0], rows.targets.labels)
    assert np.array_equal(rows.bags[0].lengths, rows.targets.labels % 4)
    assert np.array_equal(rows.bags[0].ids, np.repeat(rows.targets.labels, rows.targets.labels % 4))


@given(sizes=st.lists(st.integers(0, 40), min_size=1), size=st.integers(1, 30))
def test_regrouping_keeps_every_row_in_order(sizes, size):
    rows, ends = numbered(sum(sizes)), np.cumsum(sizes)
    groups = list(regroup((rows[end - n : end] for n, end in zip(sizes, ends, strict=True)), size))
    assert [len(g) for g in groups] == [min(size, len(rows) - i) for i in range(0, len(rows), size)]
    assert [label for group in groups for label in group.targets.labels] == list(range(len(rows)))
    for group in groups:
        assert_whole(group)


def test_a_batch_is_laid_out_feature_by_feature():
    _, ids, offsets, weights = ModelInput.of(numbered(3))
    assert ids.tolist() == [0, 1, 2, 1, 2, 2]
    assert offsets.tolist() == [0, 1, 2, 3, 3, 4, 6]
    assert weights.tolist() == pytest.approx([1, 1, 1, 1, 0.5**0.5, 0.5**0.5])


def test_a_sorted_file_is_mixed_through_a_small_window(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "WINDOW_BYTES", 200_000)  # a thirteenth of the rows
    count = 100_003
    with closing(spool.Spool(tmp_path)) as stored:
        for start in range(0, count, 7001):
            stored.append(numbered(count)[start : start + 7001])
        stored.finish()
        first, second = (
            EncodedRows.join([*stored.shuffled(np.random.default_rng(s))]) for s in (0, 1)
        )
        assert np.array_equal(
            EncodedRows.join([*stored.in_order()]).targets.labels, np.arange(count)
        )
    assert_whole(first)
    assert np.array_equal(np.sort(first.targets.labels), np.arange(count))
    assert np.mean(first.targets.labels == second.targets.labels) < 0.001
    # Were the file sorted into ten classes, every batch would have about its share of each.
    for batch in first.targets.labels[:100_000].reshape(-1, 2000):
        assert np.abs(np.bincount(batch * 10 // count, minlength=10) / 2000 - 0.1).max() < 0.07
    assert not list(tmp_path.iterdir())
