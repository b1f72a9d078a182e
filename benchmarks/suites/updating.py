"""`update` with movietweetings' rows 80,000 to 90,000, beside training anew on all 90,000.

Both have default settings and are scored on the last 10,000 rows. Times are those of the calls, in
a process that has made each once before. Figures are means over the seeds. Needs `ROWMILL_DATA`.
"""

import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from rowmill import recipes

SEEDS = (0, 1, 2)
WAYS = ("the first 80,000 rows", "updated", "trained anew")


def measure(folder, seed):
    def timed(function, *arguments, **options):
        started = time.perf_counter()
        function(*arguments, **options)
        return time.perf_counter() - started

    options = {"label": "liked", "time": "timestamp", "seed": seed, "overwrite": True}
    old, updated, anew = (folder / name for name in WAYS)
    seconds = [timed(recipes.train, folder / "first.csv", out=old, **options)]
    shutil.rmtree(updated, ignore_errors=True)
    recipes.update(shutil.copytree(old, updated), folder / "next.csv")
    shutil.rmtree(updated)
    seconds.append(timed(recipes.update, shutil.copytree(old, updated), folder / "next.csv"))
    seconds.append(
        timed(recipes.train, [folder / "first.csv", folder / "next.csv"], out=anew, **options)
    )
    scores = [recipes.load(model).evaluate(folder / "last.csv") for model in (old, updated, anew)]
    return [(s["auc"], s["logloss"], own) for s, own in zip(scores, seconds, strict=True)]


def run(seeds=SEEDS):
    if not (data := os.environ.get("ROWMILL_DATA")):
        print("skipped: ROWMILL_DATA does not name the folder of real data")
        return
    ratings = pl.read_csv(Path(data, "movietweetings", "ratings.csv.gz"), infer_schema=False)
    with tempfile.TemporaryDirectory() as name:
        parts = {
            "first": ratings[:80_000],
            "next": ratings[80_000:90_000],
            "last": ratings[90_000:],
        }
        for part, rows in parts.items():
            rows.write_csv(Path(name, f"{part}.csv"))
        means = np.mean([measure(Path(name), seed) for seed in seeds], axis=0).tolist()
    for way, (auc, logloss, seconds) in zip(WAYS, means, strict=True):
        share = seconds / means[-1][2]
        yield {
            "model": way,
            "auc": auc,
            "logloss": logloss,
            "seconds": seconds,
            "time_share": share,
        }
