import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from rowmill import recipes
from rowmill.ops import internals
from rowmill.recipes.settings import OPTIMIZERS, TrainOptions
from rowmill.recipes.tasks.retrieval import feeding, splitting
from rowmill.recipes.tasks.retrieval.interactions import Events
from rowmill.recipes.tasks.retrieval.log import InteractionLog
from tests.recipes.test_contract import Interrupter
from tests.retrieval.support import DESCRIBED, in_genre, items_by_user, log, popular, tours


def test_the_defaults_learn(tmp_path, visits):
    result = recipes.train(visits, user="user", item="film", test=log(500, 1), out=tmp_path)
    model = recipes.load(tmp_path)
    assert in_genre(model.recommend(k=5)) > 0.95
    for scores in (result, result["validation"]):
        assert scores["recall@20"] > 2 * scores["popularity_recall@20"]
    assert model.evaluate(log(500, 1)).items() <= result.items()
    assert len({(trial["temperature"], trial["lr"]) for trial in result["trials"]}) == 4
    pairs = visits.n_unique(["user", "film"])
    assert result["train_rows"] + result["validation"]["rows"] == result["learnt_rows"] == pairs


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_learns(train, optimizer, monkeypatch):
    monkeypatch.setattr("rowmill.ops.backend.forced_portable", True)  # nothing to compile
    _, model = train(optimizer=optimizer, epochs=2)
    assert in_genre(model.recommend(k=5)) > 0.6


def test_the_seed_decides_and_the_form_of_the_data_does_not(train, visits, tmp_path, monkeypatch):
    expected = train(**DESCRIBED)[1].recommend()
    assert not train(**DESCRIBED, seed=1)[1].recommend().equals(expected)
    visits[:700].write_csv(tmp_path / "a.csv")
    visits[700:].with_columns(pl.col("tags").str.split("|")).write_parquet(tmp_path / "b.parquet")
    parts = [tmp_path / "a.csv", tmp_path / "b.parquet"]
    assert_frame_equal(train(parts, **DESCRIBED)[1].recommend(), expected, check_exact=True)


@given(
    rows=st.lists(st.tuples(st.integers(1, 5), st.integers(1, 12), st.integers(0, 2)), min_size=1),
    share=st.sampled_from([0.1, 0.25, 0.5]),
)
def test_each_user_gives_up_a_share_of_the_latest(rows, share):
    times = np.random.default_rng(0).permutation(len(rows))
    events = Events(*np.array(rows).T, times).by_user()
    held = splitting.of_each_user(events, "last", share, 7, np.random.default_rng(0))
    assert not held[events.amounts == 0].any()
    for user in range(7):
        own = (events.users == user) & (events.amounts > 0)
        assert abs(held[own].sum() - share * own.sum()) < 1
        if held[own].any():
            assert events.times[own & held].min() > events.times[own & ~held].max()


def test_time_holds_out_the_latest_and_picks_the_description(train, visits, caplog):
    """Each user's latest films are ones that nobody had before, so none can be found."""
    users, films = [f"u{n}" for n in range(100) for _ in range(4)], [f"n{n}" for n in range(400)]
    late = pl.DataFrame({"user": users, "club": "late", "film": films, "when": 9000})
    early = visits.unique(["user", "film"], maintain_order=True).group_by("user").head(4)
    both = pl.concat([late, early.select(late.columns)], how="vertical_relaxed").sort("user")
    _, model = train(both, user="user,club", time="when", valid_fraction=0.5, split="last")
    assert train(both, time="when", valid_fraction=0.5)[0]["popularity_recall@20"] == 0
    assert model.description.schema.tokens[0].vocabulary.tokens.to_list() == ["late"]
    assert "'club' differs among the rows of one 'user'" in caplog.text
    assert train(both, valid_fraction=0.5)[0]["validation"]["popularity_recall@20"] > 0


def test_weights(train, visits):
    """Rows of another genre count for little, or for nothing. Their films are still seen ones."""
    stray = log(3000, 1).with_columns(film=(pl.col("film").cast(int) + 1).cast(str).str.zfill(4))
    assert in_genre(train(pl.concat([visits, stray]))[1].recommend(k=5)) < 0.5
    for weight in (0.0, 0.02):
        both = pl.concat([visits.with_columns(w=1.0), stray.with_columns(w=weight)])
        both = pl.concat([both, both[:1].with_columns(user=pl.lit("idle"), w=0.0)])
        _, model = train(both, weight="w")
        found = model.recommend(k=5)
        assert in_genre(found.filter(basis="history")) > 0.9
        assert found.filter(user="idle")["basis"][0] == "popularity"
        assert found.join(both, ["user", "film"]).is_empty()
    _, scaled = train(both.with_columns(pl.col("w") * 1000), weight="w")
    assert_frame_equal(scaled.recommend(k=5), found, abs_tol=1e-3)


def test_an_epoch_has_each_pair_once_and_negatives_by_popularity(plain, monkeypatch):
    monkeypatch.setattr(feeding, "_FEWEST_NEGATIVES", 40)
    model = recipes.load(plain)
    memory = InteractionLog.of(model.description.schema, model.module)
    feed = feeding.PairFeed(
        memory,
        memory.interactions,
        TrainOptions(user="u", item="i", batch_size=16, temperature=0.2),
    )
    pairs, drawn = [], np.zeros(len(memory.items.rows))
    for batch in feed.batches(0):
        users = batch.users.ids[:, 0].repeat(np.diff(batch.offsets))
        pairs += zip(users, batch.items.ids[:, 0], strict=False)
        np.add.at(drawn, batch.items.ids[len(users) :, 0], 1 / feed.steps)
    assert sorted(pairs) == list(
        zip(memory.interactions.users(), memory.interactions.items, strict=True)
    )
    popularity = memory.interactions.popularity(len(drawn))
    np.testing.assert_allclose(drawn, 40 * popularity / popularity.sum(), atol=0.25)


def test_a_large_log_validates_on_some_users(train, monkeypatch):
    monkeypatch.setattr(splitting, "_MOST_SCORES", 1)
    monkeypatch.setattr(splitting, "_FEWEST_QUERIES", 10)
    result, _ = train()
    assert result["users"] == 10
    assert result["learnt_rows"] - result["train_rows"] == result["rows"]


def test_torchs_default_type_does_not_matter(train, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    assert in_genre(train()[1].recommend(k=5)) > 0.9


def test_a_validation_file_is_scored_as_evaluate_would(train):
    for search in (0, 2):
        result, model = train(valid=(valid := log(500, 1)), search=search)
        assert model.evaluate(valid) == pytest.approx(result["validation"])


def test_a_resumed_search_on_a_validation_file_ends_as_an_unbroken_one(train):
    options = {"search": 2, "valid": log(500, 1), "epochs": 2, "user": "user,club"}
    expected, model = train(**options)
    with pytest.raises(KeyboardInterrupt):
        train(out="broken", monitor=Interrupter(25), **options)
    with pytest.raises(ValueError, match="--dim was 16"):
        train(out="broken", resume=True, dim=8, **options)
    result, resumed = train(out="broken", resume=True, **options)
    assert result | {"rows_per_second": 0} == expected | {"rows_per_second": 0}
    assert_frame_equal(resumed.recommend(), model.recommend(), check_exact=True)
    assert train(out="broken", resume=True, **options)[0] == result


@pytest.mark.parametrize("kind", ["plain", "described"])
def test_an_update_adds_users_and_items_and_keeps_the_old(request, copied, visits, caplog, kind):
    folder, new = (
        copied(request.getfixturevalue(kind)),
        log(700, 1, range(90, 130), range(100, 200)),
    )
    new = new.with_columns(pl.col("tags") + "|new")
    before = recipes.load(folder).evaluate(new)
    result = recipes.update(folder, new)
    assert before.items() <= result.items()
    ids = sum(len(set(new[name]) - set(visits[name])) for name in ("user", "film"))
    assert (result["new_ids"], result["updates"]) == (ids + (kind == "described"), 1)
    model, both = recipes.load(folder), pl.concat([visits, new])
    everything = items_by_user(model.recommend(k=1000))
    assert everything == {u: set(both["film"]) - own for u, own in items_by_user(both).items()}
    for users in (visits, new):
        found = model.recommend(users["user"], 5)
        assert set(found["basis"]) == {"history"}
        assert in_genre(found) > 0.9
    assert model.recommend(["nobody"], 3)["film"].to_list() == popular(both)[:3]

    model.save(folder, overwrite=True)  # without the optimizer's state
    again = recipes.update(folder, new.select("user", "film"), epochs=1)
    assert (again["users"], again["new_ids"], again["updates"]) == (0, 0, 2)
    assert ("the new rows lack 'club', 'tags'" in caplog.text) == (kind == "described")
    stored = (
        InteractionLog.of(m.description.schema, m.module) for m in (model, recipes.load(folder))
    )
    np.testing.assert_array_equal(*(memory.arrays()["item_values"] for memory in stored))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"item": None}, "needs the columns of the ids"),
        ({"task": "regression"}, "--user does not apply to regression"),
        ({"label": "when"}, "--label does not apply to retrieval"),
        ({"dense_lr": 0.1}, "--dense-lr does not apply"),
        ({"model": "dcn"}, "--model does not apply"),
        ({"vectors": "glove.txt"}, "--vectors does not apply"),
        ({"precision": "bf16"}, "--precision bf16 does not apply"),
        ({"bigrams": True}, "needs a text column"),
        ({"item": "flim"}, "no column 'flim'"),
        ({"item": "film,user"}, "both --user and --item"),
        ({"bag": "tags"}, "describes no one"),
        ({"ignore": "film"}, "both --ignore"),
        ({"weight": "film"}, "is an id"),
        ({"weight": "club"}, "not a number"),
        ({"valid": log(9), "valid_fraction": 0.1}, "not both"),
        ({"test": log(9).drop("film")}, "no column 'film'"),
        ({"data": log(50).unique("user")}, "no 'user' with several items"),
        ({"data": log(50).with_columns(film=1)}, "nothing to rank"),
        ({"data": log(50).clear()}, "no rows"),
        ({"data": log(50).rename({"film": "rank"}), "item": "rank"}, "cannot be named 'rank'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(train, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        train(out="refused", **options)
    assert not (tmp_path / "refused").exists()


def test_new_films_are_ranked_by_their_year_and_genres(data, tmp_path):
    ratings = pl.read_csv(data / "movietweetings" / "ratings.csv.gz", infer_schema=False)
    early, late = ratings[:30_000], ratings[30_000:50_000]
    options = {"user": "user_id", "item": "movie_id,year,genres", "search": 0, "epochs": 3}
    recipes.train(early, out=tmp_path, **options)
    new = late.join(early, "movie_id", "anti").join(early, "user_id", "semi")
    scores = recipes.load(tmp_path).evaluate(new, items=new)
    assert scores["recall@20"] > 2 * 20 / new["movie_id"].n_unique()


def test_a_cpu_with_bf16_keeps_the_kernels(tmp_path, monkeypatch):
    """Under autocast the softmax and the recurrence would run in plain torch, at half the speed."""
    monkeypatch.setattr(internals, "has_bfloat16_products", lambda: True)
    options = {"user": "user", "item": "film", "time": "when", "epochs": 1, "search": 0}
    result = recipes.train(tours(60), out=tmp_path, batch_size=1024, **options)
    assert result["precision"] == "fp32"
