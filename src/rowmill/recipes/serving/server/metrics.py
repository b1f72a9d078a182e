"""The server's Prometheus metrics."""

from pathlib import Path

import prometheus_client as prometheus
from prometheus_client.multiprocess import MultiProcessCollector

# prometheus-client reads this variable when it is imported. If it names a folder, each process
# keeps its values in files there, and any of them can report the sums.
FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
CONTENT_TYPE = prometheus.CONTENT_TYPE_PLAIN_0_0_4.encode()

_STATUSES = (200, 400, 403, 404, 405, 413, 415, 500)
_BUCKETS = (5e-5, 1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0)


class Metrics:
    """One worker's counters.

    Args:
        version: The version of the model that the worker starts with.
        folder: The folder that `FOLDER_VARIABLE` names, or None for a lone worker.
    """

    def __init__(self, version: int, folder: Path | None) -> None:
        prometheus.disable_created_metrics()  # The multiprocess mode does not have them either.
        self._registry = own = prometheus.CollectorRegistry()
        requests = prometheus.Counter(
            "rowmill_requests", "Requests to predict, by status.", ["code"], registry=own
        )
        self._requests = {status: requests.labels(status) for status in _STATUSES}
        self._rows = prometheus.Counter("rowmill_rows", "Records that were scored.", registry=own)
        self._seconds = prometheus.Histogram(
            "rowmill_request_seconds",
            "The time from a request's headers to its answer.",
            buckets=_BUCKETS,
            registry=own,
        )
        reloads = prometheus.Counter(
            "rowmill_reloads", "Workers' loads of new versions.", ["result"], registry=own
        )
        self._loaded, self._failed = reloads.labels("loaded"), reloads.labels("failed")
        self._version = prometheus.Gauge(
            "rowmill_model_version",
            "The oldest version that a worker serves.",
            multiprocess_mode="livemin",
            registry=own,
        )
        self._version.set(version)
        if folder is not None:
            self._registry = prometheus.CollectorRegistry()
            MultiProcessCollector(self._registry, str(folder))

    def count_request(self, status: int, rows: int, seconds: float) -> None:
        self._requests[status].inc()
        self._rows.inc(rows)
        self._seconds.observe(seconds)

    def count_reload(self, version: int | None) -> None:
        """Count the load of a new version. None stands for one that failed."""
        if version is None:
            self._failed.inc()
        else:
            self._loaded.inc()
            self._version.set(version)

    def exposition(self) -> bytes:
        """Return all workers' values in Prometheus' text format."""
        return prometheus.generate_latest(self._registry)
