"""Logs of short visits, with odd times, or with too little in them."""

import polars as pl
import pytest

from rowmill import recipes
from rowmill.recipes.tasks.retrieval import splitting
from tests.retrieval.support import ORDERED, tours
from tests.retrieval.test_time import DAY, START, fashions, log_of

WHEN, ROW = pl.col("when"), pl.int_range(pl.len())
BRIEF = {"time": "when", "epochs": 1}


def sessions(count, first=0):
    """Each visit has an id of its own, and ends before the next begins."""
    return tours(count, first, first).with_columns(when=START + 60 * (6 * first + ROW))


def label_of(model):
    return model.description.schema.label


def test_sessions_are_tested_checked_and_gated_event_by_event(train, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(splitting, "_MOST_QUERIES", 100)  # A large log validates on a sample.
    result, model = train(sessions(300), "model", test=sessions(40, 300), **ORDERED)
    assert (result["validation"]["events"], result["events"], result["users"]) == (100, 200, 40)
    assert result["recall@20"] > 0.9
    assert not caplog.text
    model.evaluate(sessions(40, 300))
    assert "`evaluate --next` says more" in caplog.text

    day = sessions(100, 400).select("user", "film", "when")
    with pytest.raises(ValueError, match="are they shuffled"):
        recipes.update(tmp_path / "model", day.with_columns(pl.col("film").shuffle(0)))
    report = recipes.update(tmp_path / "model", day, check=sessions(40, 500))
    assert report["events"] == 100
    assert min(own["recall@20"] for own in report["check"].values()) > 0.9


def test_stray_times_move_neither_the_half_life_nor_the_present(train, tmp_path):
    rows = fashions(range(60))
    clean = label_of(train(rows, **BRIEF)[1])
    strays = rows.head(20).with_columns(when=ROW % 2 * 253_402_214_400)  # the years 1970 and 9999
    label = label_of(train(pl.concat([rows, strays]), "model", **BRIEF)[1])
    assert (label.half_life, label.now) == (clean.half_life, START + 59 * DAY)
    day = fashions([60]).with_columns(WHEN + (ROW == 3) * 3650 * DAY)
    recipes.update(tmp_path / "model", day)
    assert label_of(recipes.load(tmp_path / "model")).now == START + 60 * DAY


def test_a_count_of_days_may_grow_but_not_become_seconds(train, tmp_path):
    def numbered(days):
        return fashions(days).with_columns((WHEN - START) // DAY - 29)

    train(numbered(range(30)), "model", half_life=3, **BRIEF)
    with pytest.raises(ValueError, match="another unit"):
        recipes.update(tmp_path / "model", fashions([30]))
    for day in (30, 400):
        recipes.update(tmp_path / "model", numbered([day]))
    assert label_of(recipes.load(tmp_path / "model")).now == 371


@pytest.mark.parametrize("form", ["%Y%m%d", "%Y%m%d%H%M%S"])
def test_dates_written_as_numbers_have_no_gap_at_new_year(train, form):
    rows = fashions(range(40, 55))
    written = rows.with_columns(pl.from_epoch("when").dt.to_string(form).cast(int))
    logs = [log_of(train(own, half_life="3d", **BRIEF)[1]) for own in (rows, written)]
    assert logs[1].statistics.popularity == pytest.approx(logs[0].statistics.popularity)


def test_equal_times_and_late_rows_of_weight_zero_still_leave_rows_to_validate(train):
    assert train(tours(5).with_columns(when=7), **BRIEF)[0]["chosen"]["split"] == "last"
    rows = tours(100).with_columns(weight=(WHEN < 25).cast(int))
    assert train(rows, weight="weight", **BRIEF)[0]["users"] > 0


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (tours(1).head(2), {}, "too few users .* pass --split last, --seen, --valid or"),
        (tours(1).head(2), {"split": "last", "seen": True}, "too few users .* pass --valid or"),
        (tours(50).unique("user"), {}, "no 'user' with several items"),
        (tours(50).unique("user"), {"valid": tours(50)}, "no 'user' with several items"),
    ],
)
def test_a_log_without_an_order_to_learn_gets_advice_that_applies(train, rows, options, message):
    with pytest.raises(ValueError, match=message):
        train(rows, **BRIEF | options)
