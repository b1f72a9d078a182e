"""Recall against training time on gowalla, and the top 20 for all users, beside implicit's ALS.

Both have torch's number of threads, and have done their imports. rowmill's time is that of the
whole `train`: reading the file, validating and saving too. ALS is handed its matrix, and has
settings that suit this data: 256 factors, and regularisation and alpha of 30. Its BLAS has one
thread, as its makers advise. Both leave out training's places, and are scored by the code here.
`python -m benchmarks.suites.retrieval als:10 rowmill:2 rowmill:default` runs a part.
"""

import sys
import tempfile
import time

import numpy as np
import polars as pl
import torch
from scipy import sparse
from threadpoolctl import threadpool_limits

from benchmarks.real_data import ABSENT, DATA
from benchmarks.suites.end_to_end import PEERS
from rowmill import recipes

TRAIN, TEST = (DATA / "gowalla" / f"{part}.csv.gz" for part in ("train", "test"))
RUNS = ("als:3", "rowmill:1", "als:5", "rowmill:2", "als:10", "rowmill:default", "als:20")
TOP = 20


def timed(function):
    wall, cpu = time.perf_counter(), time.process_time()
    return function(), time.perf_counter() - wall, time.process_time() - cpu


def ours(epochs):
    options = {"user": "user", "item": "place"}
    with tempfile.TemporaryDirectory() as folder:
        warm = {"user": np.arange(3000) % 200, "place": np.arange(3000) % 140}
        recipes.train(warm, out=folder, epochs=1, dim=192, **options)
        options |= {} if epochs == "default" else {"epochs": int(epochs)}
        _, *training = timed(lambda: recipes.train(TRAIN, out=folder, overwrite=True, **options))
        model = recipes.load(folder)
    top, *search = timed(lambda: model.recommend(k=TOP))
    return top.select(pl.col("user", "place").cast(int), "rank"), training, search


def als(iterations):
    sys.path.append(str(PEERS))
    from implicit.cpu.als import AlternatingLeastSquares

    pairs = pl.read_csv(TRAIN).to_numpy()
    matrix = sparse.csr_matrix((np.ones(len(pairs), np.float32), tuple(pairs.T)))
    users, threads = np.arange(matrix.shape[0]), torch.get_num_threads()
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(
            256, 30, 30, iterations=int(iterations), num_threads=threads, random_state=0
        )
        _, *training = timed(lambda: model.fit(matrix, show_progress=False))
        (places, _), *search = timed(lambda: model.recommend(users, matrix, N=TOP))
    ranks = np.tile(np.arange(1, TOP + 1), len(users))
    top = pl.DataFrame({"user": users.repeat(TOP), "place": places.ravel(), "rank": ranks})
    return top.cast(int), training, search


def scores(top):
    gains = 1 / np.log2(np.arange(TOP) + 2)
    test = pl.read_csv(TEST).join(top, ["user", "place"], "left")
    users = test.group_by("user").agg(
        wanted=pl.len(), hits=pl.count("rank"), gain=(1 / (pl.col("rank") + 1).log(2)).sum()
    )
    ideal = gains.cumsum()[np.minimum(users["wanted"], TOP) - 1]
    return {
        "recall@20": (users["hits"] / users["wanted"]).mean(),
        "ndcg@20": (users["gain"] / ideal).mean(),
    }


def run(runs=RUNS):
    if not DATA.is_dir():
        print(ABSENT)
        return
    for name, passes in (own.split(":") for own in runs):
        top, training, search = {"als": als, "rowmill": ours}[name](passes)
        names = ("training s", "training CPU s", "top 20 s", "top 20 CPU s")
        times = dict(zip(names, [*training, *search], strict=True))
        yield {"contestant": name, "passes": passes, **scores(top), **times}


if __name__ == "__main__":
    for record in run(sys.argv[1:] or RUNS):
        print(record, flush=True)
