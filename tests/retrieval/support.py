"""A log in which each user keeps to one genre, and plain NumPy to check rankings with."""

import collections

import numpy as np
import polars as pl

import rowmill as rm
from rowmill.recipes.serving.export.vectors import export_vectors

GENRES, USERS, FILMS = 5, 100, 150
QUICK = {"user": "user", "item": "film", "epochs": 3, "search": 0, "dim": 16, "batch_size": 128}
DESCRIBED = QUICK | {"user": ["user", "club"], "item": "film,tags,year,title", "text": "title"}


def log(rows, seed=0, users=range(USERS), films=range(FILMS)):
    """Pairs recur. Films' ids have leading zeros."""
    rng = np.random.default_rng(seed)
    who = rng.choice(users, rows)
    what = films.start + (len(films) // GENRES * rng.random(rows) ** 2).astype(int) * GENRES
    what += who % GENRES
    return pl.DataFrame(
        {
            "user": [f"u{n}" for n in who],
            "club": [f"c{n % GENRES}" for n in who],
            "film": [f"{n:04}" for n in what],
            "tags": [f"g{n % GENRES}|x{n % 3}" for n in what],
            "year": 1950.5 + what % 7,
            "title": [f"The w{n % 4} story" for n in what],
            "when": rng.permutation(rows),
        }
    )


def in_genre(found):
    """The share of results whose first two columns have one genre."""
    first, second = (found[:, n].str.strip_prefix("u").cast(int) % GENRES for n in (0, 1))
    return (first == second).mean()


def vectors(model, column, folder):
    export_vectors(model, column, path := folder / f"{column}.npy")
    found = rm.read_vectors(path)
    return dict(zip(found.tokens, found.weights.double().numpy(), strict=True))


def items_by_user(frame):
    items = collections.defaultdict(set)
    for user, film in frame.select("user", "film").rows():
        items[user].add(film)
    return items


def popular(frame):
    """Of equally popular films the one with more rows comes first, and then the lesser id."""
    pairs = frame.group_by("user", "film").len()
    films = pairs.group_by("film").agg(
        strength=(pl.col("len") + 1).log(2).sum().round(5), rows=pl.sum("len")
    )
    return films.sort("strength", "rows", "film", descending=[True, True, False])["film"].to_list()


def metrics(rankings, wanted):
    recalls, ndcgs = [], []
    for user, items in wanted.items():
        ranks = [rank for rank, item in enumerate(rankings[user][:20], 1) if item in items]
        ideal = range(1, min(len(items), 20) + 1)
        recalls.append(len(ranks) / len(items))
        ndcgs.append(
            sum(1 / np.log2(r + 1) for r in ranks) / sum(1 / np.log2(r + 1) for r in ideal)
        )
    return {"recall@20": np.mean(recalls), "ndcg@20": np.mean(ndcgs)}
