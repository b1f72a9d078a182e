"""`rowmill train` and `predict` from start to exit on Criteo-form rows, beside Vowpal Wabbit.

Vowpal Wabbit gets a file that is already in its format, and the best of the settings below: the
spelling of counts and the learning rate with the lowest loss on validation rows, and the quickest
way to run. The commands take turns, and each time is the median. Log loss is on further test rows.
`python -m benchmarks.suites.end_to_end ROWS ROUNDS` runs another size.
Leave OMP_PROC_BIND unset: it would tie this process, and every command it starts, to one core.
"""

import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.suites.streaming import PART, criteo_shaped
from benchmarks.timing import Figure

ROWS, ROUNDS = 3_000_000, 3
PEERS = Path(os.environ.get("ROWMILL_PEERS", Path(__file__).parents[2] / "build" / "peers"))
# The package's own entry point imports NumPy and more, none of which the run needs.
PEER = "import sys, pylibvw; vw = pylibvw.vw(sys.argv[1:]); vw.run_parser(); vw.finish()"
COUNTS = {
    "binned": lambda i: f"{chr(64 + i)}" + (2 * pl.nth(i).log1p()).cast(pl.Int8).cast(pl.String),
    "logarithms": lambda i: f"{chr(64 + i)}:" + pl.nth(i).log1p().round(2).cast(pl.String),
}
RATES = (0.2, 0.5, 1.0)
MODES = ((), ("--example_queue_limit", 4096))


def write(path, rows, seed, spellings):
    """The log as Criteo writes it, and in the peer's format with each spelling of the counts."""
    rng, labels = np.random.default_rng(seed), []
    for _ in range(rows // PART):
        frame = criteo_shaped(rng, PART)
        labels.append(frame["0"].to_numpy())
        with path.with_suffix(".tsv").open("ab") as file:
            frame.write_csv(file, separator="\t", include_header=False)
        for spelling in spellings:
            words = [2 * pl.nth(0) - 1, pl.lit("|"), *map(COUNTS[spelling], range(1, 14))]
            words += [chr(83 + i) + pl.nth(i) for i in range(14, 40)]
            lines = frame.select(pl.concat_str(words, separator=" ", ignore_nulls=True))
            with path.with_suffix(f".{spelling}").open("ab") as file:
                lines.write_csv(file, include_header=False, quote_style="never")
    return np.concatenate(labels)


def seconds_of(*arguments, **options):
    """By the clock, and on the processors."""
    command, before = [sys.executable, *map(str, arguments)], os.times()
    subprocess.run(command, check=True, capture_output=True, **options)
    _, _, user, system, elapsed = np.subtract(os.times(), before).tolist()
    return elapsed, user + system


def rowmill(*arguments):
    return seconds_of("-m", "rowmill", *arguments)


def peer(*arguments):
    return seconds_of(
        "-c", PEER, "--quiet", *arguments, env=os.environ | {"PYTHONPATH": str(PEERS)}
    )


def peer_train(data, model, rate, mode=()):
    return peer("-d", data, "--loss_function", "logistic", "-b", 24, "-l", rate, "-f", model, *mode)


def peer_predict(data, model, out, mode=()):
    return peer("-d", data, "-t", "-i", model, "--link", "logistic", "-p", out, *mode)


def log_loss(path, labels, has_header):
    chances = pl.read_csv(path, has_header=has_header, infer_schema=False)[:, 0].cast(float)
    chances = chances.to_numpy().clip(1e-7, 1 - 1e-7)
    return float(-np.log(np.where(labels, chances, 1 - chances)).mean())


def tune_peer(folder):
    """On one part of a log, and one more for validation."""
    part, valid, model, out = (folder / name for name in ("part", "valid", "tuned", "out.csv"))
    write(part, PART, 2, COUNTS)
    labels, losses = write(valid, PART, 3, COUNTS), {}
    for spelling, rate in itertools.product(COUNTS, RATES):
        peer_train(part.with_suffix(f".{spelling}"), model, rate)
        peer_predict(valid.with_suffix(f".{spelling}"), model, out)
        losses[spelling, rate] = log_loss(out, labels, has_header=False)
    spelling, rate = min(losses, key=losses.get)
    data = part.with_suffix(f".{spelling}")
    return spelling, rate, min(MODES, key=lambda mode: peer_train(data, model, rate, mode))


def measure(folder, rows, rounds, tuned=None):
    spelling, rate, mode = tuned or tune_peer(folder)
    log, test, out = folder / "log", folder / "test", folder / "out.csv"
    write(log, rows, 0, [spelling])
    labels = write(test, PART, 1, [spelling])

    def train(name, data):
        if name == "peer":
            return peer_train(data.with_suffix(f".{spelling}"), folder / name, rate, mode)
        options = ("--format", "criteo", "--epochs", 1, "--model", name, "--overwrite")
        return rowmill("train", data.with_suffix(".tsv"), *options, "--out", folder / name)

    def predict(name, data):
        if name == "peer":
            return peer_predict(data.with_suffix(f".{spelling}"), folder / name, out, mode)
        return rowmill("predict", folder / name, data.with_suffix(".tsv"), "--out", out)

    names = ("peer", "linear", "deepfm")
    for name in names[1:]:  # fills the kernel cache; these models are replaced below
        train(name, test), predict(name, test)
    times = {(step, name): [] for step in (train, predict) for name in names}
    for _, (step, name) in itertools.product(range(rounds), times):
        times[step, name].append(step(name, log))
    median = {key: list(map(Figure, np.transpose(values))) for key, values in times.items()}

    def figures(step, name):
        (seconds, cpu), (peers, _) = median[step, name], median[step, "peer"]
        own = {"seconds": seconds, "cpu_seconds": cpu, "speed": peers / seconds}
        return {f"{step.__name__}_{what}": value for what, value in own.items()}

    for name in names:
        predict(name, test)
        settings = " ".join(map(str, (spelling, "counts, -l", rate, *mode)))
        yield {
            "model": f"Vowpal Wabbit ({settings})" if name == "peer" else name,
            "rows": rows,
            **figures(train, name),
            **figures(predict, name),
            "test_logloss": log_loss(out, labels, has_header=name != "peer"),
        }


def run(rows=ROWS, rounds=ROUNDS):
    if not any(PEERS.glob("pylibvw*")):
        print("skipped: Vowpal Wabbit is absent; `make bench` installs it")
        return
    with tempfile.TemporaryDirectory() as folder:
        yield from measure(Path(folder), rows, rounds)


if __name__ == "__main__":
    for record in run(*map(int, sys.argv[1:])):
        print(record, flush=True)
