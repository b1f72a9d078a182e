"""Records that share a context get the answers of the same records written out in full."""

import pytest

from rowmill import recipes
from rowmill.recipes.serving.server.app import ModelApp, ServerOptions
from tests.serving.conftest import KINDS
from tests.serving.support import LABELS, POOLED, assert_same, log, odd_records
from tests.serving.test_protocol_v2 import INFER, rows_of, tensor
from tests.serving.test_server import ask

SHARED = [["user", "day", "level", "note"], ["price", "tags", "ad"], []]


@pytest.fixture(params=[*KINDS, "derived"])
def model(request, shaken):
    return shaken(request.param)


@pytest.mark.parametrize(("shared", "count"), [*((own, 80) for own in SHARED), (SHARED[0], 3)])
def test_a_context_is_part_of_every_record(model, shared, count):
    first, *records = odd_records(count + 1, seed=len(shared))
    context = {name: first[name] for name in shared} | {"unrelated": 1}
    records = [{k: v for k, v in record.items() if k not in shared} for record in records]
    expected = model.predict([context | record for record in records])
    assert_same(model.score(records, context=context), expected)
    assert model.score(records[0], context=context) == model.score(context | records[0])


def test_a_records_own_value_wins_under_any_spelling(shaken):
    model, rows = shaken("classes"), log(40, 1).drop(LABELS)
    context = {"User": 29_000, **dict.fromkeys(POOLED, "a")}
    assert_same(model.score(rows, context=context), model.predict(rows))
    assert_same(model.score(rows.to_pandas()), model.predict(rows))
    assert_same(model.score(rows, context=context, top=2), model.predict(rows, top=2))


def test_a_fault_names_its_record(shaken):
    model = shaken("binary")
    context, *records = log(41, 2).drop(LABELS).to_dicts()
    records = [{"price": record["price"]} for record in records]
    records[30] = {"price": "dear"}
    with pytest.raises(ValueError, match="record 31: the numeric column 'price'"):
        model.score(records, context=context)
    with pytest.raises(ValueError, match="is it 'usr'"):
        model.score(records[:30], context={"usr": 1})
    with pytest.raises(TypeError, match="context must map names to values"):
        model.score(records, context=[context])
    assert model.score([], context=context) == []


def test_a_deep_model_with_texts_of_another_width(tmp_path, shaken):
    rows = log(200).select("clicked", "user", "price", *POOLED)
    recipes.train(rows, label="clicked", bag="tags", text="note", out=tmp_path, epochs=1)
    model, rows = shaken(tmp_path), rows.drop("clicked")[:30]
    for shared in (["note"], ["user", "tags"]):
        context = rows.select(shared).row(1, named=True)
        expected = model.predict([context | own for own in rows.drop(shared).to_dicts()])
        assert_same(model.score(rows.drop(shared), context=context), expected)


def test_the_server_takes_ids_and_a_context(tmp_path):
    films = {"movie": [f"{n:04}" for n in range(12)], "genre": ["a", "b", "c"] * 4}
    rows = log(200).select("clicked", "user", "movie")
    recipes.train(rows, label="clicked", join=films, out=tmp_path, epochs=1)
    app, movies = ModelApp(ServerOptions(tmp_path, "m")), [*range(15)] * 2
    expected = recipes.load(tmp_path).predict({"user": [3000] * 30, "movie": movies})
    inputs = ask(app, path="/v2/models/m").body["inputs"]
    assert sorted(own["name"] for own in inputs) == ["movie", "user"]

    request = {"context": {"user": 3000}, "instances": [{"movie": movie} for movie in movies]}
    assert_same(ask(app, request).body["predictions"], expected)
    outputs = ask(app, {"context": {"user": 3000}, "inputs": {"movie": movies}}).body["outputs"]
    assert outputs == pytest.approx(expected["probability"].to_list(), abs=1e-5)
    assert "must be one object" in ask(app, request | {"context": [1]}).body["error"]

    user = tensor("user", ["3000"]) | {"parameters": {"context": True}}
    response = ask(app, {"inputs": [user, tensor("movie", movies, "INT64")]}, path=INFER)
    assert_same(rows_of(response), expected)
    two = user | {"shape": [2], "data": ["1", "2"]}
    assert "must have one row" in ask(app, {"inputs": [two]}, path=INFER).body["error"]
