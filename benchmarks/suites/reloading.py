"""`rowmill serve` under steady load through 20 updates, of which every third is killed.

Each update is a process that has imported rowmill before its turn. A kill comes a random time after
it has begun to write. Every answer, of four records, is compared with `predict` of the version that
it names. Memory is the workers' own, without the mapped files, once each has taken an update up.
"""

import contextlib
import itertools
import multiprocessing
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import orjson
import psutil

from benchmarks import load
from benchmarks.suites.scoring import as_text, trained
from benchmarks.suites.streaming import criteo_shaped
from rowmill import recipes
from rowmill.recipes.tasks import catalogue

UPDATES, ROWS, DAY = 20, 100_000, 2000
PAUSE = 0.004  # between requests, which leaves the updates a core


def steady_load(port, bodies, replies, stop):
    with contextlib.closing(load.replies(port, bodies, connections=8)) as stream:
        while not stop.wait(PAUSE):
            replies.append(next(stream))


def update(context, folder, path, kill_after):
    """Returns whether the update was killed before it had ended."""
    before, process = (
        set(os.listdir(folder)),
        context.Process(target=recipes.update, args=(folder, path)),
    )
    process.start()
    if kill_after is not None:
        while process.is_alive() and set(os.listdir(folder)) <= before:
            time.sleep(0.002)
        time.sleep(kill_after)
        process.kill()
    process.join()
    assert process.exitcode == 0 or kill_after is not None
    return process.exitcode != 0


def memory(server):
    """In megabytes for a worker: its own, the model's mapped pages, and its share of those."""
    parent = psutil.Process(server.pid)
    workers = [p for p in parent.children() if "spawn_main" in " ".join(p.cmdline())] or [parent]
    figures = []
    for maps in (worker.memory_maps() for worker in workers):
        tables = [area for area in maps if ".safetensors" in area.path]
        own = sum(area.anonymous for area in maps)
        figures.append([own, sum(area.rss for area in tables), sum(area.pss for area in tables)])
    return (np.mean(figures, axis=0) / 1e6).tolist()


def measure(folder, workers, updates):
    rng = np.random.default_rng(0)
    log = as_text(criteo_shaped(rng, ROWS + DAY * updates))
    model, records = (
        trained(folder, log[:ROWS], epochs=1),
        log[ROWS:].drop("label").sample(400, seed=0),
    )
    bodies = [orjson.dumps({"instances": part.to_dicts()}) for part in records.iter_slices(4)]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["rowmill.recipes.training.updating.run"])
    expected, replies, stop, sizes, killed = {}, [], threading.Event(), [], 0

    def await_version():
        if (version := catalogue.read(model).version) not in expected:
            expected[version] = recipes.load(model).predict(records)["probability"].to_numpy()
            while not (replies and {reply.version for reply in replies[-24:]} == {version}):
                assert not loading.done(), loading.exception()
                time.sleep(0.05)
            sizes.append(memory(server))

    with (
        load.serving(model, "--workers", workers, "--mmap") as (server, port),
        ThreadPoolExecutor() as threads,
    ):
        loading = threads.submit(steady_load, port, bodies, replies, stop)
        try:
            await_version()
            for day, rows in enumerate(log[ROWS:].iter_slices(DAY)):
                rows.write_csv(
                    path := folder / "day.tsv",
                    separator="\t",
                    include_header=False,
                    quote_style="never",
                )
                killed += update(
                    context, model, path, rng.uniform(0, 0.15) if day % 3 == 1 else None
                )
                await_version()
        finally:
            stop.set()
        loading.result()

    def error(reply):
        got = [answer["probability"] for answer in orjson.loads(reply.body)["predictions"]]
        return abs(expected[reply.version][4 * reply.request :][:4] - got).max()

    errors = [error(reply) for reply in replies if reply.status == 200]
    yield {
        "workers": workers,
        "updates": updates,
        "killed": killed,
        "versions": len({reply.version for reply in replies}),
        "requests": len(replies),
        "failed": len(replies) - len(errors),
        "largest_error": float(max(errors)),
        "least_change": min(
            float(abs(a - b).max()) for a, b in itertools.pairwise(expected.values())
        ),
    }
    for reloads in sorted({0, *range(1, len(sizes), 3), len(sizes) - 1}):
        names = ("own_mb", "mapped_mb", "share_of_mapped_mb")
        yield {"reloads": reloads, **dict(zip(names, sizes[reloads], strict=True))}


def run(workers=2, updates=UPDATES):
    with tempfile.TemporaryDirectory() as folder:
        yield from measure(Path(folder), workers, updates)
