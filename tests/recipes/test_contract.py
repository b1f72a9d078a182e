"""What every task in the catalogue must do. Each brings its own data, from `example`."""

import dataclasses
import itertools
import pickle
import shutil
import signal
from types import SimpleNamespace

import polars as pl
import pytest
import torch

from rowmill import recipes
from rowmill.recipes.serving.server.app import ModelApp, ServerOptions
from rowmill.recipes.settings import EvaluateOptions, TrainOptions, flag, metric_titles
from rowmill.recipes.tasks import TASKS, catalogue
from tests.serving.test_server import ask

# Values that pass an option's own check, so that only the task can refuse them.
VALID_VALUES = {"by": "shop", "group": "shop", "plot": "plot.png"}


@pytest.fixture(scope="module", params=TASKS)
def run(request, tmp_path_factory):
    """A task's data and options, and the model of a run without a search."""
    task, folder = catalogue.task_class(request.param), tmp_path_factory.mktemp("contract") / "m"
    columns, options = task.example(600, seed=0)
    options |= {"task": task.kind, "epochs": 2, "batch_size": 48, "dim": 8, "search": 0}
    data, new = pl.DataFrame(columns), pl.DataFrame(task.example(300, seed=1)[0])
    result = recipes.train(data, out=folder, test=new, **options)
    model, records = recipes.load(folder), new.head(9).to_dicts()
    return SimpleNamespace(
        task=task,
        data=data,
        new=new,
        options=options,
        folder=folder,
        result=result,
        model=model,
        records=records,
        answers=model.score(records),
    )


def assert_same_answers(found, expected):
    for own, wanted in zip(found, expected, strict=True):
        assert own == {name: pytest.approx(value, abs=1e-4) for name, value in wanted.items()}


def cost(model, rows):
    return model.description.schema.label.cost(model.evaluate(rows))


def test_it_beats_its_baseline_and_reports_what_evaluate_does(run, caplog):
    scores = run.model.evaluate(run.new)
    assert not caplog.records
    scores.pop("classes", None)  # Training leaves this list out.
    assert scores == pytest.approx({name: run.result[name] for name in scores})
    assert run.task.objective in metric_titles(scores)
    assert run.result["train_rows"] <= run.result["learnt_rows"] <= len(run.data)


def test_the_commands_train_with_a_search_and_evaluate(run, rowmill, tmp_path):
    run.data.write_csv(path := tmp_path / "data.csv")
    flags = [f"{flag(name)}={value}" for name, value in (run.options | {"search": 2}).items()]
    assert "Of 2 settings" in rowmill("train", path, "--out", tmp_path / "m", *flags).out
    assert (tmp_path / "m" / "learning-curve.png").read_bytes().startswith(b"\x89PNG")
    run.new.write_csv(path)
    printed = rowmill("evaluate", tmp_path / "m", path).out
    assert all(title in printed for title in metric_titles(run.result["validation"]).values())
    assert run.task.kind in rowmill("train", "--help").out


class Interrupter(recipes.Monitor):
    """Presses Ctrl-C during the given step."""

    def __init__(self, step):
        self.left, self.is_training = step, False

    def stage(self, name):
        self.is_training = "epoch" in name.lower()

    def advance(self, rows, done):
        self.left -= self.is_training
        if self.is_training and not self.left:
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("search", [0, 2])
def test_a_run_that_is_stopped_in_every_stage_ends_as_an_unbroken_one(run, tmp_path, search):
    options, folder = run.options | {"search": search, "test": run.new}, run.folder
    expected = run.result
    if search:
        expected = recipes.train(run.data, out=(folder := tmp_path / "unbroken"), **options)
    options |= {"out": tmp_path / "broken", "resume": True}
    for stops in itertools.count():
        try:
            result = recipes.train(run.data, monitor=Interrupter(13), **options)
            break
        except KeyboardInterrupt:
            if not stops:
                assert recipes.load(tmp_path / "broken" / "unfinished").score(run.records)
                with pytest.raises(ValueError, match="data is not the same"):
                    recipes.train(run.data[1:], **options)
    assert stops > search
    assert result | {"rows_per_second": 0} == expected | {"rows_per_second": 0}
    weights = [recipes.load(own).module.state_dict() for own in (tmp_path / "broken", folder)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_saved_mapped_or_pickled_copy_answers_the_same(run, tmp_path):
    run.model.save(tmp_path)
    for copy in (recipes.load(tmp_path, mmap=True), pickle.loads(pickle.dumps(run.model))):
        assert copy.description.schema.label == run.model.description.schema.label
        assert copy.description.training == run.model.description.training
        assert_same_answers(copy.score(run.records), run.answers)


def test_one_record_and_the_server_get_the_same_answers(run):
    assert_same_answers(map(run.model.score, run.records), run.answers)
    app = ModelApp(ServerOptions(run.folder, "m"))
    assert_same_answers(ask(app, {"instances": run.records}).body["predictions"], run.answers)
    assert ask(app, {"instances": [app.model.current.example]}).status == 200


def test_top_is_honoured_or_refused(run):
    try:
        answer = run.model.score(run.records[0], top=2)
    except ValueError as refusal:
        assert "--top" in str(refusal)  # noqa: PT017
    else:
        assert answer != run.model.score(run.records[0]), "`columns` ignores `top`"


def test_an_update_learns_the_new_rows(run, tmp_path):
    folder = shutil.copytree(run.folder, tmp_path / "m")
    result = recipes.update(folder, run.new, epochs=1)
    assert result[run.task.objective] == pytest.approx(run.result[run.task.objective], rel=0.05)
    updated, later = recipes.load(folder), run.task.example(600, seed=2)[0]
    assert updated.score(run.records) != run.answers
    before = cost(run.model, later)
    assert cost(updated, later) < before + 0.05 * abs(before)


def test_a_quantised_copy_is_about_as_good(run, tmp_path):
    run.model.quantize(8).save(tmp_path)
    small = recipes.load(tmp_path)
    assert cost(small, run.new) == pytest.approx(cost(run.model, run.new), rel=0.02)
    assert list(small.score(run.records[0])) == list(run.answers[0])


def test_other_tasks_options_and_unknown_keywords_are_refused_by_name(run, tmp_path):
    for option in catalogue.foreign_options(run.task):
        with pytest.raises(ValueError, match=flag(option)):  # noqa: PT012
            if option in {field.name for field in dataclasses.fields(EvaluateOptions)}:
                run.model.evaluate(run.new, **{option: VALID_VALUES.get(option, True)})
            else:
                setattr(settings := TrainOptions(task=run.task.kind), option, True)
                catalogue.resolve(settings)
    with pytest.raises(TypeError, match=r"^train\(\) .* 'epoch'"):
        recipes.train(run.data, out=tmp_path, epoch=1, **run.options)
    with pytest.raises(TypeError, match=r"^evaluate\(\) .* 'colums'"):
        run.model.evaluate(run.new, colums="a")
