"""Whole runs without a search: what is learnt, what is kept, and what survives an interruption."""

import json
import os
import shutil
import signal
import subprocess
import sys

import polars as pl
import pytest
import torch

import rowmill as rm
from rowmill import recipes
from rowmill.recipes.data import limits
from rowmill.recipes.models import Field, Linear
from rowmill.recipes.models.folder import commit
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.settings import MODELS, OPTIMIZERS, TrainOptions
from rowmill.recipes.training import trainer


@pytest.fixture
def train(clicks, tmp_path):
    def train(data=clicks, out="model", **options):
        options = {"label": "clicked", "epochs": 2, "batch_size": 64, "search": 0} | options
        return recipes.train(data, out=tmp_path / out, **options)

    return train


def weights(path):
    return recipes.load(path).module.state_dict()


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("model", MODELS)
def test_every_model_learns(train, model, precision):
    result = train(model=model, precision=precision, epochs=5, dense_lr=0.005, valid_fraction=0.25)
    assert result["auc"] > 0.85
    assert result["precision"] == precision


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_trains_the_tables(train, clicks, optimizer):
    # With the dense layers all but frozen, whatever is learnt is in the table.
    data = clicks.select("user_id", clicked=pl.col("user_id").cast(int) % 2)
    assert train(data, optimizer=optimizer, dense_lr=1e-9, epochs=3, batch_size=32)["auc"] > 0.95


def test_the_vocabulary_comes_from_training_rows_only(train, tmp_path):
    data = pl.DataFrame({"clicked": [0, 1] * 50, "id": [f"row {i}" for i in range(100)]})
    result = train(data, min_count=1)
    (feature,) = recipes.load(tmp_path / "model").description.schema.tokens
    assert (len(feature.vocabulary.tokens), result["train_rows"], result["rows"]) == (90, 90, 10)


def test_ids_stay_text_and_rare_ones_share_a_row(train, tmp_path):
    huge = str(2**64)
    ids, labels = ["007", "7", huge, huge[:-1] + "7"] * 100, [1, 0, 1, 0] * 100
    train(pl.DataFrame({"clicked": [*labels, 1], "x": [*ids, "8"]}), epochs=10, batch_size=16)
    chances = recipes.load(tmp_path / "model").predict(pl.DataFrame({"x": [*ids[:4], "8", "9"]}))
    *known, rare, unseen = chances["probability"]
    assert known == pytest.approx(labels[:4], abs=0.1)
    assert rare == pytest.approx(unseen)


def test_a_file_sorted_by_label_is_learnt_as_well(train, clicks):
    result = train(clicks[:900].sort("clicked"), valid=clicks[900:], epochs=4, batch_size=16)
    assert result["rows"] == 300
    assert result["logloss"] < 0.42


def test_early_stopping_keeps_the_best_epoch(train, clicks, tmp_path):
    noise = clicks.with_columns(pl.col("clicked").shuffle(0))
    result = train(noise[:900], valid=noise[900:], epochs=50, patience=2, lr=0.1, dense_lr=0.01)
    model = recipes.load(tmp_path / "model")
    losses = [record["logloss"] for record in model.description.training.history]
    assert len(losses) == result["epochs"] == result["best_epoch"] + 2
    assert model.evaluate(noise[900:])["logloss"] == result["logloss"] == min(losses)


def test_the_seed_decides_all_and_the_callers_generator_is_left_alone(train, tmp_path):
    state = torch.get_rng_state()
    first, again, other = (train(out=str(i), seed=seed) for i, seed in enumerate((1, 1, 2)))
    assert_same_weights(tmp_path / "0", tmp_path / "1")
    assert first["logloss"] == again["logloss"] != other["logloss"]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_spreadsheets_files_train_the_same_model(train, clicks, tmp_path, monkeypatch):
    train(out="clean")
    parts = [tmp_path / "a.csv", tmp_path / "b.parquet"]
    text = clicks[:700, ::-1].write_csv(separator=";", decimal_comma=True, line_terminator="\r\n")
    parts[0].write_bytes(f"Clicks in May\r\n\r\n{text};;;;\r\n".encode("cp1252"))
    clicks[700:].rename(str.upper).write_parquet(parts[1])
    monkeypatch.setattr(limits, "CHUNK_BYTES", 9000)
    train(parts, out="messy", encoding="cp1252")
    assert_same_weights(tmp_path / "clean", tmp_path / "messy")


@pytest.mark.parametrize("freeze", [True, False])
def test_pretrained_vectors_are_frozen_or_fine_tuned(train, clicks, tmp_path, freeze):
    vectors = torch.randn(3, 16, generator=torch.Generator().manual_seed(0))
    rm.write_vectors(tmp_path / "words.txt", ["once", "good", "absent"], vectors)
    data = pl.concat([clicks[:1].with_columns(note=pl.lit("Once")), clicks])["clicked", "note"]
    train(data, valid=data, vectors=tmp_path / "words.txt", freeze=freeze, bigrams=True, lr=1e-3)
    model = recipes.load(tmp_path / "model")
    vocabulary = model.description.schema.tokens[0].vocabulary
    once, good, absent, pair = vocabulary.rows(pl.Series(["once", "good", "absent", "good bad"]))
    assert absent == 0 < pair
    rows = model.module.tables.weight("note")[[once, good]]
    assert torch.allclose(rows, vectors[:2], atol=0.1)
    assert torch.equal(rows, vectors[:2]) == freeze


class Interrupter(Monitor):
    """Calls `act` at the fifth step of the second epoch, and counts the steps."""

    def __init__(self, act=lambda: None):
        self.act, self.name, self.steps = act, "", []

    def stage(self, name):
        self.name = name

    def advance(self, rows, done):
        if self.name.startswith("Epoch"):
            self.steps.append(self.name)
            if self.name == "Epoch 2" and self.steps.count(self.name) == 5:
                self.act()


def interrupt(train, **options):
    with pytest.raises(KeyboardInterrupt):
        train(monitor=Interrupter(lambda: signal.raise_signal(signal.SIGINT)), **options)


def test_ctrl_c_loses_nothing(train, clicks, tmp_path):
    train(out="unbroken", epochs=3)
    interrupt(train)
    with pytest.raises(FileNotFoundError, match=r"unfinished.*--resume.*best model so far"):
        recipes.load(tmp_path / "model")
    assert recipes.load(tmp_path / "model" / "unfinished").evaluate(clicks)["auc"] > 0.6
    with pytest.raises(FileExistsError, match="unfinished run"):
        train()
    with pytest.raises(ValueError, match="--seed was 0"):
        train(resume=True, seed=1)
    with pytest.raises(ValueError, match="data is not the same"):
        train(clicks[1:], resume=True)

    result = train(resume=True, epochs=3, monitor=(monitor := Interrupter()))
    assert monitor.steps == ["Epoch 2"] * (17 - 5) + ["Epoch 3"] * 17
    assert_same_weights(tmp_path / "unbroken", tmp_path / "model")
    assert not (tmp_path / "model" / "unfinished").exists()
    assert train(resume=True, epochs=3, monitor=(monitor := Interrupter())) == result
    assert not monitor.steps


KILLED = """
import os, sys, torch
from rowmill import recipes
from rowmill.recipes.training import search

class Killer(recipes.Monitor):
    def advance(self, rows, done):
        if rows == 64 and done > 0.5:
            os.kill(os.getpid(), 9)

torch.set_num_threads(1)
search.CHECKPOINT_SECONDS = 0
options = {"label": "clicked", "batch_size": 64, "search": 0}
recipes.train(sys.argv[1], out=sys.argv[2], monitor=Killer(), **options)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_kill_loses_only_the_work_since_the_checkpoint(train, trained, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED, trained.train, tmp_path / "model"])
    assert killed.returncode == -signal.SIGKILL
    train(trained.train, out="unbroken")
    train(trained.train, resume=True, monitor=(monitor := Interrupter()))
    assert monitor.steps.count("Epoch 1") == 13 - 6
    assert_same_weights(tmp_path / "unbroken", tmp_path / "model")


def test_a_failure_while_the_model_is_saved_can_be_resumed(train, tmp_path, monkeypatch):
    expected = train(out="unbroken")["logloss"]
    train(seed=5)
    publish = commit.publish

    def full_disk(path, *arguments):
        if path.name == "model":
            raise OSError("no space left")
        publish(path, *arguments)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):  # noqa: PT012
        patch.setattr(commit, "publish", full_disk)
        train(overwrite=True)
    assert train(resume=True)["logloss"] == expected


def test_a_model_is_replaced_only_when_asked_and_by_a_finished_one(train, clicks, tmp_path):
    before = train(valid=clicks)["logloss"]
    with pytest.raises(FileExistsError, match="--overwrite"):
        train()
    with pytest.raises(ValueError, match="single class"):
        train(clicks.filter(clicked=1), overwrite=True)
    interrupt(train, overwrite=True, seed=1)
    assert recipes.load(tmp_path / "model").evaluate(clicks)["logloss"] == before
    (tmp_path / "model" / "notes.txt").write_text("mine")
    after = train(valid=clicks, overwrite=True, seed=2)["logloss"]
    assert recipes.load(tmp_path / "model").evaluate(clicks)["logloss"] == after != before
    assert (tmp_path / "model" / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["model.json", "weights", "unfinished/thesis.txt"])
def test_other_peoples_files_are_never_replaced(train, tmp_path, name):
    (path := tmp_path / "model" / name).parent.mkdir(parents=True)
    path.write_text("{}")
    with pytest.raises(FileExistsError):
        train(overwrite=True)
    assert path.read_text() == "{}"


def test_divergence_is_reported_and_leaves_nothing(train, tmp_path):
    with pytest.raises(FloatingPointError, match=r"diverged in epoch 1.*--lr"):
        train(optimizer="sgd", lr=1e30)
    assert not (tmp_path / "model").exists()


def test_bf16_is_chosen_for_large_batches_on_a_cpu_that_has_it():
    model = Linear([Field("a", 4, 2)], 0, 1)
    large, small = (trainer.uses_bf16(model, TrainOptions(batch_size=n)) for n in (4096, 64))
    assert (large, small) == (torch.cpu._is_avx512_bf16_supported(), False)


def test_a_damaged_or_newer_folder_is_refused(trained, tmp_path):
    model = shutil.copytree(trained.model, tmp_path / "model")
    stored = json.loads((model / "model.json").read_text())
    next(model.glob("vocabulary-*")).write_bytes(b"other")
    for content, message in [
        (json.dumps(stored), r"vocabulary-.*parquet is damaged"),
        (json.dumps(stored | {"version": 99}), "version 99.*upgrade"),
        (json.dumps(stored | {"files": {"weights": ["../other"]}}), "model.json is damaged"),
        ("[" * 100_000 + "]" * 100_000, "nested too deeply"),
        (json.dumps(stored)[:-5], "model.json is damaged"),
    ]:
        (model / "model.json").write_text(content)
        with pytest.raises(ValueError, match=message):
            recipes.load(model)


def test_the_log_says_which_rows_judge_the_last_pass(rowmill, tmp_path):
    (path := tmp_path / "log.csv").write_text(
        "day,ad,y\n" + "".join(f"{day},a{day % 2},{day % 2}\n" for day in range(200))
    )
    done = rowmill("train", path, "--label=y", "--time=day", "--epochs=1", "--out", tmp_path / "m")
    assert done.err.count(", on the later half of the held-out rows: validation") == 4
