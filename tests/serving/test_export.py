import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import polars as pl
import pytest
import torch

import rowmill as rm
from rowmill import recipes
from rowmill.recipes.data.values.words import words_in
from rowmill.recipes.serving.export import onnx_file, vectors
from tests.serving.conftest import KINDS
from tests.serving.support import assert_same, log

# What a program without rowmill may pass, besides the values as training had them.
SPELLINGS = {
    "price": [np.nan, -5.0, 1e300, np.inf, -np.inf],
    "level": [np.nan, 2.5, 100.0],
    "user": ["", "1000.0", "-1000", "1000.5"],
    "movie": ["", "7", "7.0", "new"],
    "day": ["2024-03-14T00:00:00Z", "2024-03-14 00:00:00", "20240315", ""],
    "paid": ["TRUE", "false", "1", "0", ""],
    "ad": ["null", "123456", "unseen"],
    "tags": ["a|new|7.0", "a|a|a|a|a|b"],
    "note": ["only new words", "good good good"],
}


def run(path, frame, model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, feed = onnxruntime.InferenceSession(path, options), {}
    for given in session.get_inputs():
        cells = frame[given.name]
        if given.type == "tensor(double)":
            feed[given.name] = cells.cast(pl.Float64, strict=False).to_numpy()
        elif len(given.shape) == 1:
            feed[given.name] = cells.fill_null("").to_numpy()
        else:
            is_text = any(
                f.column.kind == "text" and f.column.name == given.name
                for f in model.description.schema.tokens
            )
            cut = [
                words_in(c, set(), False) if is_text else c.split("|") for c in cells.fill_null("")
            ]
            longest = max(map(len, cut))
            feed[given.name] = np.array([own + [""] * (longest - len(own)) for own in cut], object)
    outputs = dict(
        zip([o.name for o in session.get_outputs()], session.run(None, feed), strict=True)
    )
    chances = outputs.pop("probabilities", None)
    return [
        dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)
    ], chances


@pytest.mark.parametrize("kind", [*KINDS, "derived", "quantised"])
def test_onnx_runtime_gives_what_predict_does(shaken, tmp_path, monkeypatch, kind):
    monkeypatch.delattr(torch.jit, "trace", raising=False)  # as in torch 2.16
    model = shaken("classes").quantize(4) if kind == "quantised" else shaken(kind)
    frame = log(200, seed=1, users=40).cast({"level": pl.Float64, "user": pl.String})
    rng = np.random.default_rng(0)
    for name, odd in SPELLINGS.items():
        places = np.sort(rng.choice(200, 4 * len(odd), replace=False))
        frame = frame.with_columns(frame[name].scatter(places, odd * 4))
    onnx_file.export_onnx(model, path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert b".py" not in b"".join(node.SerializeToString() for node in onnx.load(path).graph.node)
    answers, chances = run(path, frame, model)
    assert_same(answers, expected := model.predict(frame))
    empty = frame[:1].with_columns(note=pl.lit(""))
    assert_same(run(path, empty, model)[0], model.predict(empty), 1e-4)
    if chances is not None:
        classes = json.loads(onnx.load(path).metadata_props[0].value)
        assert [classes[best] for best in chances.argmax(1)] == expected["label"].to_list()


def test_onnx_knows_dates_as_training_and_libraries_write_them(shaken, tmp_path):
    columns = {
        "day": ["01/02/2024", "13/02/2024", "2/1/2024", "2024-03-01T00:00:00.000Z"],
        "moment": [f"2024-01-01 01:30:0{end}" for end in ("0.250000", "1.500", "2+00:00", "3.1")],
    }
    frame = pl.concat([pl.DataFrame(columns | {"y": [0, 1, 0, 1]})] * 10)
    recipes.train(frame, label="y", categorical=list(columns), out=tmp_path / "model", epochs=1)
    onnx_file.export_onnx(model := shaken(tmp_path / "model"), path := tmp_path / "m.onnx")
    assert_same(run(path, frame, model)[0], model.predict(frame))


def test_onnx_knows_every_spelling_that_training_or_an_update_saw(shaken, tmp_path):
    first = ["2024-03-21 13:00", "22.03.2024", "1e+05", '="007"', " a", "b\xa0c", "e\u0301", "5"]
    later = ["21 Mar 2024 1:00 PM", "2e+05", "a\u2003", "2024-03-22 00:00:00+00"]
    truths = ["tRue", "fALSE"]
    frames = [
        pl.DataFrame({"x": own * 8, "z": truths * 4 * len(own), "y": [0, 1] * 4 * len(own)})
        for own in (first, later)
    ]
    frames[0].write_csv(log := tmp_path / "log.csv")
    recipes.train(log, label="y", categorical=["x", "z"], out=tmp_path / "model", epochs=1)
    recipes.update(tmp_path / "model", frames[1])
    onnx_file.export_onnx(model := shaken(tmp_path / "model"), path := tmp_path / "m.onnx")
    assert model.description.schema.tokens[0].rows(pl.Series(first + later)).all()
    assert_same(run(path, frame := pl.concat(frames), model)[0], model.predict(frame))


def test_a_version_1_model_as_onnx(tmp_path, rowmill):
    folder = Path(__file__).parents[1] / "recipes" / "model-v1"
    result = rowmill("export", folder, "--onnx", path := tmp_path / "old.onnx", "--json").json
    model, frame = recipes.load(folder), pl.read_csv(folder.with_suffix(".csv"), infer_schema=False)
    assert set(result["inputs"]) == {f.column.name for f in model.description.schema.features}
    assert_same(run(path, frame, model)[0], model.predict(frame))


def test_columns_may_have_the_names_of_outputs(tmp_path):
    frame = pl.DataFrame(
        {"probability": ["a", "b"] * 20, "rowmill/0": ["c"] * 40, "y": [0, 1] * 20}
    )
    recipes.train(frame, label="y", out=tmp_path / "model", epochs=1)
    onnx_file.export_onnx(model := recipes.load(tmp_path / "model"), path := tmp_path / "m.onnx")
    assert_same(run(path, frame, model)[0], model.predict(frame).rename(lambda name: f"{name}_"))


@pytest.mark.parametrize(("column", "name"), [("ad", "ads.txt"), ("Note", "words.safetensors")])
def test_vectors_come_with_their_tokens(copy_of, tmp_path, rowmill, column, name):
    recipes.update(folder := copy_of("classes"), log(100, 1).with_columns(ad=pl.lit("fresh")))
    model = recipes.load(folder)
    feature = next(f for f in model.description.schema.tokens if f.column.name == column.lower())
    rowmill("quantize", folder, "--out", tmp_path / "small")
    for source, tolerance in ((folder, 0), (tmp_path / "small", 0.005)):
        rowmill("export", source, "--vectors", column, "--out", tmp_path / name, "--overwrite")
        read = rm.read_vectors(tmp_path / name)
        tokens = read.tokens
        assert set(tokens) == set(feature.vocabulary.tokens) - {""}
        rows = feature.vocabulary.rows(pl.Series(list(tokens)))
        expected = model.module.tables.weight(column.lower()).detach()[rows]
        torch.testing.assert_close(read.weights, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("bits", "rows"), [(8, 24), (4, 12), (2, 8)])
def test_a_table_with_as_many_rows_as_a_row_has_bytes(tmp_path, bits, rows):
    frame = pl.DataFrame({"ad": [f"a{n % (rows - 1)}" for n in range(400)], "y": [0, 1] * 200})
    recipes.train(frame, label="y", out=tmp_path / "m", model="deepfm", dim=16, epochs=1, search=0)
    model = recipes.load(tmp_path / "m").quantize(bits)
    weight = model.module.tables.weight("ad")
    assert weight.shape == (rows, rows)
    assert (weight[:, :2] * 1.0).shape == (rows, 2)  # A range of columns is ordinary bytes.
    vectors.export_vectors(model, "ad", tmp_path / "ads.npy")
    expected = model.module.tables(torch.arange(1, rows)[:, None])
    torch.testing.assert_close(rm.read_vectors(tmp_path / "ads.npy").weights, expected)


def test_refusals(copy_of, tmp_path, rowmill, monkeypatch):
    folder, out = copy_of("binary"), tmp_path / "out"
    monkeypatch.setattr(onnx_file, "MOST_BYTES", 1000)
    (tmp_path / "a.npy.tokens.json").write_text("[]")
    for arguments, cause in [
        (["--vectors", "ad", "--out", tmp_path / "a.npy"], "a.npy.tokens.json exists"),
        (["--out", out], "either --vectors"),
        (["--onnx", "--vectors", "ad", "--out", out], "either --vectors"),
        (["--onnx"], "name one file"),
        (["--vectors", "price", "--out", out], "it has 'ad', 'day'"),
        (["--onnx", "--out", folder / "model.json"], "exists"),
        (["--onnx", "--out", folder / "model.json", "--overwrite"], "part of the model"),
        (["--onnx", "--out", out], "an ONNX file holds"),
    ]:
        assert cause in rowmill("export", folder, *arguments, status=2).err
    assert not out.exists()
