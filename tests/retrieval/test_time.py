"""With a time, order and recency are learnt, validation looks ahead, and updates move on."""

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

from rowmill import recipes
from rowmill.recipes.models.towers import FrozenEncoder, HistoryEncoder
from rowmill.recipes.tasks.retrieval.log import InteractionLog
from rowmill.recipes.tasks.retrieval.sequences import SequenceFeed
from tests.retrieval.support import FILMS, ORDERED, metrics, tours

DAY = 86_400
START = 1_700_000_000


def fashions(days, seed=0):
    """Every twenty days another ten films are in fashion. The first stay the most seen."""
    rng = np.random.default_rng(seed)
    day = np.concatenate([np.full(60 if n < 20 else 20, n) for n in days])
    films = day // 20 * 10 + rng.integers(10, size=len(day))
    users = rng.integers(400, size=len(day))
    return pl.DataFrame({"user": users, "film": films, "when": START + day * DAY})


def log_of(model):
    return InteractionLog.of(model.description.schema, model.module)


def test_the_next_item_follows_the_last(ordered, path):
    model = recipes.load(ordered)
    for first in (0, 40, 77):
        films = [f"{first + n:04}" for n in range(3)]
        assert model.score({"history": films}, top=1)["items"] == [f"{first + 3:04}"]
    last = tours(300).group_by("user", maintain_order=True).last()
    found = model.recommend(last["user"], 1)["film"].cast(int)
    assert (found == (last["film"].cast(int) + 1) % FILMS).mean() > 0.9


def test_rows_are_ordered_by_time_and_then_as_in_the_file(train):
    rows = tours(100)
    expected = train(rows, **ORDERED)[1].recommend()
    shuffled = rows.sample(fraction=1, shuffle=True, seed=0)
    assert_frame_equal(train(shuffled, **ORDERED)[1].recommend(), expected)
    result, model = train(rows.with_columns(when=7), **ORDERED)
    assert result["chosen"]["split"] == "last"
    names, stored = log_of(model).items.names(), log_of(model).interactions.lists.take(slice(1, 2))
    assert [names[row] for row in stored.ids] == rows.filter(user="u0")["film"].to_list()


def test_validation_is_cut_by_date_or_holds_out_last_events(train):
    rows = tours(300)
    result, _ = train(rows, **ORDERED | {"epochs": 1})
    late = rows.filter(pl.col("when") > rows["when"].quantile(0.9, "lower"))
    assert (result["chosen"]["split"], result["rows"]) == ("date", len(late))
    result, _ = train(rows, **ORDERED | {"epochs": 1, "split": "last"})
    assert (result["events"], result["learnt_rows"] - result["train_rows"]) == (300, 300)


def test_strangers_get_what_is_popular_now_and_an_update_moves_on(train, tmp_path):
    result, model = train(fashions(range(60)), "model", time="when")
    assert result["chosen"]["half_life"] != "none"
    assert {int(film) // 10 for film in model.score({})["items"]} == {2}
    scores = model.evaluate(fashions([59], seed=1), top=10)
    assert scores["recall@10"] > 0.9 > 0.2 > scores["popularity_recall@10"]
    assert scores["recent_popularity_recall@10"] == 1

    with pytest.raises(ValueError, match=r"'when' is about .* another unit"):
        recipes.update(tmp_path / "model", fashions([60]).with_columns(pl.col("when") * 1000))
    recipes.update(tmp_path / "model", fashions(range(60, 66)))
    assert {int(film) // 10 for film in recipes.load(tmp_path / "model").score({})["items"]} == {3}


def test_a_given_half_life_is_followed_exactly(train):
    rows = fashions(range(30)).unique(["user", "film"], keep="first", maintain_order=True)
    faded = rows.group_by("film").agg(
        left=(0.5 ** ((rows["when"].max() - pl.col("when")) / (2 * DAY))).sum()
    )
    dates = rows.with_columns(when=pl.from_epoch("when").dt.to_string("%Y-%m-%d %H:%M:%S"))
    days = rows.with_columns((pl.col("when") - START) // DAY)
    for data, half_life in ((dates, "48h"), (days, 2)):
        log = log_of(train(data, time="when", half_life=half_life, epochs=1)[1])
        found = dict(zip(log.items.names(), log.statistics.popularity[:, 1], strict=True))
        assert [found[str(film)] for film in faded["film"]] == pytest.approx(
            faded["left"], rel=1e-5
        )
    _, model = train(rows, time="when", half_life="none", epochs=1)
    assert {int(film) // 10 for film in model.score({})["items"]} == {0}
    with pytest.raises(ValueError, match="plain number in their own unit"):
        train(days, time="when", half_life="2d")
    with pytest.raises(ValueError, match="--half-life takes a length"):
        train(rows, time="when", half_life="soon")


def test_losing_to_recent_popularity_gets_a_warning(train, caplog):
    _, model = train(fashions(range(60)), time="when", half_life="none", epochs=1)
    model.evaluate(fashions([59], seed=1).with_columns(pl.col("user") + 1000), top=10)
    assert "does not beat what was popular lately" in caplog.text


@pytest.mark.parametrize("time", ["when", None])
def test_repeats_are_learnt_evaluated_and_offered(train, time):
    """Each household keeps buying its own three products, which say nothing of one another."""
    rng = np.random.default_rng(0)
    usual, users = rng.integers(200, size=(60, 3)), np.tile(np.arange(60), 20)
    rows = pl.DataFrame(
        {"user": users, "film": usual[users, rng.integers(3, size=1200)], "when": range(1200)}
    )
    _, model = train(rows[:1080], time=time, seen=True)
    assert model.evaluate(rows[1080:], top=3)["recall@3"] > 0.95
    assert set(model.score({"user": 5}, top=3)["items"]) == set(map(str, usual[5]))
    assert not set(model.score({"user": 5, "seen": False})["items"]) & set(map(str, usual[5]))


def test_next_predicts_each_event_from_those_before_it(ordered):
    """Some of the users are known, and some of the films are not."""
    model, rows = recipes.load(ordered), tours(40, seed=1, first_user=280, first_day=40)
    rows = rows.with_columns(pl.col("film").replace("0003", "new"))
    stored, rankings, wanted = set(tours(300).select("user", "film").rows()), {}, {}
    for (user,), own in rows.group_by("user"):
        films = own["film"].to_list()
        for step in range(int(user[1:]) >= 300, len(films)):
            if (user, films[step]) not in stored:
                rankings[user, step] = model.score({"user": user, "history": films[:step]})["items"]
                wanted[user, step] = {films[step]}
    found, expected = model.evaluate(rows[::-1], next=True, top=2), metrics(rankings, wanted, 2)
    assert found["events"] == len(wanted)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_an_update_counts_as_training_on_all_would_and_reads_few_old_events(
    ordered, copied, train, monkeypatch
):
    monkeypatch.setattr("rowmill.recipes.tasks.retrieval.log._LEAST_REPLAY", 0)
    new, sizes, batches = tours(20, seed=1, first_user=290, first_day=40), [], SequenceFeed.batches
    with monkeypatch.context() as patch:
        patch.setattr(
            SequenceFeed, "batches", lambda *own: sizes.append(own[0].rows) or batches(*own)
        )
        recipes.update(folder := copied(ordered), new, force=True)
    assert 0 < max(sizes) <= 3 * len(new)

    def counted(model):
        log = log_of(model)
        names, lists = log.items.names(), log.statistics.neighbours
        pairs = zip(np.arange(len(names)).repeat(np.diff(lists.offsets)), lists.items, strict=True)
        after = {
            (names[a], names[b]): n for (a, b), n in zip(pairs, lists.counts[:, 1], strict=True)
        }
        return after | dict(zip(names, log.statistics.popularity[:, 0], strict=True))

    anew = train(pl.concat([tours(300), new]), **ORDERED | {"epochs": 1})[1]
    assert counted(recipes.load(folder)) == pytest.approx(counted(anew), rel=1e-5)


def test_long_histories_are_cut_so_that_each_event_is_predicted_once(train):
    rows = pl.DataFrame(
        {"user": np.arange(900) % 3, "film": np.arange(900) // 3, "when": range(900)}
    )
    model = train(rows, time="when", epochs=1)[1]
    log = log_of(model)
    feed = SequenceFeed(log, log.interactions, model.description.training.chosen_settings())
    for epoch in range(2):
        ids = [own.items.ids[:, 0][[own.askers, own.askers + 1]] for own in feed.batches(epoch)]
        pairs = np.array(log.items.names())[np.hstack(ids)].astype(int).T.tolist()
        assert sorted(pairs) == sorted([[n, n + 1] for n in range(299)] * 3)


def test_a_quantised_and_mapped_model_still_follows_the_order(ordered, tmp_path):
    recipes.load(ordered).quantize(8).save(tmp_path)
    model = recipes.load(tmp_path, mmap=True)
    assert model.score({"history": ["0010", "0011"]}, top=1)["items"] == ["0012"]


@pytest.mark.parametrize("dim", [1, 16, 37])
def test_a_few_events_get_the_networks_own_prediction(dim):
    torch.manual_seed(0)
    encoder, items, offsets = (
        HistoryEncoder(dim).eval(),
        torch.randn(30, dim),
        np.array([0, 1, 9, 30]),
    )
    found = FrozenEncoder(encoder).predict(items.numpy(), offsets)
    expected = encoder.double()(items.double(), *map(torch.from_numpy, (offsets, offsets[1:] - 1)))
    np.testing.assert_allclose(found, expected.detach(), rtol=1e-4, atol=1e-4)
