"""The row protocol of TensorFlow Serving and KServe v1, as an ASGI application.

A request is scored on the event loop, by the version of the model that it first finds.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from rowmill.recipes.data.limits import MAX_REQUEST_BYTES, MAX_REQUEST_ROWS
from rowmill.recipes.data.names import shown
from rowmill.recipes.serving.server.counters import Counters
from rowmill.recipes.serving.server.reloading import LiveModel
from rowmill.recipes.serving.server.shared_call import SharedCall
from rowmill.recipes.serving.server.sharing import log
from rowmill.recipes.tasks.records.native import GROUP_RECORDS

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_FORM = 'the body must be {"instances": [{"column": value, ...}, ...]}'


@dataclass(frozen=True)
class ServerOptions:
    folder: Path
    name: str
    mmap: bool = False
    max_bytes: int = MAX_REQUEST_BYTES
    max_rows: int = MAX_REQUEST_ROWS
    scratch: Path | None = None  # a folder that several workers share


class RequestError(Exception):
    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


class ModelApp:
    """Whoever runs this also calls `model.refresh` now and then, on another thread."""

    def __init__(self, options: ServerOptions) -> None:
        self._options, self._counters = options, Counters(options.scratch)
        self.model = LiveModel(
            options.folder, mmap=options.mmap, scratch=options.scratch, report=self._counters.reload
        )
        self._status_path = f"/v1/models/{options.name}"
        self._predict_path = f"{self._status_path}:predict"
        self._shared_call: SharedCall | None = None
        self._last_client = None

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        if scope["path"] != self._predict_path:
            status, headers, body = self._describe(scope["method"], scope["path"])
        else:
            started, rows = time.perf_counter(), 0
            try:
                self._check_headers(scope)
                message = await receive()
                body = message.get("body", b"")
                if message.get("more_body") or len(body) > self._options.max_bytes:
                    body = await self._whole_body(message, receive)
                records, top = self._parse(body)
                model, client = self.model.current, scope.get("client")
                # A connection that asks twice in a row has nobody to be scored with.
                is_alone, self._last_client = client == self._last_client, client
                if is_alone or top is not None or not 0 < len(records) < GROUP_RECORDS:
                    answers = model.scorer.many(records, top)
                else:
                    call = self._shared_call
                    if not (call and call.is_open and call.model is model):
                        call = self._shared_call = SharedCall(model)
                    try:
                        answers = await call.answers(records)
                    finally:
                        self._shared_call = None  # It would keep a replaced model in memory.
                status, body = 200, orjson.dumps({"predictions": answers})
                rows, headers = len(records), model.headers
            except Exception as error:
                status, headers, body = self._failure(error)
            self._counters.request(status, rows, time.perf_counter() - started)
        headers = [*headers, (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def _check_headers(self, scope: Message) -> None:
        if scope["method"] != "POST":
            raise RequestError(405, f"use POST; {_FORM}")
        for name, value in scope["headers"]:
            if name == b"content-length" and int(value) > self._options.max_bytes:
                raise self._too_long()

    def _too_long(self) -> RequestError:
        limit = self._options.max_bytes
        return RequestError(413, f"the body is past the limit of {limit:,} bytes (--max-bytes)")

    async def _whole_body(self, message: Message, receive: Receive) -> bytes:
        body = bytearray(message["body"])
        while len(body) <= self._options.max_bytes:
            if not message.get("more_body"):
                return bytes(body)
            message = await receive()
            body += message.get("body", b"")
        raise self._too_long()

    def _parse(self, body: bytes) -> tuple[list[Any], int | None]:
        try:
            request = orjson.loads(body)
        except orjson.JSONDecodeError as error:
            if "depth" in error.msg:
                raise ValueError("the JSON is nested past the limit of 1,024 levels") from None
            raise ValueError(f"the body is not valid JSON: {error}") from None
        if type(request) is not dict or type(records := request.get("instances")) is not list:
            raise ValueError(_FORM)
        if len(records) > (limit := self._options.max_rows):
            cause = f"{len(records):,} instances are past the limit of {limit:,} rows (--max-rows)"
            raise RequestError(413, cause)
        return records, _top(request) if len(request) > 1 else None

    def _failure(self, error: Exception) -> tuple[int, list[tuple[bytes, bytes]], bytes]:
        status, headers = 400, self.model.current.headers
        if isinstance(error, RequestError):
            status = error.status
        elif not isinstance(error, ValueError | TypeError):
            status = 500
            log.error("a request failed", exc_info=error)
        allowed = [(b"allow", b"POST")] if status == 405 else []
        return status, headers + allowed, orjson.dumps({"error": str(error)})

    def _describe(self, method: str, path: str) -> tuple[int, list[tuple[bytes, bytes]], bytes]:
        """The answer on any route but that of predictions."""
        name, (_, version, _, headers) = self._options.name, self.model.current
        if path not in (self._status_path, "/v1/models", "/metrics"):
            routes = f"POST {self._predict_path}, GET {self._status_path} and GET /metrics"
            return 404, headers, orjson.dumps({"error": f"no {shown(path)} here; use {routes}"})
        if method not in ("GET", "HEAD"):
            return 405, [*headers, (b"allow", b"GET, HEAD")], orjson.dumps({"error": "use GET"})
        if path == "/metrics":
            kind = CONTENT_TYPE_PLAIN_0_0_4.encode()
            return 200, [(b"content-type", kind)], self._counters.exposition(version)
        if path == "/v1/models":
            return 200, headers, orjson.dumps({"models": [name]})
        fine = {"error_code": "OK", "error_message": ""}
        as_tensorflow = [{"version": str(version), "state": "AVAILABLE", "status": fine}]
        status = {"name": name, "ready": True, "version": str(version)}
        return 200, headers, orjson.dumps(status | {"model_version_status": as_tensorflow})


def _top(request: dict[str, Any]) -> int | None:
    """What a request may have besides its instances."""
    if unknown := request.keys() - {"instances", "parameters", "signature_name"}:
        raise ValueError(f"the request has an unknown key, {shown(min(unknown))}; {_FORM}")
    if request.get("signature_name") not in (None, "", "serving_default"):
        raise ValueError("the only signature_name is 'serving_default'")
    parameters = request.get("parameters", {})
    if type(parameters) is not dict or parameters.keys() - {"top"}:
        raise ValueError('the only parameters are {"top": K}')
    if (top := parameters.get("top")) is not None and (type(top) is not int or top < 1):
        raise ValueError("the parameter top must be a whole number of at least 1")
    return top
