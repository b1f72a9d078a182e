"""Outputs and all gradients of random models match the unfused models' to 1e-4."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rowmill.kernels.dense.tiles import Geometry
from rowmill.kernels.jit import host
from tests.fusion import random_models


@pytest.mark.parametrize("seed", range(12))
def test_on_this_processor(seed):
    random_models.check(seed)


@pytest.mark.parametrize("seed", range(20, 22))
def test_with_the_tiles_of_the_widest_processors(monkeypatch, seed):
    monkeypatch.setattr(Geometry, "of_host", lambda: Geometry(lanes=16, samples=32, across=4))
    random_models.check(seed)


@pytest.mark.parametrize(("cpu", "seeds"), [("haswell", (12, 16)), ("generic", (16, 20))])
def test_on_plainer_processors(cpu, seeds):
    if cpu == "haswell" and "avx2" not in host.target().features:
        pytest.skip("this processor has no AVX2")
    command = [sys.executable, "-m", random_models.__name__, *map(str, seeds)]
    environment = os.environ | {"ROWMILL_CPU": cpu}
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)
