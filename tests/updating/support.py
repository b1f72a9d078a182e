"""A shop's log with a label for every task, and ways to look at a model's folder."""

import numpy as np
import polars as pl

LABELS = ["clicked", "grade", "amount", "topics", "film"]
_QUICK = {"search": 1, "epochs": 4, "model": "linear", "batch_size": 64}
KINDS = {
    "binary": {"label": "clicked", **_QUICK},
    "weighted": {"label": "clicked", "weight": "weight", **_QUICK},
    "classes": {"label": "grade", **_QUICK},
    "regression": {"label": "amount", "task": "regression", **_QUICK},
    "multilabel": {"label": "topics", "task": "multilabel", **_QUICK},
    "retrieval": {"user": "user", "item": "film", "weight": "weight"}
    | {"search": 0, "epochs": 3, "dim": 16, "batch_size": 256},
}


def day(rows, seed, users=range(200), shift=0.0):
    """Each user has one of five tastes. `shift` is added to the logit of a click."""
    rng = np.random.default_rng(seed)
    user, ad = rng.choice(users, rows), rng.integers(10, size=rows)
    signal = (user % 5 - 2) * 0.6 + (ad - 4.5) * 0.25
    noisy = signal + rng.logistic(size=rows)
    return pl.DataFrame(
        {
            "user": [f"u{n}" for n in user],
            "ad": [f"a{n}" for n in ad],
            "weight": rng.lognormal(size=rows).round(2) + 0.01,
            "clicked": (noisy + shift > 1).astype(int),
            "grade": np.array(["low", "mid", "top"])[np.digitize(noisy, [0.5, 2])],
            "amount": (50 + 10 * (signal + shift + rng.normal(size=rows))).round(2),
            "topics": [
                "|".join(["hot"] * hot + ["odd"] * odd)
                for hot, odd in zip((noisy > 1).tolist(), (ad == 3).tolist(), strict=True)
            ],
            "film": [f"f{n}" for n in rng.integers(60, size=rows) * 5 + user % 5],
        }
    )


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
