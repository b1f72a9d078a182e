"""A value is not its spelling: ids, dates, lists and words."""

import datetime
import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rowmill.migrations.values import Version1Rules
from rowmill.recipes.data.features.columns import Column
from rowmill.recipes.data.features.tokens import TokenFeature
from rowmill.recipes.data.features.vocabulary import Vocabulary
from rowmill.recipes.data.values import identity as values
from rowmill.recipes.data.values import lists
from tests.recipes.support import tokens_of

SAME = {
    "100000": ["1e+05", "100000.0", "100000.", "1.0E5", "1.000000e+05"],
    "0.0000001": ["1e-7", "1e-07"],
    "true": ["True", "TRUE"],
    "2024-03-25": [
        *("2024-03-25T00:00:00", "2024-03-25 00:00:00.000000000", "2024/3/25", "25.03.2024"),
        *("25/03/2024", "3/25/2024 12:00 AM", "25-Mar-24", "March 25, 2024", "25 Mar 2024"),
        "2024-03-25T01:00:00+01:00",
    ],
    "2024-03-25 13:05:00.25": [
        *("2024-03-25T13:05:00.250Z", "2024-03-25 08:05:00,25 -0500", "3/25/2024 1:05:00.25 PM"),
        "2024-03-25 13:05:00.250000 UTC",
    ],
}
OWN = ["007", "1e5", "12345e67", "1.10", "NA", "01/02/2024", "10.0.0.1", "2024-13-45", "+49", ""]


def test_spellings_of_one_value_have_one_identity():
    for expected, spellings in (SAME | {text: [] for text in OWN}).items():
        column = values.identities(pl.Series([expected, *spellings]))
        assert column.to_list() == [expected] * len(column)


PIECES = [*"0017-+.,e:/ T", "2024-03-25", "00:00:00", "12", "000", "PM", "Mar", "NA", "True", "No"]
KNOWN = st.sampled_from([*OWN, *SAME, *values.NULLS, *(s for own in SAME.values() for s in own)])


@given(st.randoms(use_true_random=True), st.lists(KNOWN), st.sampled_from([None, True, False]))
def test_a_column_gets_what_plain_python_gives_each_value(random, known, day_first):
    texts = known + ["".join(random.choices(PIECES, k=random.randint(1, 5))) for _ in range(300)]
    tokens = values.identities(pl.Series(texts), day_first)
    assert tokens.to_list() == [values.identity(text, day_first) for text in texts]
    likenesses = values.likenesses(tokens)
    assert likenesses.to_list() == [values.likeness(token) for token in tokens]
    assert (values.may_change(pl.Series(texts)) | (likenesses == pl.Series(texts))).all()


def found(tokens, spellings, **column):
    """The token whose row each spelling gets."""
    entries = pl.DataFrame({"token": [None, *tokens], "count": 2})
    feature = TokenFeature(Column("c", "categorical", **column), Vocabulary(entries))
    return entries["token"].gather(feature.rows(pl.Series(spellings))).to_list()


def test_a_like_spelling_stands_in_only_where_it_can_mean_nothing_else():
    assert found(["0444", "12"], ["444", "444.0", "012", "1,200"]) == ["0444", "0444", "12", None]
    assert found(["007", "7", "08", "008"], ["007", "7.0", "8"]) == ["007", "7", None]
    assert found(["", "1.5", "true"], ["NA", "1,50", "1"]) == ["", "1.5", "true"]
    assert found(["09:05:00"], ["9:05 AM", "09:05:00.000", "9:05 PM"]) == [*["09:05:00"] * 2, None]
    assert found(["0444", "100000"], ["444", "1e+05"], rules=Version1Rules()) == [None, None]


@pytest.mark.parametrize(
    ("known", "new", "added"),
    [
        (["7", "8"], ["7", "007"], ["007"]),
        (["7", "8"], ["8", "007"], ["007"]),
        (["007", "008"], ["7", "008"], ["7"]),
        (["007", "008", "100"], ["7", "8.0", "100"], []),
        (["7", "8"], ["7.0", " 8", "9", "9.0"], ["9"]),
    ],
)
def test_an_update_tells_look_alikes_apart_where_the_rows_show_it(known, new, added):
    def counts(tokens):
        return pl.DataFrame({"token": tokens, "count": [2] * len(tokens)})

    feature = TokenFeature.fit(Column("c", "categorical"), counts(known), pl.lit(True))
    grown, rows = feature.grown(counts(new), lambda unknown: np.ones(len(unknown), bool))
    assert grown.vocabulary.tokens[len(known) :].to_list() == added
    assert rows.all()
    assert rows.tolist() == grown.rows(pl.Series(new)).tolist()
    assert grown.counts.sum() == 2 * (len(known) + len(new))


def test_the_order_of_day_and_month_is_shown_by_other_dates_or_by_training():
    days = ["2024-01-02", "2024-02-01"]
    assert found(days, ["01/02/2024"]) == [None]
    assert found(days, ["01/02/2024"], day_first=False) == ["2024-01-02"]
    assert found(days, ["01/02/2024", "13/02/2024"], day_first=False) == ["2024-02-01", None]


def test_durations_and_instants_do_not_depend_on_their_unit():
    column = Column("c", "categorical")
    for value, kind, expected in [
        (datetime.timedelta(minutes=1), pl.Duration, "60"),
        (datetime.datetime(2024, 3, 25, 13, 5), pl.Datetime, "2024-03-25 13:05:00"),
    ]:
        for unit in ("ms", "us", "ns"):
            [[spelling]] = tokens_of(column, pl.Series([value], dtype=kind(unit)))
            assert values.identity(spelling) == expected


ITEMS = st.text("ab ,|'\"\\é😀[\n", max_size=4).map("x{}y".format)


@settings(max_examples=15)
@given(st.lists(st.lists(ITEMS, max_size=30), min_size=1, max_size=4))
def test_a_printed_list_has_the_items_of_the_stored_one(rows):
    column = Column("c", "bag", lists.MARKS)
    assert tokens_of(column, pl.Series(rows, dtype=pl.List(pl.String))) == rows
    for printed in (repr, json.dumps, lambda row: repr(tuple(row)), lambda row: str(np.array(row))):
        assert tokens_of(column, list(map(printed, rows))) == rows
    assert tokens_of(column, [repr(list(np.array(row))) for row in rows]) == rows


@pytest.mark.parametrize(
    "cells",
    [
        *([f"1{mark}20", "3", ""] for mark in (*lists.MARKS, ", ", "/", "#")),
        ["[ 1 20]", "[3]", "[]"],
        ["[1, None, 20]", "[np.int64(3)]", "NA"],
        ["{1,20}", "{3}", "{}"],
        ["c(1, 20)", "3", "integer(0)"],
        ["array([ 1, 20], dtype=int32)", "(3,)", "()"],
    ],
)
def test_lists_of_ids_in_any_usual_form(cells):
    column = Column("c", "bag", lists.choose_marks(pl.Series(cells)))
    assert tokens_of(column, cells) == [["1", "20"], ["3"], []]


def test_a_mark_inside_trainings_items_never_splits_and_any_other_does():
    column = Column("c", "bag", lists.choose_marks(pl.Series([["Film Noir", "a,b"]])))
    expected = [["Film Noir"], ["a,b", "c"], ["a,b"]]
    assert tokens_of(column, ["Film Noir", "a,b;c", "a,b"]) == expected
    with pytest.raises(ValueError, match=r"row 2: a list was printed with '\.\.\.'"):
        tokens_of(column, ["[1]", str(np.arange(2000))])


def test_a_pretrained_files_tokens_stay_whole():
    column = Column("c", "text", compounds=("n't", "'s", "e-mail", "u.s.", "3.5", "北京"))
    assert tokens_of(column, ["Don't E-mail, it's 3.5-4", "", "U.S.在北京 x-ray"]) == [
        ["do", "n't", "e-mail", ",", "it", "'s", "3.5", "-", "4"],
        [],
        ["u.s.", "在", "北京", "x", "-", "ray"],
    ]
