"""TensorFlow Serving's REST API for predicting, status and metadata, and KServe's v1 protocol."""

import functools
from collections.abc import Callable
from typing import cast

from rowmill.recipes.serving.server import messages
from rowmill.recipes.serving.server.messages import Headers, Query, Response, json_response
from rowmill.recipes.serving.server.reloading import LoadedModel
from rowmill.recipes.serving.server.signature import TensorSpec, columns_of, specs_of
from rowmill.recipes.tasks.records.encoder import Record
from rowmill.recipes.tasks.records.scorer import Answer

_SIGNATURE = "serving_default"
_KEYS = ("instances", "inputs", "context", "parameters", "signature_name")
_FORM = (
    'the body must be either {"instances": [{"column": value, ...}, ...]} or '
    '{"inputs": {"column": [value, ...], ...}}'
)
_DTYPES = {str: "DT_STRING", float: "DT_DOUBLE", int: "DT_INT64", bool: "DT_BOOL"}


class ProtocolV1:
    """`pages` has what each path gives to GET, and `read` takes what is posted to `scoring_path`.

    Args:
        name: The model's name in the paths.
        max_rows: The most records that a request may have.
    """

    def __init__(self, name: str, max_rows: int) -> None:
        self._name, self._max_rows = name, max_rows
        self.scoring_path = f"/v1/models/{name}:predict"
        self.pages: dict[str, Callable[[LoadedModel], object]] = {
            "/": lambda _: {"status": "alive"},
            "/v1/models": lambda _: {"models": [name]},
            f"/v1/models/{name}": self._status,
            f"/v1/models/{name}/metadata": self._metadata,
        }

    def read(self, body: bytes, headers: Headers, model: LoadedModel) -> Query:
        request = messages.read_json(body, decodes_base64="b64" not in model.inputs)
        if type(request) is not dict or ("instances" in request) == ("inputs" in request):
            raise ValueError(_FORM)
        top = _read_options(request) if len(request) > 1 else None
        context = request.get("context")
        if context is not None and type(context) is not dict:
            raise ValueError('the context must be one object, {"column": value, ...}')
        if "instances" in request:
            return Query(self._rows(request["instances"], model), top, _predictions, context)
        inputs, respond = request["inputs"], functools.partial(_outputs, model, top)
        if type(inputs) is dict:
            return Query(self._columns(inputs), top, respond, context)
        records = self._rows(inputs, model)
        # KServe takes a list of records under either key, and TensorFlow Serving a lone input.
        has_records = all(type(row) is dict for row in inputs)
        return Query(records, top, _predictions if has_records else respond, context)

    def _rows(self, rows: object, model: LoadedModel) -> list[Record]:
        """Read the row format, in which a model with one column needs no names."""
        if type(rows) is not list:
            raise ValueError(_FORM)
        messages.check_rows(len(rows), self._max_rows)
        if len(model.inputs) > 1:
            return rows
        [name] = model.inputs
        return [row if type(row) is dict else {name: row} for row in rows]

    def _columns(self, inputs: dict[str, object]) -> list[Record]:
        """Read the columnar format, in which inputs that are all single values are one record."""
        lists = [type(values) is list for values in inputs.values()]
        if all(lists):
            return messages.records_of(cast(dict[str, list[object]], inputs), self._max_rows)
        if any(lists):
            raise ValueError("each of the inputs must be a list, with a value for each row")
        return [inputs]

    def _status(self, model: LoadedModel) -> object:
        version, fine = str(model.version), {"error_code": "OK", "error_message": ""}
        return {
            "name": self._name,
            "ready": True,
            "version": version,
            "model_version_status": [{"version": version, "state": "AVAILABLE", "status": fine}],
        }

    def _metadata(self, model: LoadedModel) -> object:
        signature = {
            "inputs": _tensor_infos(model.inputs),
            "outputs": _tensor_infos(specs_of(model.sample_answer())),
            "method_name": "tensorflow/serving/predict",
        }
        return {
            "model_spec": {"name": self._name, "signature_name": "", "version": str(model.version)},
            "metadata": {"signature_def": {"signature_def": {_SIGNATURE: signature}}},
        }


def _read_options(request: dict[str, object]) -> int | None:
    """Check what a request has besides its records, and return its `top`."""
    messages.checked_object(request, "the request", _KEYS)
    if request.get("signature_name") not in (None, "", _SIGNATURE):
        raise ValueError(f"the only signature_name is '{_SIGNATURE}'")
    if (parameters := request.get("parameters")) is None:  # Typed clients write an unset field so.
        return None
    return messages.top_in(messages.checked_object(parameters, "'parameters'", ["top"]))


def _predictions(answers: list[Answer]) -> Response:
    return json_response({"predictions": answers})


def _outputs(model: LoadedModel, top: int | None, answers: list[Answer]) -> Response:
    """Answer in the columnar format, which leaves out the name of a lone output."""
    columns = columns_of(answers, answers[0] if answers else model.sample_answer(top))
    return json_response({"outputs": columns if len(columns) > 1 else columns.popitem()[1]})


def _tensor_infos(specs: dict[str, TensorSpec]) -> dict[str, object]:
    infos: dict[str, object] = {}
    for name, spec in specs.items():
        dims = [{"size": str(size), "name": ""} for size in spec.shape]
        shape = {"dim": dims, "unknown_rank": False}
        infos[name] = {"dtype": _DTYPES[spec.kind], "tensor_shape": shape, "name": name}
    return infos
