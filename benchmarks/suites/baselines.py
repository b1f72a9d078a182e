"""`rowmill train` with its defaults, beside logistic regression, CatBoost and fastText.

Scores are on test rows: for rowmill the mean of three seeds, and for each peer one run. Seconds
cover reading, training and scoring, in a process that has done its imports. Logistic regression
(ridge regression for a number) is one-hot, with numbers in deciles and its penalty chosen on a
fifth of the training rows. CatBoost has its defaults. fastText has those of its tutorial.
`python -m benchmarks.suites.baselines DATA,... CONTESTANT,...` runs a part.
"""

import gzip
import importlib
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from sklearn import linear_model, metrics, preprocessing

from benchmarks.real_data import ABSENT, DATA, PROBLEMS
from benchmarks.suites.end_to_end import PEERS
from rowmill import recipes
from rowmill.recipes.settings import ReadOptions

SEEDS = (0, 1, 2)
TEXTS = ("cooking", "banking77")
PENALTIES = (0.3, 1, 3, 10, 30, 100)


def ours(problem, seed):
    with tempfile.TemporaryDirectory() as folder:
        result = recipes.train(
            problem.train, test=problem.test, out=folder, seed=seed, **problem.options
        )
        if isinstance(problem.test, pl.DataFrame) and "user_id" in problem.test.columns:
            new = new_users(problem)
            scores = recipes.load(folder).evaluate(new)
            result["new users"] = scores["mean_prediction"] - scores["mean_label"]
    members = result["chosen"].get("blend", [result["chosen"]])
    return result | {"model": " + ".join(map(model_name, members))}


def model_name(chosen):
    features = [name for name in ("pairs", "bigrams") if chosen.get(name)]
    return " with ".join([chosen["model"], *features])


def warm_up():
    """Train on a few made-up rows, so that what rowmill imports on first use is not timed."""
    rows = {"a": list("abcd") * 25, "b": list("vwxyz") * 20, "y": [0, 1] * 50}
    with tempfile.TemporaryDirectory() as folder:
        recipes.train(rows, label="y", out=folder, epochs=2)
        recipes.load(folder).evaluate(rows)


def new_users(problem):
    return problem.test.filter(~pl.col("user_id").is_in(problem.train["user_id"].implode()))


def as_text(data, **layout):
    if isinstance(data, Path) and data.suffix == ".parquet":
        data = pl.read_parquet(data)
    elif isinstance(data, Path):
        data = pl.read_csv(data, infer_schema=False, **layout)
    return data.select(pl.all().cast(pl.String).str.strip_chars(" ."))


def tables(problem):
    """Features and labels for training and for the test."""
    options = problem.options
    names = ReadOptions(options.get("format"), options.get("columns", ())).names
    separator = "\t" if "format" in options else ","
    layout = {"has_header": False, "new_columns": names, "separator": separator} if names else {}
    for data in problem[:2]:
        frame = as_text(data, **layout)
        for table in map(as_text, options.get("join", ())):
            frame = frame.join(table, table.columns[0], how="left", maintain_order="left")
        label = options.get("label", "label")
        frame = frame.drop_nulls(label).drop(options.get("time", ()))
        labels = frame[label].replace({">50K": "1", "<=50K": "0"}).cast(float).to_numpy()
        numbers = pl.col(problem.numbers).cast(float)
        features = frame.drop(label).with_columns(numbers)
        yield features.with_columns(pl.col(pl.String).fill_null("")), labels


def scored(problem, labels, predicted):
    measures = {
        "logloss": metrics.log_loss,
        "auc": metrics.roc_auc_score,
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
    }
    return {name: measures[name](labels, predicted) for name in problem.metrics}


def linear(problem, seed):
    (train, labels), (test, truth) = tables(problem)
    deciles = []
    for name in problem.numbers:
        edges = pl.Series(np.nanquantile(train[name].to_numpy(), np.arange(1, 10) / 10))
        deciles.append(pl.lit(edges).search_sorted(pl.col(name)).alias(name))
    train, test = (f.with_columns(deciles).cast(pl.String).to_numpy() for f in (train, test))
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore")
    train, test = encoder.fit_transform(train), encoder.transform(test)

    def predicted(penalty, rows, new):
        if "rmse" in problem.metrics:
            return linear_model.Ridge(penalty).fit(train[rows], labels[rows]).predict(new)
        model = linear_model.LogisticRegression(C=1 / penalty, solver="liblinear")
        return model.fit(train[rows], labels[rows]).predict_proba(new)[:, 1]

    def loss(penalty):
        scores = scored(problem, labels[held], predicted(penalty, ~held, train[held]))
        return scores[problem.metrics[0]]

    places = np.arange(len(labels))
    places = (
        places if "time" in problem.options else np.random.default_rng(seed).permutation(places)
    )
    held = places >= 0.8 * len(labels)
    return scored(problem, truth, predicted(min(PENALTIES, key=loss), slice(None), test))


def catboost(problem, seed):
    import catboost

    (train, labels), (test, truth) = tables(problem)
    is_number = "rmse" in problem.metrics
    kind = catboost.CatBoostRegressor if is_number else catboost.CatBoostClassifier
    categories = [name for name in train.columns if name not in problem.numbers]
    model = kind(cat_features=categories, random_seed=seed, verbose=0, allow_writing_files=False)
    model.fit(train.to_pandas(), labels)
    test = test.to_pandas()
    predicted = model.predict(test) if is_number else model.predict_proba(test)[:, 1]
    return scored(problem, truth, predicted)


def fasttext(problem, seed):
    import fasttext

    def lines(path):
        if path.suffix == ".gz":
            own = gzip.decompress(path.read_bytes()).decode().splitlines()
        else:
            rows = pl.read_csv(path).sample(fraction=1, shuffle=True, seed=seed).iter_rows()
            own = [f"__label__{label} {' '.join(text.split())}" for text, label in rows]
        return "".join(re.sub(r"([.!?,'/()])", r" \1 ", line).lower() + "\n" for line in own)

    with tempfile.TemporaryDirectory() as folder:
        train, test = Path(folder, "train"), Path(folder, "test")
        train.write_text(lines(problem.train))
        test.write_text(lines(problem.test))
        model = fasttext.train_supervised(str(train), lr=1.0, epoch=25, wordNgrams=2, verbose=0)
        return {problem.metrics[0]: model.test(str(test))[1]}


CONTESTANTS = {"rowmill": ours, "linear": linear, "CatBoost": catboost, "fastText": fasttext}


def entrants(data):
    if data in TEXTS:
        return "rowmill", "fastText"
    # CatBoost would take many minutes over the flights.
    return ("rowmill", "linear") if data == "flights" else ("rowmill", "linear", "CatBoost")


def measure(data, contestant):
    problem, seeds = PROBLEMS[data](), SEEDS if contestant == "rowmill" else SEEDS[:1]
    if contestant in ("CatBoost", "fastText"):
        importlib.import_module(contestant.lower())
    start, processors = time.perf_counter(), time.process_time()
    runs = [CONTESTANTS[contestant](problem, seed) for seed in seeds]
    names = [name for name in (*problem.metrics, "new users") if name in runs[0]]
    scores = {name: float(np.mean([run[name] for run in runs])) for name in names}
    return {
        "data": data,
        "contestant": contestant,
        "seconds": (time.perf_counter() - start) / len(seeds),
        "cpu_seconds": (time.process_time() - processors) / len(seeds),
        "scores": ", ".join(f"{name} {score:.4f}" for name, score in scores.items()),
        "chosen": ", ".join(run["model"] for run in runs if "model" in run),
    }


def run(problems=PROBLEMS, contestants=CONTESTANTS):
    if not DATA.is_dir():
        print(ABSENT)
        return
    sys.path.append(str(PEERS))
    if "rowmill" in contestants:
        warm_up()
    for data in problems:
        yield from (measure(data, name) for name in entrants(data) if name in contestants)


if __name__ == "__main__":
    for record in run(*(names.split(",") for names in sys.argv[1:])):
        print(record, flush=True)
