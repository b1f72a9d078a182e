"""A search's blend of trials is one model, for every use of a model."""

import pickle
import shutil
import signal

import numpy as np
import polars as pl
import pytest
import torch

import rowmill as rm
from rowmill import recipes
from rowmill.recipes.data.features.rows import Targets
from rowmill.recipes.models import DCN, DLRM, DeepFM, Field, Linear
from rowmill.recipes.models.blend import Blend
from rowmill.recipes.models.inputs import SplitInput
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.serving.export.onnx_file import export_onnx
from rowmill.recipes.tasks.regression import Regression
from rowmill.recipes.tasks.supervised.blending import shares_of


def log(rows, seed):
    """Pairs of values suit a linear model, and a product of numbers suits a deep one."""
    rng = np.random.default_rng(seed)
    (a, b), (x, z) = rng.integers(14, size=(2, rows)), rng.uniform(-1, 1, (2, rows))
    logits = np.random.default_rng(0).normal(size=(14, 14))[a, b] + 4 * x * z
    columns = {"a": [f"a{n}" for n in a], "b": [f"b{n}" for n in b], "x": x, "z": z}
    return pl.DataFrame(columns | {"y": rng.logistic(size=rows) < 1.5 * logits})


OPTIONS = {"label": "y", "search": 2, "epochs": 4, "batch_size": 128}
ROWS, NEW = log(4000, 1), log(1000, 2)


@pytest.fixture(scope="module")
def blended(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blended")
    return folder, recipes.train(ROWS, out=folder, test=NEW, **OPTIONS)


def test_a_blend_is_the_weighted_sum_of_its_members():
    def fields(dim, text_dim, has_pairs):
        pairs = [Field("pair", 9, dim)] if has_pairs else []
        return [Field("a", 5, dim), Field("b", 7, dim), *pairs, Field("t", 8, text_dim, text=True)]

    torch.manual_seed(0)
    shapes = {DeepFM: (4, 6, False), Linear: (1, 2, True), DCN: (3, 3, False), DLRM: (2, 2, True)}
    models, members = (
        [kind(fields(*own), 2, 3).eval() for kind, own in shapes.items()] for _ in "12"
    )
    whole = [Field("a", 5, 10), Field("b", 7, 10), Field("pair", 9, 3), Field("t", 8, 13, True)]
    blend, shares = Blend(whole, members).eval(), [0.4, 0.3, 0.2, 0.1]
    blend.fill(models, shares)
    numbers, ids = torch.randn(20, 2), torch.randint(5, (20, 4))
    with torch.no_grad():
        own = [m(numbers, ids if len(m.fields) == 4 else ids[:, [0, 1, 3]]) for m in models]
        expected = sum(share * outputs for share, outputs in zip(shares, own, strict=True))
        torch.testing.assert_close(blend(numbers, ids), expected)
        torch.testing.assert_close(rm.fuse(blend, strict=True, frozen=True)(numbers, ids), expected)
        for own_rows, *counts in [(1, 20, 1, 20, 1), (20, 1, 20, 1, 20), (1, 1, 1, 1, 20)]:
            columns = [column[:n].numpy() for column, n in zip(ids.T, counts, strict=True)]
            split = SplitInput.of(numbers[:own_rows].numpy(), columns, [], 20)
            repeated = torch.from_numpy(np.stack(np.broadcast_arrays(*columns), 1))
            expected = blend(numbers[:own_rows].expand(20, 2), repeated)
            torch.testing.assert_close(blend.in_context(split), expected)


def test_only_models_that_help_get_a_share():
    truth, *errors = torch.from_numpy(np.random.default_rng(0).normal(size=(4, 2000, 1)))
    label, targets = Regression("y", 0, 1), Targets(truth[:, 0].numpy())
    first, twice_as_bad, independent = truth + errors[0], truth + 2 * errors[0], truth + errors[1]
    assert shares_of(label, [first, twice_as_bad, first], targets) == [1, 0, 0]
    assert shares_of(label, [first, twice_as_bad, independent], targets) == [0.5, 0, 0.5]


def test_the_blend_beats_the_trials(blended):
    folder, result = blended
    members = result["chosen"]["blend"]
    assert {(own["model"], own["pairs"]) for own in members} == {
        ("deepfm", False),
        ("linear", True),
    }
    assert sum(own["share"] for own in members) == pytest.approx(1)
    assert result["validation"]["logloss"] < min(own["logloss"] for own in result["trials"])
    assert result["learnt_rows"] == len(ROWS)
    assert recipes.load(folder).evaluate(NEW)["logloss"] == pytest.approx(result["logloss"])
    assert not (folder / "unfinished").exists()


def test_with_a_validation_file_the_validated_blend_is_saved(rowmill, tmp_path):
    ROWS.write_csv(train := tmp_path / "train.csv")
    NEW.write_csv(valid := tmp_path / "valid.csv")
    flags = "--label=y", "--search=2", "--epochs=4", "--batch-size=128"
    done = rowmill("train", train, "--valid", valid, "--out", tmp_path / "m", *flags)
    loss = f"log loss {recipes.load(tmp_path / 'm').evaluate(NEW)['logloss']:.4f}"
    assert "chose a blend" in done.out
    assert f"Saved {tmp_path / 'm'}.\n" in done.out
    assert loss in done.out
    assert loss in done.err.partition("The blend")[2]


def test_info_lists_the_members(rowmill, blended):
    shown = rowmill("info", blended[0]).out
    for member in blended[1]["chosen"]["blend"]:
        assert f"{member['share']:.2f} of the blend: --model {member['model']} " in shown
    assert "{" not in shown
    assert not [line for line in shown.splitlines() if line.startswith(("model ", "pairs "))]


def test_it_is_served_quantised_and_exported(blended, tmp_path):
    model, rows = recipes.load(blended[0], mmap=True), NEW.drop("y")[:40]
    expected = model.predict(rows)["probability"].to_numpy()
    answers = [model.score(rows.row(0, named=True)), *model.score(rows.to_dicts()[1:])]
    np.testing.assert_allclose([own["probability"] for own in answers], expected, atol=1e-5)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).predict(rows)[:, 0], expected)
    model.quantize(8).save(tmp_path / "small")
    np.testing.assert_allclose(
        recipes.load(tmp_path / "small").predict(rows)[:, 0], expected, atol=0.02
    )
    runtime = pytest.importorskip("onnxruntime")
    export_onnx(model, tmp_path / "model.onnx")
    inputs = {name: rows[name].to_numpy() for name in rows.columns}
    (found,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_it_learns_new_ids_in_an_update(blended, tmp_path):
    folder = shutil.copytree(blended[0], tmp_path / "model")
    fresh = log(200, 3).with_columns(a=pl.lit("fresh"), y=True)
    result = recipes.update(folder, [log(1500, 4), fresh], check=NEW)
    assert result["check"]["after"]["logloss"] < result["check"]["before"]["logloss"] + 0.003
    before, after = (recipes.load(own).evaluate(fresh) for own in (blended[0], folder))
    assert after["mean_prediction"] > before["mean_prediction"] + 0.1


class Interrupter(Monitor):
    """Presses Ctrl-C after some steps on all rows."""

    def __init__(self, steps):
        self.steps, self.counts = steps, False

    def stage(self, name):
        self.counts = name.startswith("All rows")

    def advance(self, rows, done):
        self.steps -= self.counts
        if self.counts and not self.steps:
            signal.raise_signal(signal.SIGINT)


def test_a_blend_that_is_resumed_in_each_refit_ends_the_same(blended, tmp_path, monkeypatch):
    options, real_save = OPTIONS | {"out": tmp_path, "resume": True}, rm.save

    def save_and_stop(path, *arguments, **keywords):
        real_save(path, *arguments, **keywords)
        if "refit" in path.name:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        recipes.train(ROWS, monitor=Interrupter(10), **options)
    assert isinstance(recipes.load(tmp_path / "unfinished").module, Blend)
    # This leaves a checkpoint of the first member, which the second must not start from.
    with monkeypatch.context() as patch:
        patch.setattr(rm, "save", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            recipes.train(ROWS, **options)
    with pytest.raises(KeyboardInterrupt):
        recipes.train(ROWS, monitor=Interrupter(10), **options)
    assert recipes.train(ROWS, **options)["chosen"] == blended[1]["chosen"]
    states = [recipes.load(folder).module.state_dict() for folder in (tmp_path, blended[0])]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_blend_scores_candidates_in_a_context(blended):
    model, rows = recipes.load(blended[0]), NEW[:40].select("b", "z")
    answers = model.score(rows, context={"a": "a3", "x": 0.5})
    expected = model.predict(rows.with_columns(a=pl.lit("a3"), x=0.5))["probability"]
    np.testing.assert_allclose([own["probability"] for own in answers], expected, atol=1e-5)
