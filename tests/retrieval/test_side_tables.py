"""Side tables describe users and items, and bring in those that the log lacks."""

import polars as pl
import pytest

from rowmill import recipes
from tests.retrieval.support import FILMS, GENRES, QUICK, USERS, in_genre, log, tours


def films(numbers):
    """Its ids lack the log's leading zeros."""
    return pl.DataFrame(
        {
            "film": numbers,
            "tags": [f"g{n % GENRES}|x{n % 3}" for n in numbers],
            "year": [1950.5 + n % 7 for n in numbers],
            "title": [f"Film {n}" for n in numbers],
        }
    )


NEW_FILMS, NEW_USERS = range(FILMS, FILMS + 25), [f"u{n}" for n in range(USERS, USERS + 10)]
CLUBS = pl.DataFrame(
    [{"user": f"u{n}", "club": f"c{n % GENRES}", "email": "x"} for n in range(USERS + 10)]
)
OPTIONS = QUICK | {"join": [CLUBS, films(range(FILMS + 25))], "ignore": ["title", "email"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, visits):
    folder = tmp_path_factory.mktemp("joined") / "model"
    recipes.train(visits.select("user", "film"), out=folder, **OPTIONS | {"epochs": 8})
    return folder


def test_ids_without_an_event_are_known_by_their_descriptions(folder):
    model = recipes.load(folder)
    everything = model.recommend(["u1"], top=1000, seen=True)["film"].cast(int)
    assert sorted(everything) == [*range(FILMS + 25)]
    assert in_genre(model.recommend([f"u{n}" for n in range(20)], top=3, items=NEW_FILMS)) > 0.9
    assert in_genre(model.similar(NEW_FILMS, top=5)) > 0.9
    found = model.recommend(NEW_USERS, top=5)
    assert in_genre(found) > 0.8
    assert set(found["basis"]) == {"description"}
    same = model.recommend({"user": ["a stranger"], "club": ["c0"]}, top=5)
    assert same["score"].to_list() == pytest.approx(found["score"][:5].to_list(), abs=1e-5)


def test_where_and_keep_use_the_tables(folder, rowmill):
    model = recipes.load(folder)
    found = model.recommend(
        ["u1"], top=99, where={"year": 1951.5}, keep=["Title", "club"], seen=True
    )
    assert sorted(found["film"].cast(int)) == [*range(1, FILMS + 25, 7)]
    assert found["title"].to_list() == [f"Film {int(film)}" for film in found["film"]]
    assert set(found["club"]) == {"c1"}
    assert model.recommend([{"history": ["0003"]}], keep="title")["title"][0].startswith("Film")
    lines = rowmill("similar", folder, "--top", 1, "--keep", "title,tags").out.splitlines()
    _, similar, *_, title, _ = lines[1].split(",")
    assert title == f"Film {int(similar)}"
    with pytest.raises(ValueError, match="no column 'email'"):
        model.recommend(keep="email")


def test_an_update_takes_new_and_changed_rows_without_events(folder, copied):
    copy, before = copied(folder), recipes.load(folder)
    changed = films([3, 4, 500]).with_columns(tags=pl.Series(["g1", None, "g0|x2"]))
    result = recipes.update(copy, join=changed)
    assert [result["side_tables"][0][name] for name in ("new_rows", "changed_rows")] == [1, 2]
    model = recipes.load(copy)

    def having(tag):
        return set(model.recommend(["u0"], top=999, seen=True, where={"tags": tag})["film"])

    assert "0003" in having("g1") - having("g3")
    assert "0004" not in having("g4")
    assert "500" in having("g0")
    assert in_genre(model.similar([500], top=5)) > 0.7
    others = [{"film": n} for n in range(5, FILMS + 25)]
    scores = (own.score(others, context={"user": "u7"}) for own in (before, model))
    assert next(scores) == next(scores)

    events = log(600, 1, range(USERS + 10), range(FILMS + 25)).select("user", "film")
    recipes.update(copy, events, join=films([501]))
    found = recipes.load(copy).recommend(NEW_USERS, top=999, seen=True)
    with_history = found.filter(basis="history")["user"]
    assert set(with_history) == set(events["user"]) & set(NEW_USERS)
    assert found["film"].n_unique() == FILMS + 27
    recipes.rollback(copy)
    assert (
        recipes.load(copy)
        .recommend(["u1"], keep="title")
        .equals(model.recommend(["u1"], keep="title"))
    )


def test_an_ordered_log_takes_tables_too(train):
    _, model = train(tours(150).select("user", "film", "when"), **OPTIONS, time="when")
    found = model.recommend(["u1"], top=99, items=NEW_FILMS, keep="year")
    assert found["year"].cast(float).to_list() == [1950.5 + int(n) % 7 for n in found["film"]]
    assert len(found) == len(NEW_FILMS)


@pytest.mark.parametrize("context", [{"user": "u3"}, {"history": ["0001", "0006"]}, {"club": "c2"}])
def test_candidates_get_the_scores_of_a_users_list(folder, context):
    model = recipes.load(folder)
    listed = model.score(context | {"seen": True}, top=999)
    expected = dict(zip(map(int, listed["items"]), listed["scores"], strict=True))
    numbers = [160, 8, 1, 8, 33]
    answers = model.score(pl.DataFrame({"film": numbers}), context=context)
    assert [own["score"] for own in answers] == pytest.approx(
        [expected[n] for n in numbers], abs=1e-5
    )
    assert answers[0]["basis"] == listed["basis"]
    with pytest.raises(ValueError, match="'where' does not apply"):
        model.score([{"film": 1}], context=context | {"where": {}})


def test_users_records_take_the_context_on(folder):
    model, context = recipes.load(folder), {"where": {"tags": "g2"}, "top": 2}
    records = [{"user": "u1"}, {"user": "u2", "top": 3}]
    assert model.score(records, context=context) == model.score([context | own for own in records])


def test_a_table_must_describe_a_side(train, visits, plain):
    with pytest.raises(ValueError, match="its key is one of 'user', 'film'"):
        train(visits.select("user", "film", "club"), join={"club": ["c1"], "town": ["x"]})
    with pytest.raises(ValueError, match="train with --join"):
        recipes.load(plain).recommend(keep="title")
