"""What each release stored opens, and goes on with the results that the release gave.

Never write the folders `0.1` and `0.2` again: users' files are not rewritten either.
"""

import copy
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import rowmill as rm
from rowmill import recipes
from tests.release import programs
from tests.release.programs import go_on

FIRST, SECOND = (Path(__file__).parent / version for version in ("0.1", "0.2"))
RESULTS = {folder: torch.load(folder / "results.pt") for folder in (FIRST, SECOND)}


@pytest.fixture(params=RESULTS, ids=lambda folder: folder.name)
def stored(request):
    return request.param


def compiled(model):
    return torch.compile(model, backend="eager")


def unpickle(stored, name):
    return torch.load(stored / f"{name}.pt", weights_only=False)


def assert_as_released(stored, results, name):
    """Processors differ in the last bit, which in bf16 may tip the rounding of a few numbers."""
    expected = RESULTS[stored][name]
    if name.startswith("bf16"):
        torch.testing.assert_close(results, expected, rtol=2**-7, atol=2**-9)
        assert all((results[key] != expected[key]).float().mean() < 0.03 for key in expected)
    else:
        torch.testing.assert_close(results, expected, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize(
    "name",
    [f"module-{name}" for name in programs.MODULES]
    + [f"quantised-{name}" for name in programs.QUANTISED],
)
def test_a_pickled_module(stored, name):
    assert_as_released(stored, go_on(unpickle(stored, name)), name)


@pytest.mark.parametrize("name", ["tables", "keys", "subclass", "deepfm"])
def test_a_pickled_module_is_as_good_as_a_new_one(stored, name):
    old, new = unpickle(stored, f"module-{name}"), programs.MODULES[name]()
    assert repr(old) == repr(new)
    new.load_state_dict(old.state_dict())
    quantised = rm.quantize(old, programs.QUANTISED[name])
    assert_as_released(stored, go_on(quantised), f"quantised-{name}")
    for model in (new, copy.deepcopy(old), pickle.loads(pickle.dumps(old))):
        assert_as_released(stored, go_on(model), f"module-{name}")


def test_a_converted_subclass_is_still_both(stored):
    model = unpickle(stored, "module-subclass")
    assert isinstance(model, programs.Words)
    assert isinstance(model, rm.Embedding)
    assert model.language == "fi"


def test_pickled_descriptions_of_tables(stored):
    tables = rm.Tables(pickle.loads((stored / "specifications.pickle").read_bytes()))
    assert_as_released(stored, go_on(tables), "specifications")


def test_a_module_pickled_without_its_optimizer_keeps_its_pending_decay(stored):
    served = programs.serve(unpickle(stored, "module-with-decay-pending"))
    torch.testing.assert_close(served, RESULTS[stored]["keys-exact"]["before"])


@pytest.mark.parametrize("name", programs.PAIRS)
def test_a_pickled_model_and_optimizer(stored, name):
    assert_as_released(stored, go_on(*unpickle(stored, f"pair-{name}")), name)


def test_an_optimizer_pickled_before_its_model(stored):
    optimizer, model = unpickle(stored, "pair-optimizer-first")
    assert_as_released(stored, go_on(model, optimizer), "keys-exact")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", programs.IN_STATE_DICTS)
def test_state_dicts_in_either_order(stored, name, order):
    pair, states = programs.build_pair(name), torch.load(stored / f"state-{name}.pt")
    for target, state in list(zip(pair, states, strict=True))[::order]:
        target.load_state_dict(state)
    assert_as_released(stored, go_on(*pair), name)


@pytest.mark.parametrize("name", programs.QUANTISED_IN_STATE_DICTS)
def test_a_quantised_state_dict(stored, name):
    model = rm.quantize(programs.MODULES[name](), programs.QUANTISED[name])
    model.load_state_dict(torch.load(stored / f"state-quantised-{name}.pt"))
    assert_as_released(stored, go_on(model), f"quantised-{name}")


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("name", programs.IN_CHECKPOINTS)
def test_a_checkpoint(stored, name, mmap):
    pair = programs.build_pair(name)
    rm.load(stored / f"checkpoint-{name}", *pair, mmap=mmap)
    assert_as_released(stored, go_on(*pair), name)


@pytest.mark.parametrize("wrap", [lambda model: model, compiled], ids=["plain", "compiled"])
def test_a_checkpoint_whose_names_show_a_compiled_part(stored, wrap):
    model, optimizer = programs.build_pair("keys-exact")
    rm.load(stored / "checkpoint-compiled-part", torch.nn.Sequential(wrap(model)), optimizer)
    assert_as_released(stored, go_on(model, optimizer), "keys-exact")


@pytest.mark.parametrize("name", ["fused-deepfm", "fused-dcn"])
def test_a_pickled_fused_model(name):
    assert_as_released(SECOND, go_on(unpickle(SECOND, name)), name)


def probabilities(predictor):
    return predictor.predict(FIRST / "clicks.csv")["probability"].to_torch()


def test_a_pickled_predictor(tmp_path):
    predictor = pickle.loads((FIRST / "predictor.pickle").read_bytes())
    predictor.save(tmp_path)
    for own in (predictor, recipes.load(tmp_path)):
        torch.testing.assert_close(probabilities(own), RESULTS[FIRST]["run"]["probability"])
        assert own.classes == ("0", "1")


def test_an_unfinished_run_goes_on_under_its_own_settings(tmp_path):
    """The first command is repeated. The run goes on from its weights, at today's rates."""
    out = shutil.copytree(FIRST / "run", tmp_path / "run")
    summary = recipes.train(FIRST / "clicks.csv", out=out, label="clicked", epochs=4, resume=True)
    expected = RESULTS[FIRST]["run"]
    assert summary["logloss"] < expected["logloss"] * 1.05
    both = torch.stack([probabilities(recipes.load(out)), expected["probability"]])
    assert both.corrcoef()[0, 1] > 0.9
    assert (
        recipes.train(FIRST / "clicks.csv", out=out, label="clicked", epochs=4, resume=True)
        == summary
    )
