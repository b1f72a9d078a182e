"""Writes the folder `0.2`. It has been run once, and is kept to show what the files hold.

From the repository's root, with a checkout of the release (8b8802f) in RELEASE:

    PYTHONPATH=RELEASE/src python -m tests.release.generate NEW-FOLDER

Release 0.1 (340d5fb) wrote the same modules and pairs into `0.1`, with an unfinished run and a
pickled predictor for its `clicks.csv`.
"""

import contextlib
import json
import pickle
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import torch

import rowmill as rm
from rowmill import recipes
from tests.release import models, programs
from tests.release.programs import STEPS_BEFORE, go_on, train


def modules(folder):
    for name, build in programs.MODULES.items():
        model = build()
        train(model, programs.lazy(model.parameters()), STEPS_BEFORE)
        if bits := programs.QUANTISED.get(name):
            torch.save(quantised := rm.quantize(model, bits), folder / f"quantised-{name}.pt")
            if name in programs.QUANTISED_IN_STATE_DICTS:
                torch.save(quantised.state_dict(), folder / f"state-quantised-{name}.pt")
            yield f"quantised-{name}", go_on(quantised)
        torch.save(model, folder / f"module-{name}.pt")
        yield f"module-{name}", go_on(model)
    (folder / "specifications.pickle").write_bytes(pickle.dumps(programs.specifications()))
    yield "specifications", go_on(rm.Tables(programs.specifications()))


def pairs(folder):
    """The results are those of the unbroken run."""
    for name in programs.PAIRS:
        model, optimizer = programs.build_pair(name)
        train(model, optimizer, STEPS_BEFORE)
        torch.save((model, optimizer), folder / f"pair-{name}.pt")
        if name in programs.IN_STATE_DICTS:
            torch.save((model.state_dict(), optimizer.state_dict()), folder / f"state-{name}.pt")
        if name in programs.IN_CHECKPOINTS:
            rm.save(folder / f"checkpoint-{name}", model, optimizer)
        if name == "keys-exact":
            torch.save(model, folder / "module-with-decay-pending.pt")
            torch.save((optimizer, model), folder / "pair-optimizer-first.pt")
            wrapped = torch.compile(model, backend="eager")
            rm.save(folder / "checkpoint-compiled-part", torch.nn.Sequential(wrapped), optimizer)
        yield name, go_on(model, optimizer)


def fused(folder):
    for name in ("deepfm", "dcn"):
        model = rm.fuse(programs.MODULES[name]())
        train(model, programs.lazy(model.parameters()), STEPS_BEFORE)
        programs.serve(model)
        torch.save(model, folder / f"fused-{name}.pt")
        yield f"fused-{name}", go_on(model)


def finished(folder):
    for name, (columns, options) in models.FINISHED.items():
        out = folder / f"model-{name}"
        recipes.train(models.rows().select(columns), out=out, **options)
        (out / "learning-curve.png").unlink(missing_ok=True)
        yield name, models.answers(predictor := recipes.load(out), name)
        (folder / f"predictor-{name}.pickle").write_bytes(pickle.dumps(predictor))
        if name in models.UPDATED:
            updated = shutil.copytree(out, folder / f"model-{name}-updated")
            recipes.update(updated, models.rows(day=1, count=60).select(columns))
            yield f"{name}-updated", models.answers(recipes.load(updated), name)


def estimators(folder):
    features, options = models.rows().select(models.FEATURES), models.KINDS | models.DEEP
    for kind, label in [(recipes.Classifier, "colour"), (recipes.Regressor, "stars")]:
        estimator = kind(**options).fit(features, models.rows()[label])
        yield kind.__name__, estimator.predict(features.head(12)).tolist()
        (folder / f"{kind.__name__}.pickle").write_bytes(pickle.dumps(estimator))


class Interrupter(recipes.Monitor):
    """Presses Ctrl-C at the first step of a stage, when that stage comes for the given time."""

    def __init__(self, stage, time):
        self.wanted, self.left = stage, time

    def stage(self, name):
        self.left -= name == self.wanted

    def advance(self, rows, done):
        if self.left == 0:
            self.left = -1
            signal.raise_signal(signal.SIGINT)


def unfinished(folder):
    """The results are those of the run when the release itself resumes it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name, (columns, options, *moment) in models.UNFINISHED.items():
        data, out = models.rows().select(columns), folder / f"unfinished-{name}"
        with contextlib.suppress(KeyboardInterrupt):
            recipes.train(data, out=out, monitor=Interrupter(*moment), **options)
        assert (out / "unfinished").exists()
        with tempfile.TemporaryDirectory() as scratch:
            out = shutil.copytree(out, Path(scratch, "run"))
            yield f"unfinished-{name}", recipes.train(data, out=out, resume=True, **options)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    (folder / ".gitattributes").write_text("* -text\n")
    torch.manual_seed(0)
    torch.save(dict([*modules(folder), *pairs(folder), *fused(folder)]), folder / "results.pt")
    answers = dict([*finished(folder), *estimators(folder), *unfinished(folder)])
    (folder / "answers.json").write_text(json.dumps(answers))
