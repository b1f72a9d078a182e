"""One Criteo record from strings to a score, beside Vowpal Wabbit's linear `predict` on one line.

Both models learn from the same log, ours with default settings, and score the same further rows.
The peer's lines are in its format already. With `ROWMILL_DATA` there is real data besides.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.suites.end_to_end import PEERS
from benchmarks.suites.streaming import criteo_shaped
from benchmarks.timing import race
from rowmill import recipes
from rowmill.recipes.settings import CRITEO_COLUMNS

ROWS, CALLS = 200_000, 2000


def logs(rows=ROWS):
    """A name, training rows, later rows, and the options of training. All values are text."""
    if data := os.environ.get("ROWMILL_DATA"):
        options = {"separator": "\t", "has_header": False, "infer_schema": False}
        files = (Path(data, "criteo", f"kaggle_{part}.tsv.gz") for part in ("train", "test"))
        yield "criteo/kaggle", *(as_text(pl.read_csv(file, **options)) for file in files), {}
    log = as_text(criteo_shaped(np.random.default_rng(0), rows + CALLS))
    yield f"{rows:,} rows of that form", log[:rows], log[rows:], {"epochs": 1}


def as_text(frame):
    return (
        frame.cast(pl.String)
        .fill_null("")
        .rename(dict(zip(frame.columns, CRITEO_COLUMNS, strict=True)))
    )


def trained(folder, log, **options):
    log.write_csv(
        path := folder / "log.tsv", separator="\t", include_header=False, quote_style="never"
    )
    recipes.train(path, format="criteo", out=folder / "model", **options)
    return folder / "model"


def line_of(record):
    """With names of one character, which are the quickest to parse."""
    return "| " + " ".join(chr(65 + i) + v for i, v in enumerate(record.values()) if v).replace(
        "|", "~"
    )


def measure(model, log, later):
    import vowpalwabbit

    peer = vowpalwabbit.Workspace("--quiet -b 24 --loss_function logistic --link logistic")
    for label, record in zip(log["label"], log.drop("label").iter_rows(named=True), strict=True):
        peer.learn(f"{2 * int(label) - 1} {line_of(record)}")
    records = later.drop("label").to_dicts()
    lines, small = list(map(line_of, records)), model.quantize(8)
    contestants = {
        "Vowpal Wabbit, linear": lambda number: peer.predict(lines[number]),
        "score": lambda number: model.score(records[number]),
        "score, 8 bits": lambda number: small.score(records[number]),
    }
    times = race(contestants, calls=len(records), rounds=7)
    return times | race(
        {"predict": lambda number: model.predict([records[number]])}, calls=4, rounds=2
    )


def run(rows=ROWS):
    if not any(PEERS.glob("pylibvw*")):
        print("skipped: Vowpal Wabbit is absent; `make bench` installs it")
        return
    sys.path.append(str(PEERS))
    for data, log, later, options in logs(rows):
        with tempfile.TemporaryDirectory() as folder:
            model = recipes.load(trained(Path(folder), log, **options))
        times = measure(model, log, later)
        for name, ms in times.items():
            yield {
                "data": data,
                "model": model.description.architecture.model,
                "call": name,
                "microseconds": 1e3 * ms,
                "speed": times["Vowpal Wabbit, linear"] / ms,
            }
