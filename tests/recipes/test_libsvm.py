"""libsvm's and libffm's files, against scikit-learn's reader and its linear models."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import onnxruntime
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, special
from sklearn import datasets, linear_model, metrics, pipeline, preprocessing

from rowmill import recipes
from rowmill.recipes.data import limits
from rowmill.recipes.data.features.rows import Ragged
from rowmill.recipes.data.features.scales import ItemScales
from rowmill.recipes.data.reading.chunk import Selection
from rowmill.recipes.serving.export.onnx_file import export_onnx
from rowmill.recipes.serving.latency_requests import Requests
from rowmill.recipes.serving.server.app import ModelApp, ServerOptions
from tests.recipes.support import chunks, texts
from tests.serving.test_server import ask

QUICK = {"search": 0, "epochs": 2, "model": "linear", "overwrite": True}


def problem(rows, seed):
    """Make a year, a price and a tiny number in every row, and 30 sparse columns of any unit."""
    rng, fixed = np.random.default_rng(seed), np.random.default_rng(0)
    dense, rare = rng.normal(size=(rows, 3)), sparse.random(rows, 30, 0.1, rng=rng).toarray()
    logits = dense @ [1.5, -1, 1] + rare @ fixed.normal(0, 2, 30)
    units = 10 ** fixed.uniform(-5, 6, 30)
    values = np.hstack([dense * [8, 3e4, 1e-7] + [1995, 2e5, 0], rare * units])
    return values, np.where(rng.logistic(size=rows) < logits, 1, -1), logits


def dump(path, values, labels, **options):
    datasets.dump_svmlight_file(values, labels, str(path), zero_based=False, **options)
    return path


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder, (values, labels, _) = tmp_path_factory.mktemp("libsvm"), problem(4000, 1)
    train = dump(folder / "train.svm", values[:3000], labels[:3000], comment="made for a test")
    test = dump(folder / "test.svm", values[3000:], labels[3000:])
    recipes.train(train, out=folder / "model", model="linear", search=1)
    model = recipes.load(folder / "model")
    return SimpleNamespace(folder=folder, test=test, model=model, values=values, labels=labels)


@pytest.fixture
def save(tmp_path):
    def save(content, name="rows.txt"):
        (tmp_path / name).write_text(content)
        return tmp_path / name

    return save


def bags(path, name="features"):
    found = []
    for chunk in chunks(path, selection=Selection(["label", name], weighted=[name])):
        own, rows = chunk.weighted_items(name), [{} for _ in range(len(chunk))]
        for item, value, row in zip(*own, strict=True):
            rows[row][item] = value
        found += rows
    return found


def as_dicts(values):
    return [{str(n): value for n, value in enumerate(row, 1) if value} for row in values.tolist()]


def test_a_linear_model_matches_logistic_regression_on_standardised_values(fitted):
    steps = preprocessing.StandardScaler(), linear_model.LogisticRegression()
    peer = pipeline.make_pipeline(*steps).fit(fitted.values[:3000], fitted.labels[:3000])
    expected = peer.predict_proba(fitted.values[3000:])[:, 1]
    found = fitted.model.predict(fitted.test)["probability"].to_numpy()
    assert fitted.model.classes == ("-1", "1")
    assert abs(found - expected).mean() < 0.025
    loss = fitted.model.evaluate(fitted.test)["logloss"]
    assert loss == pytest.approx(metrics.log_loss(fitted.labels[3000:], expected), abs=0.005)


def test_its_logit_is_affine_in_the_values(fitted):
    first, second = fitted.values[:20], fitted.values[20:40]
    rows = as_dicts(np.vstack([first, second, 0.3 * first + 0.7 * second]))
    chances = fitted.model.predict({"features": rows})["probability"].to_numpy()
    logits = special.logit(chances.astype(float)).reshape(3, -1)
    np.testing.assert_allclose(logits[2], 0.3 * logits[0] + 0.7 * logits[1], atol=2e-3)


def test_every_route_gives_the_files_predictions(fitted, save):
    model, rows = fitted.model, as_dicts(fitted.values[3000:3040])
    expected = model.predict(fitted.test)["probability"][:40]
    lists = [[f"{item}:{value}" for item, value in row.items()] for row in rows]
    lines = [" ".join(row) for row in lists]
    for form in (rows, lists, lines, [row | {"999": 5.0, "7777": 0} for row in rows]):
        records = [{"features": row} for row in form]
        scored = [answer["probability"] for answer in model.score(records)]
        np.testing.assert_allclose(scored, expected, atol=1e-6)
        for data in (records, save("\n".join(map(json.dumps, records)))):
            np.testing.assert_allclose(model.predict(data)["probability"], expected, atol=1e-6)
    kept = model.predict(fitted.test, keep="features").head(40).drop("probability")
    for text in ("\n".join(lines), "\n".join(["features", *lines]), kept.write_csv()):
        np.testing.assert_allclose(model.predict(save(text))["probability"], expected, atol=1e-6)
    empty = [model.score({"features": nothing}) for nothing in (None, "", {}, {"999": 1})]
    assert empty == [pytest.approx(model.predict(save("1\n")).row(0, named=True))] * 4


def test_the_server_takes_it_in_both_protocols(fitted):
    app, rows = ModelApp(ServerOptions(fitted.folder / "model", "m")), as_dicts(fitted.values[:2])
    expected = fitted.model.predict({"features": rows})["probability"]
    lines = [" ".join(f"{item}:{value}" for item, value in row.items()) for row in rows]
    answers = ask(app, {"instances": [{"features": rows[0]}, lines[1]]}).body["predictions"]
    np.testing.assert_allclose([own["probability"] for own in answers], expected, atol=1e-6)
    tensor = {"name": "features", "datatype": "BYTES", "shape": [2], "data": lines}
    (output,) = ask(app, {"inputs": [tensor]}, "/v2/models/m/infer").body["outputs"]
    np.testing.assert_allclose(output["data"], expected, atol=1e-6)


def test_latency_and_importance_know_the_column(fitted):
    assert len(fitted.model.score(Requests(fitted.model.description).records(3))) == 3
    assert list(fitted.model.evaluate(fitted.test, importance=True)["importance"]) == ["features"]


def test_onnx_runtime_takes_items_and_values(fitted, tmp_path):
    model = fitted.model.quantize(8)
    rows = [*as_dicts(fitted.values[:30]), {}, {"999": 3.0, "1": 1990.0}]
    export_onnx(model, tmp_path / "model.onnx")
    width = max(map(len, rows))
    items = np.array([[*row, *[""] * (width - len(row))] for row in rows])
    values = np.array([[*row.values(), *[0.0] * (width - len(row))] for row in rows])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (found,) = session.run(None, {"features": items, "features_values": values})
    np.testing.assert_allclose(found, model.predict({"features": rows})["probability"], atol=1e-5)


def test_an_update_scales_new_indices_and_knows_rows_by_their_values(fitted, tmp_path):
    folder, (values, _, logits) = tmp_path / "model", problem(3000, 2)
    shutil.copytree(fitted.folder / "model", folder)
    rng = np.random.default_rng(3)
    new = rng.choice([-1, 0, 0, 1], 3000)
    labels = np.where(rng.logistic(size=3000) < logits + 2 * new, 1, -1)
    values = np.column_stack([values, new * 1e9])
    day, test = (dump(tmp_path / f"{n}.svm", values[n::2], labels[n::2]) for n in (0, 1))
    assert recipes.update(folder, day)["rows"] == 1500
    model = recipes.load(folder)
    assert model.evaluate(test)["logloss"] < fitted.model.evaluate(test)["logloss"] - 0.03
    before, after = (m.description.schema.tokens[0].scales for m in (fitted.model, model))
    assert after.exponents.tolist() == [*before.exponents, 30]
    assert recipes.update(folder, day)["rows"] == 0
    assert recipes.update(folder, dump(day, values[::2] * 1.0001, labels[::2]))["rows"] == 1500


def test_lines_are_read_as_scikit_learn_reads_them(save, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 20)
    path = save(
        "# made by hand\n+1 qid:3 1:0.5 4:-2e3 # 9:9 é\r\n\n  -1\tqid:3  2:1.  3:0 \n"
        "  # a note\n2.5 qid:4\n1e0 qid:4 10:+.25#x"
    )
    matrix, labels, queries = datasets.load_svmlight_file(path, zero_based=False, query_id=True)
    assert bags(path) == as_dicts(matrix.toarray())
    found = [(float(label), int(query)) for label, query in texts(path, ["label", "qid"])]
    assert found == list(zip(labels, queries, strict=True))


def test_a_query_is_no_feature_and_the_label_may_be_a_number(tmp_path):
    values, _, logits = problem(1500, 4)
    path = dump(tmp_path / "rows.svm", values, 100 * logits, query_id=np.arange(1500) // 10)
    result = recipes.train(path, task="regression", out=tmp_path / "m", **QUICK | {"epochs": 4})
    assert result["rmse"] < 0.2 * np.std(100 * logits)
    model = recipes.load(tmp_path / "m")
    assert [feature.column.name for feature in model.description.schema.features] == ["features"]
    assert model.predict(path, keep="qid")["qid"][25] == "2"


def test_many_classes_get_wider_rows(tmp_path):
    labels = np.arange(600) % 20
    path = dump(tmp_path / "rows.svm", np.eye(20)[labels], labels)
    assert recipes.train(path, out=tmp_path / "model", **QUICK)["accuracy"] == 1
    assert [field.dim for field in recipes.load(tmp_path / "model").module.fields] == [64]


def test_several_labels_or_none(tmp_path):
    values = np.random.default_rng(5).integers(2, size=(900, 3))
    path = dump(tmp_path / "rows.svm", np.c_[values, np.ones(900)], values, multilabel=True)
    recipes.train(path, out=tmp_path / "model", **QUICK | {"epochs": 6})
    model = recipes.load(tmp_path / "model")
    assert (model.description.schema.label.kind, model.classes) == ("multilabel", ("0", "1", "2"))
    assert model.evaluate(path)["mean_label"] == pytest.approx(values.sum(1).mean())
    assert [model.score({"features": f"{n}:1 4:1"})["label"] for n in "123"] == ["0", "1", "2"]


def test_libffm_has_a_bag_for_each_field_and_learns_their_products(save, tmp_path, monkeypatch):
    rng = np.random.default_rng(6)
    users, signs = rng.integers(6, size=1500), rng.normal(size=1500).round(3)
    lines = [
        f"{int((u % 2 == 0) == (s > 0))} 0:{u}:1 3:9:{s}" for u, s in zip(users, signs, strict=True)
    ]
    (tmp_path / "parts").mkdir()
    save("\n".join(lines[:700]), "parts/a.ffm")
    last = save(
        "\n".join([*lines[700:], "1 12:4:2 0:1:1 12:5:3 0:2:0.5", "0 12:4:1"]), "parts/b.ffm"
    )
    assert bags(last, "field_12")[-3:] == [{}, {"4": 2, "5": 3}, {"4": 1}]
    result = recipes.train(tmp_path / "parts", out=tmp_path / "model", search=0, epochs=4)
    assert result["auc"] > 0.95
    model = recipes.load(tmp_path / "model")
    names = {feature.column.name for feature in model.description.schema.features}
    assert names == {"field_0", "field_3", "field_12"}
    expected = model.score({"field_0": {2: 1}, "field_3": "9:0.1", "field_12": None})
    found = model.predict(save("3:9:0.1 0:2:1 77:1:1\n"))
    assert found.row(0, named=True) == pytest.approx(expected)
    context = {"field_3": {9: -0.7}, "field_12": ""}
    candidates = [{"field_0": {n % 6: 1 + n / 30}} for n in range(30)]
    answers = pl.DataFrame(model.score(candidates, context=context))
    np.testing.assert_allclose(answers, model.predict([c | context for c in candidates]), atol=1e-5)


def test_the_model_does_not_depend_on_chunks(fitted, tmp_path, monkeypatch):
    whole = recipes.train(fitted.test, out=tmp_path, **QUICK)
    monkeypatch.setattr(limits, "CHUNK_BYTES", 9000)
    assert recipes.train(fitted.test, out=tmp_path, **QUICK)["validation"] == whole["validation"]


@given(seed=st.integers(0, 10**6))
def test_weights_follow_their_formula(seed):
    rng = np.random.default_rng(seed)
    centred = np.flatnonzero(rng.random(7) < 0.3) + 1
    scales = ItemScales(rng.integers(-3, 4, 8), centred, rng.normal(size=len(centred)), 4.0)
    lengths = rng.integers(4, size=rng.integers(1, 5))
    ids, values = rng.integers(8, size=lengths.sum()), rng.normal(size=lengths.sum())

    def dense(bags, numbers):
        return sparse.csr_array((numbers, bags.ids, bags.offsets), (len(lengths), 8)).toarray()

    expected = dense(Ragged.of(ids, lengths), values)
    expected[:, centred] -= scales.centres
    expected = expected / 2.0**scales.exponents / 2 * (np.arange(8) > 0)
    found = scales.weighted(Ragged.of(ids, lengths), values)
    np.testing.assert_allclose(dense(found, found.weights), expected, atol=1e-5)


@pytest.mark.parametrize("word", ["7", "7:", ":1", "7:x", "7:nan", "7:1e39", "7:1,5", "1:7:1"])
def test_a_bad_feature_is_refused_with_its_line(fitted, save, word):
    with pytest.raises(ValueError, match=f"line 3: '{word}' is not index:value, as libsvm"):
        fitted.model.predict(save(f"1 1:1\n0 2:1\n1 3:1 {word}\n"))
    with pytest.raises(ValueError, match="column 'features'"):
        fitted.model.score({"features": ["3:1", word]})
    with pytest.raises(ValueError, match="row 2, column 'features'"):
        fitted.model.predict(pl.DataFrame({"features": [["1:1"], ["3:1", word]]}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "y"}, "libsvm's format.*without --label"),
        ({"label": "y", "columns": "y,x"}, "libsvm's format.*--columns"),
        ({"decimal": ","}, "leave out --decimal"),
        ({"text": "features"}, "cannot be --text"),
    ],
)
def test_options_that_do_not_fit_are_refused(fitted, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        recipes.train(fitted.test, out=tmp_path, **options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 0:1:1\n0 0:2:1\n1 0:1:1 x:2:1\n", "line 3: 'x:2:1' is not field:index:value"),
        ("1 |f a:1\n", "Vowpal Wabbit"),
        ("y,x\n1,2\n", "name the column to predict"),
    ],
)
def test_without_a_label_a_file_is_still_refused_for_its_own_fault(
    save, tmp_path, content, message
):
    with pytest.raises(ValueError, match=message):
        recipes.train(save(content), out=tmp_path / "model")


def test_other_forms_are_not_taken_for_the_models_own(fitted, save):
    with pytest.raises(ValueError, match="no column 'features'"):
        fitted.model.predict(save("1 0:1:1\n"))
    with pytest.raises(ValueError, match="indices need not be a sparse matrix's"):
        fitted.model.predict(sparse.csr_array(fitted.values))
    with pytest.raises(ValueError, match="not an item with its value"):
        fitted.model.score({"features": [0.5, 0, 2]})


def test_a_table_of_labels_and_times_stays_a_table(save):
    rows = "1\t12:30\n0\t9:15\n"
    expected = [("1", "12:30"), ("0", "9:15")]
    assert texts(save(rows), ["label", "time"], columns="label,time") == expected
    assert texts(save("label\ttime\n" + rows * 9), ["label", "time"]) == expected * 9
