"""`score` gives what `predict` does, in threads and forks too."""

import collections
import datetime
import enum
import multiprocessing
import pickle
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from rowmill import recipes
from rowmill.ops import backend
from rowmill.recipes.data.values.identity import identity, likeness
from rowmill.recipes.data.values.rules import ValueRules
from rowmill.recipes.serving.latency_requests import Requests
from tests.serving.conftest import KINDS
from tests.serving.support import assert_same, log, odd_records

VERSION_1 = Path(__file__).parents[1] / "recipes" / "model-v1"
RECORD = log(1).to_dicts()[0]


@pytest.mark.parametrize("kind", [*KINDS, "derived"])
def test_score_equals_predict_on_odd_records(shaken, kind):
    model, records = shaken(kind), odd_records(300, seed=len(kind))
    assert_same([model.score(record) for record in records], model.predict(records))
    small = model.quantize(4 if kind == "classes" else 8)
    top = None if kind == "regression" else 2
    assert_same(small.score(records, top=top), small.predict(records, top=top))


def test_the_portable_path_gives_the_same(shaken, monkeypatch):
    model, records = shaken("derived"), odd_records(100, seed=1)
    expected = model.predict(records)
    monkeypatch.setattr(backend, "forced_portable", True)
    assert_same(shaken("derived").score(records), expected)


def test_a_version_1_model_keeps_its_own_encoding(shaken):
    model = shaken(VERSION_1)
    records = pl.read_csv(VERSION_1.with_suffix(".csv"), infer_schema=False).to_dicts()
    rng = np.random.default_rng(0)
    for record in records:
        for feature in model.description.schema.tokens:
            text = record[feature.column.name] or ""
            forms = [text, f"{text}.0", text.lstrip("0"), text.upper(), None]
            if feature.column.kind == "bag":
                forms.append(text.split("|"))
            record[feature.column.name] = forms[rng.integers(len(forms))]
    assert_same(model.score(records), model.predict(records))


def test_values_of_types_that_tables_keep(tmp_path, shaken):
    rows = range(40)
    columns = {
        "blob": [bytes([n % 4]) for n in rows],
        "wait": [datetime.timedelta(milliseconds=1500 * (n % 4)) for n in rows],
        "span": [datetime.timedelta(milliseconds=700 * n) for n in rows],
        "clock": [datetime.time(n % 4, 30) for n in rows],
        "moment": [datetime.datetime(2024, 1, 1, n % 4, 0, 0, 500, datetime.UTC) for n in rows],
        "narrow": pl.Series([(0.1, 0.3, 0.7, 0.9)[n % 4] for n in rows], dtype=pl.Float32),
        "share": [10.0 ** (-3 * (n % 4)) for n in rows],
    }
    frame = pl.DataFrame(columns | {"y": [n % 2 for n in rows]})
    kinds = {"numeric": ["span", "narrow"], "categorical": columns.keys() - {"span", "narrow"}}
    recipes.train(frame, label="y", out=tmp_path, epochs=1, **kinds)
    model = shaken(tmp_path)
    assert_same(model.score(frame.to_dicts()), model.predict(frame))


def test_a_value_is_not_taken_for_its_printed_form(shaken):
    model, tags = shaken("classes"), ["a", "b"]
    plain = RECORD | {"ad": "x", "price": 20.5, "tags": tags}
    odd = [{"ad": enum.Enum("Ad", {"X": "x"}, type=str).X}, {"price": np.array(20.5)}]
    odd += [{"tags": kind(tags)} for kind in (pl.Series, pd.Series, pd.Index, collections.deque)]
    odd.append({"tags": dict.fromkeys(tags).keys()})
    records, expected = [plain | own for own in odd], model.predict([plain] * len(odd))
    assert_same(model.score(records), expected)
    assert_same(model.predict(records).to_dicts(), expected)


def test_the_kernel_encodes_only_values_without_another_spelling(shaken):
    model, rng = shaken("binary"), np.random.default_rng(0)
    model.score(RECORD)
    (space,), encoded = model._scorer._idle, 0
    known = [f"{number:04}" for number in range(12)]
    pieces = [*"0017eE.-+:/, _aT\t", "2024", "Mar", "FALSE", "None", "é", "00:00", "abc"]
    for _ in range(20_000):
        text = "".join(pieces[n] for n in rng.integers(len(pieces), size=rng.integers(1, 7)))
        if not space.encode(RECORD | {"movie": text, "paid": "true"}):
            encoded += 1
            assert text in known or likeness(identity(text)) == text
            assert ValueRules().cleaned(text) == text
    assert encoded > 1000


@pytest.mark.parametrize("kind", ["binary", "classes"])
def test_keys_and_refusals(shaken, kind, caplog):
    model = shaken(kind)
    answer, without = model.score(RECORD), {k: v for k, v in RECORD.items() if k != "movie"}
    for same in (types.MappingProxyType(RECORD), collections.OrderedDict(RECORD)):
        assert model.score(same) == answer
    assert model.score(without | {" Movie": RECORD["movie"]}) == answer
    assert model.score(without) == model.score(RECORD | {"movie": None}) != answer
    assert caplog.text.count("lacks 'movie'") == 1
    assert model.score([]) == []
    for record, cause in [
        (without | {"movies": "0001"}, "no column 'movie' .is it 'movies'"),
        ({"other": 1}, "none of the model's columns"),
        (RECORD | {"price": "cheap"}, "'price': 'cheap' is not a number"),
        (RECORD | {"price": True}, "'true' is not a number"),
        (RECORD | {"price": "1,250"}, "decimals or thousands"),
        ([RECORD, RECORD | {"ad": {"a": 1}}], "record 2: the categorical column 'ad'"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.score(record)
    with pytest.raises(TypeError, match="not be a str"):
        model.score("a,b")
    with pytest.raises(ValueError, match="top"):
        model.score(RECORD, top=0)
    assert model.score(RECORD | {"ad": "\ud800"}) == model.score(RECORD | {"ad": "unseen"})
    assert model.score(RECORD) == answer == pickle.loads(pickle.dumps(model)).score(RECORD)


def test_score_follows_changes_to_the_module(shaken):
    model = shaken("binary")

    def check():
        for _ in range(2):
            assert_same([model.score(RECORD)], model.predict([RECORD]))
        return model.score(RECORD)["probability"]

    seen = [check()]
    model.module.linear.bias.data = model.module.linear.bias.data + 1
    seen.append(check())
    with torch.no_grad():
        model.module.tables.weight("user").add_(0.3)
    seen.append(check())
    model.module = shaken("binary").quantize(2).module
    seen.append(check())
    model.module.linear.register_forward_hook(lambda module, inputs, output: output - 2)
    seen.append(check())
    assert len(set(seen)) == len(seen)
    model.module.linear.bias.data.fill_(torch.inf)
    with pytest.raises(FloatingPointError):
        model.score(RECORD)


@pytest.mark.parametrize("kind", ["binary", "classes"])
def test_threads_share_a_model_from_its_first_call(shaken, kind):
    model, records = shaken(kind), odd_records(100, seed=2) * 10
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(model.score, records))
    assert_same(answers, model.predict(records))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
def test_a_forked_worker_scores_and_is_told_what_it_cannot_do(shaken, folders):
    models, records = [shaken("derived"), shaken("classes"), shaken("binary")], odd_records(50, 3)
    models[-1].score(RECORD)
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def work():
        theirs.send([model.score(records) for model in models])
        for attempt in (
            lambda: models[0].predict(records),
            lambda: recipes.load(folders("binary")),
        ):
            with pytest.raises(RuntimeError) as refusal:
                attempt()
            theirs.send(str(refusal.value))

    with warnings.catch_warnings(action="ignore"):
        (worker := context.Process(target=work)).start()
    try:
        answers, *refusals = (ours.poll(100) and ours.recv() for _ in range(3))
    finally:
        worker.kill()
        worker.join()
    for own, model in zip(answers, models, strict=True):
        assert_same(own, model.predict(records))
    assert all("use `score`" in refusal for refusal in refusals)


@pytest.mark.parametrize("kind", ["derived", "multilabel"])
def test_latency_times_whole_records_like_trainings(folders, rowmill, kind):
    model = recipes.load(folders(kind))
    records = Requests(model.description).records(400)
    assert {record["movie"] for record in records} == set(log(600)["movie"])
    assert_same(model.score(records), model.predict(records))
    command = ("latency", folders(kind), "--iterations", 3, "--warmup", 0, "--batch-sizes", 1)
    assert rowmill(*command, "--json").json["score"]["iterations"] == 3
    assert "through `score`" in rowmill(*command).out
