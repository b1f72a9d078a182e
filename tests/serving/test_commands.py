import io
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch

from rowmill import recipes
from rowmill.kernels.tables import forward
from rowmill.recipes.serving.latency_requests import Requests
from tests.cpu.machines import linux_only


@pytest.fixture(scope="module")
def saved(tmp_path_factory, clicks):
    folder = tmp_path_factory.mktemp("serving")
    paths = SimpleNamespace(data=folder / "clicks.csv", model=folder / "m", small=folder / "m8")
    clicks.write_csv(paths.data)
    recipes.train(paths.data, label="clicked", out=paths.model, epochs=3)
    recipes.load(paths.model).quantize(8).save(paths.small)
    return paths


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rounded(table, bits):
    """Each row on its grid of 2**bits values, from the definition."""
    low, high = table.aminmax(dim=1, keepdim=True)
    low = low if bits == 8 else low.half().float()
    step = (high - low) / (2**bits - 1)
    step = step if bits == 8 else step.half().float()
    return ((table - low) / step).nan_to_num().round().clamp(0, 2**bits - 1) * step + low


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_a_quantised_folder_predicts_as_the_rounded_tables_do(rowmill, saved, tmp_path, bits):
    before = contents(saved.model)
    report = rowmill("quantize", saved.model, "--bits", bits, "--out", tmp_path, "--json").json
    assert report["bytes"] < report["original_bytes"]
    assert contents(saved.model) == before
    reference = recipes.load(saved.model)
    with torch.no_grad():
        for table in map(reference.module.tables.weight, reference.module.tables.features):
            table.copy_(rounded(table, bits))
    for options in ([], ["--mmap"]):
        predicted = pl.read_csv(io.StringIO(rowmill("predict", tmp_path, saved.data, *options).out))
        np.testing.assert_allclose(predicted, reference.predict(saved.data), atol=2e-5)
        scores = rowmill("evaluate", tmp_path, saved.data, "--json", *options).json
        expected = reference.evaluate(saved.data)
        assert scores.pop("classes", None) == expected.pop("classes", None)
        assert scores == pytest.approx(expected, abs=1e-4)
        timed = rowmill("latency", tmp_path, "--iterations", 2, "--warmup", 0, "--json", *options)
        assert {result["precision"] for result in timed.json["results"]} == {f"int{bits}"}


def test_a_stored_quantised_folder_still_predicts_the_same():
    stored = Path(__file__).with_name("model-4bit-v1")
    rows = pl.read_csv(stored.with_suffix(".csv"))
    chances = recipes.load(stored).predict(rows)["probability"]
    np.testing.assert_allclose(chances, rows["expected"], atol=1e-5)


@linux_only
@pytest.mark.parametrize("which", ["model", "small"])
def test_mapped_tables_come_from_the_file(saved, which):
    folder = getattr(saved, which)
    predictor = recipes.load(folder, mmap=True)
    address = predictor.module.tables.weight("note").data_ptr()
    for line in Path("/proc/self/maps").read_text().splitlines():
        first, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if first <= address < end:
            break
    assert str(folder / "weights") in line


@pytest.mark.parametrize("which", ["model", "small"])
def test_loading_prepares_every_kernel_that_requests_need(saved, monkeypatch, which):
    variants, build = set(), forward.forward
    monkeypatch.setattr(forward, "forward", lambda *fixed: variants.add(fixed) or build(*fixed))
    predictor = recipes.load(getattr(saved, which), mmap=True)
    prepared = set(variants)
    predictor.predict(saved.data)
    with torch.no_grad():
        predictor.module(*Requests(predictor.description)(1))
    assert variants == prepared != set()


def test_quantize_replaces_nothing_unasked(rowmill, saved, tmp_path):
    (tmp_path / "link").symlink_to(saved.model)
    (tmp_path / "busy" / "unfinished").mkdir(parents=True)
    before = contents(saved.model.parent)
    for arguments, message in [
        ([saved.model, "--out", saved.small], "pass --overwrite"),
        ([saved.model, "--out", tmp_path / "link", "--overwrite"], "would replace the original"),
        ([saved.model, "--out", tmp_path / "busy"], "unfinished training run"),
        ([saved.model, "--out", tmp_path / "new", "--bits", 3], "must be 8, 4 or 2"),
        ([saved.small, "--out", tmp_path / "new", "--bits", 4], "already quantised to 8 bits"),
        ([tmp_path, "--out", tmp_path / "new"], "is not a model"),
    ]:
        assert message in rowmill("quantize", *arguments, status=2).err
    assert contents(saved.model.parent) == before
    assert not (tmp_path / "new").exists()
    rowmill("quantize", saved.model, "--out", tmp_path / "new")
    rowmill("quantize", saved.model, "--out", tmp_path / "new", "--bits", 2, "--overwrite")
    assert recipes.load(tmp_path / "new").description.bits == 2


def test_training_a_quantised_folder_is_refused(rowmill, saved):
    before = contents(saved.small)
    command = ["train", saved.data, "--label", "clicked", "--epochs", 3, "--out", saved.small]
    assert "8 bits and cannot be trained" in rowmill(*command, "--resume", status=2).err
    assert "--overwrite" in rowmill(*command, status=2).err
    assert contents(saved.small) == before


def test_requests_follow_the_training_data(saved, clicks):
    description = recipes.load(saved.model).description
    numbers, ids, offsets, _ = Requests(description)(5000)
    starts = offsets[::5000].tolist()
    assert numbers.shape == (5000, 1)
    words = clicks["tags"].str.count_matches(r"\w").mean()
    assert np.diff(starts) / 5000 == pytest.approx([1, 1, words, 5], rel=0.05)
    for number, feature in enumerate(description.schema.features):
        drawn = np.bincount(ids[starts[number] : starts[number + 1]], minlength=len(feature.counts))
        assert drawn / drawn.sum() == pytest.approx(feature.counts / feature.counts.sum(), abs=0.02)
        assert not drawn[feature.counts == 0].any()


def test_latency_covers_each_setting_in_each_form(rowmill, saved, tmp_path):
    settings = ["--batch-sizes", "1,8", "--threads", 1, "--threads", 2, "--precisions", "bf16,int4"]
    command = ["latency", saved.model, *settings, "--iterations", 3, "--warmup", 1]
    files = ["--csv", tmp_path / "a.csv", "--plot", tmp_path / "a.png"]
    results = rowmill(*command, *files, "--json").json["results"]
    assert [(r["precision"], r["threads"], r["batch_size"], r["iterations"]) for r in results] == [
        (p, t, b, 3) for p in ("bf16", "int4") for t in (1, 2) for b in (1, 8)
    ]
    assert all(0 < r["p50_ms"] <= r["p99_ms"] <= r["max_ms"] for r in results)
    assert json.loads(pl.read_csv(tmp_path / "a.csv").write_json()) == results
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "pass --overwrite" in rowmill(*command, *files, status=2).err
    assert rowmill(*command).out.split()[:4] == ["precision", "threads", "batch", "mean"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--batch-sizes", "1,x"], "--batch-sizes takes whole numbers of at least 1, not 'x'"),
        (["--threads", "0"], "--threads takes whole numbers"),
        (["--precisions", "fp32"], "this int8 model cannot run at precision 'fp32'"),
        (["--iterations", "0"], "--iterations must be a whole number"),
        (["--plot", "a.txt"], "must end in .png"),
    ],
)
def test_latency_refuses_mistakes(rowmill, saved, arguments, message):
    assert message in rowmill("latency", saved.small, *arguments, status=2).err
