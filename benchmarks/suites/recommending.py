"""A recommender's request beside implicit's, and how training and updates grow with the log.

The logs are made up: each user keeps near one place in the catalogue, by Zipf's law. A request
has 20 items of history from a stranger and allows a fifth of 25,000 items. implicit gets its matrix
row and its list of items ready made, and 64 factors, as rowmill has. All is on one thread.
"""

import tempfile
import time

import numpy as np
import polars as pl
import torch
from scipy import sparse
from threadpoolctl import threadpool_limits

from benchmarks.footprint import footprint, in_fresh_process
from benchmarks.suites.retrieval import import_als
from benchmarks.timing import race
from rowmill import recipes

ITEMS, HISTORY, CALLS = 25_000, 20, 50
SIZES = ((200_000, ITEMS), (2_000_000, ITEMS), (2_000_000, 1_000_000))  # events and items


def made_up(events, items, seed=0):
    rng = np.random.default_rng(seed)
    users = np.arange(events) // HISTORY
    homes = rng.integers(items, size=users[-1] + 1)
    ids = (homes[users] + rng.zipf(1.3, events) % items) % items
    ids[rng.permutation(events)[:items]] = np.arange(min(items, events))
    return pl.DataFrame(
        {"user": users, "item": ids, "shelf": ids % 5, "when": rng.random(events) + seed}
    )


def requests(als):
    log, contestants = made_up(200_000, ITEMS), {}
    histories = log["item"].to_numpy().reshape(-1, HISTORY)[:CALLS].tolist()
    records = [{"history": list(map(str, own)), "where": {"shelf": 0}} for own in histories]
    for name, column in (("rowmill, --time", "when"), ("rowmill", None)):
        with tempfile.TemporaryDirectory() as folder:
            options = {"item": "item,shelf", "categorical": "shelf", "time": column, "epochs": 1}
            recipes.train(log, user="user", out=folder, **options)
            contestants[name] = lambda n, score=recipes.load(folder).score: score(records[n])  # noqa: B008
    matrix = sparse.csr_matrix(
        (np.ones(len(log), np.float32), tuple(log["user", "item"].to_numpy().T))
    )
    model = als(64, iterations=1, num_threads=1)
    model.fit(matrix, show_progress=False)
    rows, allowed = [matrix[n] for n in range(CALLS)], np.arange(0, ITEMS, 5)
    contestants["implicit"] = lambda n: model.recommend(
        0, rows[n], recalculate_user=True, items=allowed
    )
    contestants["implicit, no filter"] = lambda n: model.recommend(
        0, rows[n], recalculate_user=True
    )
    for name, figure in race(contestants, calls=CALLS, rounds=7).items():
        yield {"contestant": name, "request ms": figure}


def growth(events, items):
    """One epoch, and then an update with 20,000 events."""
    torch.set_num_threads(1)
    log, day = made_up(events, items), made_up(20_000, ITEMS, seed=1)
    with tempfile.TemporaryDirectory() as folder:
        options = {"user": "user", "item": "item", "time": "when", "epochs": 1, "overwrite": True}
        recipes.train(made_up(2000, 100), out=folder, **options)
        with footprint() as cost:
            start = time.process_time()
            recipes.train(log, out=folder, **options)
            trained = time.process_time()
        recipes.update(folder, day, force=True)
    seconds = {"training CPU s": trained - start, "update CPU s": time.process_time() - trained}
    return {"events": events, "items": items, **seconds, "peak MB": cost.peak >> 20}


def run():
    torch.set_num_threads(1)
    als = import_als()
    with threadpool_limits(1):
        yield from requests(als)
    for size in SIZES:
        yield in_fresh_process(growth, *size)
