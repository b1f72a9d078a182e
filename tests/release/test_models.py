"""The models that release 0.2 trained open, give the answers that it gave, and go on learning.

Never write the folder `0.2` again: users' files are not rewritten either.
"""

import json
import pickle
import shutil
from pathlib import Path

import pytest

from rowmill import recipes
from tests.release import models

STORED = Path(__file__).parent / "0.2"
ANSWERS = json.loads((STORED / "answers.json").read_text())
FOLDERS = [*models.FINISHED, *(f"{name}-updated" for name in models.UPDATED)]


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, list):
        for own, wanted in zip(found, expected, strict=True):
            assert_same(own, wanted)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-5, abs=1e-6)
    else:
        assert found == expected


def assert_answers_as_released(model, name):
    assert_same(models.answers(model, name), ANSWERS[name])


@pytest.mark.parametrize("name", FOLDERS)
def test_a_model_folder(name, tmp_path):
    model = recipes.load(STORED / f"model-{name}")
    assert_answers_as_released(model, name)
    model.save(tmp_path)
    assert_answers_as_released(recipes.load(tmp_path, mmap=True), name)


@pytest.mark.parametrize("name", models.FINISHED)
def test_a_pickled_predictor(name, tmp_path):
    model = pickle.loads((STORED / f"predictor-{name}.pickle").read_bytes())
    assert_answers_as_released(model, name)
    assert_answers_as_released(pickle.loads(pickle.dumps(model)), name)
    model.save(tmp_path)
    assert_answers_as_released(recipes.load(tmp_path), name)


@pytest.mark.parametrize("kind", ["Classifier", "Regressor"])
def test_a_pickled_estimator(kind):
    estimator = pickle.loads((STORED / f"{kind}.pickle").read_bytes())
    features = models.rows().select(models.FEATURES)
    assert_same(estimator.predict(features.head(12)).tolist(), ANSWERS[kind])
    assert estimator.get_params()["hidden"] == (4,)


@pytest.mark.parametrize("name", FOLDERS)
def test_a_model_folder_takes_an_update(name, tmp_path):
    folder = shutil.copytree(STORED / f"model-{name}", tmp_path / "model")
    columns, _ = models.FINISHED[name.partition("-")[0]]
    recipes.update(folder, models.rows(day=2).select(columns), epochs=1, force="retrieval" in name)
    assert models.answers(recipes.load(folder), name) != ANSWERS[name]


@pytest.mark.parametrize("name", models.UNFINISHED)
def test_an_unfinished_run_goes_on(name, tmp_path):
    """It goes on from its weights, under today's schedule, and ends about as well as it did."""
    out = shutil.copytree(STORED / f"unfinished-{name}", tmp_path / "run")
    columns, options, *_ = models.UNFINISHED[name]
    result = recipes.train(models.rows().select(columns), out=out, resume=True, **options)
    released = ANSWERS[f"unfinished-{name}"]
    if name == "retrieval":
        assert result["ndcg@20"] > released["ndcg@20"] * 0.95
    else:
        assert result["logloss"] < released["logloss"] * 1.05
    assert not (out / "unfinished").exists()
    assert recipes.load(out).evaluate(models.rows(day=1).select(columns))["rows"] > 0
