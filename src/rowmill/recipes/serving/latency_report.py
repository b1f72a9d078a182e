"""Latency figures, and the forms in which they are shown and saved."""

import csv
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np

_STATISTICS = ("mean_ms", "std_ms", "p50_ms", "p90_ms", "p95_ms", "p99_ms", "max_ms")


class Timing(TypedDict):
    """Times are in milliseconds a request, and `throughput` is in samples a second."""

    iterations: int
    mean_ms: float
    std_ms: float
    p50_ms: float
    p90_ms: float
    p95_ms: float
    p99_ms: float
    max_ms: float
    throughput: float


class LatencyResult(Timing):
    precision: str
    threads: int
    batch_size: int


def summarize(seconds: np.ndarray, batch_size: int) -> Timing:
    """Each percentile is a time that was measured: the least that this share stayed within."""
    ms = seconds * 1e3
    p50, p90, p95, p99 = np.percentile(ms, (50, 90, 95, 99), method="inverted_cdf").tolist()
    return {
        "iterations": len(ms),
        "mean_ms": float(ms.mean()),
        "std_ms": float(ms.std()),
        "p50_ms": p50,
        "p90_ms": p90,
        "p95_ms": p95,
        "p99_ms": p99,
        "max_ms": float(ms.max()),
        "throughput": batch_size / float(seconds.mean()),
    }


@dataclass(frozen=True, repr=False)
class LatencyReport:
    """This has a result for each precision, thread count and batch size. Print it for a table."""

    results: list[LatencyResult]

    def __repr__(self) -> str:
        titles = [name.removesuffix("_ms") for name in _STATISTICS]
        rows = [["precision", "threads", "batch", *titles, "samples/s"]]
        for result in self.results:
            setting = [result["precision"], str(result["threads"]), str(result["batch_size"])]
            times = [f"{result.get(name):.3f}" for name in _STATISTICS]
            rows.append([*setting, *times, f"{result['throughput']:,.0f}"])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.rjust, row, widths)) for row in rows)
        return "\n".join([*lines, "Times are in milliseconds a request."])

    def to_json(self) -> str:
        return json.dumps({"results": self.results})

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        with open(path, "w", newline="") as file:
            writer = csv.DictWriter(file, list(self.results[0]))
            writer.writeheader()
            writer.writerows(self.results)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw latency and throughput against batch size, in the format of the path's suffix."""
        from matplotlib.figure import Figure  # pyplot would choose a backend for the whole process

        check_plot_path(Path(path))
        figure = Figure(figsize=(10, 4), layout="constrained")
        times, rates = figure.subplots(1, 2)
        series: dict[str, list[LatencyResult]] = {}
        for r in sorted(self.results, key=lambda r: r["batch_size"]):
            series.setdefault(f"{r['precision']}, {r['threads']} thread(s)", []).append(r)
        for label, points in series.items():
            sizes = [r["batch_size"] for r in points]
            (line,) = times.plot(sizes, [r["p50_ms"] for r in points], "o-")
            times.plot(sizes, [r["p99_ms"] for r in points], "^:", color=line.get_color())
            rates.plot(sizes, [r["throughput"] for r in points], "o-", label=label)
        for axes, title in (
            (times, "p50 (solid) and p99 (dotted), ms"),
            (rates, "samples a second"),
        ):
            axes.set(xscale="log", xlabel="batch size", title=title, ylim=0)
            axes.set_xticks(sizes, map(str, sizes))
            axes.minorticks_off()
            axes.grid(alpha=0.3)
        rates.legend()
        figure.savefig(path)


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"a plot's name must end in .png, .svg or .pdf, unlike {path}")
