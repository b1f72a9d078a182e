"""What a trained model answers, against plain NumPy on its exported vectors."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

from rowmill import recipes
from rowmill.recipes.tasks.retrieval import listing, ranking
from tests.retrieval.support import (
    FILMS,
    in_genre,
    items_by_user,
    log,
    metrics,
    popular,
    vectors,
)


def with_twins(folder):
    """Each film gets one of ten vectors, so that equally popular ones tie."""
    model = recipes.load(folder)
    with torch.no_grad():
        films = model.module.tables.weight("film")
        films[1:] = films[1 + torch.arange(len(films) - 1) % 10].clone()
    return model


def ranked(scores, names, without):
    return [
        names[n] for n in np.argsort(-scores.round(9), kind="stable") if names[n] not in without
    ]


@pytest.mark.parametrize(("k", "seen"), [(1, False), (10, True), (1000, False)])
def test_recommendations(uncounted, visits, tmp_path, monkeypatch, k, seen):
    monkeypatch.setattr(listing, "BLOCK_QUERIES", 30)
    model, had = with_twins(uncounted), items_by_user(visits)
    users, films = (vectors(model, column, tmp_path) for column in ("user", "film"))
    matrix, expected = np.array(list(films.values())), []
    for user, vector in users.items():
        best = ranked(matrix @ vector, list(films), () if seen else had[user])[:k]
        expected += [(user, f, n, films[f] @ vector, "history") for n, f in enumerate(best, 1)]
    found = model.recommend(k=k, seen=seen)
    expected = pl.DataFrame(expected, ["user", "film", "rank", "score", "basis"], orient="row")
    # Scores that differ only past float32's digits may come in either order, but true ties not.
    assert_frame_equal(found.drop("film"), expected.drop("film"), check_dtypes=False, abs_tol=1e-5)
    for (user, film, _, score, _), other in zip(found.rows(), expected["film"], strict=True):
        assert films[film] @ users[user] == pytest.approx(score, abs=1e-5)
        assert film == other or not np.array_equal(films[film], films[other])
    assert found.select("user", "film").is_unique().all()
    assert seen or not any(film in had[user] for user, film in found["user", "film"].rows())
    assert k == 1 or found.select("user", "score").is_duplicated().any()


def test_similar_items(plain, tmp_path):
    model = with_twins(plain)
    films = {name: own[:-1] for name, own in vectors(model, "film", tmp_path).items()}
    found = model.similar(["0007", "0000"], FILMS)
    assert found.columns == ["film", "similar", "rank", "score", "basis"]
    for (film,), own in found.group_by("film"):
        cosines = np.array(list(films.values())) @ films[film]
        assert own["similar"].to_list() == ranked(cosines, list(films), [film])
        np.testing.assert_allclose(own["score"], np.sort(cosines)[::-1][1:], atol=1e-5)
    assert in_genre(recipes.load(plain).similar(k=3)) > 0.9


def test_metrics(uncounted, visits, tmp_path, monkeypatch):
    """The test rows repeat their own pairs and training's, and have new users and new films."""
    monkeypatch.setattr(ranking, "BLOCK_QUERIES", 30)
    test = pl.concat([log(900, 1, range(110), range(160)), log(300, 2, [3], range(400))])
    model, had = with_twins(uncounted), items_by_user(visits)
    users, films = (vectors(model, column, tmp_path) for column in ("user", "film"))
    wanted = {u: new for u, own in items_by_user(test).items() if (new := own - had[u])}
    common = {user: [film for film in popular(visits) if film not in had[user]] for user in wanted}
    matrix = np.array(list(films.values()))
    own = common | {u: ranked(matrix @ vector, list(films), had[u]) for u, vector in users.items()}
    expected = metrics(own, wanted) | {"rows": len(test), "users": len(wanted)}
    expected |= {f"popularity_{n}": metrics(common, wanted)[n] for n in ("recall@20", "ndcg@20")}
    expected["coverage@20"] = len({film for user in wanted for film in own[user][:20]}) / len(films)
    expected["seen_rows"] = len(test.join(visits, ["user", "film"], "semi"))
    for role, column in (("user", "user"), ("item", "film")):
        expected[f"new_{role}_rows"] = len(test.join(visits, column, "anti"))
    assert all(expected.values())
    assert model.evaluate(test) == pytest.approx(expected, abs=1e-12)
    short, at_three = model.evaluate(test, top=3), metrics(own, wanted, 3)
    assert {name: short[name] for name in at_three} == pytest.approx(at_three, abs=1e-12)
    with pytest.raises(ValueError, match="nothing to score"):
        model.evaluate(visits)


@pytest.mark.parametrize("bits", [None, 4])
def test_strangers_get_the_popular_items(plain, described, visits, bits):
    for model in map(recipes.load, (plain, described)):
        model = model.quantize(bits) if bits else model
        found = model.recommend(["nobody", "u1"], 15)
        assert found["film"][:15].to_list() == popular(visits)[:15]
        assert found["basis"].to_list() == ["popularity"] * 15 + ["history"] * 15
        assert model.similar(["nothing"], 1).row(0)[1::3] == (popular(visits)[0], "popularity")


def test_descriptions_stand_in_for_new_ids(described, visits):
    model, new = recipes.load(described), log(400, 1, range(200, 220), range(500, 550))
    found = model.recommend(new, 5)
    assert (found["basis"].unique().to_list(), len(found)) == (["description"], 100)
    assert in_genre(found) > 0.9
    assert in_genre(model.similar(new, 5)) > 0.8
    among_new = model.recommend(k=3, items=new)
    assert set(among_new["film"]) <= set(new["film"])
    assert in_genre(among_new) > 0.8
    nearest = model.similar(new, 3, among=pl.concat([visits, new]))
    assert (nearest["film"] != nearest["similar"]).all()
    scores = model.evaluate(pl.concat([new, visits]), items=new)
    assert (scores["users"], scores["recall@20"]) == (20, 1)
    moved = model.recommend({"user": ["u1"], "club": ["c2"]})
    assert moved["score"][0] != model.recommend(["u1"])["score"][0]


def test_ties_among_new_items_do_not_follow_the_test_logs_counts(plain):
    films = [f"n{n:02}" for n in range(40)]
    test = pl.DataFrame({"user": [f"u{n}" for n in range(30)], "film": "n39"})
    offered = {"film": films + test["film"].to_list()}
    assert recipes.load(plain).evaluate(test, items=offered)["recall@20"] == 0


def test_choosing_among_some_items_keeps_their_order(plain):
    model, some = recipes.load(plain), [f"{n:04}" for n in range(0, 60, 2)]
    whole = model.recommend(k=FILMS).filter(pl.col("film").is_in(some))
    assert_frame_equal(model.recommend(k=FILMS, items=some).drop("rank"), whole.drop("rank"))


def test_ids_come_back_as_they_were_spelled(train, tmp_path):
    films = ["1.0", "2e+05", "007", "7", "TRUE", "2024-03-01T00:00:00Z", 'é, "x"', "=1", "1.10"]
    rows = [(f"{user}.0", film) for user in range(12) for film in np.roll(films, user)[:5]]
    pl.DataFrame(rows, ["user", "film"], orient="row").write_csv(tmp_path / "log.csv")
    _, model = train(tmp_path / "log.csv")
    assert set(model.recommend(seen=True)["film"]) == set(films) == set(model.similar()["film"])
    assert set(model.recommend()["user"]) == {f"{user}.0" for user in range(12)}
    assert set(vectors(model, "film", tmp_path)) == set(films)
    found = model.recommend(["3", "3.0", "3"], 1)
    assert found["user", "basis"].rows() == [("3", "history"), ("3.0", "history")]
    assert set(model.score({"user": 3})["items"]) == set(films) - set(np.roll(films, 3)[:5])


def test_the_forms_of_a_request(plain, tmp_path, caplog):
    model, ids = recipes.load(plain), ["u5", "u2"]
    (tmp_path / "users.csv").write_text("x,User\n1,u5\n2,\n3,u2\n4,u5\n")
    (tmp_path / "bare.txt").write_text("u5\nu2\n")
    expected = model.recommend(ids)
    assert expected["user"].unique(maintain_order=True).to_list() == ids
    columns = (tuple(ids), np.array(ids), pl.Series(ids), pd.Series(ids))
    tables = ({"user": ids}, [{"user": own} for own in ids], pl.LazyFrame({"user": ids}))
    for form in (*columns, *tables, str(tmp_path / "users.csv"), [tmp_path / "users.csv"]):
        assert_frame_equal(model.recommend(form), expected)
    assert "users.csv, line 3: no 'user'" in caplog.text
    assert_frame_equal(model.recommend(tmp_path / "bare.txt", columns="user"), expected)
    assert_frame_equal(model.recommend([]), expected.clear())
    assert_frame_equal(pickle.loads(pickle.dumps(model)).recommend(ids), expected)
    assert model.similar(7, 1)["film", "basis"].row(0) == ("7", "history")
    model.recommend(range(30))
    assert "100% of the column 'user' is new" in caplog.text


def test_a_record_gets_the_tables_answer(described, path):
    model, new = recipes.load(described), log(1, 1, [300], range(500, 550)).row(0, named=True)
    film = {name: new[name] for name in ("film", "tags", "year", "title")}
    records = [
        {"user": "u3"},
        {"film": 7},
        new,
        film,
        {"User": "nobody"},
        {"user": "u3", "club": "c1"},
    ]
    for record, answer in zip(records, model.score(records, top=4), strict=True):
        found = (model.similar if next(iter(record)) == "film" else model.recommend)([record], 4)
        assert (answer["items"], answer["basis"]) == (found[:, 1].to_list(), found["basis"][0])
        np.testing.assert_allclose(answer["scores"], found["score"], atol=1e-6)
    with pytest.raises(ValueError, match="record 2: 'usr' is neither a column of the model"):
        model.score([{"user": "u3"}, {"usr": "u3"}])
