"""The public data sets on which accuracy is measured. ROWMILL_DATA names their folder."""

import os
from pathlib import Path
from typing import NamedTuple

import polars as pl

from rowmill.recipes import flights
from rowmill.recipes.settings import CRITEO_COLUMNS

DATA = Path(os.environ.get("ROWMILL_DATA") or os.devnull)  # which is no folder
ABSENT = "skipped: the real data sets are absent; ROWMILL_DATA names their folder"
ADULT = (
    "age,workclass,fnlwgt,education,education_num,marital_status,occupation,relationship,race,"
    "sex,capital_gain,capital_loss,hours_per_week,native_country,income"
)


class Problem(NamedTuple):
    """`numbers` tells the peers which columns are quantities. rowmill has to find that out."""

    train: Path | pl.DataFrame
    test: Path | pl.DataFrame
    options: dict  # for `recipes.train`
    metrics: tuple[str, ...]
    numbers: tuple[str, ...] = ()


def _split(folder, suffix):
    return DATA / folder / f"train{suffix}", DATA / folder / f"test{suffix}"


def _movietweetings():
    ratings = pl.read_csv(DATA / "movietweetings/ratings.csv.gz", infer_schema=False)
    options = {"label": "liked", "time": "timestamp"}
    return Problem(ratings[:80_000], ratings[-10_000:], options, ("logloss", "auc"), ("year",))


def _grocer():
    offers = (DATA / f"grocer/offers_{part}.parquet" for part in ("train", "test"))
    tables = [DATA / "grocer/products.parquet", DATA / "grocer/households.csv"]
    options = {"label": "bought", "time": "day", "join": tables}
    numbers = ("n_before", "price", "trips_before", "days_since")
    return Problem(*offers, options, ("logloss", "auc"), numbers)


PROBLEMS = {
    "amazon-access": lambda: Problem(
        *_split("amazon-access", ".csv.gz"), {"label": "ACTION"}, ("logloss", "auc")
    ),
    "criteo": lambda: Problem(
        DATA / "criteo/kaggle_train.tsv.gz",
        DATA / "criteo/kaggle_test.tsv.gz",
        {"format": "criteo"},
        ("logloss", "auc"),
        CRITEO_COLUMNS[1:14],
    ),
    "insteval": lambda: Problem(
        *_split("insteval", ".csv.gz"), {"label": "rating", "task": "regression"}, ("rmse", "mae")
    ),
    "movietweetings": _movietweetings,
    "adult": lambda: Problem(
        DATA / "adult/adult.train.gz",
        DATA / "adult/adult.test.gz",
        {"label": "income", "columns": ADULT},
        ("logloss", "auc"),
        ("age", "fnlwgt", "education_num", "capital_gain", "capital_loss", "hours_per_week"),
    ),
    "grocer": _grocer,
    "flights": lambda: Problem(
        *flights.split(flights.read(), seed=0),
        {"label": flights.LABEL, "categorical": flights.FEATURES},
        ("logloss", "auc"),
    ),
    "cooking": lambda: Problem(*_split("cooking", ".txt.gz"), {}, ("precision@1",)),
    "banking77": lambda: Problem(
        *_split("banking77", ".csv"),
        {"label": "category", "text": "text", "vectors": DATA / "glove/glove.6B.50d.top50k.txt.gz"},
        ("accuracy",),
    ),
}
