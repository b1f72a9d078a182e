"""`rowmill serve` on one Criteo record a request, beside an empty handler on the same stack.

One worker and the load generator share the machine. The servers take short turns, and each figure
is the median over the turns. The empty handler reads the same body and answers `{}`. The model is
the first of the `scoring` suite.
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
from benchmarks.suites.scoring import logs, trained
from benchmarks.timing import Figure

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


def measure(servers, records, rounds):
    bodies = [orjson.dumps({"instances": [record]}) for record in records]
    keys = ("requests_a_second", "p50_ms", "p99_ms", "cpu_microseconds")
    for connections in (1, 16):
        turns = np.array(
            [[turn(*own, bodies, connections) for own in servers.values()] for _ in range(rounds)]
        )
        for number, name in enumerate(servers):
            named = dict(zip(keys, map(Figure, turns[:, number].T), strict=True))
            speed = Figure(turns[:, number, 0] / turns[:, 0, 0])
            yield {"server": name, "connections": connections, **named, "speed": speed}


def run(rounds=ROUNDS):
    _, log, later, options = next(logs())
    with contextlib.ExitStack() as stack:
        model = trained(Path(stack.enter_context(tempfile.TemporaryDirectory())), log, **options)
        servers = {
            "empty handler": load.running("-m", "benchmarks.load", "empty_handler"),
            "JSON, and no model": load.running("-m", "benchmarks.load", "json_handler"),
            "rowmill serve": load.serving(model),
        }
        servers = {name: stack.enter_context(server) for name, server in servers.items()}
        yield from measure(servers, later.drop("label").to_dicts(), rounds)
