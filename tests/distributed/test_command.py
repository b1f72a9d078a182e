"""`rowmill train` on several ranks."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import numpy as np
import polars as pl
import psutil
import pytest
import torch

import rowmill as rm
from rowmill import recipes
from tests.distributed.support import place

# Tables this wide are sharded. The last batch has one row, which leaves a rank without any.
OPTIONS = {"label": "y", "dim": 512, "hidden": [8], "batch_size": 100, "epochs": 2, "search": 0}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    user = np.arange(1301) // 2
    words = [f"w{user % 600} w{user % 2}" for user in user]
    frame = pl.DataFrame({"y": user % 2, "user": [f"u{u}" for u in user], "note": words})
    frame = frame.with_columns(price=rng.normal(user % 2))
    frame.write_csv(folder / "train.csv")
    frame[::5].write_csv(folder / "valid.csv")
    return folder


def train(files, out, **options):
    data = {"valid": files / "valid.csv", "test": files / "valid.csv", "categorical": ["user"]}
    options = OPTIONS | data | {"ignore": ["note"]} | options
    return recipes.train(files / "train.csv", out=out, **options)


class Stopper(recipes.Monitor):
    """Presses Ctrl-C on the last rank after the first step."""

    def stage(self, name):
        self.training = name.startswith("Epoch")

    def advance(self, rows, done):
        if self.training and place()[0] == place()[1] - 1:
            signal.raise_signal(signal.SIGINT)


def interrupted(files, out):
    with pytest.raises(KeyboardInterrupt):
        train(files, out, monitor=Stopper(), resume=True)


def resumed(files, out):
    return train(files, out, resume=True)


def assert_same_model(first, second, tolerance):
    states = [recipes.load(folder).module.state_dict() for folder in (first, second)]
    torch.testing.assert_close(*states, rtol=0, atol=tolerance)


def test_ranks_go_on_as_one_process_would(on_ranks, files, tmp_path):
    expected = train(files, tmp_path / "one")
    interrupted(files, out := tmp_path / "several")
    on_ranks(2, interrupted, files, out)
    results = on_ranks(3, resumed, files, out) + on_ranks(2, resumed, files, out)
    assert [result["logloss"] for result in results] == [
        pytest.approx(expected["logloss"], 1e-3)
    ] * 5
    assert_same_model(out, tmp_path / "one", 1e-3)
    stored = json.loads(next(out.glob("weights-*/manifest.json")).read_text())["tensors"]
    assert len(stored["model/tables.user.weight"]["parts"]) == 3


def with_vectors(files, out):
    options = {"ignore": [], "text": ["note"], "vectors": out / "words.txt", "freeze": True}
    return train(files, out / "model", model="dlrm", **options)["auc"]


def test_each_rank_takes_its_rows_of_pretrained_vectors(on_ranks, files, tmp_path):
    vectors = torch.arange(600.0)[:, None].expand(600, 512) / 1024
    rm.write_vectors(tmp_path / "words.txt", [f"w{n}" for n in range(600)], vectors)
    assert min(on_ranks(2, with_vectors, files, tmp_path)) > 0.9
    model = recipes.load(tmp_path / "model")
    tokens = model.description.schema.tokens[-1].vocabulary.tokens
    expected = vectors[[int(token[1:]) for token in tokens]]
    torch.testing.assert_close(model.module.tables.weight("note")[1:], expected)


def other_tasks(files, out):
    frame = pl.read_csv(files / "train.csv").with_row_index("when").with_columns(w=pl.col("y") + 1)
    parts = [frame[650:], frame[:650]]  # Each rank reads one, and the latest rows are not last.
    options = OPTIONS | {"dim": 4, "weight": "w", "time": "when", "ignore": ["user", "note"]}
    results = [
        recipes.train(parts, out=out / task, task=task, **options)
        for task in ("regression", "multilabel")
    ]
    return [results[0]["mean_label"], results[0]["constant_rmse"], results[1]["constant_logloss"]]


def test_ranks_agree_on_tasks_weights_and_times(on_ranks, files, tmp_path):
    expected = pytest.approx(other_tasks(files, tmp_path / "one"))
    assert on_ranks(2, other_tasks, files, tmp_path / "two") == [expected] * 2


def faults(files, out):
    last = place()[0] == 1
    with pytest.raises(FileNotFoundError, match=r"nowhere\.csv"):
        train(files, out, test=files / ("nowhere.csv" if last else "valid.csv"))
    with pytest.raises(ValueError, match="same data and the same options"):
        train(files, out, seed=int(last))
    with pytest.raises(FloatingPointError, match="diverged"):
        train(files, out, optimizer="sgd", lr=1e30)
    with pytest.raises(ValueError, match="search runs in one process"):
        train(files, out, search=2)
    for _ in ("start", "resume"):
        with pytest.raises(FileNotFoundError, match="not the same folder on every rank"):
            train(files, out.with_name(f"own {last}"), resume=True)
    return list(out.glob("*"))


def test_a_fault_on_one_rank_is_an_error_on_all(on_ranks, files, tmp_path):
    assert on_ranks(2, faults, files, tmp_path / "model") == [[], []]


TORCHRUN = """
    -m torch.distributed.run --nproc-per-node=2 --max-restarts=1
    --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1
    -m rowmill train train.csv --resume --json --valid=valid.csv --categorical=user --ignore=note
    --label=y --dim=512 --hidden=8 --batch-size=100 --epochs=6 --patience=6
"""


def longer(files, out):
    return train(files, out, epochs=6, patience=6)


def test_torchrun_restarts_from_the_checkpoint_after_a_rank_is_killed(on_ranks, files, tmp_path):
    command = [sys.executable, *TORCHRUN.split(), "--out", tmp_path / "killed"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(command, cwd=files, env=os.environ | loopback, **pipes) as launcher:
        try:
            assert any(line.startswith("Epoch 3") for line in launcher.stderr)
            next(rank for rank in launcher.children() if rank.environ()["RANK"] == "1").kill()
            later = launcher.stderr.read()
            assert launcher.wait() == 0, later
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                launcher.terminate()
        assert json.loads(launcher.stdout.read())["epochs"] == 6
    assert later.count("categorical") == 1  # the columns are listed again, by the first rank
    assert "Epoch 2" not in later
    on_ranks(2, longer, files, tmp_path / "unbroken")
    assert_same_model(tmp_path / "killed", tmp_path / "unbroken", 0)
