"""The quality of recommendations on public logs, beside implicit's ALS, on one thread.

rowmill's time is that of the whole `train`, with validating and saving. ALS is handed its matrix,
and gets the better of two settings on the test rows themselves. Both rank the whole catalogue, and
the code here scores their lists. `python -m benchmarks.suites.retrieval grocer beauty` runs a part.
"""

import sys
import tempfile
import time

import numpy as np
import polars as pl
import torch
from scipy import sparse
from threadpoolctl import threadpool_limits

from benchmarks.logs import LOGS
from benchmarks.real_data import ABSENT, DATA
from benchmarks.suites.end_to_end import PEERS
from benchmarks.timing import Figure
from rowmill import recipes

# Factors, regularisation and alpha. The first suits Gowalla, and the second small logs.
ALS_SETTINGS, ALS_ITERATIONS = ((256, 30, 30), (64, 30, 10)), 5
FEW_QUERIES = 2000  # With fewer, the seed moves the third digit, so three are tried.


def timed(function):
    start = time.process_time()
    return function(), time.process_time() - start


def cases(log):
    """Each query's user, its history besides training's, and the items that it wants."""
    user, item = log.options["user"], log.options["item"]
    test = log.test if log.options.get("seen") else log.test.join(log.train, [user, item], "anti")
    histories = test.group_by(user, maintain_order=True).agg(item).rows()
    if log.by_event:
        return [(u, own[:n], {own[n]}) for u, own in histories for n in range(1, len(own))]
    return [(u, [], set(own)) for u, own in histories]


def ours(log, queries, seed):
    with tempfile.TemporaryDirectory() as folder:
        _, seconds = timed(lambda: recipes.train(log.train, out=folder, seed=seed, **log.options))
        model = recipes.load(folder)
    records = [{log.options["user"]: user, "history": history} for user, history, _ in queries]
    answers, search = timed(lambda: model.score(records, top=log.top))
    return [list(map(int, answer["items"])) for answer in answers], seconds, search


def import_als():
    """It loads a BLAS of its own, which only a later limit on threads reaches."""
    sys.path.append(str(PEERS))
    from implicit.cpu.als import AlternatingLeastSquares

    return AlternatingLeastSquares


def als(log, queries, factors, regularisation, alpha):
    users, items = (log.train[log.options[side]].to_numpy() for side in ("user", "item"))
    (users, rows), (items, columns) = (
        np.unique(own, return_inverse=True) for own in (users, items)
    )
    matrix = sparse.csr_matrix((np.ones(len(rows), np.float32), (rows, columns)))
    model = import_als()(
        factors, regularisation, alpha, iterations=ALS_ITERATIONS, num_threads=1, random_state=0
    )
    _, seconds = timed(lambda: model.fit(matrix, show_progress=False))
    asked = users.searchsorted([user for user, _, _ in queries]).clip(max=len(users) - 1)
    histories = matrix[asked]
    if log.by_event:
        pairs = np.array([(n, item) for n, (_, own, _) in enumerate(queries) for item in own]).T
        places = pairs[0], items.searchsorted(pairs[1])
        histories = sparse.csr_matrix(
            (np.ones(pairs.shape[1], np.float32), places), histories.shape
        )
    options = {
        "filter_already_liked_items": not log.options.get("seen"),
        "recalculate_user": log.by_event,
    }
    (found, _), search = timed(lambda: model.recommend(asked, histories, log.top, **options))
    return items[found].tolist(), seconds, search


def scores(log, queries, lists, seconds, search):
    gains, found = 1 / np.log2(np.arange(log.top) + 2), []
    for (_, _, wanted), items in zip(queries, lists, strict=True):
        ranks = [rank for rank, item in enumerate(items) if item in wanted]
        ndcg = gains[ranks].sum() / gains[: len(wanted)].sum()
        found.append((len(ranks) / len(wanted), ndcg, 1 / (ranks[0] + 1) if ranks else 0.0))
    means = pl.DataFrame(found, ["recall", "ndcg", "mrr"], orient="row").mean().row(0, named=True)
    return {"top": log.top, **means, "training CPU s": seconds, "lists CPU s": search}


def run(names=tuple(LOGS)):
    if not DATA.is_dir():
        print(ABSENT)
        return
    torch.set_num_threads(1)
    import_als()
    with threadpool_limits(1):
        for name in names:
            log = LOGS[name]()
            queries = cases(log)
            seeds = range(3 if len(queries) < FEW_QUERIES else 1)
            runs = [scores(log, queries, *ours(log, queries, seed)) for seed in seeds]
            figures = {key: Figure([run[key] for run in runs]) for key in runs[0]}
            yield {"log": name, "contestant": "rowmill", **figures, "top": log.top}
            if "epochs" not in log.options:
                tried = (scores(log, queries, *als(log, queries, *own)) for own in ALS_SETTINGS)
                yield {
                    "log": name,
                    "contestant": "ALS",
                    **max(tried, key=lambda own: own["recall"]),
                }


if __name__ == "__main__":
    for record in run(sys.argv[1:] or LOGS):
        print(record, flush=True)
