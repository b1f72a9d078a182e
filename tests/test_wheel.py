"""What users install is the wheel, and not the checkout that the other tests import."""

import os
import subprocess
import sys
from pathlib import Path

from rowmill import recipes


def test_an_installed_wheel_trains(tmp_path):
    site, checkout = tmp_path / "site", Path(__file__).parents[1]

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    pip, offline = (sys.executable, "-m", "pip"), ("--no-index", "--no-deps")
    run(*pip, "wheel", *offline, "--no-build-isolation", checkout)
    run(*pip, "install", *offline, "--no-compile", "--target", site, *tmp_path.glob("*.whl"))
    assert run(sys.executable, "-c", "import rowmill; print(rowmill.__file__)").startswith(
        str(site)
    )

    rows = [f"shop{number % 10},{number % 10 < 5:d}" for number in range(1000)]
    (tmp_path / "log.csv").write_text("\n".join(["shop,bought", *rows]))
    options = ("--label", "bought", "--model", "linear", "--search", "1", "--out", "model")
    run(site / "bin" / "rowmill", "train", "log.csv", *options)
    scores = recipes.load(tmp_path / "model").predict({"shop": ["shop0", "shop9"]})
    assert scores.to_series().round().to_list() == [1, 0]
