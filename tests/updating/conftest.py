import functools
import itertools
import shutil

import pytest

from rowmill import recipes
from tests.recipes.conftest import one_thread, rowmill  # noqa: F401  (fixtures)
from tests.updating.support import KINDS, LABELS, day


@pytest.fixture(scope="session")
def shop_models(tmp_path_factory):
    """The folder of a model for each of `KINDS`, with its `train.csv` beside it. Do not change."""

    @functools.cache
    def folder(kind):
        path, options = tmp_path_factory.mktemp(kind) / "model", KINDS[kind]
        day(3000, 0).write_csv(data := path.with_name("train.csv"))
        if "label" in options:
            used = {options["label"], options.get("weight")}
            options = options | {"ignore": sorted({*LABELS, "weight"} - used)}
        recipes.train(data, out=path, **options)
        return path

    return folder


@pytest.fixture
def model_of(shop_models, tmp_path):
    numbers = itertools.count()
    return lambda kind: shutil.copytree(shop_models(kind), tmp_path / f"model{next(numbers)}")
