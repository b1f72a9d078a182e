"""`rowmill train`, `evaluate` and `predict` as a user runs them."""

import io
import re

import polars as pl
import pytest
from rich.console import Console
from sklearn import metrics

from rowmill import recipes
from rowmill.cli import data as cli_data


def test_the_three_commands_agree_with_each_other_and_scikit_learn(rowmill, trained, tmp_path):
    report = rowmill("evaluate", trained.model, trained.test, "--json").json
    assert report == {name: trained.result[name] for name in report}
    assert report["auc"] > 0.9
    pl.read_csv(trained.test, infer_schema=False).drop("clicked").write_csv(tmp_path / "new.csv")
    rowmill("predict", trained.model, tmp_path / "new.csv", "--out", tmp_path / "scores.csv")
    scores, labels = pl.read_csv(tmp_path / "scores.csv"), pl.read_csv(trained.test)["clicked"]
    assert scores.columns == ["probability"]
    assert metrics.roc_auc_score(labels, scores["probability"]) == pytest.approx(report["auc"])
    assert metrics.log_loss(labels, scores["probability"]) == pytest.approx(report["logloss"])
    assert (trained.model / "learning-curve.png").read_bytes().startswith(b"\x89PNG")


def test_training_prints_the_kinds_and_takes_corrections(rowmill, trained, tmp_path):
    start = ("train", trained.train, "--label", "Clicked", "--epochs", 1, "--out")
    done = rowmill(*start, tmp_path / "a")
    kinds = {"user_id": "categorical", "price": "numeric", "tags": "bag", "note": "text"}
    assert re.findall(r"^(\w+) +([a-z]+) ", done.err, re.M)[2:6] == list(kinds.items())
    assert re.search(r"Validation, 90 rows: log loss 0\.\d+, AUC 0\.\d+", done.out)
    done = rowmill(
        *start, tmp_path / "b", "--numeric", "user id", "--ignore", "tags,note", "--json"
    )
    assert re.search(r"user_id +numeric +0 to 19.*note +ignored", done.err, re.S)
    assert done.json["rows"] == 90


def test_the_bar_shows_speed_and_time_left(rowmill, trained, tmp_path, monkeypatch):
    terminal = Console(file=io.StringIO(), force_terminal=True, force_interactive=True, width=100)
    monkeypatch.setattr(cli_data, "stderr", terminal)
    rowmill("train", trained.train, "--label", "clicked", "--epochs", 1, "--out", tmp_path / "m")
    assert re.search(r"Epoch 1 .*%.* [\d,]+ rows/s, 0:\d\d:\d\d left", terminal.file.getvalue())


def test_text_from_the_data_stays_text(rowmill, tmp_path):
    classes, name = ["=1+1", "-1", "[red]a\x1b[2J\nb", "@x"], "[bold]\x1b[31m:smile:"
    path, model = tmp_path / "data.csv", tmp_path / "model"
    pl.DataFrame({"y": classes * 50, name: ["+a", "b", "c", "d"] * 50}).write_csv(path)
    done = rowmill("train", path, "--label", "y", "--out", model, "--epochs", 8)
    assert r"[bold]\x1b[31m:smile:" in done.err
    assert "\x1b" not in done.err
    assert rowmill("evaluate", model, path, "--json").json["accuracy"] == 1
    lines = rowmill("predict", model, path, "--keep", name).out.splitlines()
    assert len(lines) == 201
    assert [line.rpartition(",")[0] for line in lines[:5]] == [
        r"[bold]\x1b[31m:smile:,label",
        *("'+a,'=1+1", "b,-1", r"c,[red]a\x1b[2J\nb", "d,'@x"),
    ]
    assert recipes.load(model).predict(path)["label"].to_list() == classes * 50


def test_a_model_remembers_the_columns_of_headerless_files(rowmill, clicks, tmp_path):
    for name, frame in {"all": clicks, "unlabelled": clicks.drop("clicked")}.items():
        frame.write_csv(tmp_path / name, include_header=False)
    clicks[:, ::-1].write_csv(tmp_path / "headed")
    options = ("--columns", ",".join(clicks.columns), "--label", "clicked", "--epochs", 1)
    rowmill("train", tmp_path / "all", *options, "--out", tmp_path / "m")
    outputs = {
        rowmill("predict", tmp_path / "m", tmp_path / n).out
        for n in ("all", "unlabelled", "headed")
    }
    assert len(outputs) == 1
    assert outputs.pop().count("\n") == len(clicks) + 1


def test_predictions_are_written_whole_or_not_at_all(rowmill, trained, tmp_path):
    out, bad = tmp_path / "scores.tsv.gz", tmp_path / "bad.csv"
    command = ("predict", trained.model, trained.test, "--keep", "user_id", "--out", out, "--json")
    assert rowmill(*command).json["rows"] == 300
    before = pl.read_csv(out, separator="\t")
    assert before["user_id"].equals(pl.read_csv(trained.test)["user_id"])
    bad.write_text(trained.test.read_text() + "1,007,cheap,a,b\n")
    failed = rowmill("predict", trained.model, trained.test, bad, "--out", out, status=2)
    assert "bad.csv, line 302: 'cheap' in the numeric column 'price'" in failed.err
    assert pl.read_csv(out, separator="\t").equals(before)
    assert "one of the inputs" in rowmill("predict", trained.model, bad, "--out", bad, status=2).err
    bad.write_text("user_id,price,tags,note\n")
    assert rowmill("predict", trained.model, bad).out == "probability\n"


def test_truth_values_are_the_same_in_any_case(tmp_path):
    data = pl.DataFrame({"y": [1, 0] * 50, "member": [True, False] * 50})
    recipes.train(data, label="y", out=tmp_path / "m", epochs=3)
    new = pl.DataFrame({"member": ["true", "True", "TRUE", "false", "False", "FALSE"]})
    chances = recipes.load(tmp_path / "m").predict(new)["probability"].to_list()
    assert chances == pytest.approx([chances[0]] * 3 + [chances[3]] * 3)
    assert chances[0] > 0.5 > chances[3]


@pytest.mark.parametrize("name", ["user_id", "price", "tags", "note"])
def test_a_column_that_lost_its_values_gets_a_warning(rowmill, trained, clicks, tmp_path, name):
    clicks.with_columns(pl.lit(None).alias(name)).write_csv(tmp_path / "new.csv")
    (warning,) = rowmill("predict", trained.model, tmp_path / "new.csv").err.splitlines()
    assert f"the column '{name}' is empty" in warning


def test_data_written_another_way_gets_a_warning(rowmill, trained, clicks, tmp_path):
    changed = clicks.with_columns(user_id="u" + pl.col("user_id"), price=pl.col("price") * 1000)
    changed.write_csv(tmp_path / "new.csv")
    warnings = rowmill("evaluate", trained.model, tmp_path / "new.csv").err
    assert re.search(r"100% of the column 'user_id' is new.*'price' is around", warnings, re.S)
    assert not rowmill("evaluate", trained.model, trained.test).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--label"),
        ("--label click", "line 1: no column 'click'"),
        ("--label price", "not an id or a measurement"),
        ("--label clicked --text body", "no column 'body'"),
        ("--label clicked --numeric note", "line 2: .* is not a number"),
        ("--label clicked --bag tags --ignore tags", "both --bag and --ignore"),
        ("--label clicked --ignore user_id,price,tags,note", "no column to learn from"),
        ("--label clicked --ignore note --bigrams", "needs a text column"),
        ("--label clicked --freeze", "needs --vectors"),
        ("--label clicked --vectors nowhere.txt", "no such file"),
        ("--label clicked --test nowhere.csv", "no such file"),
        ("--label clicked --positive yes", "--positive must name one of two"),
        ("--label clicked --model tree", "one of deepfm, dcn, dlrm, linear"),
        ("--label clicked --model linear --hidden 8", "no hidden layers"),
        ("--label clicked --hidden wide", "--hidden takes widths"),
        ("--label clicked --epochs 0", "--epochs must be a whole number from 1"),
        ("--label clicked --lr nan", "--lr must be a number above 0"),
        ("--label clicked --valid x --valid-fraction 0.2", "not both"),
        ("--label clicked --encoding rot13", "not a text encoding"),
        ("--label clicked --columns clicked,user_id,price,a,b", "names its own columns"),
        ("--label clicked --optimizer ftrl --weight-decay 0.1", "weight_decay"),
        ("--format criteo", "5 fields, but .* 40 columns"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(
    rowmill, trained, tmp_path, options, message
):
    done = rowmill("train", trained.train, "--out", tmp_path / "m", *options.split(), status=2)
    assert re.search(f"^rowmill: .*{message}", done.err.splitlines()[-1])
    assert not done.out
    assert not (tmp_path / "m").exists()
