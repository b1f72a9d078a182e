"""A user's models from release 0.2: the data, the options, and what is asked of each.

`generate.py` trained them with the release. Like `programs.py`, this uses only that release's
interface, and its results must not change.
"""

import datetime

import polars as pl

from tests.release.programs import integers

SMALL = {"dim": 4, "epochs": 3}
DEEP = SMALL | {"hidden": (4,), "search": 0}
FEATURES = ["user", "item", "price", "tags", "note"]
KINDS = {"bag": ["tags"], "text": ["note"]}
LOG = {"user": ["user"], "item": ["item", "shelf"], "dim": 4, "epochs": 3}

# Each finished model's columns and options.
FINISHED = {
    "binary": ([*FEATURES, "clicked"], {"label": "clicked", "search": 3} | KINDS | SMALL),
    "pairs": (["left", "right", "alike"], {"label": "alike", "search": 2} | SMALL),
    "classes": (["note", "colour"], {"label": "colour", "text": "note", "bigrams": True} | SMALL),
    "regression": (
        [*FEATURES, "stars", "day", "weight"],
        {"label": "stars", "task": "regression", "time": "day", "weight": "weight"} | KINDS | DEEP,
    ),
    "multilabel": (["user", "note", "tags"], {"label": "tags", "task": "multilabel"} | DEEP),
    "typed": (
        ["bytes", "clock", "moment", "spaced", "clicked"],
        {"label": "clicked", "categorical": ["bytes", "clock", "moment", "spaced"]} | DEEP,
    ),
    "retrieval": (["user", "item", "shelf"], LOG | {"search": 0}),
}
UPDATED = ("binary", "retrieval")

# Runs that were interrupted, and the stage (which may recur) in which that happened.
UNFINISHED = {
    "single": ([*FEATURES, "clicked"], {"label": "clicked"} | KINDS | DEEP, "Epoch 2", 1),
    "search": (*FINISHED["binary"], "Epoch 1", 2),
    "retrieval": (*FINISHED["retrieval"], "Epoch 2", 1),
}


def rows(day=0, count=300):
    """A later day has users and items that are new."""
    user, item, price, noise = (integers(10 * day + seed, 12, count).numpy() for seed in range(4))
    user, item = user * 3 + noise % 3 + day, (item % 4) * 6 + user % 6 + day
    colours = [("red", "green", "blue")[n % 3] for n in item]
    start = datetime.datetime(2020, 1, 1 + day)
    columns = {
        "user": [f"u{n}" for n in user],
        "item": [f"i{n}" for n in item],
        "shelf": [f"s{n % 6}" for n in item],
        "price": price * 1.25 + noise / 8,
        "tags": [f"t{a % 3}|t{3 + b % 2}" for a, b in zip(user, item, strict=True)],
        "note": [f"A {c} thing, size {n % 4}" for c, n in zip(colours, noise, strict=True)],
        "day": [start + datetime.timedelta(minutes=n) for n in range(count)],
        "weight": 1 + noise % 2,
        "bytes": [str(n % 10).encode() for n in item],
        "clock": [datetime.time(9, 30, int(n) % 3, 250_000 * (int(n) % 4)) for n in item],
        "moment": [datetime.datetime(2020, 1, 1, microsecond=1000 * (int(n) % 4)) for n in user],
        "spaced": [("a", "a\u00a0", "\u2003b", "b")[n % 4] for n in user],
        "clicked": (user % 2 * 6 + item // 6 + price // 4 + noise > 11).astype(int),
        "left": [f"l{n % 6}" for n in price],
        "right": [f"r{n % 6}" for n in noise],
        "alike": (price % 6 * (noise % 6 + 1) % 7 % 2),
        "colour": colours,
        "stars": 1 + user % 2 * 2 + price / 8 + noise / 16,
    }
    return pl.DataFrame(columns)


def answers(model, name):
    """What a model says of rows with known and with new ids, as frames and as single records."""
    asked = rows(day=1, count=12)
    if name.startswith("retrieval"):
        users = [*asked["user"].unique(maintain_order=True), "a stranger"]
        return {
            "recommend": model.recommend(users, k=3).to_dict(as_series=False),
            "similar": model.similar(["i1", "i8"], k=3).to_dict(as_series=False),
            "score": model.score([{"user": "u3"}, {"item": "i1"}], top=3),
        }
    columns, options = FINISHED[name.partition("-")[0]]
    asked = asked.select(columns).drop(options["label"])
    return {
        "predict": model.predict(asked).to_dict(as_series=False),
        "score": [model.score(record) for record in asked.head(4).to_dicts()],
    }
