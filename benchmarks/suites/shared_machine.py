"""One training for each core, all at once, beside one alone.

The trainings start from the command, and from Python with torch loaded already. The small one
searches, and its steps are too short for threads; the large one makes one pass in large batches.
`slowdown` is the time until all have ended over that of one alone, and should be at most 2.
`same_result` says whether every run gave the same validation loss, to the last bit.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.suites.streaming import criteo_shaped
from benchmarks.timing import Figure
from rowmill.cpu.topology import read_machine

ROUNDS = 3
SIZES = {"small": (10_000, 30), "large": (500_000, 1)}  # rows, and the most epochs
IN_PYTHON = """
import json, sys, torch
from rowmill import recipes
data, epochs, out = sys.argv[1:]
print(json.dumps(recipes.train(data, format="criteo", epochs=int(epochs), out=out, overwrite=True)))
"""


def command(start, data, epochs, out):
    if start == "python":
        return [sys.executable, "-c", IN_PYTHON, data, str(epochs), out]
    options = ["--format", "criteo", "--epochs", str(epochs), "--overwrite", "--json"]
    return [sys.executable, "-m", "rowmill", "train", data, *options, "--out", out]


def at_once(commands):
    """Return the seconds until all have ended, and their losses. They get the default threads."""
    environ = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "GOMP_", "MKL_"))}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    started = time.perf_counter()
    processes = [subprocess.Popen(own, env=environ, **streams) for own in commands]
    printed = [process.communicate()[0] for process in processes]
    return time.perf_counter() - started, {json.loads(own)["logloss"] for own in printed}


def measure(folder, size, start, rounds):
    (rows, epochs), data, copies = SIZES[size], folder / f"{size}.tsv", read_machine().threads
    frame = criteo_shaped(np.random.default_rng(0), rows)
    frame.write_csv(data, separator="\t", include_header=False)
    commands = [command(start, data, epochs, folder / f"model-{n}") for n in range(copies)]
    _, losses = at_once(commands[:1])  # fills the kernel cache
    alone, together = [], []
    for _ in range(rounds):
        for times, running in ((alone, commands[:1]), (together, commands)):
            seconds, own = at_once(running)
            times.append(seconds)
            losses |= own
    return {
        "training": size,
        "from": start,
        "copies": copies,
        "alone_seconds": Figure(alone),
        "together_seconds": Figure(together),
        "slowdown": Figure(together) / Figure(alone),
        "same_result": len(losses) == 1,
    }


def run(rounds=ROUNDS):
    with tempfile.TemporaryDirectory() as folder:
        for size, start in itertools.product(SIZES, ("command", "python")):
            yield measure(Path(folder), size, start, rounds)
