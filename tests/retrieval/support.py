"""A log in which each user keeps to one genre, and plain NumPy to check rankings with."""

import collections

import numpy as np
import polars as pl

import rowmill as rm
from rowmill.recipes.serving.export.vectors import export_vectors

GENRES, USERS, FILMS = 5, 100, 150
QUICK = {"user": "user", "item": "film", "epochs": 3, "search": 0, "dim": 16, "batch_size": 128}
DESCRIBED = QUICK | {"user": ["user", "club"], "item": "film,tags,year,title", "text": "title"}
ORDERED = QUICK | {"item": "film,tags,year", "time": "when"}


def tours(users, seed=0, first_user=0, first_day=0):
    """Each user sees six films in the order of their numbers, on consecutive days."""
    rng, steps = np.random.default_rng(seed), np.arange(6)
    films = ((rng.integers(FILMS, size=(users, 1)) + steps) % FILMS).ravel()
    return pl.DataFrame(
        {
            "user": [f"u{first_user + n}" for n in np.arange(users).repeat(6)],
            "film": [f"{n:04}" for n in films],
            "tags": [f"g{n % GENRES}|x{n % 3}" for n in films],
            "year": 1950.5 + films % 7,
            "when": first_day + (rng.integers(30, size=(users, 1)) + steps).ravel(),
        }
    )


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


def metrics(rankings, wanted, top=20):
    found = collections.defaultdict(list)
    for user, items in wanted.items():
        ranks = [rank for rank, item in enumerate(rankings[user][:top], 1) if item in items]
        ideal = sum(1 / np.log2(rank + 1) for rank in range(1, min(len(items), top) + 1))
        found["recall"].append(len(ranks) / len(items))
        found["ndcg"].append(sum(1 / np.log2(rank + 1) for rank in ranks) / ideal)
        found["hit_rate"].append(bool(ranks))
        found["mrr"].append(1 / ranks[0] if ranks else 0)
    return {f"{name}@{top}": np.mean(values) for name, values in found.items()}
