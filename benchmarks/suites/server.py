"""`rowmill serve` on one Criteo record a request, beside an empty handler on the same stack.

One worker and the load generator share the machine. The two servers take short turns, and each
figure is the median over the turns. The empty handler reads the same body and answers `{}`.
"""

import contextlib
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import orjson
import psutil

from benchmarks import load
from benchmarks.suites.scoring import ROWS, logs, trained

REQUESTS, ROUNDS = 2000, 9


def turn(process, port, bodies, connections):
    """Requests a second, p50 and p99 in milliseconds, and the server's microseconds a request."""
    with contextlib.closing(load.replies(port, bodies, connections)) as replies:
        list(itertools.islice(replies, 100))
        started, used = time.perf_counter(), sum(psutil.Process(process.pid).cpu_times()[:2])
        got = list(itertools.islice(replies, REQUESTS))
        seconds = time.perf_counter() - started
        used = sum(psutil.Process(process.pid).cpu_times()[:2]) - used
    assert {reply.status for reply in got} == {200}
    p50, p99 = 1e3 * np.percentile([reply.seconds for reply in got], [50, 99])
    return REQUESTS / seconds, p50, p99, 1e6 * used / REQUESTS


def measure(folder, records):
    bodies = [orjson.dumps({"instances": [record]}) for record in records]
    with load.running("-m", "benchmarks.load") as empty, load.serving(folder) as served:
        for connections in (1, 16):
            turns = [
                [turn(*own, bodies, connections) for own in (empty, served)] for _ in range(ROUNDS)
            ]
            ratios = np.median([[1, ours[0] / theirs[0]] for theirs, ours in turns], axis=0)
            names = ("empty handler", "rowmill serve")
            for name, figures, ratio in zip(
                names, np.median(turns, axis=0).tolist(), ratios, strict=True
            ):
                keys = ("requests_a_second", "p50_ms", "p99_ms", "cpu_microseconds")
                yield {
                    "server": name,
                    "connections": connections,
                    **dict(zip(keys, figures, strict=True)),
                    "speed": float(ratio),
                }


def run(rows=ROWS):
    for data, log, later, options in logs(rows):
        with tempfile.TemporaryDirectory() as folder:
            model = trained(Path(folder), log, **options)
            for record in measure(model, later.drop("label").to_dicts()):
                yield {"data": data, **record}
