"""Each task's labels, metrics and predictions, against scikit-learn and plain formulas."""

import io

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal
from sklearn import metrics

from rowmill import recipes
from rowmill.recipes.data import limits
from rowmill.recipes.data.features.rows import Targets
from rowmill.recipes.settings import TrainOptions
from rowmill.recipes.tasks.classification import Classification
from rowmill.recipes.tasks.multilabel import Multilabel
from rowmill.recipes.tasks.quantities import times_of
from rowmill.recipes.tasks.regression import Regression
from rowmill.recipes.tasks.supervised import scoring
from rowmill.recipes.tasks.supervised.label import best_of
from tests.recipes.support import chunk_of

QUICK = {"search": 1, "epochs": 4, "model": "linear", "lr": 0.2, "batch_size": 32}
GROUP = np.arange(400) % 4


def scored(task, outputs, targets, constant=()):
    scores = task.scores(constant)
    for start in range(0, len(outputs), 300):
        part = slice(start, start + 300)
        scores.add(torch.tensor(outputs[part]).float(), targets.take(part))
    return scores.result()


@pytest.fixture(params=[False, True], ids=["plain", "weighted"])
def weights(request):
    return np.random.default_rng(1).integers(4, size=1000).astype("f4") if request.param else None


@pytest.mark.parametrize("classes", [2, 5])
def test_a_classifiers_metrics(classes, weights):
    rng, task = np.random.default_rng(0), Classification("y", tuple("abcde"[:classes]))
    labels = rng.integers(classes, size=1000)
    logits = rng.normal(size=(1000, task.outputs)).round(1)  # Rounding makes ties.
    chances = torch.tensor(np.c_[0 * logits, logits][:, -classes:]).softmax(1).numpy()
    expected = {
        "rows": 1000,
        "logloss": metrics.log_loss(labels, chances, sample_weight=weights),
        "accuracy": metrics.accuracy_score(labels, chances.argmax(1), sample_weight=weights),
    }
    if classes == 2:
        expected["auc"] = metrics.roc_auc_score(labels, chances[:, 1], sample_weight=weights)
        expected["mean_prediction"] = np.average(chances[:, 1], weights=weights)
        expected["mean_label"] = np.average(labels, weights=weights)
        expected["means_agree"] = True
        precision = metrics.average_precision_score(labels, chances[:, 1], sample_weight=weights)
        expected["average_precision"] = precision
    else:
        options = {"average": "macro", "sample_weight": weights}
        expected["macro_f1"] = metrics.f1_score(labels, chances.argmax(1), **options)
    assert scored(task, logits, Targets(labels, weights=weights)) == pytest.approx(expected)


def test_auc_is_undefined_for_one_class():
    result = scored(Classification("y", ("0", "1")), np.zeros((3, 1)), Targets(np.ones(3, int)))
    assert (result["logloss"], result["auc"]) == (pytest.approx(np.log(2)), None)


def test_a_regressions_metrics(weights):
    rng, task = np.random.default_rng(0), Regression("y", 50.0, 7.0)
    labels, outputs = rng.normal(50, 7, 1000), rng.normal(size=(1000, 1))
    predicted = task.columns(outputs)["prediction"]
    result = scored(task, outputs, task.standardised(labels)._replace(weights=weights), [0.0])
    options = {"y_true": labels, "sample_weight": weights}
    assert result == pytest.approx(
        {
            "rows": 1000,
            "rmse": metrics.root_mean_squared_error(y_pred=predicted, **options),
            "mae": metrics.mean_absolute_error(y_pred=predicted, **options),
            "mean_prediction": np.average(predicted, weights=weights),
            "mean_label": np.average(labels, weights=weights),
            "constant_rmse": metrics.root_mean_squared_error(y_pred=[50] * 1000, **options),
            "beats_constant": False,
            "means_agree": True,
        }
    )


def test_the_metrics_of_several_labels():
    task = Multilabel("y", tuple("abcdefg"), "|")
    # A repeated label counts once, and one that the model lacks counts as missed.
    targets = task.encode(chunk_of(["a|g|a", "b|unknown", ""]))
    logits = np.tile(np.arange(3.0, -4, -1), (3, 1))
    truth = np.array([[1, 0, 0, 0, 0, 0, 1], [0, 1, 0, 0, 0, 0, 0], [0] * 7])
    expected = {"rows": 3, "precision@1": 1 / 3, "precision@5": 2 / 15, "recall@5": 2 / 3}
    expected["logloss"] = (np.logaddexp(0, logits) - truth * logits).sum() / 3
    expected |= {"mean_prediction": 3.5, "mean_label": 4 / 3, "means_agree": True}
    expected["macro_f1"] = (1 / 2 + 1 / 2 + 0 + 0) / 4  # a, b and c are predicted, and g is missed
    assert scored(task, logits, targets) == pytest.approx(expected)


@pytest.mark.parametrize("count", [1, 3, 20, 99])
def test_the_best_outputs_are_those_of_a_stable_sort(count):
    outputs = np.random.default_rng(0).integers(5, size=(50, 30)).astype("f4")
    expected = [sorted(range(30), key=lambda i: -row[i])[:count] for row in outputs]
    assert best_of(outputs, count).tolist() == expected


@pytest.mark.parametrize(("offset", "unit"), [(0, 1e-9), (1e12, 1), (0, -1e200)])
def test_a_label_of_any_scale_is_learnt(tmp_path, offset, unit):
    data = pl.DataFrame({"x": list("abcd") * 100, "y": offset + unit * GROUP})
    result = recipes.train(data, label="y", task="regression", out=tmp_path, **QUICK)
    predicted = recipes.load(tmp_path).predict(data[:4])["prediction"].to_numpy()
    assert (predicted - offset) / unit == pytest.approx(range(4), abs=0.15)
    assert result["rmse"] < 0.15 * abs(unit)


def test_labels_of_weight_zero_do_not_set_the_scale(tmp_path):
    counts = np.arange(400) % 7 > 0
    data = pl.DataFrame({"x": list("abcd") * 100, "y": np.where(counts, GROUP, -99999.0)})
    options = {"label": "y", "weight": "w", "task": "regression", "out": tmp_path} | QUICK
    with pytest.raises(ValueError, match="weight 0"):
        recipes.train(data.with_columns(w=0), **options)
    assert recipes.train(data.with_columns(w=counts), **options)["rmse"] < 0.15


@pytest.mark.parametrize(
    ("labels", "warns"),
    [(['["a", "b"]', "[]"], True), (["a|b", "a"], True), (["[a]", "[b]", "c|d"], False)],
)
def test_lists_that_are_taken_for_classes_are_pointed_out(caplog, labels, warns):
    survey = Classification.survey(pl.Series("y", labels), TrainOptions())
    survey.add(chunk_of(labels))
    survey.task(None)
    assert ("--task multilabel" in caplog.text) == warns


def test_fasttexts_lines_are_multilabel_and_ranked(rowmill, tmp_path, monkeypatch):
    lines = ["__label__a __label__b red", "__label__b green", "__label__c __label__d blue"]
    (path := tmp_path / "lines.txt").write_text("\n".join(lines * 100))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in QUICK.items()]
    report = rowmill("train", path, "--out", tmp_path / "m", "--json", *flags).json
    assert (report["precision@1"], report["recall@5"]) == (1, 1)
    top = pl.read_csv(io.StringIO(rowmill("predict", tmp_path / "m", path, "--top", 2).out))
    assert top.columns == ["label_1", "probability_1", "label_2", "probability_2"]
    assert ({*top.row(0)[::2]}, {*top.row(2)[::2]}) == ({"a", "b"}, {"c", "d"})
    assert top["probability_2"][0] > 0.8 > 0.2 > top["probability_2"][1]

    # The same labels as a stored list and as joined text, read in other pieces.
    monkeypatch.setattr(limits, "CHUNK_BYTES", 2000)
    for labels in ([["b", "a"], ["b"], ["d", "c"]], ["a;b", "b", "c;d"]):
        data = pl.DataFrame({"label": labels * 100, "text": ["red", "green", "blue"] * 100})
        options = {"label": "label", "task": "multilabel", "text": "text", "overwrite": True}
        again = recipes.train([data[:1], data[1:]], out=tmp_path / "m", **options, **QUICK)
        assert again["logloss"] == report["logloss"]


def test_two_classes_can_be_ranked_and_a_number_cannot(trained):
    model = recipes.load(trained.model)
    chance, top = model.predict(trained.test)["probability"], model.predict(trained.test, top=5)
    assert top["label_1"].to_list() == ["1" if p > 0.5 else "0" for p in chance]
    np.testing.assert_allclose(top["probability_2"], np.minimum(chance, 1 - chance), atol=1e-6)
    with pytest.raises(ValueError, match="--top must be a whole number"):
        model.predict(trained.test, top=0)
    with pytest.raises(ValueError, match="predicts a number"):
        Regression("y", 0, 1).columns(np.zeros((1, 1)), top=2)


@pytest.mark.parametrize("search", [0, 1])
def test_weights_count_as_repeats_in_any_unit(tmp_path, caplog, search):
    data = pl.DataFrame(
        {"x": list("aabb") * 100, "y": GROUP % 2, "w": [1e30, 4e30, 4e30, 1e30] * 100}
    )
    options = QUICK | {"search": search, "lr": 0.05, "valid": data}
    result = recipes.train(data, label="y", weight="W", out=tmp_path, **options)
    model = recipes.load(tmp_path)
    assert model.predict({"x": ["a", "b"]})[:, 0].to_list() == pytest.approx([0.8, 0.2], abs=0.06)
    assert model.evaluate(data)["accuracy"] == result["accuracy"] == pytest.approx(0.8)
    assert model.evaluate(data.drop("w"))["accuracy"] == 0.5
    assert "no column 'w'" in caplog.text


def test_times_in_any_spelling():
    spellings = ["1970-01-02", "1970-01-02T01:00:00+01:00", "2 Jan 1970", "02/01/1970"]
    assert times_of(chunk_of([*spellings, "13/01/1970"]), "y")[:4].tolist() == [86400] * 4
    assert times_of(chunk_of(pl.Series([1500]).cast(pl.Datetime("ms"))), "y").tolist() == [1.5]
    assert times_of(chunk_of(["1970-02", "1970-01"]), "y").tolist() == [31 * 86400, 0]
    assert times_of(chunk_of(["9", "10"]), "y").tolist() == [9, 10]
    with pytest.raises(ValueError, match=r"row 1: .* day and month cannot be told apart"):
        times_of(chunk_of(["02/01/1970"]), "y")


@pytest.mark.parametrize(
    ("options", "cells", "message"),
    [
        ({"label": "c", "task": "regression"}, ["1", "much"], "row 2: .* 'much', which is not a"),
        ({"label": "c", "task": "regression"}, [1.0, None], "row 2: the label 'c' is missing"),
        ({"label": "c", "task": "regression"}, [1.0, np.inf], "not a finite number"),
        ({"label": "c", "task": "regression"}, [0.1, 0.1], "needs it to vary"),
        ({"label": "c", "task": "multilabel"}, ["", ""], "empty in every row"),
        ({"label": "c", "task": "classification"}, [["a"], ["a", "b"]], "--task multilabel"),
        ({"task": "regression", "positive": "1"}, [1, 2], "--positive"),
        ({"weight": "c"}, [1, -1], "row 2: the weight 'c' is '-1', which is negative"),
        ({"weight": "c"}, [0, 0], "add up to 0"),
        ({"weight": "y"}, [1, 1], "both --label and --weight"),
        ({"time": "c"}, ["2024-01-01", ""], "row 2: the time 'c' is missing"),
        ({"time": "c", "valid": {"y": [0]}}, [1, 2], "--valid or --time"),
    ],
)
def test_what_cannot_be_a_label_weight_or_time_is_refused(tmp_path, options, cells, message):
    data = pl.DataFrame({"x": ["a", "b"] * 10, "y": [0, 1] * 10, "c": cells * 10})
    with pytest.raises(ValueError, match=message):
        recipes.train(data, out=tmp_path, **{"label": "y"} | options)


def test_labels_without_a_finite_constant_are_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(Regression, "constant", lambda *_: np.array([-np.inf]))
    with pytest.raises(ValueError, match="'y' has no finite best constant"):
        recipes.train(
            {"x": ["a", "b"] * 10, "y": [0, 1] * 10}, label="y", task="regression", out=tmp_path
        )


def test_importance_finds_the_columns_that_matter(rowmill, clicks, tmp_path):
    data = clicks.with_columns(noise=pl.col("user_id").shuffle(0))
    recipes.train(data[:900], label="clicked", out=tmp_path / "m", **QUICK)
    data[900:].write_csv(path := tmp_path / "new.csv")
    rises = rowmill("evaluate", tmp_path / "m", path, "--importance", "--json").json["importance"]
    assert list(rises)[-1] == "noise"
    assert abs(rises.pop("noise")) < 0.02 < min(rises.values())
    assert "user_id" in rowmill("evaluate", tmp_path / "m", path, "--importance").out


def test_many_classes_are_scored_a_bounded_piece_at_a_time(tmp_path, monkeypatch):
    data = pl.DataFrame({"x": list("abcd") * 100, "y": GROUP, "row": range(400)})
    recipes.train(data, label="y", ignore="row", out=tmp_path, **QUICK)
    model, sizes = recipes.load(tmp_path), []
    predicted, scores = model.predict(data, keep="row"), model.evaluate(data)
    monkeypatch.setattr(scoring, "MOST_OUTPUTS", 4 * 30)
    monkeypatch.setattr(scoring, "finite", lambda outputs: sizes.append(len(outputs)) or outputs)
    pieces = list(model.predict_chunks(data, keep="row"))
    assert_frame_equal(pl.concat(pieces), predicted)
    again = model.evaluate(data)
    assert again.pop("classes") == scores.pop("classes")
    assert again == pytest.approx(scores)
    assert max(sizes) == max(map(len, pieces)) == 30
