"""The public logs on which recommending is measured, each with its published protocol."""

from typing import NamedTuple

import polars as pl

from benchmarks.real_data import DATA

DAY = 86_400


class Log(NamedTuple):
    train: pl.DataFrame
    test: pl.DataFrame
    options: dict  # for `train`
    top: int = 20
    by_event: bool = False  # whether each test event is predicted from those before it


def beauty(time="position", split="last"):
    train, test = (pl.read_csv(DATA / "beauty" / f"{part}.csv.gz") for part in ("train", "test"))
    return Log(train, test, {"user": "user", "item": "item", "time": time, "split": split}, top=10)


def beauty_by_date():
    """The last twentieth of all reviews is the test, for the users who were there before."""
    rows = pl.concat(beauty()[:2]).sort("day", "user", "position")
    is_late = pl.col("day") > rows["day"][len(rows) * 19 // 20]
    train = rows.filter(~is_late)
    test = rows.filter(is_late).join(train, "user", "semi")
    return Log(train, test, {"user": "user", "item": "item", "time": "day"}, top=10)


def diginetica():
    parts = (pl.read_parquet(DATA / "diginetica" / f"{part}.parquet") for part in ("train", "test"))
    options = {"user": "visit", "item": "item", "time": "position", "split": "last", "seen": True}
    return Log(*parts, options, by_event=True)


def movietweetings():
    """All but the last two weeks, and then the next week of the users who were there before."""
    rows = pl.read_csv(DATA / "movietweetings" / "ratings.csv.gz")
    end, time = rows["timestamp"].max() - 14 * DAY, pl.col("timestamp")
    train = rows.filter(time < end)
    test = rows.filter(time.is_between(end, end + 7 * DAY)).join(train, "user_id", "semi")
    return Log(train, test, {"user": "user_id", "item": "movie_id", "time": "timestamp"})


def grocer():
    train, test = (
        pl.read_parquet(DATA / "grocer" / f"purchases_{n}.parquet") for n in ("train", "test")
    )
    options = {"user": "household_id", "item": "product_id", "time": "ts", "seen": True}
    return Log(train, test.join(train, "household_id", "semi"), options)


def gowalla(**options):
    parts = (pl.read_csv(DATA / "gowalla" / f"{part}.csv.gz") for part in ("train", "test"))
    return Log(*parts, {"user": "user", "item": "place", **options})


LOGS = {
    "beauty": beauty,
    "beauty-by-date": beauty_by_date,
    "diginetica": diginetica,
    "movietweetings": movietweetings,
    "grocer": grocer,
    "gowalla": gowalla,
    "gowalla-2-epochs": lambda: gowalla(epochs=2),
}
