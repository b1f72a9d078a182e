"""Histories and filters in a request, by every route."""

import io

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from rowmill import recipes
from rowmill.recipes.serving.server.app import ModelApp, ServerOptions
from rowmill.recipes.tasks.retrieval.fold_in import FoldIn
from tests.release import models
from tests.retrieval.support import FILMS, GENRES, items_by_user, tours, vectors
from tests.serving.test_server import ask

IDS = st.lists(st.integers(0, FILMS - 1).map("{:04}".format), max_size=30)
CONDITIONS = [
    (None, lambda n: True),
    ({"tags": "g1"}, lambda n: n % GENRES == 1),
    ({"Tags": ["g1", "x2", "none"]}, lambda n: n % GENRES == 1 or n % 3 == 2),
    ({"tags": "g1|x2"}, lambda n: n % GENRES == 1 and n % 3 == 2),
    ({"tags": "g2", "year": 1953.5}, lambda n: n % GENRES == 2 and n % 7 == 3),
    ({"year": {"min": "1952.5", "max": 1954}}, lambda n: n % 7 in (2, 3)),
    ({"tags": []}, lambda n: False),
]


@pytest.fixture(scope="module")
def loaded(described, ordered):
    return {"described": recipes.load(described), "ordered": recipes.load(ordered)}


@pytest.mark.parametrize("kind", ["described", "ordered"])
@given(
    user=st.sampled_from(["u3", "nobody"]),
    history=IDS,
    exclude=IDS,
    items=st.none() | IDS,
    condition=st.sampled_from(CONDITIONS),
    seen=st.booleans(),
)
def test_a_filtered_list_is_the_whole_ranking_without_the_rest(
    loaded, visits, kind, user, history, exclude, items, condition, seen
):
    model, (where, holds) = loaded[kind], condition
    whole = model.score({"user": user, "history": history, "seen": True}, top=999)
    items = items and [film for film in items if film in whole["items"]]
    had = items_by_user(tours(300) if kind == "ordered" else visits)[user] | set(history)
    expected = [
        (film, score)
        for film, score in zip(whole["items"], whole["scores"], strict=True)
        if holds(int(film)) and film not in exclude and (seen or film not in had)
        if items is None or film in items
    ][:5]
    options = {"history": history, "exclude": exclude, "items": items, "where": where, "seen": seen}
    answer = model.score({"user": user, "top": 5, **options})
    assert list(zip(answer["items"], answer["scores"], strict=True)) == expected
    for frame in (
        model.recommend([user], top=5, **options),
        model.recommend([{"user": user, **options}], 5),
    ):
        assert frame["film"].to_list() == answer["items"]
        np.testing.assert_allclose(frame["score"], answer["scores"], atol=1e-5)


def test_a_history_steers_a_model_without_time(plain, path):
    model, history = recipes.load(plain), ["0002", "0007", "0012"]
    answer = model.score({"history": [*history, "unknown"]})
    assert answer == model.score({"user": "nobody", "history": np.array([2, 7, 12])})
    assert (answer["basis"], {int(film) % GENRES for film in answer["items"]}) == ("history", {2})
    assert not set(history) & set(answer["items"])
    assert model.score({"history": ["unknown"]}) == model.score({})
    assert model.score({})["basis"] == "popularity"
    before, after = (model.score({"user": "u1", "history": own}, top=999) for own in ([], history))
    assert after["items"].index("0017") < before["items"].index("0017")


def test_a_history_is_folded_in_by_what_sets_it_apart_from_all_events():
    rng = np.random.default_rng(0)
    vectors, popularity = rng.normal(2, [3, 1, 0.2], (64, 3)), np.tile([0, 1, 3, 4], 16)
    events, history = vectors.repeat(popularity, 0), vectors[:5]
    covariance = np.cov(events.T, bias=True)
    damped = 5 * covariance / (covariance.trace() / 3) + (5 * 0.5 + 10) * np.eye(3)
    expected = np.linalg.solve(damped, (history - events.mean(0)).sum(0))
    fold_in = FoldIn(vectors.__getitem__, popularity)
    (found,) = fold_in.directions(history.sum(0, keepdims=True), np.array([5]))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_visitors_with_a_history_are_not_taken_for_misspelled_users(loaded, caplog):
    loaded["ordered"].recommend(history=tours(30, first_user=1000))
    assert not caplog.text


def test_an_export_says_when_its_vectors_lack_the_counts(plain, uncounted, tmp_path, caplog):
    vectors(recipes.load(uncounted), "film", tmp_path)
    assert not caplog.text
    vectors(recipes.load(plain), "film", tmp_path)
    assert "train with --neighbours 0" in caplog.text


def test_a_stored_model_takes_a_history_and_filters(request):
    model = recipes.load(request.config.rootpath / "tests/release/0.2/model-retrieval")
    shelves = dict(models.rows().select("item", "shelf").rows())
    answer = model.score({"history": ["i1", "i7"]}, top=2)
    assert (answer["basis"], {shelves[item] for item in answer["items"]}) == ("history", {"s1"})
    found = model.score({"where": {"shelf": "s2"}}, top=99)["items"]
    assert set(found) == {item for item, shelf in shelves.items() if shelf == "s2"}
    with pytest.raises(ValueError, match="train it anew"):
        model.score({"where": {"shelf": "rare"}})


def test_where_knows_rare_values_new_items_and_updates(train, visits, tmp_path):
    rows = visits.with_columns(code="c" + pl.col("film"))
    _, model = train(rows, "model", item="film,code", epochs=1)
    assert model.score({"where": {"code": "c0007"}})["items"] == ["0007"]
    offered = {"film": ["new", "0007", "0008"], "code": ["c0007", "", ""]}
    found = model.recommend(["nobody"], items=offered, where={"code": "c0007"})
    assert set(found["film"]) == {"new", "0007"}
    assert model.similar(["0001"], where={"code": ["c0001", "c0002"]})["similar"].to_list() == [
        "0002"
    ]
    recipes.update(
        tmp_path / "model", {"user": ["a", "b"], "film": ["0007", "new"], "code": ["x", "c0007"]}
    )
    assert recipes.load(tmp_path / "model").score({"where": {"code": "c0007"}})["items"] == ["new"]


def test_listed_items_that_are_new_rank_alike_in_a_record_and_a_table(plain):
    model, items = recipes.load(plain), ["new", "0001", "0002", "0003", "0004"]
    for user in ("u1", "nobody"):
        record = {"user": user, "items": items, "seen": True}
        assert (
            model.score(record)["items"]
            == model.recommend([user], items=items, seen=True)["film"].to_list()
        )


def test_the_command_and_the_server_give_the_records_answer(
    ordered, rowmill, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "events.csv").write_text(
        "user,film,when\nann,0021,2\nann,0020,1\nu5,0090,1\nann,x,3\n"
    )
    (tmp_path / "stock.txt").write_text("".join(f"{n:04}\n" for n in range(100)))
    (tmp_path / "hidden.csv").write_text("user,film\nann,0022\n")
    flags = "--history events.csv --items stock.txt --exclude hidden.csv --top 3"
    printed = rowmill(
        "recommend", ordered, *flags.split(), "--where", "year>=1951", "--where", "tags=x1"
    )
    shared = {"items": list(range(100)), "where": {"year": {"min": 1951}, "tags": "x1"}, "top": 3}
    records = [
        {"user": "ann", "history": [20, 21], "exclude": [22], **shared},
        {"user": "u5", "history": [90], **shared},
    ]
    answers = recipes.load(ordered).score(records)
    found = pl.read_csv(io.StringIO(printed.out), infer_schema=False)
    assert found["film"].to_list() == [film for own in answers for film in own["items"]]
    assert (len(found), "0022" in found["film"][:3]) == (6, False)
    assert ask(ModelApp(ServerOptions(ordered, "m")), {"instances": records}).body == {
        "predictions": answers
    }


def test_tensors_carry_every_option(ordered, loaded):
    columns = {
        "history": ([2, 2], ["0010", "0011", "0050", ""]),
        "exclude": ([2, 1], ["0012", ""]),
        "where": ([2], ["{}", '{"tags": "g2"}']),
    }
    inputs = [
        {"name": name, "datatype": "BYTES", "shape": shape, "data": data}
        for name, (shape, data) in columns.items()
    ]
    reply = ask(ModelApp(ServerOptions(ordered, "m")), {"inputs": inputs}, "/v2/models/m/infer")
    records = [
        {"history": ["0010", "0011"], "exclude": ["0012"]},
        {"history": ["0050"], "where": {"tags": "g2"}},
    ]
    expected = [film for own in loaded["ordered"].score(records) for film in own["items"]]
    assert reply.body["outputs"][0]["data"] == expected


def test_a_bare_list_of_ids_is_read_and_a_foreign_header_is_not(plain, tmp_path):
    model, path = recipes.load(plain), tmp_path / "ids.txt"
    path.write_text("u5\nu2\n")
    assert_frame_equal(model.recommend(path), model.recommend(["u5", "u2"]))
    path.write_text("customer\nu5\nu2\n")
    with pytest.raises(ValueError, match="'customer' looks like a header"):
        model.recommend(path)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"histroy": []}, "'histroy' is neither"),
        ({"history": "0001"}, "history must be a list"),
        ({"exclude": [["0001"]]}, "exclude: "),
        ({"seen": "no"}, "seen must be true or false"),
        ({"top": 0}, "top must be"),
        ({"where": "tags=g1"}, "where must map"),
        ({"where": {"tags": None}}, "a value is missing"),
        ({"where": {"tags": {"min": 1}}}, "has no ranges"),
        ({"where": {"year": {"above": 1}}}, "no 'above'"),
        ({"film": "0001", "history": []}, "for a user's record"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(loaded, record, message):
    with pytest.raises(ValueError, match=message):
        loaded["described"].score(record)


@pytest.mark.parametrize(
    ("users", "options", "message"),
    [
        (["u1"], {"seen": "no"}, "seen must be true or false"),
        (["u1"], {"items": [], "where": {"colour": "red"}}, "'colour' is not a column"),
        ([{"exclude": ["0001"]}], {"exclude": ["0002"]}, "both in a record and for all"),
        ([{"top": 3}], {"items": {"film": ["0002"]}}, "items must be a list of ids"),
    ],
)
def test_a_table_refuses_what_it_cannot_honour(loaded, users, options, message):
    with pytest.raises(ValueError, match=message):
        loaded["described"].recommend(users, **options)


def test_options_may_be_iterators_and_a_records_null_leaves_the_shared_filter(loaded):
    model, options = loaded["ordered"], {"history": ["0010"], "items": ["0011", "0012", "0090"]}
    for users in (["new"], [{"user": "new", "exclude": None}]):
        once = {name: iter(ids) for name, ids in (options | {"exclude": ["0011"]}).items()}
        assert model.recommend(iter(users), **once)["film"].to_list() == ["0012", "0090"]


@pytest.mark.parametrize("form", [pl.Series, np.array, iter])
def test_filters_that_print_alike_are_not_mistaken_for_each_other(loaded, form):
    for genre in (1, 2):
        tags = form(["none"] * 600 + [f"g{genre}"] + ["none"] * 600)
        found = loaded["ordered"].score({"where": {"tags": tags}})["items"]
        assert {int(film) % GENRES for film in found} == {genre}


def test_a_models_own_column_wins_over_an_option(train, visits):
    _, model = train(visits.rename({"club": "history"}), user="user,history", epochs=1)
    assert model.score({"history": "c1"})["basis"] == "description"


def test_an_option_is_no_column_of_a_table_of_users(plain):
    with pytest.raises(ValueError, match="'history' is an option"):
        recipes.load(plain).recommend(pl.DataFrame({"user": ["u1"], "history": [["0001"]]}))
