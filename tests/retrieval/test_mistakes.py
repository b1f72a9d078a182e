"""Ids in other forms, and requests that would otherwise be misread without a word."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from rowmill import recipes
from tests.retrieval.support import QUICK, items_by_user


def films_of(model):
    return set(model.similar(k=1)["film"])


def test_an_update_keeps_look_alikes_apart_if_it_has_both(plain, copied, visits, caplog):
    folder, films = copied(plain), set(visits["film"])
    recipes.update(folder, {"user": ["ann", "bob"], "film": ["0007", "7"]})
    model = recipes.load(folder)
    assert films_of(model) == films | {"7"}
    for user, film in (("ann", "0007"), ("bob", "7")):
        assert films_of(model) - set(model.recommend([user], k=999)["film"]) == {film}
    assert "taken for" not in caplog.text


def test_an_update_says_when_it_merges_look_alikes(plain, copied, visits, caplog):
    recipes.update(folder := copied(plain), {"user": ["ann", "bob"], "film": ["7", "7.0"]})
    assert films_of(recipes.load(folder)) == set(visits["film"])
    assert "'7' is taken for the known '0007'" in caplog.text


def test_an_item_is_recommended_as_the_log_wrote_it(plain, copied):
    rows = {"user": ["ann", "bob", "bob"], "film": [" La\xa0Haine", "La Haine", b"La Haine"]}
    recipes.update(folder := copied(plain), rows)
    assert [film for film in films_of(recipes.load(folder)) if "La" in film] == ["La\xa0Haine"]


def test_training_warns_of_numbers_spelled_in_two_ways(train, visits, caplog):
    train(pl.concat([visits, visits[:1].with_columns(film=pl.lit("7"))]), epochs=1)
    assert "has both '0007' and '7'; they stay apart" in caplog.text


def test_results_can_be_read_back_with_ids_that_look_like_formulas(
    train, rowmill, visits, tmp_path
):
    marked = visits.with_columns(user="@" + pl.col("user"), film="-x" + pl.col("film"))
    _, model = train(marked, "model", epochs=1)
    rowmill("recommend", tmp_path / "model", "--out", out := tmp_path / "top.csv")
    assert pl.read_csv(out)["user"].str.starts_with("'@").all()
    assert_frame_equal(model.recommend(out).drop("user"), model.recommend().drop("user"))
    assert model.similar(out)["basis"].unique().to_list() == ["history"]
    assert model.score({"user": "'@u1"}) == model.score({"user": "@u1"})
    assert not items_by_user(marked)["@u1"] & set(model.recommend(["'@u1"], k=999)["film"])


@pytest.mark.parametrize("column", ["user", "film"])
def test_ids_in_another_form_get_a_warning(described, visits, column, caplog):
    other = visits.select("user", "film").with_columns(pl.col(column) + "-other")
    model = recipes.load(described)
    for ask in (model.evaluate, model.recommend if column == "user" else model.similar):
        caplog.clear()
        ask(other)
        assert f"100% of the column '{column}' is new" in caplog.text


def test_a_misnamed_description_gets_a_warning(described, caplog):
    model, users = recipes.load(described), [f"new{n}" for n in range(30)]
    model.recommend({"user": users, "club": ["c1"] * 30})
    model.recommend(users[:3])
    assert not caplog.text
    model.recommend({"user": ["new"], "clubs": ["c1"]})
    assert "lacks 'club'" in caplog.text


def test_any_collection_holds_ids_and_any_integer_is_a_number_of_items(plain):
    model = recipes.load(plain)
    for users in ({"u1": 0}.keys(), {0: "u1"}.values(), frozenset(["u1"]), iter(["u1"])):
        assert_frame_equal(model.recommend(users, np.int64(3)), model.recommend(["u1"], 3))
    assert model.score({"user": "u1"}, top=np.int32(3)) == model.score({"user": "u1"}, top=3)


def test_baskets_are_not_taken_for_ids(train, visits):
    baskets = visits.group_by("user", "year").agg("film")
    with pytest.raises(ValueError, match="'film' holds lists"):
        train(baskets)
    for form, mark in (("[{}]", ", "), ("{}", " "), ("{}", "|")):
        joined = baskets.with_columns(film=pl.format(form, pl.col("film").list.join(mark)))
        with pytest.raises(ValueError, match="'film' holds lists, such as"):
            train(joined)


def test_options_that_would_do_nothing_are_refused(train, plain, visits):
    with pytest.raises(ValueError, match="--min-count is for the values that describe"):
        train(min_count=5)
    for option in ({"split": "last"}, {"half_life": "7d"}):
        with pytest.raises(ValueError, match="with --time"):
            train(**option)
    with pytest.raises(ValueError, match="are for a file"):
        recipes.load(plain).recommend(encoding="latin-1")


def test_an_updated_model_is_not_tested_as_if_it_were_the_trained_one(plain, copied, visits):
    recipes.update(folder := copied(plain), {"user": ["ann"], "film": ["new"]})
    with pytest.raises(ValueError, match="updated since"):
        recipes.train(visits, out=folder, resume=True, **QUICK)
