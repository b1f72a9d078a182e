"""The Open Inference Protocol (KServe v2) over HTTP: health, metadata and `infer`.

It has the extension for binary tensors too, which KServe's and Triton's clients use by default.
"""

import functools
import io
from collections.abc import Callable

import orjson

import rowmill
from rowmill.recipes.data.names import key, listed, shown
from rowmill.recipes.serving.server import messages, tensors
from rowmill.recipes.serving.server.messages import Headers, Query, Response, checked_object
from rowmill.recipes.serving.server.reloading import LoadedModel
from rowmill.recipes.serving.server.signature import TensorSpec, columns_of, specs_of
from rowmill.recipes.tasks.records.scorer import Answer

_JSON_LENGTH = b"inference-header-content-length"
_REQUEST_KEYS = ("inputs", "outputs", "parameters", "id", "model_name")
_INPUT_KEYS = ("name", "shape", "datatype", "data", "parameters")
_INPUT_PARAMETERS = ("binary_data_size", "content_type", "context")
# Seldon's clients say what to make of the tensors. These all mean the values as they are.
_CONTENT_TYPES = (None, "pd", "np", "str", "datetime")


class ProtocolV2:
    """It has the members and arguments of `ProtocolV1`."""

    def __init__(self, name: str, max_rows: int) -> None:
        self._name, self._max_rows = name, max_rows
        self.scoring_path = f"/v2/models/{name}/infer"
        server = {"name": "rowmill", "version": rowmill.__version__}
        self.pages: dict[str, Callable[[LoadedModel], object]] = {
            "/v2": lambda _: server | {"extensions": ["binary_tensor_data"]},
            "/v2/health/live": lambda _: {"live": True},
            "/v2/health/ready": lambda _: {"ready": True},
            "/v2/models": lambda _: {"models": [name]},
            f"/v2/models/{name}": self._metadata,
            f"/v2/models/{name}/ready": lambda _: {"name": name, "ready": True},
        }

    def read(self, body: bytes, headers: Headers, model: LoadedModel) -> Query:
        length = dict(headers).get(_JSON_LENGTH, b"%d" % len(body))
        if not length.isdigit() or int(length) > len(body):
            raise ValueError("Inference-Header-Content-Length must be the length of the JSON")
        stream = io.BytesIO(body)
        request = messages.read_json(stream.read(int(length)))
        request = checked_object(request, "the request", _REQUEST_KEYS)
        if request.get("model_name") not in (None, self._name):
            raise ValueError(f"the model_name must be {shown(self._name)}, as in the URL")
        parameters = _parameters(request, "top", "binary_data_output", "content_type")
        top, is_binary = messages.top_in(parameters), _flag(parameters, "binary_data_output", False)
        wanted = {
            name: _flag(_parameters(output, "binary_data"), "binary_data", is_binary)
            for name, output in _by_name(request, "outputs", ("name", "parameters")).items()
        }
        head = {"model_name": self._name, "model_version": str(model.version)}
        if (request_id := request.get("id")) is not None:
            if type(request_id) is not str:
                raise ValueError("the id must be a string")
            head["id"] = request_id
        columns = self._columns(request, stream, model)
        context = _take_context(request, columns)
        respond = functools.partial(_respond, model, top, head, wanted, is_binary)
        return Query(messages.records_of(columns, self._max_rows), top, respond, context)

    def _columns(
        self, request: dict[str, object], binary: io.BytesIO, model: LoadedModel
    ) -> dict[str, list[object]]:
        singles = {key(name) for name, spec in model.inputs.items() if not spec.is_list}
        columns = {}
        for name, tensor in _by_name(request, "inputs", _INPUT_KEYS).items():
            try:
                columns[name] = tensors.read_rows(
                    tensor,
                    _binary_content(tensor, binary),
                    is_single=key(name) in singles,
                    max_rows=self._max_rows,
                )
            except ValueError as error:
                raise ValueError(f"the input {shown(name)}: {error}") from None
        if binary.read(1):
            raise ValueError("the body has more bytes than the inputs' binary_data_size add up to")
        return columns

    def _metadata(self, model: LoadedModel) -> object:
        def described(specs: dict[str, TensorSpec]) -> list[dict[str, object]]:
            return [
                {"name": name, "datatype": tensors.DATATYPES[spec.kind], "shape": spec.shape}
                for name, spec in specs.items()
            ]

        return {
            "name": self._name,
            "versions": [str(model.version)],
            "platform": "rowmill",
            "inputs": described(model.inputs),
            "outputs": described(specs_of(model.sample_answer())),
        }


def _take_context(
    request: dict[str, object], columns: dict[str, list[object]]
) -> dict[str, object]:
    """Remove from the `columns` the inputs that have the parameter `context`, and return them."""
    context = {}
    for name, tensor in _by_name(request, "inputs", _INPUT_KEYS).items():
        if _flag(_parameters(tensor, *_INPUT_PARAMETERS), "context", False):
            if len(rows := columns.pop(name)) != 1:
                raise ValueError(f"the input {shown(name)} is context, and so must have one row")
            context[name] = rows[0]
    return context


def _by_name(
    request: dict[str, object], part: str, keys: tuple[str, ...]
) -> dict[str, dict[str, object]]:
    """Check the request's `inputs` or `outputs`, and return each under its name."""
    entries = request.get(part)
    if entries is not None and type(entries) is not list:
        raise ValueError(f"the {part} must be a list of objects with {listed(keys)}")
    named = {}
    for entry in entries or ():
        name = checked_object(entry, f"each of the {part}", keys).get("name")
        if type(name) is not str or name in named:
            raise ValueError(f"each of the {part} needs a name of its own")
        named[name] = entry
    return named


def _parameters(owner: dict[str, object], *names: str) -> dict[str, object]:
    given = owner.get("parameters")
    parameters = checked_object({} if given is None else given, "'parameters'", names)
    if parameters.get("content_type") not in _CONTENT_TYPES:
        raise ValueError(f"the content_type must be one of {listed(filter(None, _CONTENT_TYPES))}")
    return parameters


def _flag(parameters: dict[str, object], name: str, default: bool) -> bool:
    if type(value := parameters.get(name, default)) is not bool:
        raise ValueError(f"the parameter {name} must be true or false")
    return value


def _binary_content(tensor: dict[str, object], binary: io.BytesIO) -> bytes | None:
    size = _parameters(tensor, *_INPUT_PARAMETERS).get("binary_data_size")
    if size is None:
        return None
    left = binary.getbuffer().nbytes - binary.tell()
    if type(size) is not int or not 0 <= size <= left:
        raise ValueError(f"binary_data_size must be within the {left:,} bytes that are left")
    return binary.read(size)


def _respond(
    model: LoadedModel,
    top: int | None,
    head: dict[str, str],
    wanted: dict[str, bool],
    is_binary: bool,
    answers: list[Answer],
) -> Response:
    """`wanted` says of each output that was asked for whether it is binary. It may be empty."""
    # An empty list does not show its elements' type.
    like = next((own for own in answers if [] not in own.values()), None)
    specs = specs_of(like := like or model.sample_answer(top))
    columns, outputs, contents = columns_of(answers, like), [], []
    for name, binary in (wanted or dict.fromkeys(specs, is_binary)).items():
        if name not in specs:
            raise ValueError(f"there is no output {shown(name)}; the model gives {listed(specs)}")
        output, content = tensors.written(name, specs[name], columns[name], is_binary=binary)
        outputs.append(output)
        contents.append(content)
    text = orjson.dumps({**head, "outputs": outputs})
    if not any(contents):
        return Response(text)
    headers = (b"content-type", b"application/octet-stream"), (_JSON_LENGTH, b"%d" % len(text))
    return Response(b"".join([text, *contents]), headers)
