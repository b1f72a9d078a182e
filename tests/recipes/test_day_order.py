"""Whether 01/02/2024 starts with the day is decided by its whole file."""

import datetime

import numpy as np
import polars as pl
import pytest

from rowmill import recipes
from rowmill.recipes.data import limits
from rowmill.recipes.tasks.quantities import times_of
from tests.recipes.support import chunks

# Each of the first eight is also a date of training's when its day and month change places.
EITHER = [datetime.date(2024, month, day) for month in (1, 2, 3) for day in (1, 2, 3)][1:]
DAYS = [*EITHER, datetime.date(2024, 3, 25)]


def table(days, form):
    dates = [day.strftime(form) for day in days]
    labels = [int(day.day > day.month) for day in days]
    return pl.DataFrame({"y": labels, "day": dates, "days": [f"x|{date}" for date in dates]})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("days"), table(DAYS * 30, "%m/%d/%Y")
    recipes.train(rows, label="y", bag="days", out=folder, epochs=2, search=0, model="linear")
    return recipes.load(folder)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 300)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("order", [1, -1])
def test_one_date_anywhere_in_the_file_decides(model, tmp_path, suffix, order):
    days, path = [*EITHER * 12, DAYS[-1]][::order], tmp_path / f"days.{suffix}"
    getattr(table(days, "%d/%m/%Y"), f"write_{suffix}")(path)
    np.testing.assert_allclose(model.predict(path), model.predict(table(days, "%F")), atol=1e-6)


def test_a_file_that_shows_no_order_has_trainings(model):
    files = [table(DAYS, "%d/%m/%Y"), table(EITHER * 9, "%m/%d/%Y")]
    expected = model.predict(table([*DAYS, *EITHER * 9], "%F"))
    np.testing.assert_allclose(model.predict(files), expected, atol=1e-6)


def test_times_follow_their_file_too(tmp_path):
    table(days := [*EITHER * 12, DAYS[-1]], "%d/%m/%Y").write_csv(path := tmp_path / "days.csv")
    found = np.concatenate([times_of(chunk, "day") for chunk in chunks(path, ["day"])])
    assert found.tolist() == [86400 * (day - datetime.date(1970, 1, 1)).days for day in days]
