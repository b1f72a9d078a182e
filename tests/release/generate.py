"""Writes the folder `0.1`. It has been run once, and is kept to show what the files hold.

From the repository's root, with a checkout of the release (340d5fb) in RELEASE:

    PYTHONPATH=RELEASE/src python -m tests.release.generate NEW-FOLDER
"""

import contextlib
import pickle
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import polars as pl
import torch

import rowmill as rm
from rowmill import recipes
from tests.release import programs
from tests.release.programs import STEPS_BEFORE, go_on, integers, train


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


class Interrupter(recipes.Monitor):
    """Presses Ctrl-C after the fifth step of the second epoch."""

    steps = None

    def stage(self, name):
        self.steps = 0 if name == "Epoch 2" else None

    def advance(self, rows, done):
        if self.steps is not None:
            self.steps += 1
            if self.steps == 5:
                signal.raise_signal(signal.SIGINT)


def training_run(folder):
    """All but the label and the number of epochs is left to the release's defaults."""
    user, item, price, noise = (integers(seed, 12, 240).numpy() for seed in range(4))
    columns = {
        "clicked": (user % 2 * 6 + item // 3 + price // 4 + noise > 11).astype(int),
        "user": [f"u{n}" for n in user],
        "item": [f"i{n}" for n in item],
        "price": price * 1.25 + noise / 8,
    }
    pl.DataFrame(columns).write_csv(data := folder / "clicks.csv")
    options = {"label": "clicked", "epochs": 4}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        recipes.train(data, out=folder / "run", monitor=Interrupter(), **options)
    with tempfile.TemporaryDirectory() as scratch:
        out = shutil.copytree(folder / "run", Path(scratch, "run"))
        summary = recipes.train(data, out=out, resume=True, **options)
        predictor = recipes.load(out)
    (folder / "predictor.pickle").write_bytes(pickle.dumps(predictor))
    results = {key: summary[key] for key in ("epochs", "best_epoch", "train_rows", "logloss")}
    yield "run", results | {"probability": predictor.predict(data)["probability"].to_torch()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    (folder / ".gitattributes").write_text("* -text\n")
    torch.manual_seed(0)
    results = dict([*modules(folder), *pairs(folder), *training_run(folder)])
    torch.save(results, folder / "results.pt")
