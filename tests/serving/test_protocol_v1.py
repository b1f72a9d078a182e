"""The forms that TensorFlow Serving's REST API and KServe's v1 protocol describe."""

import json
import math

import numpy as np
import polars as pl
import pytest

from rowmill import recipes
from rowmill.recipes.serving.server.app import ModelApp, ServerOptions
from rowmill.recipes.serving.server.messages import read_json
from tests.serving.conftest import KINDS
from tests.serving.support import assert_same
from tests.serving.test_server import RECORDS, ask

CARD = 24691357802469135780


@pytest.fixture(scope="module")
def app(folders):
    return ModelApp(ServerOptions(folders("binary"), "m"))


@pytest.fixture(scope="module")
def cards(tmp_path_factory):
    """A model of one column, whose two values differ in their twentieth digit."""
    rows = {"card": [str(CARD), str(CARD + 1)] * 200, "y": [0, 1] * 200}
    folder = tmp_path_factory.mktemp("cards") / "model"
    recipes.train(rows, label="y", out=folder, model="linear", epochs=2, search=0)
    return ModelApp(ServerOptions(folder, "m"))


@pytest.mark.parametrize("kind", KINDS)
def test_the_columnar_format(folders, kind):
    app, model = ModelApp(ServerOptions(folders(kind), "m")), recipes.load(folders(kind))
    expected, columns = model.predict(RECORDS), pl.DataFrame(RECORDS).to_dict(as_series=False)
    for inputs, rows in ((columns, 20), (RECORDS[0], 1), (dict.fromkeys(columns, []), 0)):  # noqa: RUF024
        outputs = ask(app, {"inputs": inputs}).body["outputs"]
        if expected.width == 1:  # A lone output has no name.
            outputs = {expected.columns[0]: outputs}
        assert list(outputs) == expected.columns
        assert_same(pl.DataFrame(outputs).to_dicts(), expected[:rows], 1e-4)
    assert_same(ask(app, {"inputs": RECORDS}).body["predictions"], expected)


def test_a_lone_column_needs_no_name_and_long_ids_are_exact(cards):
    named = ask(cards, {"instances": [{"card": str(CARD)}, {"card": str(CARD + 1)}]}).body
    low, high = (answer["probability"] for answer in named["predictions"])
    assert low < high
    assert ask(cards, {"instances": [CARD, {"card": CARD + 1}]}).body == named
    assert ask(cards, {"inputs": [CARD, str(CARD + 1)]}).body == {"outputs": [low, high]}


def test_whole_numbers_of_any_length_are_read_exactly():
    rng = np.random.default_rng(0)
    numbers = [int("".join(map(str, rng.integers(1, 10, size)))) for size in range(1, 45)]
    for number in [*numbers, 2**63, 2**63 + 1, 2**64 - 1, 2**64, 2**64 + 1]:
        for signed in (number, -number):
            [read] = read_json(b"[%d]" % signed)
            assert (type(read), read) == (int, signed)


def test_nan_infinity_base64_and_a_byte_order_mark(app):
    def answer(prefix=b"", **values):
        return ask(app, prefix + json.dumps({"instances": [RECORDS[1] | values]}).encode()).body

    assert answer(price=math.nan) == answer(price=None) != answer()
    assert answer(price=math.inf) == answer(price=1e300) != answer(price=-math.inf)
    assert answer(ad={"b64": "w6k="}) == answer(ad="é") != answer(ad="never seen")
    assert answer(b"\xef\xbb\xbf") == answer()
    # Half of a surrogate pair is read as in `score`, and a message can quote it.
    assert answer(ad="x\ud800") == answer(ad="x\ufffd")
    assert ask(app, {"instances": [RECORDS[1]], "parameters": None}).body == answer()
    assert "unknown key" in ask(app, {"instances": [], "\ud800": 1}).body["error"]


def test_versions_in_the_path(app):
    version, request = app.model.current.version, {"instances": RECORDS}
    for body, end in ((request, ":predict"), (None, ""), (None, "/metadata")):
        usual = ask(app, body, f"/v1/models/m{end}")
        assert usual.status == 200
        assert ask(app, body, f"/v1/models/m/versions/{version}{end}") == usual
        for other in ("versions/1", "labels/stable"):
            refusal = ask(app, body, f"/v1/models/m/{other}{end}")
            assert (refusal.status, str(version) in refusal.body["error"]) == (404, True)
    assert ask(app, request, "/v1/models/m:explain").status == 404


def test_liveness_and_metadata(folders):
    app = ModelApp(ServerOptions(folders("classes"), "m"))
    assert ask(app, path="/").body == {"status": "alive"}
    assert ask(app, path="/v1/models/").body == {"models": ["m"]}
    page = ask(app, path="/v1/models/m/metadata").body
    assert page["model_spec"]["version"] == str(app.model.current.version)
    signature = page["metadata"]["signature_def"]["signature_def"]["serving_default"]
    forms = {
        name: (info["dtype"], [dim["size"] for dim in info["tensor_shape"]["dim"]])
        for name, info in (signature["inputs"] | signature["outputs"]).items()
    }
    assert forms["price"] == forms["probability"] == ("DT_DOUBLE", ["-1"])
    assert forms["ad"] == forms["note"] == forms["label"] == ("DT_STRING", ["-1"])
    assert forms["tags"] == ("DT_STRING", ["-1", "-1"])
