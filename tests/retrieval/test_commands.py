import io

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import rowmill as rm
from rowmill import recipes
from rowmill.recipes.serving.server.app import ModelApp, ServerOptions
from tests.retrieval.support import in_genre, log
from tests.serving.test_server import ask


def table(source):
    return pl.read_csv(source, schema_overrides={"film": pl.String, "similar": pl.String})


def test_from_a_log_to_the_top_ten(rowmill, visits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    visits.write_csv("visits.csv")
    log(300, 1, range(105)).write_csv("later.csv")
    flags = (
        "--task retrieval --user user --item film,tags --item year --dim 16 --search 2 --epochs 2"
    )
    said = rowmill("train", "visits.csv", *flags.split(), "--test", "later.csv", "--out", "model")
    assert "Of 2 settings, chose --temperature" in said.out
    assert said.out.endswith(rowmill("evaluate", "model", "later.csv").out)
    assert "(popularity 0." in said.out
    assert (tmp_path / "model" / "learning-curve.png").exists()

    model = recipes.load("model")
    report = rowmill("recommend", "model", "later.csv", "--out", "top.csv", "--mmap", "--json").json
    assert_frame_equal(top := table("top.csv"), model.recommend("later.csv"), check_dtypes=False)
    assert report == {"rows": len(top), "out": "top.csv"}
    for arguments, expected in (
        (["recommend", "--seen"], model.recommend(k=2, seen=True)),
        (["recommend", "--items", "later.csv"], model.recommend(k=2, items="later.csv")),
        (["similar"], model.similar(k=2)),
    ):
        printed = rowmill(*arguments, "model", "--top", 2).out
        assert_frame_equal(table(io.StringIO(printed)), expected, check_dtypes=False)

    rowmill("quantize", "model", "--out", "small")
    small = recipes.load("small", mmap=True).recommend("later.csv")
    assert len(small.join(top, ["user", "film"])) > 0.97 * len(top)
    assert "quantised" in rowmill("update", "small", "later.csv", status=2).err
    assert "recall@20" in rowmill("update", "model", "later.csv").out
    assert in_genre(recipes.load("model").recommend(k=3)) > 0.9
    for column, width in (("film", 17), ("tags", 16)):
        rowmill("export", "model", "--vectors", column, "--out", f"{column}.npy")
        assert rm.read_vectors(f"{column}.npy").weights.shape[1] == width


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict MODEL log.csv", "use `recommend` or `similar`"),
        ("evaluate MODEL log.csv --importance", "does not apply to retrieval"),
        ("export MODEL --onnx --out m.onnx", "export its --vectors"),
        ("latency MODEL", "ranks items"),
        ("recommend MODEL --top 0", "--top must be"),
        ("recommend MODEL films.csv", "no column 'user'"),
        ("evaluate MODEL log.csv --items none.csv", "lists no item"),
        ("recommend MODEL --where year>1990", "--where takes COLUMN=VALUE"),
        ("recommend MODEL --where genre=Drama", "'genre' is not a column that describes"),
        ("evaluate OTHER log.csv --next", "--next does not apply to classification"),
        ("train log.csv --label club --neighbours 5 --out m", "does not apply to classification"),
        ("recommend MODEL --columns user", "no file"),
        ("similar MODEL log.csv --items films.csv --out films.csv", "one of the inputs"),
        ("recommend OTHER log.csv", "trained for classification"),
        ("evaluate OTHER log.csv --items films.csv", "--items does not apply to classification"),
        ("train log.csv --label club --temperature 1 --out m", "does not apply to classification"),
    ],
)
def test_refusals(rowmill, plain, visits, tmp_path, monkeypatch, request, arguments, message):
    monkeypatch.chdir(tmp_path)
    visits.write_csv("log.csv")
    visits.select("film").write_csv("films.csv")
    visits.select("film").clear().write_csv("none.csv")
    folders = {"MODEL": plain, "OTHER": request.config.rootpath / "tests/recipes/model-v2"}
    assert message in rowmill(*(folders.get(a, a) for a in arguments.split()), status=2).err


def test_the_server_recommends_and_takes_up_an_update(described, copied):
    folder = copied(described)
    app = ModelApp(ServerOptions(folder, "m", mmap=True))
    assert app.model.current.example == {"user": "example"}
    records = [{"user": "u1"}, {"user": "u120"}, {"film": "0003"}]
    answer = ask(app, {"instances": records, "parameters": {"top": 3}})
    assert answer.body == {"predictions": recipes.load(folder).score(records, top=3)}
    assert [own["basis"] for own in answer.body["predictions"]] == [
        "history",
        "popularity",
        "history",
    ]
    users = {"name": "user", "datatype": "BYTES", "shape": [1], "data": ["u120"]}
    request = {"inputs": [users], "parameters": {"top": 3}}
    items, scores, basis = ask(app, request, "/v2/models/m/infer").body["outputs"]
    expected = answer.body["predictions"][1]
    assert (items["shape"], items["data"], basis["data"]) == (
        [1, 3],
        expected["items"],
        ["popularity"],
    )
    assert (scores["datatype"], scores["data"]) == ("FP64", pytest.approx(expected["scores"]))
    recipes.update(folder, log(50, 1, [120]))
    app.model.refresh()
    (own,) = ask(app, {"instances": records[1:2]}).body["predictions"]
    assert (own["basis"], len(own["items"])) == ("history", 10)
    assert ask(app, {"instances": []}).body == {"predictions": []}
    for body, message in (
        ({"instances": [{"user": ["u1"]}]}, "one value"),
        ({"instances": [7]}, "must map names"),
        ({"instances": [{"user": "u1", "exlude": []}]}, "'exlude' is neither"),
        ({"instances": records[:1] * 1000, "parameters": {"top": 10**6}}, "100,000 items"),
    ):
        answer = ask(app, body)
        assert (answer.status, message in answer.body["error"]) == (400, True)
