"""One household's 500 candidates, from ids alone and from full records, beside LightGBM.

Both models learn from the grocer's offers with the tables of households and products, with default
settings. LightGBM gets its rows in two forms: as a pandas frame that is joined for the request,
and as a matrix of codes that is ready, which leaves it only the trees to walk.
"""

import sys
import tempfile

import numpy as np
import polars as pl

from benchmarks.real_data import ABSENT, DATA
from benchmarks.suites.end_to_end import PEERS
from benchmarks.timing import race
from rowmill import recipes

CANDIDATES, REQUESTS = 500, 20
HOUSEHOLD, PRODUCT, LABEL = "household_id", "product_id", "bought"
OF_THE_VISIT = [HOUSEHOLD, "day", "store_id", "weekday", "trips_before"]


def grocer():
    """Return the training offers, the test offers, and the two side tables."""
    folder = DATA / "grocer"
    offers = (pl.read_parquet(folder / f"offers_{part}.parquet") for part in ("train", "test"))
    tables = pl.read_csv(folder / "households.csv"), pl.read_parquet(folder / "products.parquet")
    return *offers, tables


def joined(rows, tables):
    for table in tables:
        rows = rows.join(table, table.columns[0], "left", maintain_order="left")
    return rows


def requests_from(offers, tables):
    """Each request has one described household's visit, and other offers' distinct products."""
    offers = offers.drop(LABEL).with_columns(pl.col("day").cast(pl.String))
    visits = offers.select(OF_THE_VISIT).join(tables[0], HOUSEHOLD, "semi")
    products = offers.drop(OF_THE_VISIT).unique(PRODUCT, keep="first", maintain_order=True)
    for seed in range(REQUESTS):
        yield visits.sample(1, seed=seed), products.sample(CANDIDATES, seed=seed)


class Trees:
    """LightGBM, with every column of text and every id as a category."""

    def __init__(self, offers, tables):
        import lightgbm

        rows = joined(offers.with_columns(pl.col("day").cast(pl.String)), tables)
        frame = rows.drop(LABEL).to_pandas()
        self.columns = list(frame)
        names = [n for n in frame if rows[n].dtype == pl.String or n.endswith("_id")]
        self.types = {name: frame[name].astype("category").dtype for name in names}
        self.tables = [self.typed(t.to_pandas().set_index(t.columns[0])) for t in tables]
        data = lightgbm.Dataset(self.typed(frame), rows[LABEL].to_numpy())
        self.booster = lightgbm.train({"objective": "binary", "verbose": -1}, data)

    def typed(self, frame):
        for name in self.types.keys() & set(frame):
            known = frame[name].isin(self.types[name].categories)
            frame[name] = frame[name].where(known).astype(self.types[name])
        return frame

    def frame(self, candidates, context):
        frame = candidates.assign(**context)
        for table in self.tables:
            frame = frame.join(table, on=table.index.name)
        own = self.typed(frame[[*candidates, *context]].copy())
        return frame.assign(**own)[self.columns]

    def matrix(self, frame):
        codes = {name: frame[name].cat.codes.replace(-1, np.nan) for name in self.types}
        return frame.assign(**codes).to_numpy(np.float64)


def contestants(model, by_hand, trees, requests, tables):
    contexts = [visit.row(0, named=True) for visit, _ in requests]
    frames = [candidates for _, candidates in requests]
    ids = [frame.select(PRODUCT).to_dicts() for frame in frames]
    fixed = [contexts[n] | frame.drop(PRODUCT).row(0, named=True) for n, frame in enumerate(frames)]
    records = [frame.to_dicts() for frame in frames]
    full = [joined(own.join(visit, how="cross"), tables).to_dicts() for visit, own in requests]
    calls = {
        "score, full records, no side tables": lambda n: by_hand.score(full[n]),
        "score, ids alone and a context": lambda n: model.score(ids[n], context=fixed[n]),
        "score, ids with their numbers": lambda n: model.score(records[n], context=contexts[n]),
        "score, the same as a frame": lambda n: model.score(frames[n], context=contexts[n]),
    }
    if trees is None:
        return calls
    given = [frame.to_pandas() for frame in frames]
    ready = [trees.matrix(trees.frame(*request)) for request in zip(given, contexts, strict=True)]
    return calls | {
        "LightGBM, joined in pandas": lambda n: trees.booster.predict(
            trees.frame(given[n], contexts[n])
        ),
        "LightGBM, a ready matrix": lambda n: trees.booster.predict(ready[n]),
    }


def trained(rows, **options):
    with tempfile.TemporaryDirectory() as folder:
        recipes.train(rows, label=LABEL, out=folder, **options)
        return recipes.load(folder)


def run(rows=None):
    if not DATA.is_dir():
        print(ABSENT)
        return
    offers, later, tables = grocer()
    offers, trees = offers[:rows], None
    if (PEERS / "lightgbm").is_dir():
        sys.path.append(str(PEERS))
        trees = Trees(offers, tables)
    else:
        print("LightGBM is absent; `make bench` installs it")
    models = trained(offers, join=list(tables)), trained(joined(offers, tables))
    calls = contestants(*models, trees, list(requests_from(later, tables)), tables)
    times = race(calls, calls=REQUESTS, rounds=9)
    for name, ms in times.items():
        yield {"call": name, "ms": ms, "speed": next(iter(times.values())) / ms}
