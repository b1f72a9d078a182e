"""The documented commands, reach the baselines on real data.

The slower ones try a single setting. `make bench` runs them all with the defaults.
"""

import polars as pl
import pytest

from rowmill import recipes
from rowmill.recipes import flights

ADULT = (
    "age,workclass,fnlwgt,education,education_num,marital_status,occupation,relationship,race,"
    "sex,capital_gain,capital_loss,hours_per_week,native_country,income"
)


def test_demo(rowmill, tmp_path):
    report = rowmill("demo", "--json", "--out", tmp_path).json
    assert report["rows"] == 327_346
    assert report["auc"] >= 0.80
    assert report["logloss"] < 0.43
    _, test = flights.split(flights.read(), seed=0)
    assert abs(report["auc"] - recipes.load(tmp_path).quantize(8).evaluate(test)["auc"]) < 0.001


def test_banking77(rowmill, data, tmp_path):
    report = rowmill(
        *("train", data / "banking77/train.csv", "--label", "category", "--text", "text"),
        *("--vectors", data / "glove/glove.6B.50d.top50k.txt.gz"),
        *("--test", data / "banking77/test.csv", "--out", tmp_path, "--json"),
        *("--search", 1, "--epochs", 6),
    ).json
    assert report["rows"] == 3080
    assert report["accuracy"] >= 0.895


def test_later_movietweetings_rows(data, tmp_path):
    ratings = pl.read_csv(data / "movietweetings/ratings.csv.gz", infer_schema=False)
    past, later = ratings[:80_000], ratings[-10_000:]
    options = {"label": "liked", "time": "timestamp", "model": "linear", "search": 1}
    report = recipes.train(past, test=later, out=tmp_path, **options)
    assert report["auc"] >= 0.745
    assert report["logloss"] <= 0.595
    new = recipes.load(tmp_path).evaluate(later.join(past, "user_id", how="anti"))
    assert new["mean_prediction"] == pytest.approx(new["mean_label"], abs=0.04)


def test_amazon_access(rowmill, data, tmp_path):
    train, test = (data / f"amazon-access/{part}.csv.gz" for part in ("train", "test"))
    done = rowmill("train", train, "--label", "ACTION", "--test", test, "--out", tmp_path, "--json")
    assert done.err.count(" categorical ") == 9
    assert done.json["logloss"] <= 0.160


def test_adult(rowmill, data, tmp_path):
    train, test = data / "adult/adult.train.gz", data / "adult/adult.test.gz"
    rowmill(
        "train", train, "--columns", ADULT, "--label", "income", "--out", tmp_path, "--search", 1
    )
    report = rowmill("evaluate", tmp_path, test, "--json").json
    assert report["rows"] == 16_281
    assert report["auc"] >= 0.91


def test_criteo(rowmill, data, tmp_path):
    path = data / "criteo/terabyte_1k.tsv"
    rowmill("train", path, "--format", "criteo", "--out", tmp_path)
    chances = pl.read_csv(rowmill("predict", tmp_path, path).out.encode())["probability"]
    clicks = pl.read_csv(path, separator="\t", has_header=False, infer_schema=False)[:, 0].cast(int)
    assert len(chances) == 1000
    assert chances.mean() == pytest.approx(clicks.mean(), abs=0.03)
    assert chances.filter(clicks == 1).mean() > chances.filter(clicks == 0).mean()
