"""The Open Inference Protocol, with tensors in JSON and in bytes."""

import json
import struct

import numpy as np
import polars as pl
import pytest

from rowmill import recipes
from rowmill.recipes.serving.server import tensors
from rowmill.recipes.serving.server.app import ModelApp, ServerOptions
from rowmill.recipes.serving.server.signature import TensorSpec
from tests.serving.conftest import KINDS
from tests.serving.support import assert_same
from tests.serving.test_server import RECORDS, ask

INFER, LENGTH = "/v2/models/m/infer", b"inference-header-content-length"
FRAME = pl.DataFrame(RECORDS)


@pytest.fixture(scope="module")
def app(folders):
    return ModelApp(ServerOptions(folders("classes"), "m", max_rows=50))


def tensor(name, data, datatype="BYTES", shape=None):
    return {"name": name, "datatype": datatype, "shape": shape or [*np.shape(data)], "data": data}


def rows_of(response):
    columns = {own["name"]: own["data"] for own in response.body["outputs"]}
    return pl.DataFrame(columns).to_dicts()


@pytest.mark.parametrize("kind", KINDS)
def test_the_inputs_that_the_metadata_names_give_its_outputs(folders, kind):
    app, model = ModelApp(ServerOptions(folders(kind), "m")), recipes.load(folders(kind))
    metadata, inputs = ask(app, path="/v2/models/m").body, []
    for described in metadata["inputs"]:
        cells = FRAME[described["name"]]
        cells = cells.cast(
            {"BYTES": pl.String, "FP64": pl.Float64}[described["datatype"]]
        ).to_list()
        if described["shape"] == [-1, -1]:
            cells = [[*cell.split("|"), "", ""][:3] for cell in cells]
        inputs.append(tensor(described["name"], cells, described["datatype"]))
    [version] = metadata["versions"]
    answer = ask(app, {"id": "7", "inputs": inputs}, f"/v2/models/m/versions/{version}/infer")
    assert_same(rows_of(answer), model.predict(RECORDS))
    outputs = answer.body.pop("outputs")
    assert answer.body == {"model_name": "m", "model_version": version, "id": "7"}
    assert [own | {"data": 0} for own in outputs] == [
        own | {"shape": [20], "data": 0} for own in metadata["outputs"]
    ]
    nothing = ask(app, {"inputs": [tensor("ad", [])]}, INFER).body["outputs"]
    assert nothing == [own | {"shape": [0], "data": []} for own in metadata["outputs"]]


def test_health(app):
    assert ask(app, path="/v2/health/live").body == {"live": True}
    assert ask(app, path="/v2/health/ready").body == {"ready": True}
    assert ask(app, path="/v2/models/m/ready").body == {"name": "m", "ready": True}
    assert ask(app, path="/v2").body["extensions"] == ["binary_tensor_data"]
    for path in ("/v2/models/other/ready", "/v2/models/m/versions/1/ready"):
        assert ask(app, path=path).status == 404


def test_matrices_options_and_chosen_outputs(app, folders):
    inputs = [
        tensor("User", [[1000], [2000]], "INT64") | {"parameters": {"content_type": "np"}},
        tensor("price", [1.5, None], "FP64", [2, 1]),
        tensor("tags", ["a", "b", "x y", ""], shape=[2, 2]),
    ]
    records = [
        {"user": 1000, "price": 1.5, "tags": ["a", "b"]},
        {"user": 2000, "price": None, "tags": ["x y"]},
    ]
    names = ["probability_2", "label_1"]
    request = {"inputs": inputs, "outputs": [{"name": name} for name in names]}
    answer = ask(app, request | {"parameters": {"top": 2}, "model_name": "m"}, INFER)
    expected = pl.DataFrame(recipes.load(folders("classes")).score(records, top=2))
    assert_same(rows_of(answer), expected.select(names))


def test_binary_tensors_give_what_json_does(app):
    inputs = [tensor("tags", [["a"], ["x y"]]), tensor("price", [0.7, 20.5], "FP32")]
    expected = rows_of(ask(app, {"inputs": inputs}, INFER))
    contents = [b"\1\0\0\0a\3\0\0\0x y", struct.pack("<2f", 0.7, 20.5)]
    for own, content in zip(inputs, contents, strict=True):
        own["parameters"] = {"binary_data_size": len(content)}
        del own["data"]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body, headers = b"".join([text, *contents]), [(LENGTH, b"%d" % len(text))]
    answer = ask(app, body, INFER, headers=headers)
    length = int(answer.headers[LENGTH])
    outputs = json.loads(answer.body[:length])["outputs"]
    assert [own["parameters"]["binary_data_size"] for own in outputs] == [14, 16]
    labels = b"".join(b"\3\0\0\0" + own["label"].encode() for own in expected)
    chances = struct.pack("<2d", *(own["probability"] for own in expected))
    assert answer.body[length:] == labels + chances
    for damaged in (body[:-1], body + b"\0", body.replace(b"\3\0\0\0", b"\4\0\0\0"), text[:-1]):
        assert ask(app, damaged, INFER, headers=headers).status == 400


def test_lists_of_different_lengths_are_padded():
    for kind, rows, data in (
        (str, [["a"], ["b", "c"], []], ["a", "", "b", "c", "", ""]),
        (float, [[0.5], [1.5, 2.5], []], [0.5, 0, 1.5, 2.5, 0, 0]),
    ):
        output, _ = tensors.written("x", TensorSpec(kind, True), rows, is_binary=False)
        assert (output["shape"], output["data"]) == ([3, 2], data)


def test_bad_requests_are_told_the_cause(app):
    ad = tensor("ad", ["x"])
    cases = [
        ({"inputs": []}, "no inputs"),
        ({"inputs": {"ad": ["x"]}}, "must be a list of objects"),
        ({"instances": RECORDS}, "unknown key, 'instances'"),
        ({"inputs": [ad, ad]}, "a name of its own"),
        ({"inputs": [ad, tensor("price", [1, 2], "INT8")]}, "'ad' has 1 and 'price' has 2"),
        ({"inputs": [ad | {"shape": [2]}]}, "'ad': the shape is [2], but there are 1"),
        ({"inputs": [ad | {"shape": [-1]}]}, "the shape must be"),
        ({"inputs": [ad | {"shape": [1, 1, 1]}]}, "the shape must be"),
        ({"inputs": [ad | {"datatype": "STRING"}]}, "'BYTES'"),
        ({"inputs": [ad | {"data": [["x"]]}]}, "plain values"),
        ({"inputs": [tensor("tags", [["a"], ["b", "c", "d"]], shape=[2, 2])]}, "plain values"),
        ({"inputs": [tensor("ad", [["x", "y"]])]}, "one value"),
        ({"inputs": [ad | {"parameters": {"content_type": "base64"}}]}, "content_type"),
        ({"inputs": [ad | {"parameters": {"binary_data_size": 0}}]}, "either data or"),
        ({"inputs": [tensor("input-0", [[1, 2]], "FP32")]}, "none of the model's columns"),
        ({"inputs": [ad], "outputs": [{"name": "score"}]}, "gives 'label', 'probability'"),
        ({"inputs": [ad], "parameters": {"priority": 1}}, "unknown key, 'priority'"),
        ({"inputs": [ad], "parameters": {"binary_data_output": 1}}, "true or false"),
        ({"inputs": [ad], "model_name": "other"}, "as in the URL"),
        ({"inputs": [ad], "id": 7}, "must be a string"),
    ]
    for body, cause in cases:
        answer = ask(app, body, INFER)
        assert (answer.status, cause in answer.body["error"]) == (400, True), answer
    assert ask(app, {"inputs": [tensor("tags", [], shape=[10**12, 0])]}, INFER).status == 413
