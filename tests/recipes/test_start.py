"""What a command leaves unloaded: torch before it has work for it, and the largest packages."""

import io
import json
import subprocess
import sys

from PIL import Image

from rowmill.recipes.models.folder.record import Progress
from rowmill.recipes.tasks.regression import Regression
from rowmill.recipes.training.curve import draw

SCRIPT = """
import contextlib, io, json, sys
from rowmill import cli
from rowmill.recipes.tasks.supervised import preparing

def loaded():
    return [name for name in ("torch", "sympy", "matplotlib") if name in sys.modules]

@contextlib.contextmanager
def reading_first(*_):  # If the reading imported torch too, the two imports could meet halfway.
    yield
    report["read"] = loaded()

report, preparing.importing_torch = {}, reading_first
for line in json.loads(sys.argv[1]):
    sys.argv, said = ["rowmill", *line.split()], io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        try:
            cli.main()
        except SystemExit as ending:
            report[line] = ending.code, loaded(), said.getvalue()
print(json.dumps(report))
"""
TRAIN = "train rows.csv --label y --out"
MISTAKES = {
    "train gone.csv --label y --out new": "gone.csv: no such file",
    "train rows.csv --label z --out new": "'z'",
    f"{TRAIN} new --test gone.csv": "gone.csv: no such file",
    f"{TRAIN} new --join gone.csv": "gone.csv: no such file",
    f"{TRAIN} new --text shop --vectors gone.txt": "gone.txt: no such file",
    f"{TRAIN} new --task sorting": "--task must be one of",
    f"{TRAIN} new --temperature 1": "does not apply",
    f"{TRAIN} new --numeric cost": "'cost'",
    f"{TRAIN} old": "holds a model already",
    "predict gone rows.csv": "gone is not a model",
    "predict old gone.csv": "gone.csv: no such file",
    "predict old rows.csv --decimal x": "--decimal must be",
    "predict old rows.csv --top 0": "--top must be",
    "predict old rows.csv --out gone/scores.csv": "the folder does not exist",
    "evaluate old rows.csv --top 0": "--top must be",
    "evaluate old gone.csv": "gone.csv: no such file",
    "evaluate old rows.csv --plot a.gif": "--plot must name",
    "recommend old --history gone.csv": "gone.csv: no such file",
    "similar gone": "gone is not a model",
    "update old gone.csv": "gone.csv: no such file",
    "update old rows.csv --join gone.csv": "gone.csv: no such file",
    "update old": "give the update some labelled rows",
    "update old rows.csv --epochs 0": "--epochs must be",
    "quantize old --out new --bits 3": "--bits must be",
    "quantize gone --out new": "gone is not a model",
    "export gone --vectors shop --out a.vec": "gone is not a model",
    "latency gone": "gone is not a model",
    "latency old --threads 0": "--threads takes",
    "info gone": "gone is not a model",
    "rollback gone": "gone is not a model",
}
WORK = [f"{TRAIN} model --epochs 1", "predict model rows.csv --out scores.csv"]


def test_torch_is_loaded_only_after_the_checks_and_the_reading(tmp_path):
    (tmp_path / "rows.csv").write_text("shop,price,y\n" + "a,1.5,0\nb,2.5,1\n" * 50)
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "model.json").write_text('{"format": "rowmill-model"}')
    command = [sys.executable, "-c", SCRIPT, json.dumps([*MISTAKES, *WORK])]
    report = json.loads(subprocess.check_output(command, cwd=tmp_path))
    for line, message in MISTAKES.items():
        status, loaded, said = report[line]
        assert (status, loaded) == (2, []), line
        assert message in said, line
    assert report["read"] == []
    assert [report[line][:2] for line in WORK] == [[0, ["torch", "matplotlib"]]] * 2


def test_the_curve_shows_training_validation_and_the_kept_epoch():
    progress = Progress()
    for loss in (4.0, 2.0, 1.0, 0.5):
        progress.add_step(loss, 10, 4)
    progress.history += [{"epoch": 0.5, "rmse": 2.5, "mae": None}, {"epoch": 1.0, "rmse": 1.5}]
    progress.best = progress.history[0]
    picture = Image.open(io.BytesIO(draw(progress, Regression("y", 0.0, 1.0))))
    colours = {colour for _, colour in picture.convert("RGB").getcolors(1 << 16)}
    assert picture.size == (1000, 400)
    assert {(128, 128, 128), (0x1F, 0x77, 0xB4), (0xFF, 0x7F, 0x0E)} <= colours
