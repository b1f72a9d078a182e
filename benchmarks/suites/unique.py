"""`rm.unique` with inverse and counts on a million ids, in ms, beside torch's and NumPy's."""

import numpy as np
import torch

import rowmill as rm
from benchmarks.timing import race
from benchmarks.workloads import skewed_ids, uniform_ids

COUNT, BATCHES = 1_000_000, 4
WANTED = {"return_inverse": True, "return_counts": True}


def scrambled_ids(rng, rows, count):
    """Skewed ids spread over all of int64, as raw keys are."""
    return skewed_ids(rng, rows, count) * 0x2545F4914F6CDD1D


CASES = (
    *((skewed_ids, rows) for rows in (100_000, 1_000_000, 10_000_000)),
    (uniform_ids, 10_000_000),
    (scrambled_ids, 1_000_000),
)


def measure(draw, rows):
    ids = draw(np.random.default_rng(0), rows, BATCHES * COUNT).reshape(BATCHES, COUNT)
    batches = torch.from_numpy(ids)
    expected = torch.unique(batches[0], **WANTED)
    if not all(map(torch.equal, rm.unique(batches[0], **WANTED), expected)):
        raise AssertionError("rowmill and torch differ")
    contestants = {
        "rowmill": lambda number: rm.unique(batches[number], **WANTED),
        "unsorted": lambda number: rm.unique(batches[number], sorted=False, **WANTED),
        "torch": lambda number: torch.unique(batches[number], **WANTED),
        "numpy": lambda number: np.unique(ids[number], **WANTED),
    }
    times = race(contestants, calls=BATCHES, rounds=5, warmup=2)
    case = {"ids": draw.__name__.removesuffix("_ids"), "rows": rows, "distinct": len(expected[0])}
    return case | times | {"x_torch": times["torch"] / times["rowmill"]}


def run():
    for draw, rows in CASES:
        yield measure(draw, rows)
