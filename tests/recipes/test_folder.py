"""A reader gets the whole old model or the whole new one."""

import itertools
import os
import pickle
import shutil
import sys
from pathlib import Path

import polars as pl
import pytest

import rowmill as rm
from rowmill import recipes
from rowmill.recipes.models.folder import commit

HERE = Path(__file__).parent
ADS = pl.DataFrame({"ad": list("abcd")})


def day(order):
    """The same truth, with the ads' rows in another order."""
    ads = [ad for count, ad in enumerate(order, 1) for _ in range(20 * count)]
    return {"ad": ads, "y": [int(ad < "c") for ad in ads]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("model") for _ in range(2)]
    for folder, order in zip(folders, ("abcd", "dcba"), strict=True):
        recipes.train(day(order), label="y", out=folder, epochs=1, model="linear")
    return list(map(recipes.load, folders))


def scores(model):
    return model.predict(ADS)["probability"].to_list()


def roles(folder):
    return sorted(name.partition("-")[0] for name in os.listdir(folder))


def test_a_load_that_a_save_overtakes_gets_the_new_model(models, tmp_path, monkeypatch):
    models[0].save(tmp_path)
    load, pending = rm.load, [models[1]]

    def overtaken(*arguments, **options):
        if pending:
            pending.pop().save(tmp_path, overwrite=True)
        return load(*arguments, **options)

    monkeypatch.setattr(rm, "load", overtaken)
    assert scores(recipes.load(tmp_path)) == scores(models[1]) != scores(models[0])


def test_a_failure_or_a_kill_at_any_step_leaves_one_whole_model(models, tmp_path, monkeypatch):
    live, expected, seen = tmp_path / "live", list(map(scores, models)), set()
    for failing in itertools.count():
        models[0].save(live, overwrite=True)
        assert roles(live) == ["model.json", "vocabulary", "weights"]
        steps, killed = itertools.count(), tmp_path / str(failing)

        def fallible(function, steps=steps, failing=failing, killed=killed):
            def call(*arguments, **options):
                if next(steps) == failing:
                    shutil.copytree(live, killed)  # what a kill would leave
                    raise OSError("no space left")
                return function(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for name in ("write", "replace", "unlink"):
                patch.setattr(os, name, fallible(getattr(os, name)))
            try:
                models[1].save(live, overwrite=True)
            except OSError:
                assert killed.exists()
        if not killed.exists():
            break
        seen |= {expected.index(scores(recipes.load(folder))) for folder in (live, killed)}
        models[1].save(killed, overwrite=True)
        assert roles(killed) == ["model.json", "vocabulary", "weights"]
    assert seen == {0, 1}


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_a_second_writer_is_told_so(models, tmp_path):
    with commit.writing(tmp_path):
        with pytest.raises(FileExistsError, match="is in use"):
            models[0].save(tmp_path, overwrite=True)
        with pytest.raises(FileExistsError, match="is in use"):
            recipes.train(day("abcd"), label="y", out=tmp_path, resume=True)
    models[0].save(tmp_path)


def test_a_run_that_died_in_its_first_checkpoint_starts_afresh(models, tmp_path, monkeypatch):
    options = {"label": "y", "out": tmp_path, "epochs": 2, "model": "linear", "resume": True}
    options["search"] = 0
    save = rm.save

    def dying(path, *arguments, **more):
        if path.name == "checkpoint":
            path.mkdir()
            raise SystemExit
        save(path, *arguments, **more)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        patch.setattr(rm, "save", dying)
        recipes.train(day("abcd"), **options)
    assert recipes.train(day("abcd"), **options)["epochs"] == 2
    assert roles(tmp_path) == ["learning", "learnt", "model.json", "vocabulary", "weights"]


@pytest.mark.parametrize("name", ["model-v1", "model-v2", "model-v2-updated", "model-v2-pairs"])
def test_a_stored_folder_predicts_the_same_also_once_saved_again(tmp_path, name):
    folder, rows = shutil.copytree(HERE / name, tmp_path / name), HERE / f"{name}.csv"
    stored = recipes.load(folder, mmap=sys.platform != "win32")
    stored.predict(rows)
    stored.save(folder, overwrite=True)
    assert roles(folder) == [".gitattributes", "model.json", "vocabulary", "weights"]
    for model in (stored, recipes.load(folder), pickle.loads(pickle.dumps(stored))):
        expected = pl.read_csv(rows, infer_schema=False)["expected"].cast(float).to_list()
        assert model.predict(rows)["probability"].to_list() == pytest.approx(expected, abs=1e-5)
