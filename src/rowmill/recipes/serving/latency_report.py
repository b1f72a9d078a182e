"""Latency figures, and the forms in which they are shown and saved."""

import csv
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_PERCENTILES = (50, 90, 95, 99)


def summarize(seconds: np.ndarray, batch_size: int) -> dict[str, Any]:
    """Each percentile is a time that was measured: the least that this share stayed within."""
    ms = seconds * 1e3
    levels = np.percentile(ms, _PERCENTILES, method="inverted_cdf")
    return {
        "iterations": len(ms),
        "mean_ms": float(ms.mean()),
        "std_ms": float(ms.std()),
        **{f"p{p}_ms": float(level) for p, level in zip(_PERCENTILES, levels, strict=True)},
        "max_ms": float(ms.max()),
        "throughput": batch_size / float(seconds.mean()),
    }


@dataclass(frozen=True, repr=False)
class LatencyReport:
    """`results` has a dict for each precision, thread count and batch size. Print it for a table.

    Times are in milliseconds a request, and `throughput` is in samples a second.
    """

    results: list[dict[str, Any]]

    def __repr__(self) -> str:
        times = [name for name in self.results[0] if name.endswith("_ms")]
        rows = [["precision", "threads", "batch", *(name[:-3] for name in times), "samples/s"]]
        for r in self.results:
            setting = [r["precision"], str(r["threads"]), str(r["batch_size"])]
            rows.append(
                [*setting, *(f"{r[name]:.3f}" for name in times), f"{r['throughput']:,.0f}"]
            )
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
        series: dict[str, list[dict[str, Any]]] = {}
        for r in sorted(self.results, key=lambda r: r["batch_size"]):
            series.setdefault(f"{r['precision']}, {r['threads']} thread(s)", []).append(r)
        for label, points in series.items():
            sizes, p50, p99, throughput = (
                [r[name] for r in points]
                for name in ("batch_size", "p50_ms", "p99_ms", "throughput")
            )
            (line,) = times.plot(sizes, p50, "o-")
            times.plot(sizes, p99, "^:", color=line.get_color())
            rates.plot(sizes, throughput, "o-", label=label)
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
