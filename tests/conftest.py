import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

# Test workers share the cores, where spinning threads would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# A shell starts background jobs with SIGINT ignored, and every child process would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws constants from the modules that happen to be loaded, which no seed fixes.
providers._get_local_constants = providers.Constants


def pytest_make_parametrize_id(val, argname):
    """Workers must agree on the tests' names, and the bytes of an archive hold its time."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """A collection would otherwise walk every library that any test has imported."""
    gc.set_threshold(50_000)
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def data():
    """The folder of real data sets, which is not part of the repository."""
    if not (folder := os.environ.get("ROWMILL_DATA")):
        pytest.skip("ROWMILL_DATA does not name the folder of real data sets")
    assert Path(folder).is_dir(), f"ROWMILL_DATA names {folder}, which is no folder"
    return Path(folder)


@pytest.fixture(params=["compiled", "portable"])
def path(request, monkeypatch):
    """Runs a test on the kernels and again on plain torch operations."""
    monkeypatch.setattr("rowmill.ops.backend.forced_portable", request.param == "portable")
    monkeypatch.setattr("rowmill.kernels.jit.availability.is_portable", request.param == "portable")
    return request.param


@pytest.fixture
def set_threads():
    import torch

    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
