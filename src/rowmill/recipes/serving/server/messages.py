"""What the HTTP protocols share: requests, responses, errors, and reading JSON."""

import base64
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import orjson

from rowmill.recipes.data.names import listed, shown
from rowmill.recipes.tasks.records.encoder import Record
from rowmill.recipes.tasks.records.scorer import Answer

Headers = Sequence[tuple[bytes, bytes]]
JSON_HEADERS: Headers = ((b"content-type", b"application/json"),)

# orjson rounds a whole number past 64 bits, which has at least 20 characters.
_DIGITS_AS_ZEROS, _LONG_NUMBER = bytes.maketrans(b"-123456789", b"0" * 10), b"0" * 20


class Response(NamedTuple):
    body: bytes
    headers: Headers = JSON_HEADERS
    status: int = 200


@dataclass(slots=True)
class Query:
    """A request to score, in the terms of no protocol.

    Args:
        records: The records to score.
        top: As for `Predictor.score`.
        respond: Puts the records' answers in the form of the request's protocol.
        context: As for `Predictor.score`.
    """

    records: list[Record]
    top: int | None
    respond: Callable[[list[Answer]], Response]
    context: Record | None = None


class RequestError(Exception):
    """A refusal with a status other than 400, which a `ValueError` or `TypeError` gets."""

    def __init__(self, status: int, cause: str, headers: Headers = ()) -> None:
        super().__init__(cause)
        self.status, self.headers = status, headers


def json_response(content: object) -> Response:
    return Response(orjson.dumps(content))


def read_json(body: bytes, *, decodes_base64: bool = False) -> object:
    """Parse JSON that may hold `NaN`, `Infinity` and whole numbers of any length.

    Args:
        body: The text, in UTF-8.
        decodes_base64: Turn each `{"b64": text}` into its bytes.
    """
    # JSON is full of quotes, so the search without them is the quicker one.
    hook = _from_base64 if decodes_base64 and b"b64" in body and b'"b64"' in body else None
    if hook is None and _LONG_NUMBER not in body.translate(_DIGITS_AS_ZEROS):
        try:
            return orjson.loads(body)
        except orjson.JSONDecodeError:
            pass  # Python's own parser is slower, but takes `NaN` and `Infinity`.
    try:
        return json.loads(body.decode("utf-8-sig"), object_hook=hook)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except ValueError as error:
        cause = str(error).partition("; use sys.")[0]  # That advice is for Python programmers.
        raise ValueError(f"the body is not valid JSON: {cause}") from None


def _from_base64(fields: dict[str, object]) -> object:
    if len(fields) > 1 or not isinstance(text := fields.get("b64"), str):
        return fields
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise ValueError(f"{shown(text)} is not base64") from None


def checked_object(value: object, what: str, keys: Collection[str]) -> dict[str, object]:
    """Return `value` if it is a JSON object that has no keys but these."""
    if type(value) is not dict:
        raise ValueError(f"{what} must be a JSON object, which may have {listed(keys)}")
    for name in value:
        if name not in keys:
            raise ValueError(f"{what} has an unknown key, {shown(name)}; use {listed(keys)}")
    return value


def top_in(parameters: Mapping[str, object]) -> int | None:
    top = parameters.get("top")
    if top is None or (type(top) is int and top >= 1):
        return top
    raise ValueError("the parameter top must be a whole number of at least 1")


def check_rows(rows: int, limit: int) -> None:
    if rows > limit:
        cause = f"{rows:,} records are past the limit of {limit:,} rows (--max-rows)"
        raise RequestError(413, cause)


def records_of(columns: Mapping[str, Sequence[object]], max_rows: int) -> list[Record]:
    """Turn a list of values for each column into a record for each row."""
    if not columns:
        raise ValueError("the request has no inputs")
    first, rows = next((name, len(values)) for name, values in columns.items())
    for name, values in columns.items():
        if len(values) != rows:
            raise ValueError(
                f"all inputs must have as many rows, but {shown(first)} has {rows:,} and "
                f"{shown(name)} has {len(values):,}"
            )
    check_rows(rows, max_rows)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
