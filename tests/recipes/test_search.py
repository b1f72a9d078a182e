"""Defaults that adapt to the data: the search, the held-out rows, and wide files."""

import itertools
import pickle
import re
import signal
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
from sklearn import linear_model, preprocessing

from rowmill import recipes
from rowmill.cli.data import describe_choice
from rowmill.recipes.data.features import pairs
from rowmill.recipes.data.features.columns import Column
from rowmill.recipes.data.features.numeric import NumberFeature
from rowmill.recipes.data.features.rows import EncodedRows, Targets
from rowmill.recipes.models import DCN, DLRM, DeepFM, Field, Linear
from rowmill.recipes.models.inputs import ModelInput
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.ranks import ALONE
from rowmill.recipes.serving.export.vectors import export_vectors
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.tasks.classification import Classification
from rowmill.recipes.tasks.supervised import calibration
from rowmill.recipes.tasks.supervised.feeding import lending_to_the_top
from rowmill.recipes.tasks.supervised.planning import plan_for, work_of
from rowmill.recipes.training import building
from rowmill.recipes.training import search as searching

LINEAR = {"model": "linear", "lr": 0.1, "batch_size": 64, "epochs": 4}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def interactions():
    """The label belongs to a pair of values, and neither column says anything alone."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(12, size=(2, 1200))
    y = rng.integers(2, size=(12, 12))[a, b]
    return pl.DataFrame({"y": y, "a": [f"a{i}" for i in a], "b": [f"b{i}" for i in b]})


OPTIONS = {"label": "y", "epochs": 3, "batch_size": 64, "dim": 2, "lr": 0.1}


@pytest.fixture(scope="module")
def searched(interactions, tmp_path_factory):
    folder = tmp_path_factory.mktemp("searched")
    return folder, recipes.train(interactions, out=folder, **OPTIONS)


def test_the_search_finds_pairs_and_keeps_the_given_settings(searched, interactions):
    folder, result = searched
    tried = [(trial["model"], trial["pairs"]) for trial in result["trials"]]
    assert tried == [("deepfm", False), ("linear", True), ("linear", False), ("dcn", False)]
    assert {(t["lr"], t["batch_size"], t["dim"]) for t in result["trials"]} == {(0.1, 64, 2)}
    assert result["logloss"] == min(trial["logloss"] for trial in result["trials"])
    assert result["chosen"]["pairs"]
    assert (result["train_rows"], result["learnt_rows"]) == (960, 1200)
    model = recipes.load(folder)
    for own in (model, model.quantize(8), pickle.loads(pickle.dumps(model))):
        assert own.evaluate(interactions)["auc"] > 0.99
    assert min(model.evaluate(interactions, importance=True)["importance"].values()) > 0.2
    assert 0.2 < model.predict({"a": ["new"], "b": ["new"]}).item() < 0.8


class Stopper(Monitor):
    """Presses Ctrl-C as a stage begins, in a trial or after them."""

    def __init__(self, stage=None, trial=None):
        self.place, self.trials = (stage, trial), 0

    def trying(self, chosen):
        self.trials += 1

    def stage(self, name):
        if (name, self.trials) == self.place:
            signal.default_int_handler(signal.SIGINT, None)


def test_a_resumed_search_gives_the_same_model(searched, interactions, tmp_path):
    options = OPTIONS | {"out": tmp_path, "resume": True}
    # The first stops come under another limit, whose trial must not count afterwards.
    stops = [("Epoch 2", 1, 2), ("Epoch 1", 2, 2), ("Epoch 2", 2, 3), ("All rows, epoch 2", 3, 3)]
    for stage, trial, epochs in stops:
        with pytest.raises(KeyboardInterrupt):
            recipes.train(
                interactions, monitor=Stopper(stage, trial), **options | {"epochs": epochs}
            )
        assert len(recipes.load(tmp_path / "unfinished").predict(interactions)) == 1200
        with pytest.raises(FileNotFoundError, match="best model so far"):
            recipes.load(tmp_path)
    with pytest.raises(ValueError, match="data is not the same"):
        recipes.train(interactions[1:], **options)
    result = recipes.train(interactions, monitor=(monitor := Stopper()), **options)
    assert (monitor.trials, result["trials"]) == (0, searched[1]["trials"])
    states = [recipes.load(folder).module.state_dict() for folder in (tmp_path, searched[0])]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert recipes.train(interactions, **options) == result


def test_the_command_says_what_it_chose(rowmill, interactions, tmp_path):
    interactions[:300].write_csv(path := tmp_path / "data.csv")
    flags = ("--label", "y", "--model", "dlrm", "--epochs", 2, "--batch-size", 64, "--search", 2)
    done = rowmill("train", path, "--out", tmp_path / "m", *flags)
    assert done.err.count("Trying --model dlrm") == 2
    assert "Of 2 settings, chose --model dlrm" in done.out
    assert "mean prediction" in done.out
    # The printed trials' scores are those that decide.
    scores = re.findall(r"Trial \d: validation log loss ([0-9.]+)", done.err)
    assert len(scores) == 2
    assert f"log loss {min(scores)}" in done.out


@pytest.mark.parametrize(
    ("rows", "options", "trials"),
    [
        (10**4, {}, 4),
        (5 * 10**5, {}, 2),
        (10**4, {"epochs": 1}, 0),
        (10**4, {"search": 7}, 7),
        (10**6, {}, 0),
        (10**6, {"search": 2}, 2),
    ],
)
def test_only_cheap_training_gets_a_search(rows, options, trials):
    work = work_of(rows, 10 * rows, 1)
    job = SimpleNamespace(settings=TrainOptions(**options), valid=None, ranks=ALONE)
    assert plan_for(job, rows, work).trials == trials


@pytest.mark.parametrize("search", [0, 1])
def test_the_latest_rows_validate_and_are_learnt_afterwards(rng, tmp_path, search):
    day = rng.permutation(1000)
    y = np.where(day >= 900, day % 4 > 0, day % 2).astype(int)
    item = [f"{'late' if d >= 900 else 'early'} {label}" for d, label in zip(day, y, strict=True)]
    data = pl.DataFrame({"y": y, "item": item, "day": day})
    data = data.with_columns(pl.col("day").cast(pl.Date))
    options = LINEAR | {"search": search, "valid_fraction": 0.1, "batch_size": 16}
    result = recipes.train(data, label="y", time="day", out=tmp_path, **options)
    assert (result["rows"], result["mean_label"]) == (100, 0.75)
    good, bad = recipes.load(tmp_path).predict({"item": ["late 1", "late 0"]})["probability"]
    assert good > bad + 0.05


@pytest.mark.parametrize("search", [0, 1])
def test_a_harmful_step_after_validation_is_left_out(rng, tmp_path, monkeypatch, search):
    """The earlier half of the held-out rows has flipped labels."""
    day, item = np.arange(1000), rng.integers(4, size=1000)
    is_flipped = (day >= 800) & (day < 900)
    data = {"y": (item % 2) ^ is_flipped, "item": [f"i{n}" for n in item], "day": day}
    data["item"][-1] = data["item"][-2] = "late"
    if search:  # A refit has no rows left to fail on, unless it goes wrong.
        data["y"] = item % 2
        monkeypatch.setattr(searching, "_learn_all_rows", lambda *arguments: None)
    options = LINEAR | {"search": search, "valid_fraction": 0.2, "batch_size": 16}
    result = recipes.train(data, label="y", time="day", out=tmp_path, **options)
    assert result["learnt_rows"] == result["train_rows"] == 800
    model = recipes.load(tmp_path)
    # The saved model is the validated one, also for a value that only held-out rows have.
    assert model.evaluate(pl.DataFrame(data)[800:])["logloss"] == pytest.approx(result["logloss"])
    assert model.score({"item": "late"}) == model.score({"item": "never seen"})


def test_codes_with_a_handful_of_values_join_pairs(rng, tmp_path):
    a, b = rng.integers(6, size=(2, 1200))
    data = {"a": a, "b": b, "y": rng.integers(2, size=(6, 6))[a, b]}
    result = recipes.train(data, out=tmp_path, search=2, **OPTIONS)
    assert result["trials"][1]["pairs"]
    assert result["trials"][1]["auc"] > 0.99
    assert len(recipes.load(tmp_path).description.schema.numbers) == 2


def test_among_many_columns_only_pairs_that_interact_are_tried(rng):
    ids = rng.integers(1, 5, size=(3000, 20))
    signal = ids[:, 0] + (ids[:, 3] + ids[:, 7]) % 2 + (ids[:, 11] == ids[:, 12])
    found = pairs.worth_trying(ids, range(20), signal + rng.normal(size=3000))
    assert {(3, 7), (11, 12)} <= set(found)
    assert len(found) < 6


def test_the_damped_rule_ends_where_an_l2_penalty_would(rng, tmp_path):
    ids = rng.integers(300, size=(2, 3000))
    labels = rng.logistic(size=3000) < rng.normal(size=300)[ids].sum(0)
    data = pl.DataFrame({"a_id": ids[0], "b_id": ids[1], "y": labels})
    options = {"optimizer": "adagradw-damped", "lr": 1.0, "batch_size": 100, "weight_decay": 0.011}
    options |= {"model": "linear", "search": 0, "dense_lr": 1e-6, "epochs": 12, "patience": 12}
    recipes.train(data, label="y", valid=data, out=tmp_path, **options)
    hot = preprocessing.OneHotEncoder().fit_transform(ids.T)
    found = recipes.load(tmp_path).predict(data)["probability"].to_numpy()
    peers = (linear_model.LogisticRegression(C=c).fit(hot, labels) for c in (0.15, 0.5, 2))
    stronger, alike, weaker = (abs(found - own.predict_proba(hot)[:, 1]).mean() for own in peers)
    # A rare row steps by lr / 6 for each of its rows, and decays by a third in an epoch.
    assert alike < min(stronger, weaker, 0.04)


def test_the_search_tries_bigrams_and_finds_those_of_the_flag(rng, tmp_path):
    """Only the order of two words tells the label."""
    labels, noise = rng.integers(2, size=500), rng.integers(150, size=(500, 2))
    texts = [
        f"w{a} {'man bites' if y else 'bites man'} w{b}"
        for y, (a, b) in zip(labels, noise, strict=True)
    ]
    data = pl.DataFrame({"y": labels, "note": [*texts[:-1], ""], "tags": ["a|b", "b"] * 250})
    options = {"label": "y", "text": "note", "model": "linear", "epochs": 3, "batch_size": 32}
    options |= {"search": 2, "test": data[:100], "resume": True}
    with pytest.raises(KeyboardInterrupt):
        recipes.train(data, out=tmp_path / "a", monitor=Stopper("All rows, epoch 1", 2), **options)
    result = recipes.train(data, out=tmp_path / "a", **options)
    assert result["chosen"]["bigrams"]
    assert result["accuracy"] == 1
    assert recipes.train(data, out=tmp_path / "a", **options) == result
    model = recipes.load(tmp_path / "a")
    assert model.evaluate(data[:100])["logloss"] == pytest.approx(result["logloss"], rel=1e-4)
    recipes.train(data, out=tmp_path / "b", **options | {"search": 1, "bigrams": True})
    found, stated = (
        own.description.schema.tokens[-1].vocabulary.entries[1:].sort("token")
        for own in (model, recipes.load(tmp_path / "b"))
    )
    assert found.equals(stated)
    assert export_vectors(model, "note", tmp_path / "words.txt") < len(found)


def test_one_epoch_ends_with_steady_weights(rng, tmp_path):
    """At a steady rate, the last batches would leave an error of 0.1."""
    columns = rng.integers(4, size=(30, 6000))
    chance = np.where(columns[0] % 2, 0.7, 0.3)
    data = {f"c{i}": [f"v{v}" for v in column] for i, column in enumerate(columns)}
    data["y"] = rng.random(6000) < chance
    options = {"model": "linear", "lr": 0.03, "batch_size": 16, "epochs": 1}
    recipes.train(data, label="y", out=tmp_path, **options)
    error = recipes.load(tmp_path).predict(data)["probability"].to_numpy() - chance
    assert np.abs(error).mean() < 0.084


def test_unseen_ids_are_not_taken_for_the_rare_ones(rng, tmp_path):
    users = [f"u{i % 90}" for i in range(3600)] + [f"once{i}" for i in range(400)]
    data = pl.DataFrame({"user": users, "y": rng.random(4000) < np.repeat([0.3, 0.9], [3600, 400])})
    recipes.train(data, label="y", out=tmp_path, search=0, **LINEAR)
    assert 0.3 < recipes.load(tmp_path).predict({"user": ["new"]}).item() < 0.6


def test_an_unclear_integer_is_read_both_ways(rng, rowmill, tmp_path):
    values = rng.choice(np.arange(1, 3000), 80, replace=False)
    effects = dict(zip(values, rng.normal(size=80) + values / 500, strict=True))
    x = rng.choice(values, 1600)
    pl.DataFrame({"x": x, "y": [effects[v] for v in x]}).write_csv(path := tmp_path / "data.csv")
    flags = ("--task=regression", "--model=linear", "--lr=0.1", "--epochs=5", "--search=1")
    done = rowmill("train", path, "--label=y", "--out", tmp_path / "m", "--json", *flags)
    assert " both " in done.err
    assert done.json["rmse"] < 0.3  # Only the id can tell this much,
    model = recipes.load(tmp_path / "m")
    low, high = model.predict({"x": [0, 3001]})["prediction"]
    assert high > low + 2  # and only the quantity this.
    assert list(model.evaluate(path, importance=True)["importance"]) == ["x"]


@pytest.mark.parametrize("kind", [DeepFM, DCN, DLRM, Linear])
def test_calibration_is_folded_into_the_model(kind):
    torch.manual_seed(0)
    model, rng = kind([Field("a", 50, 4), Field("b", 50, 4)], 0, 1), np.random.default_rng(0)
    ids = rng.integers(50, size=(4000, 2))
    rows = EncodedRows(Targets(ids[:, 0]), np.zeros((4000, 0), "f4"), ids, ())
    with torch.no_grad():
        outputs = model(*ModelInput.of(rows))
        slope = 4 / outputs.std().item()
        calibration.Calibration(slope, [-slope * outputs.mean().item()]).fold_into(model)
        truth = (
            model(*ModelInput.of(rows))[:, 0].numpy() / 2
        )  # The model is twice as sure as it should be.
    labels = (rng.logistic(size=4000) < truth).astype(int)
    rows = EncodedRows(Targets(labels), rows.numbers, ids, ())
    calibration.fit(model, Classification("y", ("0", "1")), [rows]).fold_into(model)
    assert abs(model(*ModelInput.of(rows))[:, 0].detach().numpy() - truth).mean() < 0.15


@pytest.mark.parametrize("search", [0, 1])
def test_a_wide_file_of_noise_gives_the_constant_and_a_warning(rng, tmp_path, caplog, search):
    data = pl.DataFrame(rng.normal(size=(100, 150))).with_columns(y=np.arange(100) % 2)
    result = recipes.train(data, label="y", out=tmp_path, epochs=2, search=search)
    assert result["logloss"] < 0.8
    assert not result["beats_constant"]
    assert "does not clearly beat a constant" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dim": 4096, "model": "linear"}, "largest table, for 'a'"),
        ({"hidden": [9000]}, "layer of"),
    ],
)
def test_a_model_too_large_for_memory_is_refused(
    interactions, tmp_path, monkeypatch, options, cause
):
    monkeypatch.setattr(building, "memory_limit", lambda: 1e5)
    with pytest.raises(ValueError, match=f"needs about .* GB.*{cause}"):
        recipes.train(interactions, label="y", out=tmp_path / "m", batch_size=1, **options)
    assert not (tmp_path / "m").exists()


def test_a_search_in_which_every_trial_diverges_leaves_nothing(interactions, tmp_path):
    with pytest.raises(FloatingPointError, match="diverged"):
        recipes.train(
            interactions, label="y", out=tmp_path / "m", hidden=[8], optimizer="sgd", lr=1e30
        )
    assert not (tmp_path / "m").exists()


def test_a_search_does_not_return_to_a_rate_that_it_has_left(tmp_path):
    data = {"a": list("pqrs") * 20, "b": list("uv") * 40, "c": ["w"] * 80, "y": [0, 0, 1, 1] * 20}
    result = recipes.train(data, label="y", out=tmp_path, model="linear", search=7, epochs=2)
    rates = sorted(trial["lr"] for trial in result["trials"])
    assert len(rates) == 7
    assert all(higher > 2 * lower for lower, higher in itertools.pairwise(rates))


@pytest.mark.parametrize("search", [0, 3])
def test_a_number_beyond_the_training_range_is_like_the_largest_ones(rng, tmp_path, search):
    days = rng.uniform(0, 300, 10_000).round(2)
    rows = {"days": days, "y": (1.5 - days / 75 + rng.logistic(size=len(days)) > 0).astype(int)}
    recipes.train(rows, label="y", out=tmp_path, model="linear", search=search)
    within, beyond = recipes.load(tmp_path).predict({"days": [298, 400]})["probability"]
    assert within < 0.2  # The truth is 0.08, and the base rate 0.4.
    assert beyond == pytest.approx(within, abs=0.06)


def test_a_rare_flag_keeps_its_own_range():
    columns = np.arange(5000) < 5, np.arange(5000) % 7, np.arange(5000)
    numbers = [NumberFeature.fit(Column("x", "numeric"), own.astype(float)) for own in columns]
    assert lending_to_the_top(SimpleNamespace(numbers=numbers), 5000) == {2: 0.5}


def test_a_blend_is_described_by_its_members():
    members = [{"model": "linear", "pairs": True, "share": 0.7}, {"model": "dcn", "share": 0.3}]
    assert describe_choice({"model": "dcn", "dim": 17, "blend": members}) == (
        "a blend: 0.70 of --model linear, with pairs of columns; 0.30 of --model dcn"
    )
