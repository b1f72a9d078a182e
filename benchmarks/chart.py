"""Draw the README's chart: `python -m benchmarks.chart build/bench/step.json docs/speed.svg`."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.workloads import WORKLOADS

COLOURS = {"RowwiseAdagrad": "#2a6f97", "AdagradW": "#e09f3e"}


def draw(results, path):
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axes = figure.subplots()
    for side, (rule, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
        ratios = {r["workload"]: r["x_fbgemm"] for r in results if r["rule"] == rule}
        places = [number + side for number in range(len(WORKLOADS))]
        bars = axes.bar(places, [ratios[name] for name in WORKLOADS], 0.4, color=colour, label=rule)
        axes.bar_label(bars, fmt="%.1fx")
    axes.axhline(1, color="0.3", linestyle=":", label="FBGEMM")
    axes.set_xticks(range(len(WORKLOADS)), WORKLOADS)
    axes.set_title("Speed of a training step, over FBGEMM's with the same rule", fontsize=11)
    axes.margins(y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rowmill"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    records = json.loads(Path(sys.argv[1]).read_text())["results"]
    draw([record for record in records if "workload" in record], sys.argv[2])
