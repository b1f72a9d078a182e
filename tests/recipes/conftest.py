import json
import sys
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch

from rowmill import cli, recipes
from rowmill.recipes.training import curve


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """These models are too small for a second thread, which other test workers can use."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="package", autouse=True)
def one_curve_for_each_task():
    """Drawing takes longer than training these models does."""
    pictures, draw = {}, curve.draw

    def draw_once(progress, task):
        if task.kind not in pictures:
            pictures[task.kind] = draw(progress, task)
        return pictures[task.kind]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(curve, "draw", draw_once)
        yield


@pytest.fixture(scope="session")
def clicks():
    """A click log in which a column of every kind bears on the label."""
    rng, count = np.random.default_rng(0), 1200
    user, price = rng.integers(20, size=count), rng.lognormal(3, 1, count).round(2)
    tags = [rng.choice(list("abcdef"), rng.integers(3), replace=False) for _ in range(count)]
    words = rng.choice(["good", "bad", "café", *(f"w{i}" for i in range(20))], (count, 5))
    logits = 3.0 * (user % 2) - 2 * (np.log(price) - 3) + [3 * ("a" in t) for t in tags] - 2
    logits += 3 * ((words == "good").sum(1) - (words == "bad").sum(1))
    return pl.DataFrame(
        {
            "clicked": (rng.logistic(size=count) < logits).astype(int),
            "user_id": [f"{u:03}" for u in user],
            "price": price,
            "tags": ["|".join(t) for t in tags],
            "note": [" ".join(w) for w in words],
        }
    )


@pytest.fixture(scope="package")
def trained(tmp_path_factory, clicks):
    folder = tmp_path_factory.mktemp("trained")
    train, test, model = folder / "train.csv", folder / "test.csv", folder / "model"
    clicks[:900].write_csv(train)
    clicks[900:].write_csv(test)
    result = recipes.train(train, label="clicked", test=test, out=model, epochs=6)
    return SimpleNamespace(train=train, test=test, model=model, result=result)


@pytest.fixture
def rowmill(monkeypatch, capsys):
    """Run the command line in this process."""

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["rowmill", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        report = json.loads(out) if "--json" in arguments and not status else None
        return SimpleNamespace(out=out, err=err, json=report)

    return run
