import functools
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from rowmill import recipes
from rowmill.recipes.data.features import pairs
from rowmill.recipes.serving.predictor import Predictor
from rowmill.recipes.tasks.supervised.new_data import labelled_rows
from tests.recipes.conftest import clicks, one_curve_for_each_task, rowmill  # noqa: F401  (fixtures)
from tests.serving.support import LABELS, POOLED, log

_TEXTS = {"bag": ["tags"], "text": ["note"]}
KINDS = {
    "binary": {"label": "clicked", "model": "deepfm"},
    "classes": {"label": "grade", "model": "dcn", **_TEXTS},
    "regression": {"label": "amount", "task": "regression", "model": "dlrm"},
    "multilabel": {
        "label": "topics",
        "task": "multilabel",
        "model": "linear",
        "bigrams": True,
        **_TEXTS,
    },
}


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A trained model's folder for each of `KINDS`, and for "derived" features. Do not change."""

    @functools.cache
    def folder(kind):
        path = tmp_path_factory.mktemp(kind) / "model"
        if kind == "derived":
            _with_derived_features(recipes.load(folder("binary"))).save(path)
            return path
        options = KINDS[kind]
        ignored = {*LABELS, *POOLED} - {options["label"], *POOLED * ("bag" in options)}
        stated = {"categorical": ["user", "movie", "day", "ad"], "numeric": ["level"]}
        recipes.train(log(600), out=path, epochs=1, ignore=ignored, **stated, **options)
        return path

    return folder


def _with_derived_features(model):
    """A linear model with pairs of columns, which reads `user` as a number too."""
    description, schema = model.description, model.description.schema
    level, user = schema.numbers[0], schema.tokens[-1]
    assert (level.column.name, user.column.name) == ("level", "user")
    twin = replace(level, column=replace(user.column, kind="numeric", is_twin=True))
    schema = replace(schema, numbers=(*schema.numbers, replace(twin, edges=3000 * twin.edges)))
    description = replace(description, schema=schema)
    [(_, rows)] = labelled_rows(description, log(600), recipes.ReadOptions(), recipes.Monitor())
    names = [name for name, _ in schema.tables]
    chosen = [(names.index("movie"), names.index("user")), (names.index("ad"), names.index("day"))]
    schema = replace(schema, pairs=pairs.fit(rows.ids, chosen, names, 2))
    torch.manual_seed(0)
    shape = replace(description.architecture, model="linear", hidden=(), dim=1)
    return Predictor(replace(description, schema=schema, architecture=shape), shape.build(schema))


@pytest.fixture
def shaken(folders):
    """A loaded model whose rows all differ widely, so that any wrong one shows."""

    def load(kind):
        model = recipes.load(kind if isinstance(kind, Path) else folders(kind))
        with torch.no_grad():
            for weight in model.module.tables.parameters():
                weight.normal_(std=0.2, generator=torch.Generator().manual_seed(0))
        return model

    return load


@pytest.fixture
def copy_of(folders, tmp_path):
    return lambda kind: shutil.copytree(folders(kind), tmp_path / "model")
