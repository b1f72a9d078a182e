"""Kinds, tokens, vocabularies and labels."""

import datetime
from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowmill.migrations.values import Version1Rules
from rowmill.recipes.data.features.columns import Column
from rowmill.recipes.data.features.inference import infer_kind
from rowmill.recipes.data.features.numbering import hashes_of
from rowmill.recipes.data.features.numeric import NumberEncoder, NumberFeature
from rowmill.recipes.data.features.vocabulary import RARE, Tally, Vocabulary
from rowmill.recipes.tasks.classification import ClassSurvey
from rowmill.recipes.tasks.supervised import holdout
from tests.recipes.support import chunk_of, tokens_of

RNG = np.random.default_rng(0)
PEAKS = np.resize([3, 1, 2, 1, 1, 2, 1], 300)


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("age", [25, 38, "?", "NA"], "numeric"),
        ("price", ["12,5", "1.250,00"], "numeric"),
        ("price", ["$999", "$1,250", "-$3"], "numeric"),
        ("price", ["$999", "¥999"], "categorical"),
        ("paid", [0, 1, 250], "numeric"),
        ("visits", RNG.zipf(1.5, 20_000) % 10**6, "numeric"),
        ("weight", [*range(100), "about 3"], "numeric"),
        ("user_id", [12620, 7527], "categorical"),
        ("userId", ["12620.0", "7527.0"], "categorical"),
        ("movieid", [1, 2], "categorical"),
        ("item", [1, 2], "categorical"),
        ("x", ["007", "7"], "categorical"),
        ("x", [2**64, 5], "categorical"),
        ("x", RNG.integers(500, size=20_000), "both"),
        ("x", RNG.permutation(500)[RNG.zipf(1.2, 20_000) % 500], "categorical"),
        ("x", RNG.choice(RNG.integers(10**5, 10**6, 300), 5000), "categorical"),
        ("x", RNG.choice(RNG.integers(3000, size=300), 5000), "both"),
        ("x", RNG.choice(RNG.integers(100, 900, 100) * 100 + 99, 5000), "both"),
        ("x", RNG.normal(40, 12, 5000).astype(int), "numeric"),
        ("x", [1, 2, 3, 9] * 10, "both"),
        ("x", [1, 2, 3, 9] * 2, "numeric"),
        ("x", [1, 2, 3, "many"] * 10, "categorical"),
        ("x", [0.5, 1, 1.5] * 20, "numeric"),
        # Days since an event grow rarer, but for their weekly peaks and a day's luck.
        ("x", np.arange(300).repeat(np.geomspace(400, 20, 300).astype(int) * PEAKS), "both"),
        ("x", RNG.normal(40, 12, 5000).astype(int) * 1000, "numeric"),
        ("x", RNG.lognormal(12, 1, 5000).astype(int) * RNG.integers(2, size=5000), "numeric"),
        ("x", 1_700_000_000 + RNG.integers(10**5, size=20_000), "numeric"),
        ("x", ["28808903"] * 99 + ["62770d79"], "categorical"),
        ("rooms", [1, 2, 3, "4+"], "categorical"),
        ("country", ["United States of America", "Isle of Man and more"] * 50, "categorical"),
        ("genres", ["Action|Horror", "Drama"], "bag"),
        ("tags", ["['a', 'b']", "[]"], "bag"),
        ("user_id", ["99999", "1e+05", "100001"], "categorical"),
        ("views", ["1e+16", "3.0"], "numeric"),
        ("seen", ["5001^5002", "5003", "5001^5007^5009"], "bag"),
        ("seen", ["7,31,2", "9", "4,4"], "bag"),
        ("seen", [f"{a},{b}" for a in range(1, 9) for b in range(1, 30)], "bag"),
        ("price", [f"{a},{b:02}" for a in range(1, 9) for b in range(30)], "numeric"),
        ("genres", [f"{a};{b}" for a in "abcdefgh" for b in "abcdefgh"], "bag"),
        ("tags", ["['a' 'b']", "('a',)", 'c("a", "b")', "{a,b}"], "bag"),
        ("city", [f"Town{i}, S{i % 5}" for i in range(99)], "categorical"),
        ("body", [f"where is my card number {i}?" for i in range(9)], "text"),
        ("body", [f"我的卡还没有到怎么办{i}" for i in range(9)], "text"),
    ],
)
def test_kinds_are_inferred(name, values, kind):
    assert infer_kind(name, pl.Series([str(value) for value in values])) == kind


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        (
            Column("c", "categorical", rules=Version1Rules()),
            ["007", "7.0", "7.5", ""],
            [["007"], ["7"], ["7.5"], [""]],
        ),
        (Column("c", "bag"), ["a| b c", "", "|a|"], [["a", "b c"], [], ["a"]]),
        (Column("c", "bag", ","), ["['a', 'b']", "[]"], [["a", "b"], []]),
        (
            Column("c", "text"),
            ["Où\xa0EST?\x00", "", "我的"],
            [["où", "est", "?"], [], ["我", "的"]],
        ),
        (Column("c", "text", bigrams=True), ["a b", "c", ""], [["a", "b", "a b"], ["c"], []]),
        (Column("c", "text", bigrams=True), ["", ""], [[], []]),
    ],
)
def test_tokens(column, cells, expected):
    assert tokens_of(column, cells) == expected


WORDS = st.lists(st.text("ab0", max_size=3) | st.just("a token too long to be held inline"))


@given(parts=st.lists(WORDS), queries=WORDS, min_count=st.integers(1, 3))
def test_the_vocabulary_agrees_with_a_dictionary(path, parts, queries, min_count):
    tally, counts = Tally(), Counter(word for part in parts for word in part)
    for part in parts:
        ids = tally.add(spellings := pl.Series(part, dtype=pl.String), hashes_of(spellings))
        assert tally.counts()["token"].gather(ids).to_list() == part
    vocabulary = Vocabulary.of(tally.counts(), pl.col("count") >= min_count)
    kept = sorted((w for w in counts if counts[w] >= min_count), key=lambda w: (-counts[w], w))
    assert vocabulary.tokens.to_list() == kept
    assert vocabulary.counts.sum() == counts.total()
    expected = [kept.index(word) + 1 if word in kept else RARE for word in queries]
    assert vocabulary.rows(pl.Series(queries, dtype=pl.String)).tolist() == expected


def test_a_large_vocabulary_finds_every_token_and_no_other():
    tokens, tally = pl.int_range(120_000, eager=True).cast(pl.String), Tally()
    for start in range(0, 60_000, 10_000):
        tally.add(part := tokens[start : start + 10_000], hashes_of(part))
    vocabulary = Vocabulary.of(tally.counts(), pl.col("count") == 1)
    rows = vocabulary.rows(tokens)
    assert vocabulary.tokens.gather(rows[:60_000] - 1).equals(tokens[:60_000])
    assert not rows[60_000:].any()


def test_numbers_become_ranks_and_ranges():
    feature = NumberFeature.fit(Column("x", "numeric"), np.array([10, 20, 20, 1e9, np.nan]))
    ranks, rows = feature.encode(np.array([-np.inf, 10, 15, 20, 1e12, np.nan]))
    assert ranks.tolist() == [-1, -1, -0.5, 0, 1, 0]
    assert rows.tolist() == [1, 1, 1, 2, 3, 0]
    assert feature.counts.tolist() == [1, 1, 2, 1]


def test_a_mostly_zero_column_keeps_ranges_for_the_rest():
    values = np.concatenate([np.zeros(19_000), np.arange(1.0, 1001)])
    assert len(NumberFeature.fit(Column("x", "numeric"), values).edges) > 40


FLOATS = st.floats(width=64) | st.integers(-5, 5).map(float)


@given(st.lists(st.lists(FLOATS, max_size=30), min_size=1, max_size=3), st.lists(FLOATS))
def test_the_kernel_ranks_numbers_to_the_bit_as_numpy_does(samples, more):
    samples = [np.clip(sample, -1e200, 1e200).round(3) for sample in samples]
    samples = [*samples, RNG.lognormal(size=9000)]
    features = [NumberFeature.fit(Column("x", "numeric"), sample) for sample in samples]
    values = np.array([np.concatenate([more, np.resize(sample, 150)]) for sample in samples])
    ranks, ids = NumberEncoder(features).encode(values, len(features) + 2)
    for position, feature in enumerate(features):
        expected_ranks, expected_ids = feature.encode(values[position])
        assert np.array_equal(ranks[:, position], expected_ranks.astype(np.float32))
        assert np.array_equal(ids[:, position], expected_ids)


@given(rows=st.integers(1, 3000), share=st.floats(0.01, 0.5), cut=st.integers(0, 3000))
def test_the_validation_share_is_exact_and_ignores_chunking(rows, share, cut):
    def held(*sizes, seed=1):
        parts = np.split(np.arange(sum(sizes)), sizes[:-1])
        return np.concatenate([holdout.at_random(part, share, seed) for part in parts])

    whole = held(rows)
    assert np.array_equal(whole, held(min(cut, rows), max(rows - cut, 0)))
    assert abs(whole.sum() - rows * share) <= 1
    assert whole.sum() < 30 or not np.array_equal(whole, held(rows, seed=2))


def label_of(values, positive=None):
    survey = ClassSurvey("y", negative_rate=1.0)
    survey.add(chunk_of(values))
    return survey.task(positive)


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        (["1", "0", "1.0", "0,0"], ("0", "1")),
        (["+1", "-1"], ("-1", "1")),
        (["0.000000e+00", "1E+00", "1", "1.200000e+01", "1e5"], ("0", "1", "12", "1e5")),
        (["10", "9", "007", "7"], ("007", "7", "9", "10")),
        ([True, False], ("false", "true")),
        (["Yes", "NO", "yes"], ("no", "yes")),
        ([">50K.", "<=50K", ">50K"], ("<=50K", ">50K")),
        (["clicked", "not_clicked"], ("not_clicked", "clicked")),
        (["paid", "unpaid"], ("unpaid", "paid")),
        (["spam", "ham"], ("ham", "spam")),
        (["a", "A", "NA"], ("A", "NA", "a")),
    ],
)
def test_classes(values, classes):
    assert label_of(values).classes == classes


def test_labels_in_new_data():
    assert label_of(["fraud", "ok"], positive="fraud").classes == ("ok", "fraud")
    assert label_of([0, 1]).encode(chunk_of(["TRUE", "0.0", "no"])).labels.tolist() == [1, 0, 0]
    assert label_of(["a", "A", "Be"]).encode(chunk_of(["a", "A", "bE."])).labels.tolist() == [
        2,
        0,
        1,
    ]
    days = label_of(["25.03.2024", "26.03.2024"])
    assert days.encode(chunk_of([datetime.datetime(2024, 3, 26)])).labels.tolist() == [1]
    with pytest.raises(ValueError, match="row 2: the label '2' is not one of the model's"):
        label_of([0, 1]).encode(chunk_of([1, 2]))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1", "1.0"], "row 1 onward: the label 'y' has a single class, '1'"),
        ([1, 0, None], "row 3: the label 'y' is empty"),
        (["1", "0", "?"], "row 3: the label 'y' is missing"),
        (RNG.random(100), "not an id or a measurement"),
        (np.arange(30_000), "row 10001: .* more than 10,000 classes"),
    ],
)
def test_what_cannot_be_a_label_is_refused(values, message):
    with pytest.raises(ValueError, match=message):
        label_of(values)
