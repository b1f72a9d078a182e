"""What default updates do to the test loss on four real data sets, beside training anew.

Each base model is trained once, and every update starts from a copy of it. Changes are in percent
of the base model's test loss. The suite also feeds the same new rows as thirty days in a row, and
counts the spoilt copies of them that are refused. Times are CPU seconds. Needs `ROWMILL_DATA`.
"""

import logging
import shutil
import tempfile
import time
from pathlib import Path

import polars as pl

from benchmarks.real_data import ABSENT, DATA
from rowmill import recipes

SIZES, DAYS = (1, 10, 1025), 30
DRAWS = 3  # different updates of each small size, of which the worst is reported


def _rows(name):
    return pl.read_csv(DATA / name, infer_schema=False)


def _split(folder, suffix, first, count):
    """These files are sorted by label, or in blocks of one label, so they are shuffled."""
    rows = _rows(f"{folder}/train{suffix}").sample(fraction=1, shuffle=True, seed=0)
    return rows[:first], rows[first : first + count], _rows(f"{folder}/test{suffix}")


def problems():
    """Yield each name, its rows for training, updating and testing, and the options."""
    yield "amazon-access", _split("amazon-access", ".csv.gz", 22_000, 4000), {"label": "ACTION"}
    regression = {"label": "rating", "task": "regression"}
    yield "insteval", _split("insteval", ".csv.gz", 50_000, 8000), regression
    ratings = _rows("movietweetings/ratings.csv.gz")
    by_time = ratings[:80_000], ratings[80_000:90_000], ratings[90_000:]
    yield "movietweetings", by_time, {"label": "liked", "time": "timestamp"}
    text = {"label": "category", "text": "text"}
    yield "banking77", _split("banking77", ".csv", 7000, 3000), text


def spoilt(rows, options):
    """Return the ways in which a day can go wrong for this label."""
    label = pl.col(name := options["label"])
    values = rows[name].unique().sort()
    days = [
        rows.with_columns(label.mode().first()),
        rows.with_columns(label.replace(values, values.reverse())),
        rows.with_columns(label.shuffle(0)),
    ]
    if options.get("task") == "regression":
        days.append(rows.with_columns(label.cast(float) * 2))
    elif len(values) == 2:
        days.append(rows.filter((label == "1") | (pl.int_range(pl.len()) % 10 == 0)))
    return days


def _passes(folder, rows, **options):
    try:
        recipes.update(folder, rows, **options)
    except ValueError as error:
        if "refused" not in str(error):
            raise
        return False
    return True


def _timed(function, *arguments, **options):
    started = time.process_time()
    function(*arguments, **options)
    return time.process_time() - started


def measure(work, rows, options):
    (first, new, test), base, copy = rows, work / "base", work / "copy"
    recipes.train(first, out=base, **options)
    objective = "rmse" if options.get("task") == "regression" else "logloss"
    before = recipes.load(base).evaluate(test)[objective]

    def fresh():
        shutil.rmtree(copy, ignore_errors=True)
        return shutil.copytree(base, copy)

    def change():
        return 100 * (recipes.load(copy).evaluate(test)[objective] / before - 1)

    record = {"loss": before}
    for size in SIZES:
        changes = []
        for draw in range(DRAWS):
            recipes.update(fresh(), new.slice(draw * (len(new) - size) // (DRAWS - 1), size))
            changes.append(change())
        record[f"worst_of_{size}"] = max(changes)
    record["update_seconds"], record["all_new_rows"] = (
        _timed(recipes.update, fresh(), new),
        change(),
    )
    fresh()
    days = [new[len(new) * n // DAYS : len(new) * (n + 1) // DAYS] for n in range(DAYS)]
    record["days_passed"], record["after_days"] = sum(_passes(copy, own) for own in days), change()
    refused = [not _passes(base, own, dry_run=True) for own in spoilt(new, options)]
    record["bad_days_refused"] = f"{sum(refused)} of {len(refused)}"
    seconds = _timed(recipes.train, [first, new], out=copy, overwrite=True, **options)
    return record | {"anew_seconds": seconds, "anew": change()}


def run():
    if not DATA.is_dir():
        print(ABSENT)
        return
    logging.getLogger("rowmill").setLevel(logging.ERROR)
    for name, rows, options in problems():
        with tempfile.TemporaryDirectory() as work:
            yield {"data": name, **measure(Path(work), rows, options)}
