"""What the server counts, added up over its workers for Prometheus.

Each worker adds to its own array, which is a mapped file if others must read it. Prometheus' own
counters lock and pack each addition, which would take as long as scoring a record does.
"""

import bisect
import itertools
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from prometheus_client import core, generate_latest

from rowmill.io import disk

_STATUSES = (200, 400, 405, 413, 500)
_BOUNDS = (5e-5, 1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0)
# The places in an array. The buckets follow the statuses.
_ROWS, _SECONDS, _LOADED, _FAILED, _FIRST_STATUS = range(5)
_PLACES = {status: place for place, status in enumerate(_STATUSES, _FIRST_STATUS)}
_FIRST_BUCKET = _FIRST_STATUS + len(_STATUSES)
_BYTES = 8 * (_FIRST_BUCKET + len(_BOUNDS) + 1)


class Counters:
    """`folder` is the one that all workers share. A worker that has ended still counts there."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        memory: bytearray | mmap.mmap = bytearray(_BYTES)
        if folder is not None:
            with disk.replacing(path := folder / f"{os.getpid()}.counts") as draft:
                draft.write(path.read_bytes() if path.exists() else memory)
            with path.open("r+b") as file:
                memory = mmap.mmap(file.fileno(), _BYTES)
        self._counts = memoryview(memory).cast("d")

    def request(self, status: int, rows: int, seconds: float) -> None:
        counts = self._counts
        counts[_PLACES[status]] += 1
        counts[_ROWS] += rows
        counts[_SECONDS] += seconds
        counts[_FIRST_BUCKET + bisect.bisect_left(_BOUNDS, seconds)] += 1

    def reload(self, *, succeeded: bool) -> None:
        self._counts[_LOADED if succeeded else _FAILED] += 1

    def exposition(self, version: int) -> bytes:
        """Prometheus' text format. `version` is that of this worker's model."""
        files = self._folder.glob("*.counts") if self._folder else ()
        arrays = [np.fromfile(path) for path in files] or [np.array(self._counts)]
        return generate_latest(_Families(np.sum(arrays, axis=0).tolist(), version))


class _Families:
    def __init__(self, counts: list[float], version: int) -> None:
        self._counts, self._version = counts, version

    def collect(self) -> Iterator[core.Metric]:
        counts, counter = self._counts, core.CounterMetricFamily
        requests = counter("rowmill_requests", "Requests to predict, by status.", labels=["code"])
        for status, place in _PLACES.items():
            requests.add_metric([str(status)], counts[place])
        yield requests
        yield counter("rowmill_rows", "Records that were scored.", counts[_ROWS])
        below = itertools.accumulate(counts[_FIRST_BUCKET:])
        yield core.HistogramMetricFamily(
            "rowmill_request_seconds",
            "From a request's headers to its answer.",
            list(zip([*map(str, _BOUNDS), "+Inf"], below, strict=True)),
            counts[_SECONDS],
        )
        reloads = counter("rowmill_reloads", "Workers' loads of new commits.", labels=["result"])
        reloads.add_metric(["loaded"], counts[_LOADED])
        reloads.add_metric(["failed"], counts[_FAILED])
        yield reloads
        yield core.GaugeMetricFamily("rowmill_model_version", "This worker's.", self._version)
