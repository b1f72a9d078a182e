"""A SciPy sparse matrix as a log of users by items."""

import shutil

import numpy as np
import polars as pl
import pytest
from scipy import sparse

from rowmill import recipes

QUICK = {"epochs": 1, "search": 0, "overwrite": True}


def plays(seed, users=48):
    """Each user keeps to one of four genres."""
    likes = np.arange(users)[:, None] % 4 == np.arange(80) % 4
    return np.random.default_rng(seed).poisson(0.4 * likes)


def as_log(counts):
    users, items = counts.nonzero()
    return pl.DataFrame({"user": users, "item": items, "weight": counts[users, items]})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plays")
    recipes.train(sparse.csr_matrix(plays(0)), task="retrieval", out=folder, **QUICK)
    return folder


def test_it_trains_what_its_entries_do_as_a_table(folder, tmp_path):
    names = {"user": "user", "item": "item", "weight": "weight"}
    recipes.train(as_log(plays(0)), out=tmp_path, **names, **QUICK)
    assert recipes.load(folder).recommend().equals(recipes.load(tmp_path).recommend())


@pytest.mark.parametrize("form", [sparse.csc_array, sparse.dok_array, sparse.lil_matrix])
def test_any_format_is_evaluated(folder, form):
    model = recipes.load(folder)
    assert model.evaluate(form(plays(1))) == model.evaluate(as_log(plays(1)))


def test_an_update_brings_new_users_and_knows_the_old_entries(folder, tmp_path):
    shutil.copytree(folder, copy := tmp_path / "model")
    newcomers = plays(2, users=60)[48:]
    report = recipes.update(copy, sparse.dok_array(np.vstack([plays(0), newcomers])))
    assert report["rows"] == np.count_nonzero(newcomers)
    assert recipes.load(copy).recommend(k=1).height == 60


def test_repeats_add_up_zeros_are_absent_and_the_matrix_stays_as_it_was(folder):
    values, items, starts = np.array([1, 0, 2, 5], np.int8), np.array([7, 3, 7, 1]), [0, 3, 4]
    matrix, model = sparse.csr_array((values.copy(), items.copy(), starts)), recipes.load(folder)
    same = {"user": [0, 1], "item": [7, 1], "weight": [3, 5]}
    assert model.evaluate(matrix) == model.evaluate(same)
    assert (matrix.data.tolist(), matrix.indices.tolist()) == (values.tolist(), items.tolist())


def test_its_columns_take_the_models_names(tmp_path):
    matrix = sparse.coo_array(plays(0) > 0)
    result = recipes.train(
        matrix, user="fan", item="song", test=sparse.csr_array(plays(1)), out=tmp_path, **QUICK
    )
    assert result["rows"] == np.count_nonzero(plays(1))
    assert {"fan", "song"} <= set(recipes.load(tmp_path).recommend([0]).columns)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([[1, 0], [0, -2]], {"task": "retrieval"}, r"-2.0 at \[1, 1\], which is negative"),
        ([[1, np.nan]], {"task": "retrieval"}, r"nan at \[0, 1\]"),
        ([1, 2], {"task": "retrieval"}, "two dimensions"),
        ([[0, 0]], {"task": "retrieval"}, "no rows"),
        ([[1, 2]], {}, "task='retrieval'"),
        ([[1, 2]], {"label": "0"}, "recipes.Classifier"),
    ],
)
def test_what_is_no_log_is_refused(tmp_path, values, options, message):
    with pytest.raises(ValueError, match=message):
        recipes.train(sparse.coo_array(np.array(values)), out=tmp_path, **options)
