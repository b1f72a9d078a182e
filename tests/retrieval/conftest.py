import itertools
import shutil

import pytest

from rowmill import recipes
from tests.recipes.conftest import one_curve_for_each_task, one_thread, rowmill  # noqa: F401  (fixtures)
from tests.retrieval.support import DESCRIBED, ORDERED, QUICK, log, tours


@pytest.fixture(scope="session")
def visits():
    return log(1500)


@pytest.fixture(scope="session")
def plain(tmp_path_factory, visits):
    """The folder of a model of ids alone. Do not change it."""
    recipes.train(visits, out=(folder := tmp_path_factory.mktemp("plain") / "model"), **QUICK)
    return folder


@pytest.fixture(scope="session")
def uncounted(tmp_path_factory, visits):
    """Its exported vectors give its whole scores."""
    folder = tmp_path_factory.mktemp("uncounted") / "model"
    recipes.train(visits, out=folder, neighbours=0, **QUICK)
    return folder


@pytest.fixture(scope="session")
def ordered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ordered") / "model"
    recipes.train(tours(300), out=folder, **ORDERED)
    return folder


@pytest.fixture(scope="session")
def described(tmp_path_factory, visits):
    folder = tmp_path_factory.mktemp("described") / "model"
    recipes.train(visits, out=folder, **DESCRIBED)
    return folder


@pytest.fixture
def copied(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture
def train(tmp_path, visits):
    """Returns the result and the model."""
    numbers = itertools.count()

    def train(data=visits, out=None, **options):
        folder = tmp_path / (out or f"model{next(numbers)}")
        return recipes.train(data, out=folder, **QUICK | options), recipes.load(folder)

    return train
