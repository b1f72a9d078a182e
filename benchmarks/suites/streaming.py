"""`rowmill train` for an epoch on one and on ten million Criteo-shaped rows: time and memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.workloads import CRITEO_ROWS

SIZES = (1_000_000, 10_000_000)
PART = 250_000


def criteo_shaped(rng, count):
    """Skewed ids in Criteo's table sizes, counts with gaps, and a label that depends on both."""
    # The inverse of a continuous Zipf(1.05) distribution over each table.
    tops = np.array(CRITEO_ROWS, dtype=np.float64)[:, None] + 1
    ranks = ((1 - rng.random((26, count)) * (1 - tops**-0.05)) ** -20).astype(np.uint32)
    counts = rng.lognormal(2, 2, (13, count)).round()
    logits = np.sin(ranks[:8]).sum(0) / 2 + np.log1p(counts[0]) / 2 - 2.5
    counts[rng.random(counts.shape) < 0.2] = np.nan
    columns = [pl.Series(rng.logistic(size=count) < logits).cast(pl.Int8)]
    columns += [pl.Series(values, nan_to_null=True).cast(pl.Int64) for values in counts]
    for ids in ranks * np.uint32(2654435761):
        columns.append(pl.Series(np.frombuffer(ids.tobytes().hex().encode(), "S8")).cast(pl.String))
    return pl.DataFrame({str(number): column for number, column in enumerate(columns)})


def write_log(path, rows, seed=0):
    rng = np.random.default_rng(seed)
    with path.open("wb") as file:
        for _ in range(rows // PART):
            criteo_shaped(rng, PART).write_csv(file, separator="\t", include_header=False)


def measure(rows, folder):
    log, model = folder / "clicks.tsv", folder / f"model-{rows}"
    write_log(log, rows)
    command = [sys.executable, "-m", "rowmill", "train", log, "--format", "criteo", "--out", model]
    start = time.perf_counter()
    with subprocess.Popen([*command, "--epochs", "1", "--json"], stdout=subprocess.PIPE) as child:
        result = json.loads(child.stdout.read())
        usage = os.wait4(child.pid, 0)[2]
    seconds = time.perf_counter() - start
    vocabulary = pl.read_parquet(next(model.glob("vocabulary-*")), columns=["count"])
    return {
        "rows": rows,
        "file_mb": log.stat().st_size >> 20,
        "seconds": seconds,
        "fitting_rows_per_second": result["rows_per_second"],
        "auc": result["auc"],
        "table_rows": len(vocabulary),
        "weights_mb": sum(path.stat().st_size for path in model.glob("weights-*/*")) >> 20,
        "peak_mb": usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10),
    }


def run():
    with tempfile.TemporaryDirectory() as folder:
        # The smallest run shows what the libraries need, and fills the kernel cache.
        for rows in (PART, *SIZES):
            yield measure(rows, Path(folder))
